"""Attention and its gradients, on arrays with all their batch axes."""

from typing import NamedTuple

import numpy as np


class Attention(NamedTuple):
    output: np.ndarray
    logsumexp: np.ndarray
    gradients: dict[str, np.ndarray]  # Those of the bias are not yet summed to its shape.
    # The norms of the terms in each gradient, which bound its rounding error where they cancel.
    term_norms: dict[str, float]


def build_mask(
    shape,
    mask=None,
    is_causal=False,
    local_window_size=None,
    query_offset=0,
    segment_ids=None,
    query_seq_lengths=np.inf,
    key_value_seq_lengths=np.inf,
):
    """Returns the kept logits, and those within both lengths."""
    queries, keys = np.arange(shape[-2])[:, None], np.arange(shape[-1])
    offset, query_lengths, key_lengths = (
        np.asarray(each)[..., None, None, None]
        for each in (query_offset, query_seq_lengths, key_value_seq_lengths)
    )
    is_valid = np.broadcast_to((queries < query_lengths) & (keys < key_lengths), shape)
    is_kept, distance = is_valid.copy(), keys - queries - offset
    if mask is not None:
        is_kept &= mask != 0
    if is_causal:
        is_kept &= distance <= 0
    if local_window_size is not None:
        is_kept &= (distance >= -local_window_size[0]) & (distance <= local_window_size[1])
    if segment_ids is not None:
        is_kept &= segment_ids[0][..., None, :, None] == segment_ids[1][..., None, None, :]
    return is_kept, is_valid


def attention(
    query,
    key,
    value,
    cotangent,
    logsumexp_cotangent=0.0,
    *,
    bias=0.0,
    scale=None,
    softcap=None,
    sink=None,
    dropout_factors=1.0,
    fully_masked="uniform",
    **masks,
):
    group_size = query.shape[-2] // key.shape[-2]
    query, key, value, cotangent = (
        np.asarray(each, np.float64).swapaxes(-2, -3)
        for each in (query, key.repeat(group_size, -2), value.repeat(group_size, -2), cotangent)
    )
    scale = query.shape[-1] ** -0.5 if scale is None else np.float64(scale)
    products = query @ key.mT
    capped = softcap * np.tanh(scale * products / softcap) if softcap else scale * products
    is_kept, is_valid = build_mask(products.shape, **masks)
    logits = np.where(is_kept, capped + np.asarray(bias, np.float64), -np.inf)
    sinks = np.full((*logits.shape[:-1], 1), -np.inf)
    if sink is not None:
        lengths = np.asarray(masks.get("query_seq_lengths", np.inf))[..., None, None, None]
        is_query = np.arange(logits.shape[-2])[:, None] < lengths
        sinks = np.where(is_query, np.asarray(sink, np.float64)[:, None, None], sinks)

    joined = np.concatenate([logits, sinks], -1)
    row_max = joined.max(-1, keepdims=True)
    is_empty = row_max == -np.inf
    exponentials = np.exp(joined - np.where(is_empty, 0, row_max))
    row_sum = np.where(is_empty, 1, exponentials.sum(-1, keepdims=True))
    probabilities, sink_probability = np.split(exponentials / row_sum, [logits.shape[-1]], -1)
    weights = probabilities
    if fully_masked == "uniform" and sink is None:
        uniform = is_valid / np.maximum(is_valid.sum(-1, keepdims=True), 1)
        weights = np.where(is_empty, uniform, probabilities)
    weights = weights * dropout_factors

    weight_cotangent = cotangent @ value.mT * dropout_factors
    delta = (probabilities * weight_cotangent).sum(-1, keepdims=True)
    delta -= np.broadcast_to(logsumexp_cotangent, delta[..., 0].mT.shape).mT[..., None]
    slope = 1 - (capped / softcap) ** 2 if softcap else 1

    def sum_groups(gradient):
        gradient = gradient.swapaxes(-2, -3)
        return gradient.reshape(*gradient.shape[:-2], -1, group_size, gradient.shape[-1]).sum(-2)

    def compute_terms(logit_gradient):
        return {
            "query": (scale * (logit_gradient * slope) @ key).swapaxes(-2, -3),
            "key": sum_groups(scale * (logit_gradient * slope).mT @ query),
            "value": sum_groups(weights.mT @ cotangent),
            "bias": logit_gradient,
            "scale": logit_gradient * slope * products,
            "sink": np.moveaxis(-sink_probability * delta, -3, 0).reshape(query.shape[-3], -1),
        }

    gradients = compute_terms(probabilities * (weight_cotangent - delta))
    uncancelled = compute_terms(probabilities * weight_cotangent)
    norms = {name: np.linalg.norm([gradients[name], uncancelled[name]]) for name in gradients}
    gradients |= {"scale": gradients["scale"].sum(), "sink": gradients["sink"].sum(-1)}
    logsumexp = (row_max + np.log(row_sum))[..., 0].mT
    return Attention((weights @ value).swapaxes(-2, -3), logsumexp, gradients, norms)

"""Attention that materializes its weights: XLA's matrix products around `softmax`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.arrays import fill_masked, get_accumulator_dtype, upcast
from jaxsoftmax._core.jit import jit_always
from jaxsoftmax._ops.attention.params import AttentionArrays, AttentionParams, ForwardResults
from jaxsoftmax._ops.softmax.api import softmax
from jaxsoftmax._rowwise.masking import build_iota, combine_masks
from jaxsoftmax._rowwise.params import Operands, RowParams
from jaxsoftmax._rowwise.transforms import transform_logits

type Einsum = Callable[..., Array]


class Hooks(NamedTuple):
    """Flax's options that need the weights in memory."""

    dot_general: Callable[..., Array] | None = None
    logits_einsum: Einsum | None = None
    output_einsum: Einsum | None = None
    sow_weights: Callable[[Array], None] | None = None


def compute_forward(params: AttentionParams, arrays: AttentionArrays) -> list[Array]:
    results, _ = _linearize(params, arrays)
    return [*jax.tree.leaves(results), *[jnp.zeros_like(results.output)] * params.saves_remainder]


def compute_backward(
    params: AttentionParams, arrays: AttentionArrays, saved: ForwardResults, *cotangents: Array
) -> list[Array]:
    """Ignores `saved`, so that higher derivatives need only those of `arrays`."""
    return list(_linearize(params, arrays)[1](cotangents))


def _linearize(
    params: AttentionParams, arrays: AttentionArrays
) -> tuple[ForwardResults, Callable[..., tuple[Array, ...]]]:
    """Both passes emit these same ops, which XLA merges unless they are in different loops."""

    def run_forward(*differentiated: Array) -> tuple[tuple[Array, Array], ForwardResults]:
        changes = dict(zip(params.differentiated_inputs, differentiated, strict=True))
        results = compute_with_hooks(
            params, arrays._replace(**changes), Hooks(), params.logit_dtype
        )
        logsumexp = results.compute_logsumexp()
        if not params.return_residual:  # XLA would not remove the products with a cotangent of 0.
            logsumexp = jax.lax.stop_gradient(logsumexp)
        return (results.output, logsumexp), results

    primals = (getattr(arrays, name) for name in params.differentiated_inputs)
    _, pullback, results = jax.vjp(run_forward, *primals, has_aux=True)
    return results, pullback


def compute_with_hooks(
    params: AttentionParams, arrays: AttentionArrays, hooks: Hooks, weight_dtype: np.dtype
) -> ForwardResults:
    arrays, mask = _apply_masks(params, bool(params.differentiated_inputs) or any(hooks), arrays)
    query, key, value = arrays[:3]
    einsum = functools.partial(
        jnp.einsum,
        precision=params.precision,
        _dot_general=hooks.dot_general or jax.lax.dot_general,
    )
    logits_einsum = hooks.logits_einsum or functools.partial(
        einsum, preferred_element_type=get_accumulator_dtype(query.dtype)
    )
    output_einsum = hooks.output_einsum or einsum
    # Scaling the query is cheaper, and linen does so before a hook, but it would round 16 bits.
    scale: Array | None = arrays.scale
    if hooks.logits_einsum or query.dtype.itemsize >= 4:
        query, scale = (upcast(query) * arrays.scale).astype(query.dtype), None
    compute_weights = functools.partial(
        _compute_weights, params, arrays, mask, scale, hooks, weight_dtype
    )

    if hooks.logits_einsum and query.shape[-2] == 1:
        # Hooks get the subscripts and layouts that linen gives them.
        logits = logits_einsum("...qhd,...khd->...hqk", query.squeeze(-2), key)[..., None, :, :]
        weights = compute_weights(logits)
        output = output_einsum("...hqk,...khd->...qhd", weights.squeeze(-3), value)[..., None, :]
    else:
        # XLA's batched products need the heads before the positions. Without a barrier, it folds
        # the transposes into the products and repeats one for each use. With few queries, as in
        # decoding, a copy of the keys costs more than that.
        sizes = query_count, head_dim = query.shape[-4], query.shape[-1]
        is_copied = not any(map(jax.export.is_symbolic_dim, sizes)) and query_count >= head_dim
        materialize = jax.lax.optimization_barrier if is_copied else lambda arrays: arrays
        query, key, value = materialize(
            (jnp.moveaxis(query, -4, -2), jnp.moveaxis(key, -3, -2), jnp.moveaxis(value, -3, -2))
        )
        logits = logits_einsum("...hgqd,...hkd->...hgqk", query, key)
        weights = materialize(compute_weights(logits))  # A CPU would mask them once for each use.
        output = materialize(output_einsum("...hgqk,...hkd->...hgqd", weights, value))
        output = jnp.moveaxis(output, -2, -4)
    return _finish_results(params, arrays, mask, scale, logits, output)


def find_valid_queries(arrays: AttentionArrays) -> Array | None:
    """Marks the queries below `query_length`, in the rank of the logits."""
    if arrays.query_length is None:
        return None
    return _build_positions(arrays)[0] < arrays.query_length


def _build_positions(arrays: AttentionArrays) -> tuple[Array, Array]:
    rank = arrays.query.ndim
    shape = (*[1] * (rank - 2), arrays.query.shape[-4], arrays.key.shape[-3])
    return build_iota(shape, (rank - 2,)), build_iota(shape, (rank - 1,))


def build_combined_mask(params: AttentionParams, arrays: AttentionArrays) -> Array | None:
    queries, keys = _build_positions(arrays)
    masks = [arrays.mask, find_valid_queries(arrays)]
    if arrays.bias is not None:
        masks.append(arrays.bias != -np.inf)
    if arrays.key_length is not None:
        masks.append(keys < arrays.key_length)
    if arrays.query_ids is not None and arrays.key_ids is not None:
        masks.append(jnp.equal(arrays.query_ids, arrays.key_ids))
    distance = keys - queries - (0 if arrays.query_offset is None else arrays.query_offset)
    return combine_masks(
        *masks,
        None if params.window_left is None else distance >= -params.window_left,
        None if params.window_right is None else distance <= params.window_right,
    )


@jit_always(0, 1)
def _apply_masks(
    params: AttentionParams, may_be_differentiated: bool, arrays: AttentionArrays
) -> tuple[AttentionArrays, Array | None]:
    """Combines the masks, and clears the inputs that they drop, which may be NaN."""
    mask, is_valid = build_combined_mask(params, arrays), find_valid_queries(arrays)
    operands = arrays.mask, arrays.bias, arrays.key_length, arrays.key_ids, arrays.query_offset
    may_drop_keys = any(each is not None for each in (*operands, is_valid))
    query, key, value = arrays[:3]
    if mask is not None and (may_drop_keys or key.shape[-3] != query.shape[-4]):
        is_kept = jnp.moveaxis(mask.any((-3, -2)), -1, -2)[..., None]
        # A query with no key still averages the finite values.
        value = jnp.where(is_kept | jnp.isfinite(value), value, 0)
        if may_be_differentiated:  # The forward pass discards the logits of these.
            key = jnp.where(is_kept, key, 0)
    if is_valid is not None:
        query = jnp.where(jnp.moveaxis(is_valid, -2, -4), query, 0)
    return arrays._replace(query=query, key=key, value=value), mask


def _compute_weights(
    params: AttentionParams,
    arrays: AttentionArrays,
    mask: Array | None,
    scale: Array | None,
    hooks: Hooks,
    dtype: np.dtype,
    logits: Array,
) -> Array:
    has_lengths = arrays.query_length is not None or arrays.key_length is not None
    weights = softmax(
        logits,
        where=mask,
        scale=scale,
        softcap=params.softcap,
        bias=arrays.bias,
        fully_masked="uniform" if params.is_uniform and not has_lengths else "zeros",
        sink=arrays.sink,
        dtype=dtype,
        implementation=params.implementation,
    )
    if params.is_uniform and has_lengths and mask is not None:
        keys = _build_positions(arrays)[1]
        is_averaged = keys < (keys.size if arrays.key_length is None else arrays.key_length)
        uniform = is_averaged.astype(get_accumulator_dtype(dtype))
        uniform /= jnp.maximum(uniform.sum(-1, keepdims=True), 1)
        uniform = fill_masked(find_valid_queries(arrays), uniform, 0)
        weights = jnp.where(mask.any(-1, keepdims=True), weights, uniform.astype(dtype))
    if hooks.sow_weights:
        hooks.sow_weights(_propagate_nan(arrays.is_additive, weights))
    if arrays.dropout_mask is not None:
        multiplier = arrays.dropout_mask.astype(params.logit_dtype)
        weights = weights * (multiplier / jnp.asarray(params.keep_probability, multiplier.dtype))
    return weights


@jit_always()
def _propagate_nan(is_additive: Array | None, array: Array) -> Array:
    """A product, unlike a select, also makes the gradient NaN."""
    if is_additive is None:
        return array
    return array * jnp.where(is_additive, np.nan, 1).astype(array.dtype)


@jit_always(0)
def _finish_results(
    params: AttentionParams,
    arrays: AttentionArrays,
    mask: Array | None,
    scale: Array | None,
    logits: Array,
    output: Array,
) -> ForwardResults:
    row_params = RowParams(
        op=params.op,
        axes=(logits.ndim - 1,),
        logit_dtype=logits.dtype,
        softcap=params.softcap,
        min_logit=None,
        window=None,
        implementation=None,
    )
    operands, is_valid = Operands(scale=scale, bias=arrays.bias), find_valid_queries(arrays)
    values = transform_logits(row_params, operands, logits, mask).values
    sink = fill_masked(
        is_valid, jnp.asarray(-np.inf if arrays.sink is None else arrays.sink), -np.inf
    )
    row_max = jnp.maximum(values.max(-1, keepdims=True, initial=-np.inf), sink)
    row_max = jax.lax.stop_gradient(jnp.where(row_max == -np.inf, 0, row_max))
    row_sum = jnp.exp(values - row_max).sum(-1, keepdims=True) + jnp.exp(sink - row_max)

    def move_queries_first(array: Array) -> Array:
        return jnp.moveaxis(array, -2, -4)

    is_valid, is_additive = jax.tree.map(move_queries_first, (is_valid, arrays.is_additive))
    output = fill_masked(is_valid, _propagate_nan(is_additive, output), 0)
    row_sum = fill_masked(is_valid, _propagate_nan(is_additive, move_queries_first(row_sum)), 0)
    return ForwardResults(output, move_queries_first(row_max).squeeze(-1), row_sum.squeeze(-1))

"""softmax, log_softmax and their gradients. `options` are the keywords of `SoftmaxTerms`."""

import numpy as np


def resolve_axes(axis, rank):
    """Returns `axis` as a tuple of non-negative indices, in the given order."""
    return tuple(range(rank) if axis is None else (int(each) % rank for each in np.ravel(axis)))


def get_column_indices(shape, axes):
    """Returns the row-major index over `axes`, with size 1 on the other axes."""
    indices = np.indices(shape, sparse=True)
    column_indices = np.zeros((1,) * len(shape), np.int64)
    for axis in axes:
        column_indices = column_indices * shape[axis] + indices[axis]
    return column_indices


def build_mask(
    shape,
    axis=-1,
    where=None,
    *,
    is_causal=False,
    local_window_size=None,
    lengths=None,
    scale=None,
    softcap=None,
    bias=None,
    min_logit=None,
    sink=None,
    fully_masked=None,
):
    """Returns True for each unmasked element. Accepts every option of `softmax`."""
    del scale, softcap, bias, min_logit, sink, fully_masked  # These do not affect the mask.
    is_valid = np.broadcast_to(True if where is None else np.asarray(where) != 0, shape)
    if is_causal:
        is_valid = is_valid & np.tri(shape[-2], shape[-1], dtype=bool)
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        is_valid = np.triu(np.tril(is_valid, right), -left)
    if lengths is not None:
        axes = sorted(resolve_axes(axis, len(shape)))
        is_valid = is_valid & (get_column_indices(shape, axes) < lengths)
    return is_valid


class SoftmaxTerms:
    """The intermediate values of one softmax call, from which all results and gradients follow."""

    @np.errstate(all="ignore")
    def __init__(
        self,
        x,
        axis,
        where,
        *,
        scale=1,
        softcap=None,
        bias=0,
        min_logit=-np.inf,
        is_causal=False,
        local_window_size=None,
        lengths=None,
        sink=-np.inf,
        fully_masked=None,
    ):
        x, scale, bias, min_logit, sink = (
            np.asarray(each, np.float64) for each in (x, scale, bias, min_logit, sink)
        )
        self.x, self.scale, self.softcap, self.fully_masked = x, scale, softcap, fully_masked
        self.capped = softcap * np.tanh(x * scale / softcap) if softcap else x * scale
        biased = self.capped + bias
        self.is_clamped = biased < min_logit
        self.is_valid = build_mask(
            np.broadcast(biased, where, lengths, sink).shape,
            axis,
            where,
            is_causal=is_causal,
            local_window_size=local_window_size,
            lengths=lengths,
        )
        self.has_valid = self.is_valid.any(axis, keepdims=True)

        z = np.where(self.is_valid, np.maximum(biased, min_logit), -np.inf)
        row_max = np.maximum(z.max(axis, keepdims=True, initial=-np.inf), sink)
        z, sink = z - row_max, sink - row_max
        # log1p(sum_exp - 1) is accurate for results near zero, where log(sum_exp) is not.
        sum_below_max = np.where(z == 0, 0, np.exp(z)).sum(axis, keepdims=True)
        sum_below_max = sum_below_max + np.where(sink == 0, 0, np.exp(sink))
        max_count = (z == 0).sum(axis, keepdims=True) + (sink == 0)
        log_sum_exp = np.log1p(sum_below_max + (max_count - 1))
        self.logsumexp = np.where(np.isinf(row_max), row_max, row_max + log_sum_exp)
        self.log_probabilities = np.where(self.is_valid, z - log_sum_exp, -np.inf)
        self.sink_probability = np.where(self.has_valid, np.exp(sink - log_sum_exp), 0)


def log_softmax(x, axis=-1, where=None, **options):
    terms = SoftmaxTerms(x, axis, where, **options)
    if terms.fully_masked != "uniform":
        return terms.log_probabilities
    uniform = np.log(terms.has_valid.size / terms.log_probabilities.size)
    return np.where(terms.has_valid, terms.log_probabilities, uniform)


def softmax(x, axis=-1, where=None, **options):
    return np.exp(log_softmax(x, axis, where, **options))


def get_softmax(log):
    return log_softmax if log else softmax


@np.errstate(all="ignore")
def compute_gradients(log, x, cotangent, axis=-1, where=None, **options):
    """Returns the gradients of x, scale, bias and sink, before any sum over broadcast axes."""
    terms = SoftmaxTerms(x, axis, where, **options)
    is_valid, probabilities = terms.is_valid, np.exp(terms.log_probabilities)
    weighted = np.where(is_valid, np.asarray(cotangent, np.float64), 0)
    if not log:
        weighted = weighted * probabilities
    row_sum = weighted.sum(axis, keepdims=True)
    bias_gradient = np.where(is_valid & ~terms.is_clamped, weighted - probabilities * row_sum, 0)
    product_gradient = bias_gradient
    if terms.softcap:
        product_gradient = bias_gradient * (1 - (terms.capped / terms.softcap) ** 2)
    return {
        "x": np.where(is_valid, product_gradient * terms.scale, 0),
        "scale": np.where(is_valid, product_gradient * np.where(np.isinf(terms.x), 0, terms.x), 0),
        "bias": bias_gradient,
        "sink": -terms.sink_probability * row_sum,
    }


def compute_x_gradient(log, x, cotangent, axis=-1, where=None, **options):
    return compute_gradients(log, x, cotangent, axis, where, **options)["x"]

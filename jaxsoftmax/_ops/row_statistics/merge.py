"""Arithmetic on `RowStatistics`: the online softmax merge of partial rows, and the logarithm."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.arrays import broadcast_against
from jaxsoftmax._core.no_nan import exp_no_nan, log1p_no_nan, multiply_no_nan
from jaxsoftmax._ops.row_statistics.params import SHIFTED_LOGIT_UNIT, RowStatistics
from jaxsoftmax._rowwise.collectives import RowShards, all_reduce_max, all_reduce_sum

# The fields that hold the maximum and the sum of one softmax.
_SOFTMAX_FIELDS = {"row_max": "sum_exp_minus_one", "target_max": "target_sum_exp_minus_one"}


@jax.custom_jvp
def subtract_max(values: Array, row_max: Array) -> Array:
    """Logits of `+inf` share the probability equally, so `inf - inf` counts as 0."""
    return jnp.where(values.real == np.inf, 0, values - row_max)


subtract_max.defjvps(lambda tangent, result, *_: broadcast_against(tangent, result), None)


def merge_statistics(partials: Sequence[RowStatistics], shards: RowShards) -> RowStatistics:
    """Merges the statistics of a row's column ranges, over the list and over `shards`.

    Each `argmax` must already count the columns of the whole row.
    """
    if len(partials) == shards.size == 1 and not shards.names:
        return partials[0]

    def reduce_max(arrays: Sequence[Array]) -> Array:
        return all_reduce_max(shards, functools.reduce(jnp.maximum, arrays))

    maxima = {
        name: reduce_max([getattr(each, name) for each in partials])
        for name in _SOFTMAX_FIELDS
        if getattr(partials[0], name) is not None
    }
    sums = jax.tree.map(
        lambda *terms: all_reduce_sum(shards, functools.reduce(operator.add, terms)),
        *(_rescale_sums(each, maxima) for each in partials),
    )
    for name in maxima:
        sums[_SOFTMAX_FIELDS[name]] += sums.pop(f"{name}_count") - 1
    if partials[0].argmax is not None:
        # Reverses the order of the columns, and keeps -1 below all of them.
        def reverse(column: Array) -> Array:
            return jnp.where(column < 0, -1, jnp.iinfo(column.dtype).max - column)

        has_max = [each.row_max == maxima["row_max"] for each in partials]
        columns = map(jnp.where, has_max, (each.argmax for each in partials), [-1] * len(partials))
        sums["argmax"] = reverse(reduce_max([*map(reverse, columns)]))
    return RowStatistics(**maxima, **sums)


def _rescale_sums(partial: RowStatistics, maxima: dict[str, Array]) -> dict[str, Array]:
    """Returns the terms that `partial` adds to the sums of a row with these maxima."""
    sums, deltas = {}, {}
    for name, maximum in maxima.items():
        deltas[name] = delta = subtract_max(jax.lax.stop_gradient(getattr(partial, name)), maximum)
        remainder = getattr(partial, _SOFTMAX_FIELDS[name])
        rescaled = multiply_no_nan(1 + remainder, jnp.exp(delta))
        sums[_SOFTMAX_FIELDS[name]] = jnp.where(delta == 0, remainder, rescaled)
        sums[f"{name}_count"] = (delta == 0).astype(remainder.dtype)
    delta = deltas["row_max"]
    if partial.label_logit is not None:
        shift = multiply_no_nan(partial.weight_sum, delta * SHIFTED_LOGIT_UNIT)
        sums["shifted_logit_sum"] = partial.shifted_logit_sum + shift
        sums |= {"label_logit": partial.label_logit, "weight_sum": partial.weight_sum}
    if partial.entropy_sum is not None:
        sums["entropy_sum"] = _rescale_weighted_sum(
            partial.entropy_sum, 1 + add_label_tangent(partial), delta, delta
        )
    if partial.divergence_sum is not None:
        sum_exp, target_delta = 1 + partial.target_sum_exp_minus_one, deltas["target_max"]
        sums["divergence_sum"] = _rescale_weighted_sum(
            partial.divergence_sum, sum_exp, target_delta, target_delta - delta
        )
    return sums


def _rescale_weighted_sum(
    total: Array, sum_exp: Array, value_delta: Array, term_delta: Array
) -> Array:
    """Adds the deltas inside `sum(exp(value) * term)`. A term whose weight becomes 0 drops out."""
    return multiply_no_nan(jnp.exp(value_delta), total + multiply_no_nan(sum_exp, term_delta))


def add_label_tangent(statistics: RowStatistics) -> Array:
    """Returns `sum_exp_minus_one`, with the label's term included in its derivatives."""
    shifted = subtract_max(statistics.label_logit, statistics.row_max)
    # The difference can be positive only where the row holds no label.
    label_term = exp_no_nan(jnp.where(shifted <= 0, shifted, 0))
    return statistics.sum_exp_minus_one + (label_term - jax.lax.stop_gradient(label_term))


def compute_log_sum_exp(sum_exp_minus_one: Array) -> tuple[Array, Array]:
    """Returns `log(sum(exp(z - row_max)))`, and the rows whose sum is 0. Those get 0."""
    is_empty = sum_exp_minus_one == -1
    return log1p_no_nan(jnp.where(is_empty, 0, sum_exp_minus_one)), is_empty


def compute_unshifted_log_sum_exp(row_max: Array, sum_exp_minus_one: Array) -> Array:
    """Returns `log(sum(exp(z)))`, which is -inf for a sum of 0."""
    log_sum_exp, is_empty = compute_log_sum_exp(sum_exp_minus_one)
    return jnp.where(is_empty, -np.inf, row_max + log_sum_exp)

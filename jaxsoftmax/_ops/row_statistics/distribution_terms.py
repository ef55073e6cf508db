"""Entropy, soft-label cross-entropy and KL divergence as functions of `RowStatistics`."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.no_nan import multiply_no_nan
from jaxsoftmax._ops.row_statistics.merge import (
    add_label_tangent,
    compute_log_sum_exp,
    compute_unshifted_log_sum_exp,
)
from jaxsoftmax._ops.row_statistics.params import SHIFTED_LOGIT_UNIT, RowStatistics


class LogitStatistics(NamedTuple):
    """One value for each row, of its kept logits after `scale` and `softcap`."""

    logsumexp: Array
    entropy: Array
    argmax: Array  # The lowest index of a largest logit. -1 if a logit is NaN or all are -inf.


def _guard_zero_cotangents(function: Callable[..., Array]) -> Callable[..., Array]:
    """Makes an elementwise function map a zero cotangent to zero, even where its slope is NaN."""
    guarded = jax.custom_jvp(function)

    @guarded.defjvp
    def multiply_by_slopes(primals: Any, tangents: Any) -> tuple[Array, Array]:
        result, pullback = jax.vjp(function, *primals)
        products = map(multiply_no_nan, tangents, pullback(jnp.ones_like(result)))
        return result, functools.reduce(operator.add, products)

    return guarded


def _set_invalid_rows_to_nan(remainder: Array, row_max: Array, is_additive: Array | None) -> Array:
    """Like softmax, a logit of +inf or an additive mask gives NaN, in the gradient too."""
    is_invalid = row_max == np.inf if is_additive is None else is_additive | (row_max == np.inf)
    return remainder + jnp.where(is_invalid, np.nan, 0).astype(remainder.dtype)


def compute_entropy(statistics: RowStatistics, is_additive: Array | None) -> Array:
    remainder = _set_invalid_rows_to_nan(
        add_label_tangent(statistics), statistics.row_max, is_additive
    )
    return _evaluate_entropy(remainder, statistics.entropy_sum)


@_guard_zero_cotangents
def _evaluate_entropy(remainder: Array, entropy_sum: Array) -> Array:
    log_sum_exp, is_empty = compute_log_sum_exp(remainder)
    return log_sum_exp - entropy_sum / jnp.where(is_empty, 1, 1 + remainder)


def compute_soft_label_loss(statistics: RowStatistics, is_additive: Array | None) -> Array:
    remainder = _set_invalid_rows_to_nan(
        statistics.sum_exp_minus_one, statistics.row_max, is_additive
    )
    return _evaluate_soft_label_loss(remainder, statistics.weight_sum, statistics.shifted_logit_sum)


@_guard_zero_cotangents
def _evaluate_soft_label_loss(remainder: Array, weight_sum: Array, shifted_sum: Array) -> Array:
    return weight_sum * compute_log_sum_exp(remainder)[0] - shifted_sum / SHIFTED_LOGIT_UNIT


def compute_divergence(statistics: RowStatistics, is_additive: Array | None) -> Array:
    return _evaluate_divergence(
        _set_invalid_rows_to_nan(statistics.sum_exp_minus_one, statistics.row_max, is_additive),
        _set_invalid_rows_to_nan(
            statistics.target_sum_exp_minus_one, statistics.target_max, is_additive
        ),
        statistics.divergence_sum,
    )


@_guard_zero_cotangents
def _evaluate_divergence(remainder: Array, target_remainder: Array, divergence_sum: Array) -> Array:
    target_log_sum_exp, is_empty = compute_log_sum_exp(target_remainder)
    log_ratio = jnp.where(is_empty, 0, compute_log_sum_exp(remainder)[0] - target_log_sum_exp)
    divergence = divergence_sum / jnp.where(is_empty, 1, 1 + target_remainder) + log_ratio
    # Removes a negative rounding error from the value, and keeps the slope.
    return jnp.where(divergence < 0, divergence - jax.lax.stop_gradient(divergence), divergence)


def summarize_logits(statistics: RowStatistics, is_additive: Array | None) -> LogitStatistics:
    remainder = add_label_tangent(statistics)
    if is_additive is not None:
        remainder += jnp.where(is_additive, np.nan, 0).astype(remainder.dtype)
    return LogitStatistics(
        logsumexp=compute_unshifted_log_sum_exp(statistics.row_max, remainder),
        entropy=compute_entropy(statistics, is_additive),
        argmax=jnp.where(jnp.isnan(remainder), -1, statistics.argmax),
    )

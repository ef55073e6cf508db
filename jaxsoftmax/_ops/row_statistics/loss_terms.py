"""The cross-entropy loss as a function of `RowStatistics`, and its derivative."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxsoftmax._core.arrays import broadcast_against
from jaxsoftmax._core.no_nan import multiply_no_nan
from jaxsoftmax._ops.row_statistics.merge import add_label_tangent, compute_log_sum_exp
from jaxsoftmax._ops.row_statistics.params import BASIC_FIELDS, SHIFTED_LOGIT_UNIT, RowStatistics


class LossWeights(NamedTuple):
    """Scalars, each None if it is statically 0."""

    label_smoothing: Any
    z_loss: Any


MAX_WEIGHTS = LossWeights(label_smoothing=1.0, z_loss=float(np.finfo(np.float32).max))


def compute_losses(
    statistics: RowStatistics, weights: LossWeights, is_ignored: Array, is_valid: Array
) -> Array:
    """An ignored row gives 0, and otherwise an invalid one or a logit of +inf gives NaN."""
    dtype = statistics.row_max.dtype
    is_valid &= statistics.row_max != np.inf
    weights = jax.tree.map(lambda weight: jnp.asarray(weight, dtype), weights)
    for weight, maximum in zip(weights, MAX_WEIGHTS, strict=True):
        if weight is not None:
            is_valid &= (weight >= 0) & (weight <= maximum)
    # One array for both conditions, as XLA would store `is_ignored` in a kernel of its own.
    factor = jnp.where(is_ignored, 0, jnp.where(is_valid, 1, np.nan)).astype(dtype)
    weights = jax.tree.map(
        lambda weight: broadcast_against(jax.lax.broadcast_to_rank(weight, factor.ndim), factor),
        weights,
    )
    return _evaluate_losses(RowStatistics(*statistics[: len(BASIC_FIELDS)]), weights, factor)


@jax.custom_jvp
def _evaluate_losses(statistics: RowStatistics, weights: LossWeights, factor: Array) -> Array:
    """Each term is relative to the maximum, so that large logits do not round a small loss to 0."""
    smoothing, z_loss = weights
    margin = statistics.row_max - statistics.label_logit
    log_sum_exp, is_empty = compute_log_sum_exp(add_label_tangent(statistics))
    losses = log_sum_exp + (margin if smoothing is None else multiply_no_nan(1 - smoothing, margin))
    if smoothing is not None:
        losses -= multiply_no_nan(smoothing, _get_mean_shifted_logit(statistics))
        losses += jnp.where(margin == np.inf, np.inf, 0)
    if z_loss is not None:
        losses += z_loss * (statistics.row_max + log_sum_exp) * (statistics.row_max + log_sum_exp)
    return multiply_no_nan(factor, jnp.where(is_empty, np.inf, losses))


def _differentiate_losses(
    primals: tuple[RowStatistics, LossWeights, Array],
    tangents: tuple[RowStatistics, LossWeights, Any],
) -> tuple[Array, Array]:
    """Multiplies each tangent by a closed-form slope, so that a zero cotangent stays zero."""
    (statistics, weights, factor), (statistics_tangents, weight_tangents, _) = primals, tangents
    has_slope = (factor == 1) & (statistics.sum_exp_minus_one != -1)
    # The other rows get finite values, which keeps NaN out of higher derivatives.
    pairs = zip(statistics, (0, 0, 0, 0, 1), strict=False)
    statistics = RowStatistics(*(jnp.where(has_slope, field, value) for field, value in pairs))

    margin = statistics.row_max - statistics.label_logit
    remainder = add_label_tangent(statistics)
    logsumexp = statistics.row_max + jnp.log1p(remainder)
    smoothing, z_loss = (0 if weight is None else weight for weight in weights)
    penalty_slope = 0 if weights.z_loss is None else 2 * z_loss * logsumexp
    # Where the label dominates, its slope is minus the probability of the other classes. Computed
    # as its own probability minus 1, it would cancel.
    other_sum = statistics.sum_exp_minus_one - jax.lax.stop_gradient(jnp.expm1(-margin))
    label_slope = (penalty_slope * jnp.exp(-margin) - other_sum) / (1 + remainder) + smoothing
    terms = [
        (statistics_tangents.sum_exp_minus_one, (1 + penalty_slope) / (1 + remainder)),
        (statistics_tangents.label_logit, label_slope),
        (weight_tangents.label_smoothing, -margin - _get_mean_shifted_logit(statistics)),
        (weight_tangents.z_loss, jnp.square(logsumexp)),
    ]
    if weights.label_smoothing is not None:
        divisor = jax.lax.stop_gradient(statistics.weight_sum) * SHIFTED_LOGIT_UNIT
        terms.append((statistics_tangents.shifted_logit_sum, -smoothing / divisor))

    losses, default_slope = _evaluate_losses(*primals), jnp.where(factor == 1, 0, factor)
    products = [
        multiply_no_nan(tangent, jnp.where(has_slope, slope, default_slope))
        for tangent, slope in terms
        if tangent is not None and not isinstance(tangent, SymbolicZero)
    ]
    total = sum(products[1:], products[0]) if products else jnp.zeros_like(losses)
    return losses, jnp.where(factor == 0, 0, total)


_evaluate_losses.defjvp(_differentiate_losses, symbolic_zeros=True)


def _get_mean_shifted_logit(statistics: RowStatistics) -> Array:
    count = jnp.maximum(jax.lax.stop_gradient(statistics.weight_sum), 1)
    return statistics.shifted_logit_sum / (count * SHIFTED_LOGIT_UNIT)

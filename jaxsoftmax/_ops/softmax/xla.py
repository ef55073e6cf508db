"""softmax and log_softmax in pure JAX. cuda/ has the same formulas, with the reasons for them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsoftmax._core.arrays import broadcast_against, create_reduced_zeros, fill_masked, upcast
from jaxsoftmax._ops.softmax.params import SoftmaxParams
from jaxsoftmax._rowwise import cpu_tuning
from jaxsoftmax._rowwise.collectives import all_reduce_max, all_reduce_sum
from jaxsoftmax._rowwise.log_sum_exp import Term, compute_sum_exp_minus_one
from jaxsoftmax._rowwise.masking import build_combined_mask
from jaxsoftmax._rowwise.params import Operands
from jaxsoftmax._rowwise.transforms import backpropagate_transforms, transform_logits

# Prevents 0 / 0 on a row of zeros. It is negligible beside 1, and its square is a normal float32.
_EPSILON = 1e-18


def tune_for_cpu(params: SoftmaxParams, array: Any, *_: Any) -> SoftmaxParams:
    """If the per-row ops are large too, XLA makes one fusion, which a branch would split."""
    # Devices could take different branches, so a sum over `params.shards` cannot be in one.
    return params.replace(
        is_speculative=not params.shards.names
        and cpu_tuning.is_statically_large(array.shape, cpu_tuning.MIN_SPECULATIVE_SIZE)
        and params.count_rows(array.shape) < cpu_tuning.MIN_FUSED_SIZE
    )


def compute_forward(params: SoftmaxParams, logits: Array, operands: Operands) -> list[Array]:
    mask = build_combined_mask(params, operands, logits.shape)
    values = transform_logits(params, operands, logits, mask).values
    shifted, sink = _subtract_row_max(params, mask, values, operands.sink)
    masked_result = _get_masked_result(params, mask, shifted)
    if params.is_log:

        def sum_terms(term: Term) -> Array:
            total = params.sum_rows(term(shifted))
            return total if sink is None else total + term(sink)

        remainder = compute_sum_exp_minus_one(sum_terms, params.skips_second_sum(logits.shape))
        result = shifted - jnp.log1p(remainder)
    else:
        result, _ = _normalize(params, shifted, sink)
    return [fill_masked(mask, result, masked_result).astype(params.result_dtype)]


def compute_backward(
    params: SoftmaxParams, saved: Array, operands: Operands, cotangent: Array
) -> list[Array]:
    """`saved` is the logits or the result. Operand gradients are not yet summed to their shapes."""
    mask = build_combined_mask(params, operands, saved.shape)
    g = fill_masked(mask, upcast(cotangent), 0)
    logits, sink, probability_sum = None, None, None
    if params.saves_logits:
        logits = transform_logits(params, operands, saved, mask)
        shifted, sink = _subtract_row_max(params, mask, logits.values, operands.sink)
        probabilities, sink = _normalize(params, shifted, sink)
        probabilities = fill_masked(mask, probabilities, 0)
    elif params.is_log:
        probabilities = jnp.exp(saved)
    else:
        probabilities = upcast(saved)
        if probabilities.dtype != saved.dtype:
            probability_sum = params.sum_rows(probabilities) + _EPSILON

    # On a GPU, XLA fuses a last-axis sum with its consumer only if the consumer combines the sum
    # with the summed array. The `cuda` forms below are rearranged to do so.
    is_fusible = params.axes == (saved.ndim - 1,) and params.shards.size == 1
    if params.is_log:
        total = params.sum_rows(g)
        # With the sums over the logits in the same fusion, the textbook form is faster.
        if params.saves_logits or not is_fusible:
            gradient = g - probabilities * total
        else:
            gradient = jax.lax.platform_dependent(
                cuda=lambda: (g - total) * probabilities + g * (1 - probabilities),
                default=lambda: g - probabilities * total,
            )
    elif is_fusible:
        weighted = (
            probabilities if probability_sum is None else probabilities / probability_sum
        ) * g
        total = params.sum_rows(weighted)
        gradient = probabilities * jax.lax.platform_dependent(
            cuda=lambda: (weighted - total) + (g - weighted), default=lambda: g - total
        )
    else:
        total = params.sum_rows(probabilities * g) / (
            1 if probability_sum is None else probability_sum
        )
        gradient = probabilities * (g - total)
    gradients = backpropagate_transforms(params, operands, logits, mask, gradient)
    if sink is not None:
        # Each shard holds the same sink, and gets an equal part of its gradient.
        zeros = create_reduced_zeros(saved, params.axes)
        gradients["sink"] = broadcast_against(-sink * total / params.shards.size, zeros)
    names = params.differentiated_inputs
    return [gradients[name].astype(params.get_gradient_dtype(name)) for name in names]


def _find_nonempty_rows(params: SoftmaxParams, mask: Array | None) -> Array | None:
    if mask is None:
        return None
    return all_reduce_sum(params.shards, mask.any(params.axes, keepdims=True)) > 0


def _get_masked_result(params: SoftmaxParams, mask: Array | None, logits: Array) -> Array | float:
    if params.fully_masked == "zeros" or (is_nonempty := _find_nonempty_rows(params, mask)) is None:
        return params.masked_result
    column_count = jnp.asarray(params.count_global_columns(logits.shape), logits.dtype)
    uniform = -jnp.log(column_count) if params.is_log else 1 / column_count
    return jnp.where(is_nonempty, params.masked_result, uniform)


def _subtract_row_max(
    params: SoftmaxParams, mask: Array | None, logits: Array, sink: Array | None
) -> tuple[Array, Array | None]:
    initial = 0 if logits.size == 0 else None
    row_max = jax.lax.stop_gradient(logits).max(params.axes, keepdims=True, initial=initial)
    row_max = all_reduce_max(params.shards, row_max)
    if sink is None:
        return logits - row_max, None
    # The sink of a fully masked row may be NaN or infinite.
    sink = fill_masked(_find_nonempty_rows(params, mask), sink, 0)
    row_max = jnp.maximum(row_max, jax.lax.stop_gradient(sink))
    return logits - row_max, sink - row_max


def _normalize(
    params: SoftmaxParams, shifted: Array, sink: Array | None
) -> tuple[Array, Array | None]:
    """Returns the probabilities of the logits and of the sink."""
    weights = jnp.exp(shifted)
    if sink is None:
        return weights / params.sum_rows(weights), None
    sum_exp = params.sum_rows(weights) + jnp.exp(sink)
    return weights / sum_exp, jnp.exp(sink) / sum_exp

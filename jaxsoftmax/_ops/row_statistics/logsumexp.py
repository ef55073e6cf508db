"""logsumexp."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxsoftmax._core.arrays import downcast, fill_masked, upcast
from jaxsoftmax._core.definition import Implementation
from jaxsoftmax._core.jit import jit_always
from jaxsoftmax._core.no_nan import exp_no_nan, log_no_nan, multiply_no_nan
from jaxsoftmax._core.validation import AxisName, check_flag, convert_to_array
from jaxsoftmax._ops.row_statistics.merge import compute_unshifted_log_sum_exp, subtract_max
from jaxsoftmax._ops.row_statistics.params import RowInputs, StatisticsParams
from jaxsoftmax._ops.row_statistics.primitive import compute_statistics
from jaxsoftmax._rowwise.canonicalize import CanonicalArguments, canonicalize_arguments
from jaxsoftmax._rowwise.collectives import all_reduce_max, all_reduce_sum
from jaxsoftmax._rowwise.static_arguments import Axis, StaticArguments, check_static_arguments
from jaxsoftmax._rowwise.transforms import prevent_contraction


def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Any:
    """Computes `log(sum(b * exp(a)))` over `axis`, in place of `jax.nn.logsumexp`.

    A row with nothing kept, or with only `-inf`, gives `-inf` and gets no gradient.

    Args:
        a: The logits.
        axis: The axis or axes to sum over, or None for all.
        b: Weights that broadcast against `a`. They take the pure-JAX path.
        keepdims: Leaves the summed axes in the result, with size 1.
        return_sign: Gives the logarithm of the sum's magnitude, and the sum's sign.
        where: Keeps the entries where it is nonzero. The others may hold anything.
        dtype: The dtype of the result. By default that of `a` and `b`, or float32 for integers.
        axis_name: The axis of a `shard_map` or `vmap` across which the sum continues.
        implementation: As in `softmax`.

    Returns:
        An array, or with `return_sign` a pair of them.
    """
    static = check_static_arguments(
        op="logsumexp", axis=axis, dtype=dtype, axis_name=axis_name, implementation=implementation
    )
    flags = check_flag("keepdims", keepdims), check_flag("return_sign", return_sign)
    return _logsumexp(a, b, where, static, *flags)


@jit_always(3, 4, 5)
def _logsumexp(
    a: ArrayLike, b: Any, where: Any, static: StaticArguments, keepdims: bool, return_sign: bool
) -> Any:
    a = convert_to_array("a", a)
    if b is not None:
        b = convert_to_array("b", b)
        a = a.astype(
            jnp.result_type(*(np.float32 if _is_float8(each) else each for each in (a, b)))
        )
    arguments = canonicalize_arguments("a", a, static, where=where, b=b)
    params, dtype = StatisticsParams(**vars(arguments.params)), arguments.final_dtype
    nan_rows = 0.0 if arguments.is_additive is None else jnp.where(arguments.is_additive, np.nan, 0)
    if b is None and dtype.kind != "c":
        inputs = RowInputs(arguments.logits, mask=arguments.operands.mask)
        statistics = compute_statistics(params, arguments.shards, inputs)
        remainder = statistics.sum_exp_minus_one + nan_rows
        result = compute_unshifted_log_sum_exp(statistics.row_max, remainder)
        sign = jnp.sign(jax.lax.stop_gradient(remainder) + 1)
    elif static.implementation == "cuda":
        raise ValueError(
            "implementation='cuda' cannot run this logsumexp: no kernel takes b, or complex numbers"
        )
    else:
        result, sign = _compute_weighted(
            arguments, upcast(arguments.logits) + nan_rows, b, return_sign
        )
    result, sign = (each if keepdims else each.squeeze(params.axes) for each in (result, sign))
    result = downcast(result, dtype)
    return (result.real, sign.astype(dtype)) if return_sign else result


def _is_float8(array: Array) -> bool:
    """JAX has no implicit promotion for these dtypes."""
    return array.dtype.itemsize == 1 and jnp.issubdtype(array.dtype, jnp.floating)


def _compute_weighted(
    arguments: CanonicalArguments, values: Array, weights: Array | None, returns_magnitude: bool
) -> tuple[Array, Array]:
    """For terms that can cancel, which `RowStatistics` cannot represent."""
    axes, shards, mask = arguments.params.axes, arguments.shards, arguments.operands.mask
    weights = jnp.asarray(1 if weights is None else weights).astype(values.dtype)
    weights = fill_masked(mask, jax.lax.broadcast_to_rank(weights, values.ndim), 0)
    values = fill_masked(mask, prevent_contraction(values), -np.inf)
    weighted = jnp.where(weights != 0, values.real, -np.inf)
    row_max = all_reduce_max(shards, weighted.max(axes, keepdims=True, initial=-np.inf))
    row_max = jnp.where(row_max == -np.inf, 0, row_max).astype(values.dtype)
    # An entry of weight 0 keeps its exponential, which is the slope in that weight.
    shifted = jnp.where(weights != 0, subtract_max(values, row_max), values - row_max)
    # If that is not finite, the entry is padding, and a mask that multiplies `b` would get NaN.
    shifted = jnp.where((weights == 0) & ~jnp.isfinite(jnp.exp(shifted)), -np.inf, shifted)
    terms = multiply_no_nan(weights, exp_no_nan(shifted))
    max_sum, other_sum = (
        all_reduce_sum(shards, jnp.where(is_summed, terms, 0).sum(axes, keepdims=True))
        for is_summed in (shifted.real == 0, shifted.real != 0)
    )
    total = max_sum + other_sum
    # Infinite terms of opposite signs do not cancel.
    total = jnp.where((total == 0) & (row_max.real == np.inf), np.nan, total)
    # Near a magnitude of 1, log1p keeps the precision of the small terms.
    unit = jnp.where(total.real < 0, -1, 1).astype(total.dtype) if returns_magnitude else 1
    remainder = (unit * max_sum - 1) + unit * other_sum
    is_near_one = jnp.abs(remainder) < 0.5
    logarithm = jnp.where(
        is_near_one,
        jnp.log1p(jnp.where(is_near_one, remainder, 0)),
        log_no_nan(jnp.where(total == 0, 1, unit * total)),
    )
    return jnp.where(total == 0, -np.inf, row_max + logarithm), jnp.sign(total)

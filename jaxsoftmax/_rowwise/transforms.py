"""scale, softcap, bias and min_logit in pure JAX, and their VJP."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.arrays import fill_masked, upcast
from jaxsoftmax._core.no_nan import multiply_no_nan
from jaxsoftmax._rowwise.params import Operands, RowParams


class TransformedLogits(NamedTuple):
    values: Array  # -inf where masked.
    # The residuals of the VJP:
    inputs: Array
    capped: Array | None
    is_unclamped: Array | None


def transform_logits(
    params: RowParams, operands: Operands, logits: Array, mask: Array | None
) -> TransformedLogits:
    is_computed = any(each is not None for each in (operands.scale, params.softcap))
    inputs = values = upcast(logits if is_computed else prevent_contraction(logits))
    capped, is_unclamped = None, None
    if operands.scale is not None:
        values = _apply_scale(values, operands.scale)
    if params.softcap is not None:
        # A masked NaN would propagate through the derivatives of the softcap.
        values = capped = _apply_softcap(fill_masked(mask, values, 0), params.softcap)
    if operands.bias is not None:
        values = values + upcast(operands.bias)
    if params.min_logit is not None:
        is_unclamped = ~(values < params.min_logit)  # True for NaN, which must propagate.
        values = fill_masked(is_unclamped, values, params.min_logit)
    if is_computed:
        values = prevent_contraction(values, is_fused=True)
    values = fill_masked(mask, values, -np.inf)
    return TransformedLogits(values, inputs, capped, is_unclamped)


def backpropagate_transforms(
    params: RowParams,
    operands: Operands,
    logits: TransformedLogits | None,
    mask: Array | None,
    gradient: Array,
) -> dict[str, Array]:
    """`gradient` is that of `logits.values`. Without `logits`, there is only a scale and a bias."""
    gradient = gradient if logits is None else fill_masked(logits.is_unclamped, gradient, 0)
    gradient = fill_masked(mask, gradient, 0)
    gradients = {"bias": gradient}
    if logits is not None:
        if logits.capped is not None and (cap := params.softcap):
            slope = (cap - logits.capped) / cap * ((cap + logits.capped) / cap)
            gradient = fill_masked(mask, multiply_no_nan(gradient, slope), 0)
        terms = gradient * _zero_nonfinite(logits.inputs)
        gradients["scale"] = terms.sum(params.axes, keepdims=True)
    if operands.scale is not None:
        gradient = fill_masked(mask, gradient * operands.scale, 0)
    return gradients | {"logits": gradient}


def prevent_contraction(values: Array, is_fused: bool = False) -> Array:
    """Changes no value, but forces a product that computed `values` to be rounded.

    XLA would contract that product, ours or the caller's, with the subtraction of the maximum into
    a fused multiply-add. The maximum minus itself would then be the product's rounding error.
    `is_fused` says that `values` are not already in memory.
    """

    def round_on_cpu(x: Array) -> Array:
        if is_fused:  # The product can then contract only with this addition.
            return x + jax.lax.optimization_barrier(jnp.zeros((), x.dtype))
        return jax.lax.optimization_barrier(x)

    # A barrier would prevent fusion on a GPU, and a select would cost a pass on a CPU.
    return jax.lax.platform_dependent(
        values, cpu=round_on_cpu, default=lambda x: jnp.where(jnp.isnan(x), -x, x)
    )


def _zero_nonfinite(x: Array) -> Array:
    """A masked NaN, or a logit of -inf, has probability 0 at any scale and adds no gradient."""
    return jnp.where(jnp.isfinite(x), x, 0)


@jax.custom_jvp
def _apply_scale(x: Array, scale: Array) -> Array:
    return x * scale


_apply_scale.defjvps(
    lambda tangent, _, x, scale: tangent * scale,
    lambda tangent, _, x, scale: _zero_nonfinite(x) * tangent,
)


def _apply_softcap(x: Array, cap: float) -> Array:
    """XLA's float32 tanh has an error of several ulp, which is too large under a cap of 50."""
    if x.dtype != np.float32:
        return cap * jnp.tanh(x / cap)
    is_small = jnp.abs(x) < cap
    small = jnp.where(is_small, x, 0)
    s = jnp.square(small / cap)
    # A rational approximation of 1 - tanh(u) / u, in s = u**2.
    correction = s * (21.2000427 + s * 0.934256852) / (63.6001282 + s * (28.2428112 + s))
    decay = jnp.exp(jnp.abs(x) * (-2 / cap))
    near_cap = cap - 2 * cap * decay / (1 + decay)
    # On a GPU, XLA would launch a separate kernel for jnp.sign.
    return jnp.where(is_small, small - small * correction, jnp.where(x < 0, -near_cap, near_cap))

"""A product in which zero takes precedence over NaN and infinity, in derivatives too."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxsoftmax._core.arrays import align_batch_axes, broadcast_against

# A primitive, because JAX cannot transpose a select on its linear argument.
_multiply_no_nan_p = Primitive("jaxsoftmax_multiply_no_nan")


def multiply_no_nan(factor: Array, value: Array) -> Array:
    """Returns `factor * value`, which is 0 where `factor` is 0, whatever `value` holds.

    With a tangent as `factor`, a zero cotangent gives a zero gradient.
    """
    factor, value = broadcast_against(factor, value), broadcast_against(value, factor)
    return _multiply_no_nan_p.bind(factor, value)


def _multiply_with_select(factor: Array, value: Array) -> Array:
    return jnp.where(factor == 0, 0, factor * value)


def _batch(_: Any, arrays: Sequence[Array], dims: Sequence[int | None]) -> tuple[Array, int | None]:
    if all(dim is None for dim in dims):
        return _multiply_no_nan_p.bind(*arrays), None
    target = next(dim for dim in reversed(dims) if dim is not None)
    return multiply_no_nan(*align_batch_axes(arrays, dims, target)), target


_multiply_no_nan_p.def_impl(functools.partial(xla.apply_primitive, _multiply_no_nan_p))
_multiply_no_nan_p.def_abstract_eval(
    lambda factor, value: value.update(weak_type=factor.weak_type and value.weak_type)
)
ad.defbilinear(
    _multiply_no_nan_p,
    lambda cotangent, _, value: multiply_no_nan(cotangent, value),
    lambda cotangent, factor, _: multiply_no_nan(factor, cotangent),
)
batching.fancy_primitive_batchers[_multiply_no_nan_p] = _batch
mlir.register_lowering(
    _multiply_no_nan_p, mlir.lower_fun(_multiply_with_select, multiple_results=False)
)


@jax.custom_jvp
def exp_no_nan(x: Array) -> Array:
    """`exp(x)`, whose gradient is 0 where the cotangent is 0, even if the result is not finite."""
    return jnp.exp(x)


exp_no_nan.defjvps(lambda tangent, result, _: multiply_no_nan(tangent, result))


@jax.custom_jvp
def log_no_nan(x: Array) -> Array:
    """`log(x)`, with the gradient rule of `exp_no_nan`."""
    return jnp.log(x)


log_no_nan.defjvps(lambda tangent, _, x: multiply_no_nan(tangent, 1 / x))


@jax.custom_jvp
def log1p_no_nan(x: Array) -> Array:
    """`log1p(x)`, with the gradient rule of `exp_no_nan`."""
    return jnp.log1p(x)


log1p_no_nan.defjvps(lambda tangent, _, x: multiply_no_nan(tangent, 1 / (1 + x)))

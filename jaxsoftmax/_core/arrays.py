"""Casts, and broadcasts that cover an array's whole type: shape, sharding and varying mesh axes."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def get_present_fields(arrays: NamedTuple) -> dict[str, Array]:
    """Returns the fields that are not None, by name."""
    return {name: array for name, array in arrays._asdict().items() if array is not None}


def get_accumulator_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def convert_to_float(array: Array) -> Array:
    """Converts integers, booleans and float8 to float32."""
    is_supported = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize > 1
    return array if is_supported else array.astype(np.float32)


def upcast(array: Array) -> Array:
    return array.astype(get_accumulator_dtype(array.dtype))


def downcast(array: Array, dtype: np.dtype) -> Array:
    # Some float8 types have no infinity, and would convert a very negative logarithm to NaN.
    if not np.isinf(np.float32(-np.inf).astype(dtype)):
        array = jnp.maximum(array, float(jnp.finfo(dtype).min))
    return array.astype(dtype)


def fill_masked(mask: Array | None, array: Array, value: Array | float) -> Array:
    """Replaces the elements where `mask` is False by `value`."""
    return array if mask is None else jnp.where(mask, array, value)


def broadcast_against(array: Array, *others: Array) -> Array:
    """Gives `array` the type of an elementwise op with `others`, in its own dtype.

    JAX's addition derives that type, and its transpose reduces the gradient to match. XLA removes
    the added zeros.
    """
    joined = array
    for other in others:
        joined = joined + jnp.zeros_like(other, array.dtype)
    return array if jax.typeof(joined) == jax.typeof(array) else joined


def broadcast_with_upcast_gradient(array: Array, *others: Array) -> Array:
    """`broadcast_against`, whose gradient is summed in float32 for a 16-bit `array`."""
    if (broadcast := broadcast_against(array, *others)).shape == array.shape:
        return broadcast
    return broadcast_against(upcast(array), *others).astype(array.dtype)


def create_reduced_zeros(array: Array, axes: tuple[int, ...]) -> Array:
    """Returns zeros with the type of a reduction of `array` that keeps `axes` at size 1."""
    return jnp.zeros_like(array).sum(axes, keepdims=True)


def sum_to_type(operand: Array, gradient: Array, dtype: np.dtype) -> Array:
    """Sums `gradient` in `dtype` over the array and mesh axes along which `operand` broadcasts."""
    zeros = jnp.zeros_like(gradient, dtype)
    _, pullback = jax.vjp(lambda x: broadcast_against(x.astype(dtype), zeros), operand)
    return pullback(gradient.astype(dtype))[0]


def align_batch_axes(arrays: Sequence[Array], dims: Sequence[int | None], axis: int) -> list[Array]:
    """Moves each array's mapped dimension to `axis`. An unmapped array gets size 1 there."""
    return [
        jnp.expand_dims(array, axis) if dim is None else jnp.moveaxis(array, dim, axis)
        for array, dim in zip(arrays, dims, strict=True)
    ]

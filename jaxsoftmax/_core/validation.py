"""Argument checks that any operator can use. Errors name the parameter and the value received."""

import functools
import numbers
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxsoftmax._core.definition import Implementation

type AxisName = Hashable | tuple[Hashable, ...] | None

INT32_MAX = 2**31 - 1


def convert_to_array(name: str, value: ArrayLike) -> Array:
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a numeric array, got {type(value).__name__}") from None
    if jnp.issubdtype(array.dtype, jax.dtypes.extended):
        raise TypeError(f"{name} must be a numeric array, got dtype {array.dtype}")
    return array


def convert_to_real_array(name: str, value: ArrayLike) -> Array:
    if (array := convert_to_array(name, value)).dtype.kind == "c":
        raise TypeError(f"{name} must be real, got dtype {array.dtype}")
    return array


def convert_to_indices(name: str, array: Array) -> Array:
    """Casts to int32, or to int64 if x64 is enabled and the dtype needs it. Overflow saturates."""
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, got dtype {array.dtype}")
    if jnp.iinfo(array.dtype).max <= INT32_MAX:
        return array.astype(np.int32)
    dtype = jax.dtypes.canonicalize_dtype(np.int64)
    return jnp.minimum(array, min(jnp.iinfo(array.dtype).max, jnp.iinfo(dtype).max)).astype(dtype)


def would_wrap(value: Any) -> bool:
    """Whether `value` holds host integers outside int32, which JAX would truncate to 32 bits."""
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, int | np.integer | np.ndarray):
            array = np.asarray(leaf)
            if array.dtype in (np.int64, np.uint64) and (array != array.astype(np.int32)).any():
                return not jax.config.jax_enable_x64
    return False


def is_broadcastable(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, limit) for size, limit in sizes)


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def unwrap_scalar(value: Any) -> Any:
    """Converts a concrete 0-d array to a Python number, and returns anything else unchanged."""
    is_concrete_array = hasattr(value, "item") and not is_traced(value)
    return value.item() if is_concrete_array and value.ndim == 0 else value


def check_number(name: str, value: Any) -> float:
    if not isinstance(number := unwrap_scalar(value), numbers.Real):
        raise TypeError(f"{name} must be a static real scalar, got {value!r}")
    return float(number)


def check_flag(name: str, value: bool) -> bool:
    if not isinstance(unwrap_scalar(value), int):
        raise TypeError(f"{name} must be a static bool, got {value!r}")
    return bool(value)


def check_choice[T](name: str, value: T, choices: tuple[T, ...]) -> T:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")
    return value


def check_implementation(implementation: Implementation) -> Implementation:
    return check_choice("implementation", implementation, (None, "cuda", "xla"))


def check_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    if dtype is None:
        return None
    try:
        if jnp.issubdtype(np.dtype(dtype), jnp.inexact):
            return np.dtype(dtype)
    except TypeError:
        pass
    raise TypeError(f"dtype must be a floating-point or complex dtype, got {dtype!r}")


def resolve_precision(precision: jax.lax.PrecisionLike) -> jax.lax.PrecisionLike:
    """Returns what a product traced here would get, after `jax.default_matmul_precision`."""
    vector = jax.ShapeDtypeStruct((1,), np.float32)
    jaxpr = jax.make_jaxpr(functools.partial(jax.lax.dot, precision=precision))(vector, vector)
    return jaxpr.eqns[-1].params["precision"] or (jax.lax.Precision.DEFAULT,) * 2


def check_axis_name(axis_name: AxisName) -> tuple[Hashable, ...]:
    if axis_name is None:
        return ()
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    # JAX's collectives would interpret an int as an axis of the array.
    if any(isinstance(name, int) or not isinstance(name, Hashable) for name in names):
        raise TypeError(f"axis_name must be a name or a tuple of them, got {axis_name!r}")
    if len({*names}) < len(names):
        raise ValueError(f"axis_name {axis_name!r} names an axis twice")
    return names

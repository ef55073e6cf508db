"""Checks the arguments of `filter_logits` and `sample_tokens`, and converts them."""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsoftmax._core import validation
from jaxsoftmax._core.arrays import broadcast_against, convert_to_float, get_accumulator_dtype
from jaxsoftmax._core.validation import (
    INT32_MAX,
    convert_to_array,
    convert_to_real_array,
    is_broadcastable,
)
from jaxsoftmax._ops.sampling.params import SamplingInputs
from jaxsoftmax._rowwise.canonicalize import broadcast_shapes
from jaxsoftmax._rowwise.masking import find_additive_rows

_MAXIMA = {"temperature": math.inf, "top_p": 1, "min_p": 1}
_NEUTRAL_VALUES = {"top_k": 0, "top_p": 1, "min_p": 0}  # These keep every token.


def check_parameters(**parameters: Any) -> dict[str, Any]:
    """Checks the values that are on the host, and omits the filters that keep every token."""
    checked = {}
    for name, value in parameters.items():
        if value is None and name != "temperature":
            continue
        value = validation.unwrap_scalar(value)
        if not any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value)):
            value = _check_host_values(name, value)
            if value.ndim == 0 and value == _NEUTRAL_VALUES.get(name):
                continue
        checked[name] = value
    return checked


def _check_host_values(name: str, value: Any) -> np.ndarray:
    array = np.asarray(value)
    if name == "top_k":
        if array.dtype.kind not in "iu":
            raise TypeError(f"top_k must be integers of up to 64 bits, got {value!r}")
        return np.asarray(np.clip(array, 0, INT32_MAX), np.int32)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{name} must be a real number or an array of them, got {value!r}")
    if not ((array >= 0) & (array <= _MAXIMA[name])).all():
        raise ValueError(f"{name} must be from 0 to {_MAXIMA[name]}, got {value!r}")
    return array


def check_key(key: Any) -> Array:
    """Converts the arrays of `jax.random.PRNGKey` to typed keys."""
    if isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key
    if getattr(key, "dtype", None) == np.uint32:
        with contextlib.suppress(TypeError):
            return jax.random.wrap_key_data(key)
    description = jax.typeof(key) if hasattr(key, "dtype") else repr(key)
    raise TypeError(f"key must come from jax.random.key or PRNGKey, got {description}")


def canonicalize_inputs(
    logits: ArrayLike, where: Any, parameters: dict[str, Any]
) -> SamplingInputs:
    logits = convert_to_float(convert_to_real_array("logits", logits))
    if logits.ndim == 0:
        raise ValueError("logits must have a last axis of classes, got a scalar")
    masks = {} if where is None else {"where": convert_to_array("where", where)}
    shape = broadcast_shapes("logits", logits, masks)
    arrays = {
        name: _convert_parameter(name, value, shape, get_accumulator_dtype(logits.dtype))
        for name, value in parameters.items()
    }
    if masks:
        arrays["mask"] = jax.lax.broadcast_to_rank(masks["where"].astype(bool), len(shape))
        is_additive = find_additive_rows(masks["where"], len(shape), (len(shape) - 1,))
        if is_additive is not None:
            arrays["temperature"] = jnp.where(is_additive, np.nan, arrays["temperature"])
    return SamplingInputs(broadcast_against(logits, *arrays.values()), **arrays)


def _convert_parameter(name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    array, row_shape = convert_to_real_array(name, value), (*shape[:-1], 1)
    expanded = array if array.ndim == len(shape) else array[..., None]
    is_per_row = expanded.ndim == len(shape) and is_broadcastable(expanded.shape, row_shape)
    if array.ndim and not is_per_row:
        raise ValueError(
            f"{name} must be a scalar or have shape {shape[:-1]}, one value for each row of logits "
            f"{shape}, got shape {array.shape}"
        )
    expanded = jax.lax.broadcast_to_rank(expanded, len(shape))
    if name == "top_k":
        return jnp.clip(validation.convert_to_indices(name, expanded), 0, INT32_MAX).astype(
            np.int32
        )
    return expanded.astype(dtype)

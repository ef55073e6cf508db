"""Checks the caller's arrays, and converts them to logits, `Operands` and `RowParams`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsoftmax._core.arrays import broadcast_with_upcast_gradient, get_present_fields
from jaxsoftmax._core.validation import INT32_MAX, convert_to_array, convert_to_indices
from jaxsoftmax._rowwise.collectives import RowShards, all_reduce_sum, get_row_shards
from jaxsoftmax._rowwise.masking import find_additive_rows
from jaxsoftmax._rowwise.params import AttentionWindow, Operands, RowParams
from jaxsoftmax._rowwise.static_arguments import StaticArguments

_FLOAT32 = np.dtype(np.float32)


class CanonicalArguments(NamedTuple):
    logits: Array  # In the shape that all arrays broadcast to.
    operands: Operands
    params: RowParams
    shards: RowShards
    result_dtype: np.dtype  # That a kernel can write.
    final_dtype: np.dtype  # That the caller gets.
    is_additive: Array | None  # From `find_additive_rows`, over all shards. Those rows give NaN.


def canonicalize_arguments(
    logits_name: str, logits: ArrayLike, static: StaticArguments, **optional_arrays: Any
) -> CanonicalArguments:
    """`logits_name` and the keywords are the public names of the arrays."""
    logits = convert_to_array(logits_name, logits)
    arrays = {
        name: convert_to_array(name, value)
        for name, value in optional_arrays.items()
        if value is not None
    }
    shape = broadcast_shapes(logits_name, logits, arrays)
    final_dtype = _get_final_dtype(logits.dtype, static.dtype)
    if static.min_logit is not None and final_dtype.kind == "c":
        raise TypeError(f"min_logit needs real logits, got {final_dtype}")
    logit_dtype, result_dtype = _get_kernel_dtypes(logits.dtype, final_dtype)
    rank, logits_rank = len(shape), logits.ndim
    axes = resolve_axes(static.axes, rank)
    params = RowParams(
        op=static.op,
        axes=axes,
        logit_dtype=logit_dtype,
        softcap=static.softcap,
        min_logit=static.min_logit,
        window=_build_window(static, axes, rank),
        implementation=static.implementation,
    )

    def convert_operand(name: str) -> Array | None:
        if name not in arrays:
            return None
        if name in ("lengths", "scale", "sink"):
            _check_one_per_row(name, arrays[name].shape, logits_rank, shape, params)
        return jax.lax.broadcast_to_rank(_cast_operand(name, arrays[name], params), rank)

    operands = Operands(*map(convert_operand, ("where", "lengths", "scale", "bias", "sink")))
    logits = jax.lax.broadcast_to_rank(logits, rank).astype(logit_dtype)
    logits = broadcast_with_upcast_gradient(logits, *get_present_fields(operands).values())
    shards = get_row_shards(static.axis_names)
    is_additive = find_additive_rows(arrays.get("where"), rank, axes)
    if is_additive is not None and shards.names:
        is_additive = all_reduce_sum(shards, is_additive) > 0
    return CanonicalArguments(
        logits, operands, params, shards, result_dtype, final_dtype, is_additive
    )


def resolve_axes(axes: tuple[int, ...] | None, rank: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(rank))
    for axis in axes:
        if not -rank <= axis < rank:
            raise ValueError(f"axis {axis} is out of bounds for an array of rank {rank}")
    resolved = {axis % rank for axis in axes}
    if len(resolved) < len(axes):
        raise ValueError(f"axis {axes} names an axis twice in an array of rank {rank}")
    return tuple(sorted(resolved))


def broadcast_shapes(logits_name: str, logits: Array, arrays: dict[str, Array]) -> tuple[int, ...]:
    shape, sources = logits.shape, f"{logits_name} of shape {logits.shape}"
    for name, array in arrays.items():
        description = f"{name} of shape {array.shape}"
        try:
            new_shape = jnp.broadcast_shapes(shape, array.shape)
        except ValueError:
            raise ValueError(f"{description} does not broadcast against {sources}") from None
        if new_shape != shape:
            shape, sources = new_shape, f"{sources} and {description}"
    return shape


def _check_one_per_row(
    name: str, shape: tuple[int, ...], x_rank: int, full_shape: tuple[int, ...], params: RowParams
) -> None:
    # With fewer axes, lengths for each batch entry could broadcast as lengths for each query.
    if name != "scale" and len(shape) not in (0, x_rank, len(full_shape)):
        raise ValueError(f"{name} must be a scalar or have rank {x_rank} like x, got shape {shape}")
    padded = (1,) * (len(full_shape) - len(shape)) + shape
    if params.get_reduced_shape(padded) != padded:
        raise ValueError(
            f"{name} must have size 1 on the softmax axis {params.axes} of {full_shape}, "
            f"got shape {shape}"
        )


def _cast_operand(name: str, array: Array, params: RowParams) -> Array:
    if name == "where":
        return array.astype(bool)
    if name == "lengths":
        return convert_to_indices(name, array)
    if array.dtype.kind == "c" and params.logit_dtype.kind != "c":
        raise TypeError(f"{name} must be real where x is, got dtype {array.dtype}")
    keeps_dtype = name == "bias" and array.dtype == params.logit_dtype
    return array.astype(params.logit_dtype if keeps_dtype else params.accumulator_dtype)


def _build_window(
    static: StaticArguments, axes: tuple[int, ...], rank: int
) -> AttentionWindow | None:
    if not static.is_causal and static.window_size is None:
        return None
    if rank < 2 or axes != (rank - 1,):
        raise ValueError(
            f"{'is_causal' if static.is_causal else 'local_window_size'} needs queries on axis -2 "
            f"and the softmax on axis -1, got axis {axes} in an array of rank {rank}"
        )
    if static.window_size is None:
        return AttentionWindow(rank - 2, None, 0)
    left, right = (min(side, INT32_MAX) for side in static.window_size)
    return AttentionWindow(rank - 2, left, 0 if static.is_causal else right)


def _get_final_dtype(input_dtype: np.dtype, requested: np.dtype | None) -> np.dtype:
    if requested is None:
        return input_dtype if jnp.issubdtype(input_dtype, jnp.inexact) else _FLOAT32
    if input_dtype.kind == "c" and requested.kind != "c":
        raise TypeError(f"dtype must be complex where x is {input_dtype}, got {requested}")
    return jax.dtypes.canonicalize_dtype(requested)


def _get_kernel_dtypes(input_dtype: np.dtype, final_dtype: np.dtype) -> tuple[np.dtype, np.dtype]:
    """Promotes the two dtypes until they are equal, or are float32 and a 16-bit float."""
    logit, result = (
        dtype if jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize > 1 else _FLOAT32
        for dtype in (input_dtype, final_dtype)
    )
    if max(logit.itemsize, result.itemsize) > _FLOAT32.itemsize:
        with jax.numpy_dtype_promotion("standard"):
            return (jnp.promote_types(logit, result),) * 2
    if logit != result and logit.itemsize == result.itemsize:
        return _FLOAT32, result
    return logit, result

"""The dimension labels of a call on rows, and its operands as one shard sees them."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsoftmax._core.definition import Labels, Shard
from jaxsoftmax._core.validation import INT32_MAX
from jaxsoftmax._rowwise.masking import build_iota, combine_masks
from jaxsoftmax._rowwise.params import Operands, RowParams

type AxisNames = tuple[Hashable, ...]


def get_labels(shape: tuple[int, ...]) -> Labels:
    """All arrays have the rank of the logits, so a dimension is labeled by its index."""
    return tuple(None if size == 1 else f"axis_{axis}" for axis, size in enumerate(shape))


def get_input_labels(*avals: Any) -> list[Labels]:
    return [get_labels(aval.shape) for aval in jax.tree.leaves(avals)]


def get_minor_column_labels(params: RowParams, shape: tuple[int, ...]) -> list[str]:
    """If one of these is sharded, a shard's columns are not one range of the row's columns."""
    labels = get_labels(shape)
    return [label for axis in params.axes if (label := labels[axis])][1:]


def get_mesh_axes(shard: Shard, axes: tuple[int, ...]) -> AxisNames:
    return tuple(name for axis in axes for name in shard.mesh_axes.get(f"axis_{axis}", ()))


def get_global_shape(shard: Shard, rank: int) -> tuple[int, ...]:
    return tuple(shard.global_sizes.get(f"axis_{axis}", 1) for axis in range(rank))


def get_shard_offset(names: AxisNames, shard_size: int, dtype: Any) -> Array | int:
    return jax.lax.axis_index(names).astype(dtype) * shard_size if names else 0


def mask_padding(
    shard: Shard, operands: Operands, shape: tuple[int, ...], axes: tuple[int, ...]
) -> Operands:
    """Masks the elements that XLA appends where the mesh does not divide one of `axes`."""
    masks = (shard.find_unpadded(f"axis_{axis}", shape, axis) for axis in axes)
    return operands._replace(mask=combine_masks(operands.mask, *masks))


def convert_to_shard_indices[P: RowParams](
    params: P,
    operands: Operands,
    shape: tuple[int, ...],
    column_names: AxisNames,
    query_names: AxisNames = (),
) -> tuple[P, Operands]:
    """Restates `lengths` and the window, which index the whole array, for a shard of `shape`."""
    if not column_names and not query_names:
        return params, operands
    mask, lengths, column_count = operands.mask, operands.lengths, params.count_columns(shape)
    if lengths is not None:
        lengths = jnp.maximum(lengths, 0) - get_shard_offset(
            column_names, column_count, lengths.dtype
        )
    if window := params.window:
        queries = build_iota(shape, (window.query_axis,))
        diagonal = queries + get_shard_offset(query_names, shape[window.query_axis], queries.dtype)
        diagonal -= get_shard_offset(column_names, column_count, queries.dtype)
        stop = jnp.minimum(diagonal, INT32_MAX - 1 - window.right) + window.right + 1
        lengths = stop if lengths is None else jnp.minimum(lengths, stop.astype(lengths.dtype))
        if window.left is not None:
            mask = combine_masks(mask, build_iota(shape, params.axes) - diagonal >= -window.left)
    return params.replace(window=None), operands._replace(mask=mask, lengths=lengths)

"""Boolean masks, lengths and attention windows in pure JAX."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxsoftmax._rowwise.params import Operands, RowParams


def build_iota(shape: tuple[int, ...], axes: tuple[int, ...], dtype: DTypeLike = np.int32) -> Array:
    """Counts along `axes` in row-major order, and has size 1 on the other axes."""
    sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    return jax.lax.iota(dtype, math.prod(sizes)).reshape(sizes)


def combine_masks(*masks: Array | None) -> Array | None:
    arrays = [mask for mask in masks if mask is not None]
    return functools.reduce(operator.and_, arrays) if arrays else None


def build_combined_mask(
    params: RowParams, operands: Operands, shape: tuple[int, ...]
) -> Array | None:
    masks = [operands.mask]
    if operands.lengths is not None:
        masks.append(build_iota(shape, params.axes, operands.lengths.dtype) < operands.lengths)
    if window := params.window:
        distance = build_iota(shape, params.axes) - build_iota(shape, (window.query_axis,))
        masks.append(distance <= window.right)
        if window.left is not None:
            masks.append(distance >= -window.left)
    return combine_masks(*masks)


def find_additive_rows(mask: Array | None, rank: int, axes: tuple[int, ...]) -> Array | None:
    """Marks the rows where a floating-point mask is negative, and returns None for other masks.

    Such a mask was meant to be added to the logits, and "nonzero keeps" would invert it.
    """
    if mask is None or not jnp.issubdtype(mask.dtype, jnp.floating):
        return None
    return (jax.lax.broadcast_to_rank(mask, rank) < 0).any(axes, keepdims=True)

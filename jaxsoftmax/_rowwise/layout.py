"""Coalesces any array with one or two groups of adjacent reduced axes into five dimensions."""

import math
from typing import NamedTuple


class CanonicalDims[T](NamedTuple):
    """Innermost first. A row spans the two reduce dimensions."""

    batch_inner: T
    reduce_inner: T
    batch_middle: T
    reduce_outer: T
    batch_outer: T


def group_axes(shape: tuple[int, ...], axes: tuple[int, ...]) -> CanonicalDims[list[int]] | None:
    """Returns the axes of each dimension, innermost first, or None if five are too few."""
    groups: list[list[int]] = [[] for _ in CanonicalDims._fields]
    dim = 0
    for axis in reversed(range(len(shape))):
        if shape[axis] != 1:
            dim += dim % 2 != (axis in axes)
            if dim == len(groups):
                return None
            groups[dim].append(axis)
    return CanonicalDims(*groups)


def has_contiguous_rows(sizes: CanonicalDims[int]) -> bool:
    return sizes.batch_inner == sizes.reduce_outer == 1


def get_canonical_sizes(
    shape: tuple[int, ...], axes: tuple[int, ...], operand_shape: tuple[int, ...] | None = None
) -> CanonicalDims[int]:
    """Of the logits, or of an operand that broadcasts against them."""
    groups = group_axes(shape, axes)
    assert groups
    sizes = operand_shape or shape
    return CanonicalDims(*(math.prod(sizes[axis] for axis in group) for group in groups))

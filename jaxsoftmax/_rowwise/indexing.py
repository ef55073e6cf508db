"""Mixed-radix indices, by which the kernels find a row and a column in each broadcast operand."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from jaxsoftmax._core.integer_math import KB
from jaxsoftmax._rowwise.layout import group_axes
from jaxsoftmax._rowwise.params import Operands, RowParams

_ROW_GROUP_BYTES = 256 * KB  # Adjacent rows stay adjacent in the schedule up to this size.


class IndexDim(NamedTuple):
    """One dimension of a mixed-radix row or column index."""

    size: int
    strides: tuple[int, ...]  # In each operand, then in the row index, then in the query index.

    def scale_strides(self, factor: int) -> tuple[int, ...]:
        return tuple(factor * stride for stride in self.strides)

    def split(self, inner_size: int) -> tuple[Self, Self]:
        outer = type(self)(self.size // inner_size, self.scale_strides(inner_size))
        return type(self)(inner_size, self.strides), outer


def schedule_rows(logits: Any, operands: Operands, query_axis: int | None) -> list[IndexDim]:
    """Returns the order in which to process contiguous rows, with strides in rows.

    A mask that all heads share, or a bias that the whole batch shares, can exceed the L2 cache.
    Rows that read the same part of it are scheduled together, so that the part is loaded once.
    """

    def count_operand_bytes(dim: IndexDim) -> int:
        """Of the operands that do not broadcast along `dim`."""
        pairs = zip(operands, dim.strides, strict=False)
        arrays = [array for array, stride in pairs if array is not None and stride]
        return sum(array.size * array.dtype.itemsize for array in arrays)

    shapes = [None if each is None else each.shape[:-1] for each in (*operands, logits)]
    outer = _build_index_dims(logits.shape, range(logits.ndim - 1)[::-1], shapes, query_axis)
    row_group, row_budget = [], _ROW_GROUP_BYTES // (logits.shape[-1] * logits.dtype.itemsize)
    while outer and outer[0].size <= row_budget:
        row_budget //= outer[0].size
        row_group.append(outer.pop(0))
    if outer:
        divisor = next((n for n in range(row_budget, 0, -1) if outer[0].size % n == 0), 1)
        inner, outer[0] = outer[0].split(divisor)
        row_group.append(inner)
    return _coalesce(row_group + sorted(outer, key=count_operand_bytes))


def build_layout_index_dims(
    params: RowParams, operands: Operands, shape: tuple[int, ...]
) -> tuple[list[IndexDim], list[IndexDim]]:
    """Returns the dimensions of the row index and of the column index, with strides in elements.

    A column index has two, unless an operand broadcasts along part of a reduce dimension.
    """
    groups = group_axes(shape, params.axes)
    assert groups
    shapes = [None if each is None else each.shape for each in operands]
    shapes.append(params.get_reduced_shape(shape))
    row_axes = groups.batch_inner + groups.batch_middle + groups.batch_outer
    rows, inner, outer = (
        _build_index_dims(shape, axes, shapes, params.query_axis)
        for axes in (row_axes, groups.reduce_inner, groups.reduce_outer)
    )
    unit = [IndexDim(1, (0,) * (len(shapes) + 1))]
    return rows, (inner or unit) + (outer or unit)


def _build_index_dims(
    shape: tuple[int, ...], axes: Iterable[int], array_shapes: list[Any], query_axis: int | None
) -> list[IndexDim]:
    """Counts along `axes`, fastest first, with a stride for each of `array_shapes`."""

    def get_strides(axis: int) -> Iterable[int]:
        for each in array_shapes:
            yield 0 if each is None or each[axis] == 1 else math.prod(each[axis + 1 :])
        yield axis == query_axis

    return _coalesce([IndexDim(shape[axis], tuple(get_strides(axis))) for axis in axes])


def _coalesce(dims: list[IndexDim]) -> list[IndexDim]:
    """Keeps the order with the fewest dimensions, as each costs every thread a division."""
    merged: list[IndexDim] = []
    for dim in dims:
        if merged and merged[-1].scale_strides(merged[-1].size) == dim.strides:
            merged[-1] = merged[-1]._replace(size=merged[-1].size * dim.size)
        elif dim.size > 1:
            merged.append(dim)
    return merged

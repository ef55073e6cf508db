"""The static parameters and the broadcast operands of a call on rows of logits."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array

from jaxsoftmax._core.arrays import get_accumulator_dtype
from jaxsoftmax._core.definition import Implementation
from jaxsoftmax._rowwise import cpu_tuning


class Operands(NamedTuple):
    """The arrays that broadcast against the logits. Each has their rank."""

    mask: Array | None = None  # Boolean.
    lengths: Array | None = None
    scale: Array | None = None
    bias: Array | None = None
    sink: Array | None = None


class AttentionWindow(NamedTuple):
    """Query `q` keeps the keys from `q - left` to `q + right`. None is unbounded."""

    query_axis: int
    left: int | None
    right: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowParams:
    """A row is the logits along `axes`, and a column is an index into the flattened row."""

    op: str
    axes: tuple[int, ...]  # Sorted and not negative.
    logit_dtype: np.dtype
    softcap: float | None
    min_logit: float | None
    window: AttentionWindow | None
    implementation: Implementation
    # Whether pure JAX tries a cheaper formula first, and branches on its result.
    is_speculative: bool = False

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def accumulator_dtype(self) -> np.dtype:
        return get_accumulator_dtype(self.logit_dtype)

    @property
    def query_axis(self) -> int | None:
        return self.window.query_axis if self.window else None

    def get_reduced_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))

    def count_rows(self, shape: tuple[int, ...]) -> int:
        return math.prod(self.get_reduced_shape(shape))

    def count_columns(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[axis] for axis in self.axes)

    def skips_second_sum(self, shape: tuple[int, ...]) -> bool:
        """Returns whether only a dominated row makes `compute_sum_exp_minus_one` sum twice."""
        min_count = cpu_tuning.MIN_UNDOMINATED_COLUMN_COUNT
        return self.is_speculative and self.count_columns(shape) >= min_count

    def insert_batch_axis(self, index: int, axis_name: Any) -> Self:
        window = self.window
        if window and window.query_axis >= index:
            window = window._replace(query_axis=window.query_axis + 1)
        return self.replace(axes=shift_axes(self.axes, index), window=window)


def shift_axes(axes: tuple[int, ...], inserted_index: int) -> tuple[int, ...]:
    return tuple(axis + (axis >= inserted_index) for axis in axes)

"""The static parameters of softmax and log_softmax."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Literal, Self

import numpy as np
from jax import Array

from jaxsoftmax._rowwise.collectives import RowShards, all_reduce_sum
from jaxsoftmax._rowwise.params import RowParams, shift_axes

type FullyMasked = Literal["zeros", "uniform"]

# The backward pass gives these gradients for each element, and the others for each row.
ELEMENTWISE_GRADIENTS = ("logits", "bias")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoftmaxParams(RowParams):
    result_dtype: np.dtype
    fully_masked: FullyMasked
    shards: RowShards
    padding_column_count: int = 0  # That XLA appended to a row over all its shards.
    # For the backward pass:
    saves_logits: bool = True  # In place of the result.
    differentiated_inputs: tuple[str, ...] = ()  # "logits", and names of `Operands`.

    @property
    def is_log(self) -> bool:
        return self.op == "log_softmax"

    @property
    def masked_result(self) -> float:
        return -math.inf if self.is_log else 0.0

    def count_global_columns(self, shape: tuple[int, ...]) -> int:
        return self.count_columns(shape) * self.shards.size - self.padding_column_count

    def get_gradient_dtype(self, name: str) -> np.dtype:
        return self.logit_dtype if name in ELEMENTWISE_GRADIENTS else self.accumulator_dtype

    def sum_rows(self, array: Array) -> Array:
        return all_reduce_sum(self.shards, array.sum(self.axes, keepdims=True))

    def insert_batch_axis(self, index: int, axis_name: Hashable) -> Self:
        names, axes, size = self.shards
        axes = shift_axes(axes, index) + (index,) * (axis_name in names)
        shards = RowShards(tuple(name for name in names if name != axis_name), axes, size)
        return super().insert_batch_axis(index, axis_name).replace(shards=shards)

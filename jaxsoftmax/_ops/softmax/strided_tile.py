"""The five-dimensional tile that a block of a strided kernel holds in shared memory."""

import math
from typing import NamedTuple

from jaxsoftmax._core.extension import get_extension
from jaxsoftmax._core.integer_math import ceil_div, clamp_floor_power_of_two, round_up
from jaxsoftmax._rowwise.launch_config import (
    LaunchConfig,
    ReductionScope,
    RowProblem,
    get_constants,
)
from jaxsoftmax._rowwise.layout import CanonicalDims

_BANK_ROW_BYTES = 128
_MAX_ALL_TO_ALL_STATES = 256


class StridedTile(NamedTuple):
    problem: RowProblem
    sizes: CanonicalDims[int]  # Of the array.
    extents: CanonicalDims[int]  # Of the tile.
    overlap: int = 0  # Elements in common with the next tile along batch_inner.

    @property
    def batch_tile_count(self) -> int:
        """The tiles along the batch dimensions. Each holds different rows."""
        sizes, extents = self.sizes, self.extents
        inner = ceil_div(sizes.batch_inner - self.overlap, extents.batch_inner - self.overlap)
        middle = ceil_div(sizes.batch_middle, extents.batch_middle)
        return inner * middle * ceil_div(sizes.batch_outer, extents.batch_outer)

    @property
    def tiles_per_row(self) -> int:
        return math.prod(map(ceil_div, self.sizes[1::2], self.extents[1::2]))

    @property
    def row_count(self) -> int:
        return math.prod(self.extents[::2])

    @property
    def agent_count(self) -> int:
        """An agent is the threads that reduce one row, or adjacent rows in the basic kernel."""
        inner = ceil_div(self.extents.batch_inner, get_rows_per_agent(self.problem))
        return inner * self.extents.batch_middle * self.extents.batch_outer

    @property
    def fragments_per_agent(self) -> int:
        width = self.problem.vector_width if self.problem.has_options else 1
        return self.extents.reduce_outer * ceil_div(self.extents.reduce_inner, width)

    @property
    def reduced_row_count(self) -> int:
        """The partial states that a block contributes to a cluster or grid reduction."""
        return round_up(
            self.agent_count * get_rows_per_agent(self.problem), get_constants().states_per_message
        )

    @property
    def data_bytes(self) -> int:
        return math.prod(self.extents) * self.problem.element_sizes.tile_bytes

    def fits(self, config: LaunchConfig, budget_bytes: int) -> bool:
        shared_bytes = get_extension().get_strided_shared_bytes(
            config.encode(), self.encode(config), self.sizes[::-1], self.problem.element_sizes
        )
        return shared_bytes is not None and shared_bytes <= budget_bytes

    def encode(
        self,
        config: LaunchConfig,
        masks_differ_by_row: bool = False,
        bias_dims: int = 0,
        mask_dims: int = 0,
    ) -> tuple[int, ...]:
        """Returns the `strided_tile` attribute, which cuda/softmax/strided/decode.h reads."""
        strides, contiguous_dim = self._get_shared_layout()
        return (
            *self.extents,
            *strides,
            contiguous_dim,
            int(self._is_interleaved(config)),
            self.overlap,
            self._count_rows_merged_per_block(config),
            int(masks_differ_by_row),
            bias_dims,
            mask_dims,
        )

    def can_stage(self, has_dims: CanonicalDims[bool]) -> bool:
        """Whether an operand with only those dimensions has the logits' spans and alignment."""
        shared_strides, contiguous_dim = self._get_shared_layout()
        stride = 1
        for dim, has_dim in enumerate(has_dims):
            is_aligned = (stride * has_dim - shared_strides[dim]) % self.problem.vector_width == 0
            if (dim <= contiguous_dim and not has_dim) or (
                self.extents[dim] > 1 and not is_aligned
            ):
                return False
            stride *= self.sizes[dim] if has_dim else 1
        return True

    def _count_rows_merged_per_block(self, config: LaunchConfig) -> int:
        """In a cluster with few states, every block merges all rows.

        Otherwise the blocks reduce-scatter the states, and then all-gather them.
        """
        state_count = self.reduced_row_count * config.split_count
        if config.scope == ReductionScope.CLUSTER and state_count <= _MAX_ALL_TO_ALL_STATES:
            return self.reduced_row_count
        return round_up(
            ceil_div(self.reduced_row_count, config.split_count), get_constants().states_per_message
        )

    def _get_shared_layout(self) -> tuple[list[int], int]:
        """Returns the shared-memory strides, and the outermost dimension of a contiguous span."""
        sizes, extents, width = self.sizes, self.extents, self.problem.vector_width
        strides = [math.prod(sizes[:dim]) for dim in range(len(sizes))]
        padding = self._get_bank_padding()
        contiguous_dim = (
            1 if padding else next((dim for dim in range(4) if extents[dim] < sizes[dim]), 4)
        )
        span_unit = (
            math.gcd(extents[contiguous_dim], sizes[contiguous_dim]) * strides[contiguous_dim]
        )
        # A span that starts or ends inside a vector is loaded with that whole vector.
        gap = width - 1 if span_unit % width else 0

        length = extents[contiguous_dim] * strides[contiguous_dim]
        for dim in range(contiguous_dim + 1, len(sizes)):
            min_stride = length + gap + (padding if dim == 2 else 0)
            strides[dim] = min_stride + (strides[dim] - min_stride) % width
            length += (extents[dim] - 1) * strides[dim]
        return strides, contiguous_dim

    def _get_bank_padding(self) -> int:
        """Avoids bank conflicts where a warp spans several [reduce_inner, batch_inner] slices."""
        sizes, extents, inner = self.sizes, self.extents, self.sizes.batch_inner
        if extents[:2] != sizes[:2] or extents.batch_middle == 1 or extents.batch_outer > 1:
            return 0
        if inner == 1 or inner * self.problem.widest_size >= _BANK_ROW_BYTES:
            return 0
        unit = max(
            self.problem.vector_width, 2 * clamp_floor_power_of_two(inner - 1, 1, _BANK_ROW_BYTES)
        )
        slice_size = inner * sizes.reduce_inner
        return unit if slice_size % (2 * unit) == 0 and slice_size >= 4 * unit else 0

    def _is_interleaved(self, config: LaunchConfig) -> bool:
        """Whether adjacent elements go to different fragments, and so to adjacent threads."""
        sizes, problem = self.sizes, self.problem
        if not problem.has_options:
            return sizes.batch_inner % get_rows_per_agent(problem) != 0
        has_vectors = sizes.batch_inner == 1 and sizes.reduce_inner % problem.vector_width == 0
        return (
            config.threads_per_row > 1
            and self.agent_count < get_constants().warp_size
            and not has_vectors
        )


def get_rows_per_agent(problem: RowProblem) -> int:
    return 1 if problem.has_options else get_constants().basic_agent_row_count


def get_fragment_utilization(problem: RowProblem, sizes: CanonicalDims[int]) -> float:
    """Returns the fraction of a fragment's elements that are in bounds."""
    if problem.has_options:
        return sizes.reduce_inner / round_up(sizes.reduce_inner, problem.vector_width)
    return sizes.batch_inner / round_up(sizes.batch_inner, get_rows_per_agent(problem))

"""The launch configuration of a row kernel, and the problem sizes that it is chosen from."""

import enum
from typing import Any, NamedTuple

from jaxsoftmax._core.device import RESERVED_SHARED_BYTES, Device
from jaxsoftmax._core.extension import get_extension
from jaxsoftmax._core.integer_math import KB, ceil_div, ceil_power_of_two, clamp_floor_power_of_two

BLOCK_THREAD_COUNT = 256
MIN_TILE_BYTES = 8 * KB  # Splitting a few rows into smaller tiles gains nothing.


def get_constants() -> Any:
    """Returns the sizes and limits that the kernels were compiled with."""
    return get_extension().constants


def encode_enum(enum_name: str, member: str) -> int:
    """Returns the value that a C++ enum gives to `member`."""
    return getattr(get_extension(), enum_name)[member].value


class ReductionScope(enum.StrEnum):
    """The threads that reduce one row."""

    WARP = enum.auto()  # 1 to 32 lanes of a warp.
    BLOCK = enum.auto()
    CLUSTER = enum.auto()
    GRID = enum.auto()  # Any number of blocks, which merge their states through global memory.


class LoadPath(enum.StrEnum):
    """How a kernel reads the logits."""

    CONTIGUOUS = enum.auto()  # A range of the flattened array, into shared memory.
    STRIDED = enum.auto()  # A five-dimensional tile, into shared memory.
    REGISTER = enum.auto()  # Single elements, into registers.
    STREAM = enum.auto()  # Vectors, through registers.


class LaunchConfig(NamedTuple):
    scope: ReductionScope
    thread_count: int  # In a block; a power of two, except in the strided kernels.
    tile_size: int  # The elements that a block holds in shared memory at a time.
    # Where a block processes several rows:
    threads_per_row: int = 32  # In one block; also a power of two.
    rows_per_block: int = 1
    adjacent_row_count: int = 1  # Rows that map to adjacent threads, in kernels without a tile.
    # Where a row spans several blocks or tiles:
    split_count: int = 1  # Blocks on each row.
    split_length: int = 0  # Of one block's part: in elements, or in vectors for the stream path.
    tiles_per_block: int = 1
    has_options: bool = False  # Selects the general kernel in place of the basic one.

    def encode(self) -> dict[str, int]:
        fields = self._asdict() | {"scope": encode_enum("ReductionScope", self.scope)}
        return {name: int(value) for name, value in fields.items()}


class RowProblem(NamedTuple):
    row_count: int
    column_count: int
    # In bytes for each element:
    input_sizes: tuple[int, ...]  # Of the logits or the saved result, and of any cotangent.
    output_size: int
    has_options: bool = False
    extra_size: int = 0  # Further shared memory: for operands, saved logits or a bias gradient.

    @property
    def widest_size(self) -> int:
        return max(*self.input_sizes, self.output_size)

    @property
    def vector_width(self) -> int:
        return get_constants().vector_bytes // self.widest_size

    @property
    def row_read_bytes(self) -> int:
        return self.column_count * (sum(self.input_sizes) + self.extra_size)

    @property
    def element_sizes(self) -> Any:
        input_size, cotangent_size = (*self.input_sizes, 0)[:2]
        sizes = input_size, cotangent_size, self.output_size, self.extra_size
        return get_extension().ElementSizes(*sizes)


def get_shared_memory_budget(
    device: Device, blocks_per_sm: int, static_bytes: int | None = None
) -> int:
    """Returns the dynamic shared memory that each of `blocks_per_sm` resident blocks can have.

    `static_bytes` defaults to the static shared memory of the row kernels.
    """
    if static_bytes is None:
        static_bytes = get_constants().static_shared_bytes
    overhead_bytes = RESERVED_SHARED_BYTES + static_bytes
    return device.shared_memory_bytes // blocks_per_sm - overhead_bytes


def choose_cluster_size(
    row_count: int, row_bytes: int, max_block_bytes: int, device: Device, blocks_per_sm: int = 4
) -> int:
    """Uses enough blocks to hold a row, and more if that is needed to occupy all SMs."""
    size_to_fit = ceil_power_of_two(ceil_div(row_bytes, max_block_bytes))
    size_to_occupy = min(blocks_per_sm * device.sm_count // row_count, row_bytes // MIN_TILE_BYTES)
    return clamp_floor_power_of_two(max(size_to_fit, size_to_occupy), 1, device.max_cluster_size)

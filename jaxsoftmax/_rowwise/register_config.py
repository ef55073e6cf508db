"""Configures the register kernels, which use no shared-memory tile and so start sooner.

The constants come from sweeps on an H100. They affect only the speed.
"""

import math

from jaxsoftmax._core.device import Device
from jaxsoftmax._core.integer_math import ceil_div, ceil_power_of_two, clamp_floor_power_of_two
from jaxsoftmax._rowwise.launch_config import (
    LaunchConfig,
    ReductionScope,
    RowProblem,
    get_constants,
)
from jaxsoftmax._rowwise.layout import CanonicalDims, has_contiguous_rows

_MIN_THREAD_COUNT = 128
_MAX_FRAGMENTS_PER_THREAD = 4  # Where the row could use more threads.
_MIN_COALESCED_ELEMENTS = 16  # Adjacent elements that a warp should read together.

# The elements per block and per SM up to which these kernels are the fastest, by whether the rows
# are contiguous and whether there are options.
_MAX_ELEMENT_COUNTS = {
    (True, False): (2**12, 4000),
    (True, True): (2**11, 4000),
    (False, False): (2**14, 20_000),
    (False, True): (2**13, 9000),
}
_MAX_SECTORS_PER_SM = 2400


def is_faster(problem: RowProblem, sizes: CanonicalDims[int], device: Device) -> bool:
    block_limit, sm_limit = _MAX_ELEMENT_COUNTS[has_contiguous_rows(sizes), problem.has_options]
    adjacent_count = _count_adjacent_rows(problem, sizes, device)
    sm_elements, sector_bytes = math.prod(sizes) / device.sm_count, get_constants().sector_bytes
    span_bytes = min(max(sizes.batch_inner, adjacent_count) * problem.widest_size, sector_bytes)
    return (
        problem.column_count * adjacent_count <= block_limit
        and sm_elements * ceil_div(problem.widest_size, 4) <= sm_limit
        and sm_elements * span_bytes / (sector_bytes * adjacent_count) <= _MAX_SECTORS_PER_SM
    )


def choose_config(problem: RowProblem, sizes: CanonicalDims[int], device: Device) -> LaunchConfig:
    max_threads, width = get_constants().max_thread_count, get_constants().fragment_width
    adjacent_count = _count_adjacent_rows(problem, sizes, device)
    # With every SM occupied, more fragments per thread amortize the reduction.
    wave_count = ceil_div(math.prod(sizes), device.sm_count * max_threads * width)
    fragment_count = ceil_div(problem.column_count, width)
    target_threads = max(
        ceil_div(fragment_count, 1 if wave_count == 1 else _MAX_FRAGMENTS_PER_THREAD),
        min(fragment_count, _MIN_COALESCED_ELEMENTS // adjacent_count),
    )
    threads_per_row = min(ceil_power_of_two(target_threads), max_threads // adjacent_count)
    thread_count = max(threads_per_row * adjacent_count, _MIN_THREAD_COUNT)
    return LaunchConfig(
        ReductionScope.BLOCK,
        thread_count,
        tile_size=0,
        threads_per_row=threads_per_row,
        rows_per_block=thread_count // threads_per_row,
        adjacent_row_count=adjacent_count,
        has_options=problem.has_options,
    )


def _count_adjacent_rows(problem: RowProblem, sizes: CanonicalDims[int], device: Device) -> int:
    """Adjacent rows share their sectors, but too many in one block would leave SMs idle."""
    maximum = min(ceil_power_of_two(sizes.batch_inner), get_constants().warp_size)
    return clamp_floor_power_of_two(problem.row_count // device.sm_count, 1, maximum)

"""Configures the kernels for contiguous rows, as a pure function of the problem and the device.

The constants come from sweeps on an H100. They affect only the speed.
"""

import bisect

from jaxsoftmax._core.device import Device
from jaxsoftmax._core.extension import get_extension
from jaxsoftmax._core.integer_math import KB, ceil_div, clamp_floor_power_of_two, round_up
from jaxsoftmax._rowwise.launch_config import (
    BLOCK_THREAD_COUNT,
    MIN_TILE_BYTES,
    LaunchConfig,
    ReductionScope,
    RowProblem,
    choose_cluster_size,
    get_constants,
    get_shared_memory_budget,
)

_MAX_WARP_ROW_BYTES = 4 * KB
_BASIC_WARP_THREAD_COUNT = 128
_GENERAL_WARP_THREAD_COUNT = 64
_WARP_TILE_BYTES = 10 * KB
_MAX_BLOCK_TILE_BYTES = 48 * KB  # Beyond this, a cluster of smaller blocks is faster.
_MIN_BYTES_PER_THREAD = 40
_MIN_GENERAL_VECTORS_PER_THREAD = 6  # The general kernel has more setup for each thread.
# Use a grid reduction when the bytes per cluster block exceed base + sm_utilization * slope.
_GRID_BASE_BYTES = 16 * KB
_GRID_SLOPE_BYTES = 44 * KB


def choose_config(problem: RowProblem, device: Device) -> LaunchConfig:
    match scope := choose_scope(problem, device):
        case ReductionScope.WARP if problem.has_options:
            return _configure_general_warp(problem)
        case ReductionScope.WARP:
            return _configure_basic_warp(problem, device)
        case ReductionScope.BLOCK:
            # A whole row on chip avoids a second read. Otherwise two blocks overlap their loads.
            fits = problem.column_count <= _get_max_tile_size(problem, device, blocks_per_sm=1)
            split_count, blocks_per_sm = 1, 1 if fits else 2
        case ReductionScope.CLUSTER:
            split_count, blocks_per_sm = max(2, _choose_cluster_size(problem, device)), 2
        case ReductionScope.GRID:
            # All blocks must be resident, which the launch bounds guarantee up to this count.
            maximum = get_constants().max_thread_count // BLOCK_THREAD_COUNT
            sm_bytes = problem.row_count * problem.row_read_bytes // device.sm_count
            blocks_per_sm = clamp_floor_power_of_two(sm_bytes // (4 * MIN_TILE_BYTES), 1, maximum)
            split_count = blocks_per_sm * device.sm_count // problem.row_count
    return _configure_splits(scope, problem, device, split_count, blocks_per_sm)


def choose_scope(problem: RowProblem, device: Device) -> ReductionScope:
    if problem.column_count * problem.widest_size <= _MAX_WARP_ROW_BYTES:
        return ReductionScope.WARP
    sm_utilization = problem.row_count * device.max_cluster_size / device.sm_count
    block_bytes = problem.row_read_bytes / device.max_cluster_size
    if sm_utilization <= 1 and block_bytes > _GRID_BASE_BYTES + sm_utilization * _GRID_SLOPE_BYTES:
        return ReductionScope.GRID
    is_clustered = _choose_cluster_size(problem, device) > 1
    return ReductionScope.CLUSTER if is_clustered else ReductionScope.BLOCK


def get_shared_bytes(problem: RowProblem, config: LaunchConfig) -> int:
    return get_extension().get_contiguous_shared_bytes(
        config.encode(), problem.column_count, problem.element_sizes
    )


def _configure_basic_warp(problem: RowProblem, device: Device) -> LaunchConfig:
    vector_count, tail = divmod(problem.column_count, problem.vector_width)
    warp_size = get_constants().warp_size
    if not tail:
        lane_count = clamp_floor_power_of_two(vector_count // 2, 1, warp_size)
    else:
        # The unaligned head and tail occupy two lanes while the others idle, so these rows get
        # fewer lanes. Exactly two would cause shared-memory bank conflicts.
        lane_count = (
            1 if vector_count <= 10 else clamp_floor_power_of_two(vector_count // 5, 4, warp_size)
        )
    rows_per_pass = _BASIC_WARP_THREAD_COUNT // lane_count
    passes_per_tile = _WARP_TILE_BYTES // (rows_per_pass * problem.row_read_bytes)
    passes_at_full_occupancy = problem.row_count // (16 * device.sm_count * rows_per_pass)
    rows_per_block = rows_per_pass * max(1, min(passes_per_tile, passes_at_full_occupancy))
    return _build_warp_config(problem, _BASIC_WARP_THREAD_COUNT, lane_count, rows_per_block)


def _configure_general_warp(problem: RowProblem) -> LaunchConfig:
    vector_count = problem.column_count // problem.vector_width
    # With fewer lanes, a row's loads would each cover less than a cache line.
    element_bytes = sum(problem.input_sizes) + problem.extra_size + 1 / problem.vector_width
    min_lanes = min(vector_count // 3, int(2 * element_bytes))
    target_lanes = max(vector_count // _MIN_GENERAL_VECTORS_PER_THREAD, min_lanes)
    lane_count = clamp_floor_power_of_two(target_lanes, 1, get_constants().warp_size)
    thread_count = _GENERAL_WARP_THREAD_COUNT
    return _build_warp_config(problem, thread_count, lane_count, thread_count // lane_count)


def _build_warp_config(
    problem: RowProblem, thread_count: int, lane_count: int, rows_per_block: int
) -> LaunchConfig:
    tile_size = round_up(rows_per_block * problem.column_count, get_constants().tile_alignment)
    return LaunchConfig(
        ReductionScope.WARP,
        thread_count,
        tile_size,
        lane_count,
        rows_per_block,
        has_options=problem.has_options,
    )


def _choose_cluster_size(problem: RowProblem, device: Device) -> int:
    return choose_cluster_size(
        problem.row_count, problem.row_read_bytes, _MAX_BLOCK_TILE_BYTES, device
    )


def _configure_splits(
    scope: ReductionScope, problem: RowProblem, device: Device, split_count: int, blocks_per_sm: int
) -> LaunchConfig:
    constants = get_constants()
    split_length = round_up(ceil_div(problem.column_count, split_count), constants.tile_alignment)
    tile_size = min(split_length, _get_max_tile_size(problem, device, blocks_per_sm))
    # With at most one block on each SM, only more threads can hide the latency.
    min_threads = BLOCK_THREAD_COUNT if problem.row_count * split_count <= device.sm_count else 64
    general_bytes = _MIN_GENERAL_VECTORS_PER_THREAD * constants.vector_bytes
    bytes_per_thread = general_bytes if problem.has_options else _MIN_BYTES_PER_THREAD
    target_threads = tile_size * problem.widest_size // bytes_per_thread
    return LaunchConfig(
        scope,
        clamp_floor_power_of_two(target_threads, min_threads, BLOCK_THREAD_COUNT),
        tile_size,
        split_count=split_count,
        split_length=split_length,
        tiles_per_block=ceil_div(split_length, tile_size),
        has_options=problem.has_options,
    )


def _get_max_tile_size(problem: RowProblem, device: Device, blocks_per_sm: int) -> int:
    def get_bytes(tile_size: int) -> int:
        config = LaunchConfig(ReductionScope.BLOCK, BLOCK_THREAD_COUNT, tile_size)
        return get_shared_bytes(problem, config._replace(has_options=problem.has_options))

    alignment = get_constants().tile_alignment
    sizes = range(alignment, device.shared_memory_bytes, alignment)
    index = bisect.bisect(sizes, get_shared_memory_budget(device, blocks_per_sm), key=get_bytes)
    return sizes[max(index - 1, 0)]

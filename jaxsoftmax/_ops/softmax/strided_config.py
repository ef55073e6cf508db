"""Configures the strided kernels, as a pure function of the problem and the device.

A tile takes enough adjacent rows for long contiguous spans in memory, and as many of their columns
as fit. The constants come from sweeps on an H100. They affect only the speed.
"""

import math

from jaxsoftmax._core.device import Device
from jaxsoftmax._core.integer_math import KB, ceil_div, clamp_floor_power_of_two, round_up
from jaxsoftmax._ops.softmax.strided_tile import (
    StridedTile,
    get_fragment_utilization,
    get_rows_per_agent,
)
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
from jaxsoftmax._rowwise.layout import CanonicalDims

_TARGET_TILE_BYTES = 32 * KB  # For short rows.
_MAX_BLOCK_TILE_BYTES = 52 * KB  # Beyond this, a cluster of smaller blocks is faster.
_CACHE_LINE_BYTES = 128
_MIN_BYTES_PER_THREAD = 128
_MIN_CLUSTER_BYTES_PER_THREAD = 256  # Unless threads gather single elements.
_GRID_BLOCKS_PER_SM = 3


def choose_config(
    problem: RowProblem, sizes: CanonicalDims[int], device: Device
) -> tuple[LaunchConfig, StridedTile]:
    problem = problem._replace(
        has_options=problem.has_options or not _suits_basic_kernel(problem, sizes)
    )
    group = _choose_row_group(problem, sizes, device)
    scope = choose_scope(group, device)
    if scope == ReductionScope.BLOCK:
        group = _enlarge_row_group(group, device)
    # On a small GPU, even the smallest tile may allow fewer resident blocks.
    for blocks_per_sm in range(_GRID_BLOCKS_PER_SM if scope == ReductionScope.GRID else 2, 0, -1):
        budget_bytes = get_shared_memory_budget(device, blocks_per_sm)
        split_count = _choose_split_count(group, scope, device, blocks_per_sm)
        config, tile = _split_to_fit(group, scope, split_count, budget_bytes)
        if tile.fits(config, budget_bytes):
            break
    return config, tile


def choose_scope(group: StridedTile, device: Device) -> ReductionScope:
    """`group` is a tile that holds whole rows."""
    clusters_leave_sms_idle = (
        2 * group.batch_tile_count * device.max_cluster_size <= device.sm_count
        and group.data_bytes > device.max_cluster_size * _TARGET_TILE_BYTES
    )
    reads_twice = not _fits_on_chip(group, device)
    if clusters_leave_sms_idle or (reads_twice and group.batch_tile_count <= device.sm_count):
        return ReductionScope.GRID
    is_clustered = _choose_cluster_size(group, device) > 1
    return ReductionScope.CLUSTER if is_clustered else ReductionScope.BLOCK


def _suits_basic_kernel(problem: RowProblem, sizes: CanonicalDims[int]) -> bool:
    general_utilization = get_fragment_utilization(problem._replace(has_options=True), sizes)
    return (
        problem.element_sizes.has_basic_strided_kernel
        and sizes.reduce_outer == 1
        and get_fragment_utilization(problem, sizes) >= 0.8 * general_utilization
    )


def _choose_row_group(
    problem: RowProblem, sizes: CanonicalDims[int], device: Device
) -> StridedTile:
    """Longer rows get shorter spans so that they fit on chip, unless they cannot fit at all."""

    def build_group(span_bytes: int) -> StridedTile:
        row_count = span_bytes // min(problem.input_sizes)
        if sizes.batch_inner < row_count:
            slice_size = sizes.reduce_inner * sizes.batch_inner
            row_count = sizes.batch_inner * (
                1 if sizes.reduce_outer == 1 else ceil_div(row_count, slice_size)
            )
        # Each agent needs a thread, and `_build_row_group` may take 1.5 times the rows.
        max_row_count = BLOCK_THREAD_COUNT // 2 * get_rows_per_agent(problem)
        return _build_row_group(problem, sizes, min(row_count, max_row_count))

    if build_group(_CACHE_LINE_BYTES).overlap:
        # On shorter spans the overlap would cost as much as a second read.
        group = build_group(2 * _CACHE_LINE_BYTES)
        return group if _fits_on_chip(group, device) else build_group(8 * _CACHE_LINE_BYTES)
    # With two reduce dimensions, longer spans amortize the fragment table over more rows.
    span_bytes = _CACHE_LINE_BYTES * (4 if sizes.reduce_outer > 1 else 1)
    if (
        group := build_group(span_bytes)
    ).data_bytes <= device.max_cluster_size * _MAX_BLOCK_TILE_BYTES:
        return group
    while span_bytes > get_constants().sector_bytes:
        span_bytes //= 2
        if _fits_on_chip(group := build_group(span_bytes), device):
            return group
    return build_group(2 * _CACHE_LINE_BYTES)


def _enlarge_row_group(group: StridedTile, device: Device) -> StridedTile:
    problem, tile_bytes = group.problem, min(_TARGET_TILE_BYTES, device.shared_memory_bytes // 4)
    rows_per_tile = tile_bytes // (problem.column_count * problem.element_sizes.tile_bytes)
    rows_at_full_occupancy = problem.row_count // (4 * device.sm_count)
    row_count = clamp_floor_power_of_two(
        min(rows_per_tile, rows_at_full_occupancy), 1, _TARGET_TILE_BYTES
    )
    return (
        _build_row_group(problem, group.sizes, row_count) if row_count > group.row_count else group
    )


def _build_row_group(problem: RowProblem, sizes: CanonicalDims[int], row_count: int) -> StridedTile:
    """Returns a tile of about `row_count` whole rows, taken from the innermost dimension out."""
    inner = sizes.batch_inner
    if 2 * inner <= 3 * row_count:
        middle = min(max(row_count // inner, 1), sizes.batch_middle)
        outer = min(max(row_count // (inner * sizes.batch_middle), 1), sizes.batch_outer)
        return StridedTile(problem, sizes, sizes._replace(batch_middle=middle, batch_outer=outer))

    unit, overlap = get_constants().sector_bytes // problem.output_size, 0
    if inner % unit and row_count > 2 * unit:
        overlap = round_up(unit - math.gcd(inner, unit), problem.vector_width)
    else:
        # Tiles start on cache lines if the array's spans do.
        unit = math.gcd(row_count, max(math.gcd(inner, 64), unit))
    tile_count = ceil_div(inner - overlap, (row_count - overlap) // unit * unit)
    extent = round_up(ceil_div(inner - overlap, tile_count), unit) + overlap
    extents = sizes._replace(batch_inner=extent, batch_middle=1, batch_outer=1)
    return StridedTile(problem, sizes, extents, overlap)


def _fits_on_chip(group: StridedTile, device: Device) -> bool:
    """With two blocks on each SM, and a fifth of the shared memory left for padding and tables."""
    return group.data_bytes <= device.max_cluster_size * device.shared_memory_bytes * 0.4


def _choose_cluster_size(group: StridedTile, device: Device) -> int:
    return choose_cluster_size(
        group.batch_tile_count, group.data_bytes, _MAX_BLOCK_TILE_BYTES, device
    )


def _choose_split_count(
    group: StridedTile, scope: ReductionScope, device: Device, blocks_per_sm: int
) -> int:
    if scope == ReductionScope.GRID:
        maximum = blocks_per_sm * device.sm_count // group.batch_tile_count
        return min(maximum, ceil_div(group.data_bytes, MIN_TILE_BYTES))
    return max(2, _choose_cluster_size(group, device)) if scope == ReductionScope.CLUSTER else 1


def _split_to_fit(
    group: StridedTile, scope: ReductionScope, split_count: int, budget_bytes: int
) -> tuple[LaunchConfig, StridedTile]:
    """Returns the largest tile within `budget_bytes`, or else the smallest possible tile."""
    tiles_per_block = ceil_div(group.data_bytes, split_count * budget_bytes)
    while True:
        tile = _split_columns(group, split_count * tiles_per_block)
        config = _build_config(tile, scope, split_count)
        is_smallest = (
            tile.extents.reduce_outer == 1
            and tile.extents.reduce_inner <= group.problem.vector_width
        )
        if tile.fits(config, budget_bytes) or is_smallest:
            return config, tile
        tiles_per_block += 1 + tiles_per_block // 16


def _split_columns(group: StridedTile, tile_count: int) -> StridedTile:
    """Returns one of about `tile_count` equal tiles along the rows."""
    extents = group.extents
    if extents.reduce_outer >= tile_count:
        return group._replace(
            extents=extents._replace(reduce_outer=ceil_div(extents.reduce_outer, tile_count))
        )
    extent = ceil_div(extents.reduce_inner, ceil_div(tile_count, extents.reduce_outer))
    extent = min(round_up(extent, group.problem.vector_width), extents.reduce_inner)
    return group._replace(extents=extents._replace(reduce_inner=extent, reduce_outer=1))


def _build_config(tile: StridedTile, scope: ReductionScope, split_count: int) -> LaunchConfig:
    warp_size, has_options = get_constants().warp_size, tile.problem.has_options
    if scope == ReductionScope.CLUSTER and (not has_options or tile.sizes.batch_inner == 1):
        target_threads = max(tile.data_bytes // _MIN_CLUSTER_BYTES_PER_THREAD, 64)
        target_threads = min(round_up(target_threads, warp_size), BLOCK_THREAD_COUNT)
    else:
        target_threads = clamp_floor_power_of_two(
            tile.data_bytes // _MIN_BYTES_PER_THREAD, 64, BLOCK_THREAD_COUNT
        )
    # Use the fewest threads that give the same maximum of fragments per thread.
    fragments_per_thread = ceil_div(
        tile.fragments_per_agent, max(target_threads // tile.agent_count, 1)
    )
    threads_per_row = ceil_div(tile.fragments_per_agent, fragments_per_thread)
    round_count = (
        1 if tile.agent_count <= BLOCK_THREAD_COUNT else ceil_div(tile.agent_count, target_threads)
    )
    return LaunchConfig(
        scope,
        thread_count=round_up(ceil_div(tile.agent_count * threads_per_row, round_count), warp_size),
        tile_size=math.prod(tile.extents),
        threads_per_row=threads_per_row,
        rows_per_block=tile.row_count,
        split_count=split_count,
        tiles_per_block=ceil_div(tile.tiles_per_row, split_count),
        has_options=has_options,
    )

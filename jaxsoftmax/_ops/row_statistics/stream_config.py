"""Configures the streaming kernels, which read each element once and hold no row on chip.

The constants come from sweeps on an H100 and an H200. They affect only the speed.
"""

import math

from jaxsoftmax._core.device import Device
from jaxsoftmax._core.extension import get_extension
from jaxsoftmax._core.integer_math import ceil_div, clamp_floor_power_of_two, round_up
from jaxsoftmax._ops.row_statistics.params import MAX_UNROLLED_TERMS
from jaxsoftmax._rowwise.launch_config import LaunchConfig, ReductionScope, get_constants
from jaxsoftmax._rowwise.layout import CanonicalDims, has_contiguous_rows

_MAX_ADJACENT_ROWS = 64
_MAX_SINGLE_WAVE_ADJACENT_ROWS = 16
# Vectors per thread. More of them amortize the reduction, which only the forward pass has.
_MIN_VECTORS = 4
_MAX_FORWARD_VECTORS = 64
_MAX_BACKWARD_VECTORS = 4
_MAX_SINGLE_WAVE_VECTORS = 24
_TARGET_BLOCKS_PER_SM = 8  # With fewer, the last wave leaves SMs idle for too long.


def count_vectors(sizes: CanonicalDims[int], element_size: int) -> int:
    """Returns the vectors that cover one row."""
    is_contiguous = has_contiguous_rows(sizes)
    return sizes.reduce_outer * get_extension().count_stream_vectors(
        sizes.reduce_inner, element_size, is_contiguous
    )


def choose_config(
    sizes: CanonicalDims[int], element_size: int, is_backward: bool, device: Device
) -> LaunchConfig:
    constants = get_constants()
    row_count, vector_count = math.prod(sizes[::2]), count_vectors(sizes, element_size)
    thread_count, wave_size = (
        constants.stream_thread_count,
        constants.stream_blocks_per_sm * device.sm_count,
    )
    # Blocks with few vectors spend most of their time on setup and reduction, so those all run in
    # a single wave.
    single_wave_vectors = ceil_div(row_count * vector_count, wave_size * thread_count)
    is_single_wave = not is_backward and single_wave_vectors <= _MAX_SINGLE_WAVE_VECTORS
    if is_single_wave:
        vectors_per_thread = max(single_wave_vectors, _MIN_VECTORS // 2)
    else:
        total_threads = _TARGET_BLOCKS_PER_SM * device.sm_count * thread_count
        maximum = _MAX_BACKWARD_VECTORS if is_backward else _MAX_FORWARD_VECTORS
        vectors_per_thread = min(
            maximum, max(row_count * vector_count // total_threads, _MIN_VECTORS)
        )

    # Adjacent threads take adjacent rows where those are closer in memory than a row's vectors.
    is_short_span = sizes.reduce_inner * element_size <= 4 * constants.vector_bytes
    interleaves_rows = sizes.batch_inner > 1 or (sizes.reduce_outer > 1 and is_short_span)
    if interleaves_rows:
        max_adjacent = _MAX_SINGLE_WAVE_ADJACENT_ROWS if is_single_wave else _MAX_ADJACENT_ROWS
        adjacent_count = sizes.batch_inner if sizes.batch_inner > 1 else sizes.batch_middle
        min_threads, max_threads = (
            1,
            thread_count // clamp_floor_power_of_two(adjacent_count, 1, max_adjacent),
        )
    else:
        # Stores need longer contiguous spans than loads, which find the rest of a line in cache.
        divisor, limit = (2, 8) if is_backward else (8, 4)
        min_threads, max_threads = (
            clamp_floor_power_of_two(vector_count // divisor, 1, limit),
            thread_count,
        )
    threads_per_row = clamp_floor_power_of_two(
        vector_count // vectors_per_thread, min_threads, max_threads
    )
    # A row is not split while that leaves a thread under twice `vectors_per_thread`.
    split_count = max(vector_count // (threads_per_row * vectors_per_thread), 1)
    if is_single_wave:
        split_count = min(
            split_count, max(wave_size // ceil_div(row_count * threads_per_row, thread_count), 1)
        )
        if split_count > MAX_UNROLLED_TERMS >= split_count // 4:
            split_count = MAX_UNROLLED_TERMS
    split_length = round_up(ceil_div(vector_count, split_count), threads_per_row)
    return LaunchConfig(
        ReductionScope.BLOCK if split_length >= vector_count else ReductionScope.GRID,
        thread_count,
        tile_size=0,
        threads_per_row=threads_per_row,
        rows_per_block=thread_count // threads_per_row,
        adjacent_row_count=thread_count // threads_per_row if interleaves_rows else 1,
        split_count=ceil_div(vector_count, split_length),
        split_length=split_length,
    )

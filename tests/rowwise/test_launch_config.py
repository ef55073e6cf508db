"""Every launch configuration covers its array and fits its device."""

import math

import jax
import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import jaxsoftmax
from jaxsoftmax._core.device import Device
from jaxsoftmax._core.integer_math import ceil_div
from jaxsoftmax._ops.row_statistics import stream_config
from jaxsoftmax._ops.softmax import contiguous_config, strided_config
from jaxsoftmax._rowwise import register_config
from jaxsoftmax._rowwise.launch_config import (
    ReductionScope,
    RowProblem,
    get_constants,
    get_shared_memory_budget,
)
from jaxsoftmax._rowwise.layout import CanonicalDims

pytestmark = pytest.mark.usefixtures("extension")

KB = 1024
H100 = Device(132, 228 * KB, 16, 90)
A100 = Device(108, 164 * KB, 1, 80)
DEVICES = [H100, A100, Device(8, 100 * KB, 1, 86), Device(170, 100 * KB, 8, 120)]

ELEMENT_SIZES = [
    *(((size,), size) for size in (2, 4, 8)),
    *(((size, size), size) for size in (2, 4, 8)),
    *(((2,), 4), ((4,), 2), ((2, 2), 4), ((4, 4), 2), ((2, 4), 2), ((4, 2), 4)),
]
# (has_options, element size of the additional shared-memory array)
KERNELS = [(False, 0), (True, 0), (True, 2), (True, 8)]


def make_size_strategy(bits):
    return st.integers(0, bits).flatmap(lambda n: st.integers(2**n // 2 + 1, 2**n))


def get_launch_budget(config, batch_tile_count, device):
    """Checks the block count, and returns the shared memory that lets the launch be resident."""
    if config.scope != ReductionScope.GRID:
        assert config.split_count <= (
            device.max_cluster_size if config.scope == ReductionScope.CLUSTER else 1
        )
        return get_shared_memory_budget(device, 1)
    blocks_per_sm = ceil_div(batch_tile_count * config.split_count, device.sm_count)
    assert blocks_per_sm * config.thread_count <= 1024
    return get_shared_memory_budget(device, blocks_per_sm)


def get_matrix_shape(sizes):
    return math.prod(sizes[::2]), math.prod(sizes[1::2])


@settings(derandomize=True, database=None, max_examples=1500, deadline=None)
@given(
    make_size_strategy(24),
    make_size_strategy(32),
    st.sampled_from(ELEMENT_SIZES),
    st.sampled_from(DEVICES),
    st.sampled_from(KERNELS),
)
def test_contiguous_config_is_valid(row_count, column_count, sizes, device, kernel):
    problem = RowProblem(row_count, column_count, *sizes, *kernel)
    config = contiguous_config.choose_config(problem, device)
    assert config.thread_count in (32, 64, 128, 256, 512, 1024)
    assert config.tile_size > 0
    assert config.tile_size % 64 == config.split_length % 64 == 0

    if config.scope == ReductionScope.WARP:
        assert config.threads_per_row in (1, 2, 4, 8, 16, 32)
        assert 0 < config.rows_per_block * column_count <= config.tile_size
        assert (
            not config.has_options
            or config.rows_per_block * config.threads_per_row == config.thread_count
        )
    else:
        assert config.split_count * config.split_length >= column_count
        assert config.tiles_per_block * config.tile_size >= config.split_length
    budget_bytes = get_launch_budget(config, row_count, device)
    assert contiguous_config.get_shared_bytes(problem, config) <= budget_bytes


@pytest.mark.parametrize(
    ("row_count", "column_count", "device", "scope"),
    [
        (10**6, 8, H100, ReductionScope.WARP),
        (10**5, 1000, H100, ReductionScope.WARP),
        (10**4, 8192, H100, ReductionScope.BLOCK),
        (1000, 128256, H100, ReductionScope.CLUSTER),
        (16, 128256, H100, ReductionScope.CLUSTER),
        (1, 2**24, H100, ReductionScope.GRID),
        (1000, 128256, A100, ReductionScope.BLOCK),
        (16, 128256, A100, ReductionScope.GRID),
    ],
)
def test_reduction_scope(row_count, column_count, device, scope):
    assert (
        contiguous_config.choose_config(RowProblem(row_count, column_count, (4,), 4), device).scope
        == scope
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rows_per_block": 10**6}, "expected .*tile_size"),
        ({"thread_count": 2048}, "launch failed: .+"),
    ],
)
def test_invalid_launch_config_raises_and_is_recoverable(monkeypatch, overrides, message):
    x = np.zeros((7, 77), np.float32)
    monkeypatch.setattr(register_config, "is_faster", lambda *_: False)
    choose = contiguous_config.choose_config
    with monkeypatch.context() as patch, pytest.raises(jax.errors.JaxRuntimeError, match=message):
        patch.setattr(
            contiguous_config, "choose_config", lambda *args: choose(*args)._replace(**overrides)
        )
        jax.jit(lambda x: jaxsoftmax.softmax(x, implementation="cuda"))(x).block_until_ready()
    np.testing.assert_allclose(jaxsoftmax.softmax(x, implementation="cuda"), 1 / 77, rtol=1e-6)


SIZES = st.builds(
    CanonicalDims, *(st.just(1) | make_size_strategy(bits) for bits in (22, 22, 16, 12, 10))
)
STRIDED_OPTIONS = [None, "mask", "scale", "bias"]


@settings(derandomize=True, database=None, max_examples=1500, deadline=None)
@given(
    SIZES,
    st.sampled_from(ELEMENT_SIZES),
    st.sampled_from(DEVICES),
    st.sampled_from(STRIDED_OPTIONS),
)
@example(CanonicalDims(761, 1047, 16, 1, 1), ((2, 2), 2), Device(58, 100 * KB, 1, 89), "mask")
def test_strided_config_is_valid(sizes, element_sizes, device, options):
    assume(sizes.reduce_inner > 1 and math.prod(sizes) < 2**35)
    inputs, output = element_sizes
    has_options = options in ("scale", "bias")
    extra_size = {"mask": 1, "bias": output}.get(options, 0)
    problem = RowProblem(*get_matrix_shape(sizes), inputs, output, has_options, extra_size)
    config, tile = strided_config.choose_config(problem, sizes, device)

    *strides, contiguous_dim, _, overlap = tile.encode(config)[5:13]
    assert overlap < tile.extents.batch_inner
    span, width = 1, problem.vector_width
    for dim, (extent, tile_stride) in enumerate(zip(tile.extents, strides, strict=True)):
        stride = math.prod(sizes[:dim])
        assert 0 < extent <= sizes[dim]
        assert tile_stride >= span
        assert (tile_stride - stride) % width == 0
        assert dim > contiguous_dim or tile_stride == stride
        assert dim >= contiguous_dim or extent == sizes[dim]
        span += (extent - 1) * tile_stride
    assert span <= 2**16
    assert sum(extent > 1 for extent in tile.extents[contiguous_dim + 1 :]) <= 2
    tile_counts = list(map(ceil_div, sizes, tile.extents))
    assert config.split_count * config.tiles_per_block >= math.prod(tile_counts[1::2])

    assert config.thread_count in range(32, 1025, 32)
    assert config.has_options or tile.extents.reduce_outer == 1
    if (
        config.threads_per_row > 1
        or config.tiles_per_block > 1
        or config.scope != ReductionScope.BLOCK
    ):
        assert tile.reduced_row_count * config.threads_per_row <= config.thread_count * 4
        assert config.threads_per_row * config.rows_per_block <= config.thread_count * (
            1 if config.has_options else 4
        )
    assert tile.fits(config, get_launch_budget(config, tile.batch_tile_count, device))


@settings(derandomize=True, database=None, max_examples=500, deadline=None)
@given(SIZES, st.sampled_from([2, 4, 8]), st.booleans(), st.sampled_from(DEVICES))
def test_stream_config_covers_the_rows(sizes, element_size, is_backward, device):
    row_count, column_count = get_matrix_shape(sizes)
    assume(
        max(row_count, column_count) <= get_constants().max_stream_count
        and row_count * column_count < 2**36
    )
    config, width = (
        stream_config.choose_config(sizes, element_size, is_backward, device),
        16 // element_size,
    )

    alignment_offset = (
        width - math.gcd(sizes.reduce_inner, width)
        if sizes.batch_inner == sizes.reduce_outer == 1
        else 0
    )
    vector_count = sizes.reduce_outer * math.ceil((alignment_offset + sizes.reduce_inner) / width)
    assert vector_count <= config.split_count * config.split_length < 2**31
    assert config.threads_per_row * config.rows_per_block == config.thread_count == 256
    assert math.ceil(row_count / config.rows_per_block) * config.split_count < 2**31
    # More than 2048 sequential additions per thread would lose accuracy.
    assert config.split_length * width <= 2048 * config.threads_per_row


@settings(derandomize=True, database=None, max_examples=300, deadline=None)
@given(SIZES, st.sampled_from(DEVICES))
def test_register_config_divides_threads_into_rows(sizes, device):
    problem = RowProblem(*get_matrix_shape(sizes), (4,), 4)
    config = register_config.choose_config(problem, sizes, device)
    assert config.thread_count in (32, 64, 128, 256, 512, 1024)
    assert config.threads_per_row * config.rows_per_block == config.thread_count
    assert config.rows_per_block % config.adjacent_row_count == 0

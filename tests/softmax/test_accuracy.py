"""Results and gradients against the reference, over widths, dtypes, masks and axes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import reference
from tests.helpers.assertions import assert_gradient, assert_values
from tests.helpers.inputs import DTYPES, make_mask, make_normal
from tests.helpers.kernel_variants import KernelVariant
from tests.helpers.transformations import run_vjp


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(5, 1), (31, 8), (29, 9), (30, 197), (7, 1024), (5, 4099), (3, 50257), (2, 262144)]
)
def test_widths(softmax_variant, log, dtype, shape):
    softmax_variant.check_softmax(log, make_normal(shape, dtype, scale=3))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", [(300_001, 9), (20_011, 64), (4001, 333), (601, 9001)])
def test_more_blocks_than_can_be_resident(softmax_variant, log, dtype, shape):
    softmax_variant.check_softmax(log, make_normal(shape, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("first_width", range(1, 1101, 50))
def test_every_width_to_1100(dtype, first_width):
    check_three_rows(KernelVariant("cuda"), dtype, range(first_width, first_width + 50))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_alignment(softmax_variant, dtype):
    check_three_rows(softmax_variant, dtype, range(3, 1101, 37))


def check_three_rows(variant, dtype, widths):
    softmax = variant.jit_softmax(False)
    pairs = [(make_normal((3, n), dtype, seed=n), make_normal((3, n), dtype)) for n in widths]
    step = jax.jit(lambda pairs: [run_vjp(softmax, *pair) for pair in pairs])
    for (x, cotangent), (result, gradient) in zip(pairs, step(pairs), strict=True):
        assert_values(result, reference.softmax(x))
        assert_gradient(gradient, reference.compute_x_gradient(False, x, cotangent))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("column_count", [7, 3001])
def test_logit_range_of_60(softmax_variant, log, dtype, column_count):
    x = np.random.default_rng(0).uniform(-20, 40, (16, column_count)).astype(dtype)
    assert_values(softmax_variant.jit_softmax(log)(x), reference.get_softmax(log)(x), log)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("column_count", [2, 87, 5000])
def test_one_dominant_logit(softmax_variant, log, dtype, column_count):
    margins = np.linspace(1, 30, 30)[:, None]
    x = np.where(np.arange(column_count) == 0, margins, 0).astype(dtype)
    assert_values(softmax_variant.jit_softmax(log)(x), reference.get_softmax(log)(x), log)


@pytest.mark.parametrize(("input_dtype", "result_dtype"), list(itertools.permutations(DTYPES, 2)))
def test_result_dtype(softmax_variant, log, input_dtype, result_dtype):
    x = make_normal((19, 1001), input_dtype)
    softmax_variant.check_softmax(log, x, make_mask(x.shape), dtype=result_dtype)


@pytest.mark.parametrize(
    ("column_count", "dtype", "log"),
    [(13, "bfloat16", False), (256, "bfloat16", True), (5003, "float32", False)],
)
@pytest.mark.parametrize("pattern", ["bhqk", "b.qk", "b..k", ".h.k", "qk", "k", "bhq.", "b.q.", ""])
def test_broadcast_masks(softmax_variant, log, dtype, column_count, pattern):
    shape = (2, 3, 5, column_count)
    sizes = dict(zip("bhqk.", (*shape, 1), strict=True))
    where = np.asarray(make_mask([sizes[letter] for letter in pattern]))
    x = np.where(where, make_normal(shape), np.nan).astype(dtype)
    cotangent = np.where(where, make_normal(shape, seed=1), np.inf).astype(x.dtype)
    softmax_variant.check_softmax(log, x, where, cotangent=cotangent)


def test_mask_on_alternating_axes(softmax_variant, log):
    x = make_normal((2, 2, 2, 2, 2, 11))
    softmax_variant.check_softmax(log, x, make_mask((2, 1, 2, 1, 2, 11)))


@pytest.mark.parametrize("mask_dtype", ["float32", "bfloat16", "int32", "uint8"])
def test_positive_mask_values_are_true(variant, mask_dtype):
    true_value = 0.25 if "float" in mask_dtype else 2
    where = np.where(make_mask((4, 50)), true_value, 0).astype(jnp.dtype(mask_dtype))
    variant.check_softmax(False, make_normal((4, 50)), where)

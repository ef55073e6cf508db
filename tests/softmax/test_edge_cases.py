"""Inputs that are known to break softmax implementations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import reference
from tests.helpers.assertions import assert_values, compute_relative_error
from tests.helpers.devices import has_gpu
from tests.helpers.inputs import DTYPES, INF, NAN, make_mask, make_normal, make_offset_cotangent
from tests.helpers.kernel_variants import KernelVariant
from tests.helpers.operators import get_softmax
from tests.helpers.transformations import run_vjp

T, F = True, False
KNOWN_ROWS = {
    "fully masked": ([0, 1, 2], [F, F, F], [0, 0, 0]),
    "masked nan": ([0, NAN, 2], [T, F, T], [0.1192, 0, 0.8808]),
    "unmasked nan": ([0, NAN, 1], None, [NAN] * 3),
    "unmasked nan and a masked element": ([0, NAN, 1], [T, T, F], [NAN, NAN, 0]),
    "unmasked inf": ([0, INF, 1], [T, T, F], [NAN, NAN, 0]),
    "all unmasked are -inf": ([-INF, -INF, 1], [T, T, F], [NAN, NAN, 0]),
    "long prefix of -inf": ([-INF] * 8192 + [0, 0], None, [0] * 8192 + [0.5, 0.5]),
    "nan among -inf": ([-INF] * 4096 + [NAN] + [-INF] * 4096 + [0], None, [NAN] * 8194),
    "very negative": ([-1e5, -1e5 - 1], None, [0.7311, 0.2689]),
    "very large": ([3e10, 3e10, 0], None, [0.5, 0.5, 0]),
    "large and equal": ([3e8] * 3, None, [1 / 3] * 3),
}


@pytest.mark.parametrize("name", KNOWN_ROWS)
def test_known_rows(softmax_variant, log, name):
    row, where, probabilities = KNOWN_ROWS[name]
    # Rows 0 and 2 are finite and must be unaffected by row 1.
    x = make_normal((3, len(row)))
    x[1] = row
    if where is not None:
        where = np.array([[T] * len(row), where, [T] * len(row)])
    result, _ = softmax_variant.check_softmax(log, x, where)
    np.testing.assert_allclose(np.exp(result[1]) if log else result[1], probabilities, rtol=3e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("column_count", [5, 64, 9001])
def test_nan_rows_preserve_masked_elements(softmax_variant, log, dtype, column_count):
    x = make_normal((6, column_count), dtype)
    where = np.tile(np.arange(column_count) % 3 != 0, (6, 1))
    x[0, -1], x[1, 1], x[2], where[3] = NAN, INF, -INF, False
    where[0, -1] = True
    cotangent = make_normal(x.shape, dtype, seed=1)
    cotangent[4, 1] = NAN
    softmax_variant.check_softmax(log, x, where, cotangent=cotangent)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("extreme", ["min", "max"])
def test_extreme_finite_logits(softmax_variant, log, dtype, extreme):
    x = np.full((1, 4), getattr(jnp.finfo(dtype), extreme))
    result, _ = softmax_variant.check_softmax(log, x)
    assert_values(result, np.full((1, 4), np.log(0.25) if log else 0.25), log)


def test_float16_sum_does_not_overflow(softmax_variant, log):
    result = softmax_variant.jit_softmax(log)(np.zeros(70000, np.float16))
    assert_values(result, np.full(70000, -np.log(70000) if log else 1 / 70000), log)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_gradient_where_float16_probabilities_are_subnormal(softmax_variant, dtype, is_masked):
    x = make_normal((3, 2**20 + 1), dtype)
    where = None
    if is_masked:
        where = make_mask(x.shape)
        where[0], x[1, where[1].argmax()] = False, NAN
    # Without loss scaling, as in float16 training, the gradient itself would be subnormal.
    cotangent = make_normal(x.shape, "float16", 1, 1000)
    softmax_variant.check_softmax(False, x, where, dtype="float16", cotangent=cotangent)


@pytest.mark.parametrize(
    ("dtype", "probabilities"),
    [
        ("uint8", [0.0900, 0.2447, 0.6652]),
        ("int32", [0.0900, 0.2447, 0.6652]),
        ("bool", [0.1554, 0.4223, 0.4223]),
    ],
)
def test_integers_give_float32(softmax_variant, log, dtype, probabilities):
    x = np.array([0, 1, 2], dtype)
    result = softmax_variant.jit_softmax(log)(x)
    assert result.dtype == np.float32
    assert_values(result, reference.get_softmax(log)(x), log)
    np.testing.assert_allclose(np.exp(result) if log else result, probabilities, atol=1e-4)


def test_float8_dtype_is_preserved(variant):
    x = np.array([0, 1, 2], jnp.float8_e4m3fn)
    result = variant.jit_softmax(False)(x)
    np.testing.assert_array_equal(result, reference.softmax(x).astype(x.dtype), strict=True)


def test_masked_logarithm_in_a_dtype_without_infinity(variant):
    result = variant.jit_softmax(True)(np.array([0, 1, 2], jnp.float8_e4m3fn), where=[T, F, T])
    np.testing.assert_array_equal(np.float32(result), [-2.25, -448, -0.125])


def test_axis_indexes_the_broadcast_shape(softmax_variant):
    x, where = np.float32([0, 1, 2]), np.array([[T, T, F], [F, T, T]])
    cotangent = make_normal((2, 3))
    result, gradient = run_vjp(softmax_variant.jit_softmax(False, where=where), x, cotangent)
    np.testing.assert_allclose(result, [[0.2689, 0.7311, 0], [0, 0.2689, 0.7311]], rtol=3e-4)
    expected = reference.compute_x_gradient(False, x, cotangent, where=where).sum(0)
    np.testing.assert_allclose(gradient, expected, rtol=1e-5)


def test_offset_cotangent(softmax_variant, log):
    x = make_normal((32, 1024), "bfloat16", scale=4)
    softmax_variant.check_softmax(log, x, cotangent=make_offset_cotangent(x))


def test_logits_used_twice(variant, log):
    x, cotangent = make_normal((4, 300)), make_normal((4, 300), seed=1)
    softmax = variant.jit_softmax(log)
    step = jax.jit(lambda x: run_vjp(lambda x: softmax(x) + x, x, cotangent)[1])
    expected = reference.compute_x_gradient(log, x, cotangent) + cotangent
    assert compute_relative_error(step(x), expected) < 1e-5


def test_row_count_exceeds_the_grid_y_limit(softmax_variant):
    x = np.zeros((70000, 2), np.float32)
    np.testing.assert_array_equal(softmax_variant.jit_softmax(False)(x), 0.5)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_empty_arrays(log, shape):
    x = np.zeros(shape, np.float32)
    for implementation in (None, "cuda" if has_gpu() else "xla"):
        result, gradient = run_vjp(KernelVariant(implementation).jit_softmax(log), x, x)
        assert result.shape == gradient.shape == shape


def test_complex_logits(log):
    x = make_normal((3, 5)) + 1j * make_normal((3, 5), seed=1, scale=0.2)

    def compute_naive_softmax(x):
        probabilities = jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True)
        return jnp.log(probabilities) if log else probabilities

    actual, expected = (run_vjp(f, x, x) for f in (get_softmax(log), compute_naive_softmax))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_complex_logit_that_dominates():
    result = get_softmax(log=True)(np.complex64([0, -25]))
    np.testing.assert_allclose(result[0], -np.exp(-25), rtol=1e-5)


def test_complex_terms_that_cancel():
    logits = np.complex64([0, 0.5j * np.pi, -0.5j * np.pi])  # Their exponentials sum to 1.
    np.testing.assert_allclose(get_softmax(log=True)(logits), logits, atol=1e-6)

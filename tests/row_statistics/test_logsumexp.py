"""logsumexp against the reference and jax.nn."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax
from tests import reference
from tests.helpers.assertions import assert_gradient, assert_values
from tests.helpers.inputs import DTYPES, INF, NAN, make_mask, make_normal
from tests.helpers.transformations import run_vjp


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "axis", "is_masked"),
    [((7, 50257), -1, False), ((3, 400, 37), 1, True), ((70, 1001), None, True)],
)
def test_values_and_gradients(statistics_variant, dtype, shape, axis, is_masked):
    where = make_mask(shape[1:]) if is_masked else None
    is_valid = reference.build_mask(shape, axis, where)
    x = np.where(is_valid, make_normal(shape, scale=3), NAN).astype(dtype)
    expected = reference.logsumexp(x, axis, where)
    cotangent = (100 + make_normal(expected.shape, seed=1)).astype(x.dtype)
    function = statistics_variant.jit_logsumexp(axis=axis, where=where)
    result, gradient = jax.jit(lambda x, g: run_vjp(function, x, g))(x, np.asarray(cotangent))
    assert result.dtype == x.dtype
    assert_values(result, expected, log=True)
    weights = cotangent if axis is None else np.expand_dims(cotangent, axis)
    assert_gradient(gradient, reference.softmax(x, axis, where) * np.float64(weights))


@pytest.mark.parametrize("column_count", [3, 9000])
def test_special_values(statistics_variant, column_count):
    x, where = np.zeros((7, column_count), np.float32), np.ones((7, column_count), bool)
    x[0], where[1], x[2, 1], x[3, 1], x[4, :2] = -INF, False, INF, NAN, (INF, NAN)
    x[5], x[6, :-1] = np.finfo(np.float32).min, -INF
    logsumexp = statistics_variant.jit_logsumexp(axis=1, where=where)
    result, gradient = run_vjp(logsumexp, x, np.ones(7, "f"))
    np.testing.assert_array_equal(result, [-INF, -INF, INF, NAN, NAN, x[5, 0], 0])
    assert not gradient[:2].any()
    np.testing.assert_allclose(gradient[5:].sum(1), 1, rtol=1e-5)


def test_result_near_zero_is_accurate(statistics_variant):
    x = np.array([[0] + [-30] * 2000], jnp.bfloat16)
    assert_values(statistics_variant.jit_logsumexp(dtype=np.float32)(x), reference.logsumexp(x))


@pytest.mark.parametrize(("shape", "expected"), [((0, 3), []), ((2, 0), [-INF, -INF])])
def test_empty_arrays(variant, shape, expected):
    x = np.zeros(shape, np.float32)
    result, gradient = run_vjp(variant.jit_logsumexp(axis=1), x, x.sum(1) + 1)
    np.testing.assert_array_equal(result, expected)
    assert gradient.shape == shape


@pytest.mark.parametrize("x", [np.uint8([0, 1, 2]), np.float32(3)])
def test_integers_and_scalars(variant, x):
    result = variant.jit_logsumexp()(x)
    assert result.dtype == np.float32
    assert_values(result, np.log(np.exp(np.float64(x)).sum()))


@pytest.mark.parametrize("return_sign", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"axis": (0, 2), "keepdims": True},
        {"axis": ()},
        {"axis": 1, "where": make_mask((4, 5)) & (np.arange(5) != 2)},
        {"axis": 1, "b": make_normal((4, 1), seed=1)},
        {"axis": -1, "b": np.float32([0, 1, 2, 0, 3]), "where": make_mask((3, 4, 5))},
        {"axis": 0, "b": 1j + make_normal((3, 1, 1), seed=1)},
    ],
)
def test_agrees_with_jax_nn(options, return_sign):
    x, options = make_normal((3, 4, 5)), options | {"return_sign": return_sign}
    actual, expected = jaxsoftmax.logsumexp(x, **options), jax.nn.logsumexp(x, **options)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)


def test_weights_on_float8():
    result = jaxsoftmax.logsumexp(np.zeros(3, jnp.float8_e4m3fn), b=np.float32(2))
    assert_values(result, np.log(6))


def test_weight_gradients_ignore_masked_nan():
    x, b, where = np.float32([1, NAN, 2]), np.float32([2, NAN, 3]), np.array([True, False, True])
    gradients = jax.grad(lambda x, b: jaxsoftmax.logsumexp(x, b=b, where=where), (0, 1))(x, b)
    expected = np.exp([1, -INF, 2]) / (2 * np.e + 3 * np.e**2)
    np.testing.assert_allclose(gradients, [expected * [2, 0, 3], expected], rtol=1e-5)


def test_gradient_of_broadcast_16_bit_logits_is_summed_in_float32(variant):
    function = variant.jit_logsumexp(where=np.ones(1000, bool))
    assert jax.grad(function)(np.zeros(1, jnp.bfloat16)) == 1


@pytest.mark.parametrize("padding", [0, 9000])
@pytest.mark.parametrize(
    ("row", "expected"), [([0.5, INF], [0, 1]), ([INF, 3.4e38, INF], [0.5, 0, 0.5])]
)
def test_infinite_logits_get_equal_gradients(statistics_variant, row, expected, padding):
    x, expected = (np.insert(np.float32(each), 1, [0] * padding) for each in (row, expected))
    for function in (
        statistics_variant.jit_logsumexp(),
        functools.partial(jaxsoftmax.logsumexp, b=2),
    ):
        result, gradient = jax.value_and_grad(function)(x)
        assert result == INF
        assert_values(gradient, expected)


def test_zero_weight_has_a_gradient():
    gradient = jax.grad(lambda a, b: jaxsoftmax.logsumexp(a, b=b), (0, 1))
    a = np.log(np.float32([2, 6, NAN, 3e38])) * np.float32([1, 1, 1, 2])
    a_gradient, b_gradient = gradient(a, np.float32([1, 0, 0, 0]))
    np.testing.assert_array_equal(a_gradient, [1, 0, 0, 0])
    np.testing.assert_allclose(b_gradient, [1, 3, 0, 0], rtol=1e-6)


def test_weights_multiplied_by_a_mask_have_a_finite_gradient():
    a, mask = np.float32([0, NAN, 200]), np.float32([1, 0, 0])
    gradient = jax.grad(lambda b: jaxsoftmax.logsumexp(a, b=b * mask))(np.ones(3, np.float32))
    np.testing.assert_array_equal(gradient, [1, 0, 0])


def test_weighted_row_with_zero_cotangent_has_zero_gradient():
    a = np.float32([[0, 0], [NAN, 1]])
    gradient = jax.grad(lambda a: jaxsoftmax.logsumexp(a, -1, b=2)[0])(a)
    np.testing.assert_array_equal(gradient, [[0.5, 0.5], [0, 0]])


@pytest.mark.parametrize("sign", [1, -1])
def test_weighted_result_near_zero_is_accurate(sign):
    actual = jaxsoftmax.logsumexp([-25.0, 0], b=np.float32([sign, sign]), return_sign=True)
    np.testing.assert_allclose(actual, [np.exp(-25), sign], rtol=1e-5)

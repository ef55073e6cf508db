"""The logit options against the reference: individually, combined, and on special values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax
from tests import reference
from tests.helpers.assertions import assert_gradient, assert_values
from tests.helpers.inputs import DTYPES, INF, NAN, make_mask, make_normal
from tests.helpers.kernel_variants import KernelVariant
from tests.helpers.operators import get_softmax
from tests.helpers.transformations import run_vjp


def make_options(shape, dtype):
    batch_size, head_count, query_count, key_count = shape
    compute_dtype = "float64" if dtype == "float64" else "float32"
    rng = np.random.default_rng(2)
    return {
        "where": make_mask((batch_size, 1, query_count, key_count)),
        "scale": rng.uniform(-1.5, 1.5, (*shape[:-1], 1)).astype(compute_dtype),
        "softcap": 4.0,
        "bias": make_normal((head_count, query_count, key_count), dtype, seed=3),
        "min_logit": -1.0,
        "is_causal": True,
        "local_window_size": (3, key_count // 2),
        "lengths": rng.integers(-1, key_count + 3, (batch_size, 1, query_count, 1), np.int32),
        "sink": make_normal((1, head_count, 1, 1), compute_dtype, seed=4),
        "fully_masked": "uniform",
    }


OPTION_NAMES = [name for name in make_options((1, 1, 1, 1), "float32") if name != "fully_masked"]


@pytest.mark.parametrize("name", OPTION_NAMES)
@pytest.mark.parametrize(("key_count", "dtype"), [(37, "bfloat16"), (3072, "float32")])
def test_single_option(variant, log, name, key_count, dtype):
    shape = (2, 3, 9, key_count)
    options = {name: make_options(shape, dtype)[name]}
    variant.check_softmax(log, make_normal(shape, dtype, scale=2), **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("key_count", [21, 64, 9001])
def test_combined_options(softmax_variant, log, dtype, key_count):
    shape = (2, 3, 5, key_count)
    options = make_options(shape, dtype) | {"is_causal": key_count < 30}
    x = np.where(reference.build_mask(shape, **options), make_normal(shape, scale=2), NAN)
    cotangent = np.where(np.isnan(x), INF, make_normal(shape, seed=1))
    x, cotangent = (array.astype(dtype) for array in (x, cotangent))
    softmax_variant.check_softmax(log, x, cotangent=cotangent, **options)


@pytest.mark.parametrize("key_count", [49, 256])
@pytest.mark.parametrize("bias_dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("pattern", ["bghqk", ".ghqk", "b...k", "bg..k", "b.h.k", "qk", "k"])
def test_broadcast_bias_and_mask_on_grouped_heads(variant, key_count, bias_dtype, pattern):
    shape = (2, 3, 2, 7, key_count)
    sizes = dict(zip("bghqk.", (*shape, 1), strict=True))
    bias = make_normal([sizes[letter] for letter in pattern], bias_dtype, seed=2)
    where = make_mask((2, 1, 2, 1, key_count))
    variant.check_softmax(False, make_normal(shape, "bfloat16"), where, bias=bias, scale=0.5)


def test_per_row_scalar_bias(softmax_variant):
    bias = make_normal((5, 1), seed=2)
    softmax_variant.check_softmax(False, make_normal((3, 5, 333)), bias=bias, min_logit=0.0)


@pytest.mark.parametrize("shape", [(3, 4, 384, 1024), (3, 2, 211, 1001), (2, 3, 7, 70_001)])
def test_operands_large_enough_to_reorder_the_rows(variant, shape):
    options = make_options(shape, "float32")
    names = "where", "bias", "scale", "sink", "local_window_size"
    variant.check_softmax(False, make_normal(shape), **{name: options[name] for name in names})


@pytest.mark.parametrize("shape", [(70, 33), (33, 70), (1, 3)])
@pytest.mark.parametrize("window", [None, 0, 9, (17, 2), 2**40])
def test_causal_and_window_are_top_left(variant, shape, window):
    x = make_normal(shape, "bfloat16")
    variant.check_softmax(False, x, is_causal=window in (None, 9), local_window_size=window)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64"])
@jax.enable_x64()
def test_lengths_of_any_integer_type(variant, dtype):
    lengths = np.array([[0], [2], [np.iinfo(dtype).max], [np.iinfo(dtype).min]], dtype)
    variant.check_softmax(False, make_normal((4, 300)), lengths=lengths)


def test_single_query_attends_to_all_keys_within_lengths(softmax_variant):
    result = softmax_variant.jit_softmax(False)(np.zeros((1, 3), np.float32), lengths=3)
    assert_values(result, np.full((1, 3), 1 / 3))


def test_options_on_other_axes(log):
    x, lengths = make_normal((3, 6, 4)), np.array([0, 2, 5, 9], np.int32).reshape(1, 1, 4)
    options = {"scale": make_normal((3, 1, 4), seed=2), "sink": make_normal((3, 1, 1), seed=3)}
    options |= {"lengths": lengths, "fully_masked": "uniform"}
    KernelVariant(None).check_softmax(log, x, axis=1, **options)
    expected = reference.get_softmax(log)(x.reshape(3, 24), lengths=7).reshape(x.shape)
    assert_values(get_softmax(log)(x, (1, 2), lengths=7), expected, log)


@pytest.mark.parametrize("options", [{"scale": 0.3}, {"scale": 0.3, "bias": np.zeros(3, "f")}])
def test_scaled_row_max_cancels_exactly(softmax_variant, log, options):
    x = np.array([[3e10, 3e10, 0]] * 64, np.float32)
    result, _ = softmax_variant.check_softmax(log, x, **options)
    np.testing.assert_allclose(np.exp(result[0]) if log else result[0], [0.5, 0.5, 0], rtol=1e-6)


def test_product_fused_with_the_row_max_subtraction(variant, log):
    x, scale = make_normal((1, 1, 3, 4, 3), scale=3), make_normal((1, 3, 3, 1, 3), seed=1)
    function = variant.jit_softmax(log, axis=3)
    expected = reference.get_softmax(log)(x, 3, scale=scale)
    assert_values(function(x, scale=scale), expected, log)
    assert_values(jax.jit(lambda x, scale: function(x * scale))(x, scale), expected, log)
    expected = reference.get_softmax(log)(x * 1e10 * scale, 3)
    assert_values(function(x * 1e10, scale=scale), expected, log)


@pytest.mark.parametrize("name", ["softcap", "min_logit", "sink", "scale", "bias"])
@pytest.mark.parametrize("key_count", [6, 5000])
def test_special_values(softmax_variant, log, name, key_count):
    x, where = make_normal((6, key_count)), np.tile(np.arange(key_count) != 0, (6, 1))
    x[0, 1], x[1, 1], x[2], x[3, 2], where[4], x[:, 0] = NAN, INF, -INF, -INF, False, NAN
    value = {
        "softcap": 3.0,
        "min_logit": -1.0,
        "sink": np.array([[0], [0], [1], [-INF], [NAN], [9]], np.float32),
        "scale": np.full((6, 1), 0.5, np.float32),
        "bias": np.where(where, make_normal(x.shape, seed=2), NAN).astype(np.float32),
    }[name]
    softmax_variant.check_softmax(log, x, where, fully_masked="uniform", **{name: value})


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("softcap", [0.5, 30.0, 50.0, 128.0, 1e6])
def test_softcap_accuracy(variant, log, dtype, softcap):
    x = np.random.default_rng(0).uniform(-30, 30, (64, 1000)).astype(dtype)
    variant.check_softmax(log, x, softcap=softcap)


def test_monotonically_increasing_row_max(softmax_variant, log):
    x = np.linspace(0, [0.01, 1, 40], 50_000, axis=1, dtype=np.float32)
    softmax_variant.check_softmax(log, x, lengths=49_999)


def test_scale_gradient_of_offset_16_bit_logits(variant):
    x = (20 + make_normal((32, 512))).astype(jnp.bfloat16)
    variant.check_softmax(False, x, scale=np.ones((32, 1), np.float32))


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_empty_arrays(variant, log, shape):
    options = {"scale": 2.0, "bias": jnp.zeros(shape), "sink": 0.5}
    function = variant.jit_softmax(log, is_causal=True, lengths=1, fully_masked="uniform")
    gradients = jax.grad(lambda options: function(jnp.zeros(shape), **options).sum())(options)
    assert (gradients["scale"], gradients["sink"], gradients["bias"].shape) == (0, 0, shape)


@pytest.mark.parametrize("magnitude", [1e-6, 1e6])
def test_float32_bias_gradient_exceeds_the_float16_range(variant, magnitude):
    x, bias = make_normal((4, 8, 99), "float16"), make_normal((8, 99), seed=2)
    cotangent = make_normal((4, 8, 99), seed=1, scale=magnitude)
    function = variant.jit_softmax(False, dtype=np.float32)
    _, gradient = run_vjp(lambda bias: function(x, bias=bias), bias, cotangent)
    expected = reference.compute_gradients(False, x, cotangent, bias=bias)["bias"]
    assert_gradient(gradient, expected.sum(0))


def test_second_derivatives_ignore_infinite_logits_and_sinks(variant):
    def compute_curvature(x, where, sink):
        def compute_loss(p):
            return jnp.sum(variant.jit_softmax(False)(x, where=where, scale=p, sink=sink + p) ** 2)

        return jax.grad(jax.grad(compute_loss))(0.5)

    x = np.array([[1, 3, -INF, NAN], [0] * 4], np.float32)
    where = np.array([[1, 1, 1, 0], [0] * 4])
    actual = compute_curvature(x, where, np.array([[0], [-INF]], np.float32))
    np.testing.assert_allclose(actual, compute_curvature(x[:1, :2], None, 0.0), rtol=1e-5)


def test_operands_broadcast_the_result(variant):
    x, lengths, bias = make_normal((1, 5)), np.array([[2], [4]]), make_normal((3, 1, 5), seed=1)
    result = variant.jit_softmax(False)(x, lengths=lengths, bias=bias)
    assert_values(result, reference.softmax(x, lengths=lengths, bias=bias))


@pytest.mark.parametrize(
    "lengths", [np.int64(2**32 + 1), 2**32 + 1, np.uint64([2**63 + 1]), [2**40]]
)
def test_64_bit_lengths_do_not_overflow(log, lengths):
    softmax = get_softmax(log)
    np.testing.assert_array_equal(softmax(np.zeros(3), lengths=lengths), softmax(np.zeros(3)))
    assert not jaxsoftmax.softmax(np.zeros(3), lengths=np.int64(2 - 2**32)).any()

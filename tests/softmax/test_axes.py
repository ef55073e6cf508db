"""Softmax over inner axes, over several axes, and in blocked layouts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax
from tests import reference
from tests.helpers.assertions import assert_values, compute_relative_error
from tests.helpers.inputs import INF, NAN, make_mask, make_normal, make_offset_cotangent
from tests.helpers.kernel_variants import KernelVariant
from tests.helpers.operators import get_softmax
from tests.helpers.transformations import run_vjp


def make_options(shape, axes, dtype, rng):
    """Returns every option. Each array broadcasts along each axis with probability 0.5."""
    compute_dtype = "float64" if dtype == "float64" else "float32"

    def draw_shape(unit_axes=()):
        return [1 if axis in unit_axes or rng.random() < 0.5 else n for axis, n in enumerate(shape)]

    # A bias that is constant within a row has a zero gradient, so only rounding error remains.
    bias_shape, longest = draw_shape(), max(axes, key=shape.__getitem__)
    bias_shape[longest] = shape[longest]
    column_count = np.prod([shape[axis] for axis in axes])
    return {
        "where": make_mask(draw_shape()),
        "scale": rng.uniform(0.5, 1.5, draw_shape(axes)).astype(compute_dtype),
        "softcap": 4.0,
        "bias": make_normal(bias_shape, rng.choice([dtype, compute_dtype]), seed=3),
        "min_logit": -1.0,
        "lengths": rng.integers(column_count // 2, column_count + 3, draw_shape(axes), np.int32),
        "sink": make_normal(draw_shape(axes), compute_dtype, seed=4),
        "fully_masked": "uniform",
    }


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 21, 520), "bfloat16"),
        ((2, 150, 263), "float16"),
        ((700, 10, 3), "bfloat16"),
        ((2, 2501, 2), "float32"),
        ((1, 3001, 72), "float32"),
        ((5, 70, 33), "float64"),
    ],
)
def test_inner_axis(softmax_variant, log, shape, dtype):
    softmax_variant.check_softmax(log, make_normal(shape, dtype, scale=3), axis=1)


@pytest.mark.parametrize("length", [2, 19, 300])
@pytest.mark.parametrize("inner", [2, 3, 4, 5, 7, 8, 12, 16, 31, 49, 64, 100, 129, 1025])
def test_inner_sizes(variant, length, inner):
    dtype = "float32" if length == 19 else "bfloat16"
    shape = (max(3, 300_000 // (length * inner)), length, inner)
    variant.check_softmax(False, make_normal(shape, dtype), axis=1)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((300_001, 24), "float32"),
        ((1_000_003, 3), "bfloat16"),
        ((140_000, 8), "float16"),
        ((30_000, 333), "bfloat16"),
    ],
)
def test_axis_exceeds_shared_memory(variant, shape, dtype):
    variant.check_softmax(False, make_normal(shape, dtype), axis=0)


@pytest.mark.parametrize(
    ("input_dtype", "result_dtype"),
    [("bfloat16", "float32"), ("float16", "float32"), ("float32", "bfloat16"), ("int8", None)],
)
def test_other_result_dtype(variant, log, input_dtype, result_dtype):
    x = make_normal((3, 45, 77), input_dtype, scale=3)
    result = variant.jit_softmax(log, axis=1, dtype=result_dtype)(x)
    assert_values(result, reference.get_softmax(log)(x, 1), log)
    if result_dtype:
        variant.check_softmax(log, x, axis=1, dtype=result_dtype)


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((2, 37, 5, 26), (1,), "bfloat16"),
        ((2, 3001, 3), (1,), "float32"),
        ((2, 40, 9, 16), (1, 3), "float16"),
        ((2, 3, 4, 5, 6, 7), (1, 2, 4), "float64"),
    ],
)
def test_combined_options(softmax_variant, log, shape, axes, dtype):
    options = make_options(shape, axes, dtype, np.random.default_rng(len(shape) + log))
    x = np.where(reference.build_mask(shape, axes, **options), make_normal(shape, scale=2), NAN)
    cotangent = np.where(np.isnan(x), INF, make_normal(shape, seed=1))
    x, cotangent = (array.astype(dtype) for array in (x, cotangent))
    softmax_variant.check_softmax(log, x, axis=axes, cotangent=cotangent, **options)


@pytest.mark.parametrize(
    ("shape", "axes", "dtype", "bias_dtype"),
    [
        ((3, 300, 271), (1,), "bfloat16", "float32"),
        ((3, 24, 320), (1,), "float16", "float16"),
        ((3, 9, 35, 16), (1, 3), "float32", "float32"),
    ],
)
def test_per_row_mask_and_bias(softmax_variant, shape, axes, dtype, bias_dtype):
    options = {"bias": make_normal(shape[1:], bias_dtype, seed=2), "scale": np.float32([[[0.5]]])}
    x = make_normal(shape, dtype)
    softmax_variant.check_softmax(False, x, make_mask(shape), axes, **options)


@pytest.mark.parametrize(
    ("shape", "dtype", "mask_shape"),
    [
        ((2, 70, 320), "bfloat16", (2, 70, 320)),
        ((2, 70, 320), "float16", (2, 1, 320)),
        ((3, 301, 271), "float32", (301, 271)),
        ((90, 3, 7), "bfloat16", (90, 3, 7)),
    ],
)
def test_mask_only(softmax_variant, log, shape, dtype, mask_shape):
    where = make_mask(mask_shape)
    where[..., 5] = False
    x, cotangent = (
        np.where(where, make_normal(shape, seed=seed), NAN).astype(dtype) for seed in (0, 1)
    )
    softmax_variant.check_softmax(log, x, where, 1, cotangent=cotangent, fully_masked="uniform")


@pytest.mark.parametrize("axis", [0, -2, (0, 2), [1, 2], (0, 1), (2, 0, 1), (), None])
def test_forms_of_axis(variant, log, axis):
    x, where = make_normal((3, 4, 5)), make_mask((3, 1, 5))
    reference_axis = tuple(axis) if isinstance(axis, list) else axis
    result, _ = variant.check_softmax(log, x, where, reference_axis)
    np.testing.assert_allclose(get_softmax(log)(x, axis, where), result, rtol=1e-5, atol=1e-6)


def test_three_groups_of_axes(log):
    x = make_normal((2, 3, 4, 5, 6))
    KernelVariant(None).check_softmax(log, x, make_mask((4, 1, 6)), (0, 2, 4))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("shape", "axes", "length"),
    [((2, 2, 9, 31, 16), (1, 4), 21), ((225, 37, 16), (0, 2), 3595), ((4, 6, 50, 3), (1, 3), 17)],
)
def test_blocked_layout_with_nan_in_its_padding(softmax_variant, log, dtype, shape, axes, length):
    sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    where = np.arange(np.prod(sizes)).reshape(sizes) < length
    x, cotangent = (
        np.where(where, make_normal(shape, seed=seed), NAN).astype(dtype) for seed in (0, 1)
    )
    result, _ = softmax_variant.check_softmax(log, x, where, axes, cotangent=cotangent)
    softmax = softmax_variant.jit_softmax(log, axis=axes, lengths=length)
    np.testing.assert_array_equal(softmax(x), result)


@pytest.mark.parametrize("options", [[], ["where"], ["where", "lengths"]])
@pytest.mark.parametrize("length", [6, 3000])
def test_special_values_do_not_affect_other_rows(softmax_variant, log, options, length):
    x, where = make_normal((length, 9)), np.ones((length, 9), bool)
    x[1, 0], x[1, 2], x[:, 4], x[:-2, 5], where[:, 6], where[0] = NAN, INF, -INF, -INF, 0, 0
    x[:, 7], x[:, 8] = np.finfo(np.float32).min, 3e8
    operands = {"where": where, "lengths": length - 1}
    softmax_variant.check_softmax(log, x, axis=0, **{name: operands[name] for name in options})


def test_offset_cotangent(variant, log):
    x = make_normal((1024, 32), "bfloat16", scale=4)
    variant.check_softmax(log, x, axis=0, cotangent=make_offset_cotangent(x))


@pytest.mark.parametrize("batch", [3, 40])
def test_causal_window_under_vmap_over_the_last_axis(variant, batch):
    x, cotangent = (make_normal((batch, 50, 70), seed=seed) for seed in (0, 1))
    options = {"is_causal": True, "local_window_size": 20}
    function = jax.vmap(variant.jit_softmax(False, **options), -1, -1)
    outputs = run_vjp(function, np.moveaxis(x, 0, -1), np.moveaxis(cotangent, 0, -1))
    result, gradient = (np.moveaxis(np.asarray(each), -1, 0) for each in outputs)
    assert_values(result, reference.softmax(x, **options))
    expected = reference.compute_x_gradient(False, x, cotangent, **options)
    assert compute_relative_error(gradient, expected) < 1e-5


@pytest.mark.parametrize("axis", [range(1, 3), np.array([1, 2]), jnp.array([1, -1])])
def test_axis_is_any_sequence_of_integers(axis):
    x = make_normal((2, 3, 4))
    assert_values(jaxsoftmax.softmax(x, axis), reference.softmax(x, (1, 2)))

"""softmax_cross_entropy_with_integer_labels against the reference and optax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxsoftmax._ops.row_statistics import xla
from tests import reference
from tests.helpers.assertions import assert_gradient, assert_values, compute_relative_error
from tests.helpers.inputs import (
    ALL_LOSS_TERMS,
    DTYPES,
    INF,
    NAN,
    make_labels,
    make_mask,
    make_normal,
)
from tests.helpers.kernel_variants import KernelVariant
from tests.helpers.operators import cross_entropy
from tests.helpers.transformations import run_vjp


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(300, 1), (301, 10), (3, 5, 1024), (5, 50257)])
def test_losses_and_gradients(statistics_variant, dtype, shape):
    x = make_normal(shape, dtype, scale=3)
    statistics_variant.check_loss(x, make_labels(shape[:-1], shape[-1]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize(
    "options", [{"label_smoothing": 1.0}, {"softcap": 50.0, "z_loss": 1e-4}, ALL_LOSS_TERMS]
)
def test_loss_terms_ignore_masked_nan(statistics_variant, dtype, options):
    labels = make_labels((9,), 3001)
    where = make_mask((9, 3001)) | reference.build_label_mask((9, 3001), -1, labels[:, None])
    x = np.where(where & (labels >= 0)[:, None], make_normal(where.shape, scale=8), NAN)
    statistics_variant.check_loss(x.astype(dtype), labels, where=where, **options)


@pytest.mark.parametrize(
    ("shape", "axis", "mask_shape", "dtype"),
    [
        ((3, 21, 17, 19), 1, (21, 1, 1), "bfloat16"),
        ((3001, 70), 0, (3001, 70), "float32"),
        ((40, 500, 3), 1, None, "float16"),
        ((2, 13, 9, 16), (1, 3), (13, 1, 16), "bfloat16"),
        ((4, 5, 7, 101, 2), (1, 3), (4, 1, 1, 101, 1), "float64"),
        ((5, 30, 67), (1, 2), (5, 1, 67), "float32"),
        ((5, 30, 1), (1, 2), (5, 1, 1), "float32"),
        ((1, 300_001), 1, (300_001,), "bfloat16"),
    ],
)
def test_any_axes(statistics_variant, shape, axis, mask_shape, dtype):
    row_shape = tuple(np.delete(shape, axis))
    labels = make_labels(row_shape, np.prod(shape) // np.prod(row_shape))
    where = mask_shape and make_mask(mask_shape) | (np.prod(mask_shape) == 5)
    x = make_normal(shape, dtype, scale=3)
    statistics_variant.check_loss(x, labels, axis, where, **ALL_LOSS_TERMS)


@pytest.mark.parametrize("width", range(1, 18))
def test_every_label_of_short_rows(variant, width):
    variant.check_loss(make_normal((3 * width, width), "bfloat16"), np.arange(3 * width) // 3)


@pytest.mark.parametrize("axis", [-1, 0, (0, 2), (2, 0)])
def test_agrees_with_optax(variant, axis):
    x = make_normal((4, 5, 6))
    class_count = np.take(x.shape, axis).prod()
    labels = np.abs(make_labels(tuple(np.delete(x.shape, axis)), 24)) % class_count
    expected = optax.softmax_cross_entropy_with_integer_labels(x, labels, axis)
    np.testing.assert_allclose(variant.jit_loss(axis=axis)(x, labels), expected, rtol=1e-5)


@pytest.mark.parametrize("class_count", [3, 200, 9000])
def test_ignored_and_out_of_range_labels(statistics_variant, class_count):
    x, labels = make_normal((6, class_count)), np.int32([-100, class_count, -1, -2, 1, 2**31 - 1])
    x[0] = NAN
    losses, gradient = statistics_variant.check_loss(x, labels)
    np.testing.assert_array_equal(np.isnan(losses), [0, 1, 1, 1, 0, 1])
    assert losses[0] == 0
    assert not gradient[0].any()
    assert np.isnan(gradient[1:4]).all()


def test_out_of_range_label_with_zero_sum_exp(statistics_variant):
    x = np.full((1, 3), -INF, np.float32)
    losses, gradient = statistics_variant.check_loss(x, np.int32([3]))
    assert np.isnan(losses).all() and np.isnan(gradient).all()


@pytest.mark.parametrize(
    ("labels", "ignore_index", "expected"),
    [
        (np.int32([-100, 0]), None, [NAN, np.log(300)]),
        (np.int32([-100, 0]), 0, [NAN, 0]),
        (np.int32([-2, -(2**31)]), 2**32, [NAN, NAN]),
        (np.uint8([156, 255]), -100, [np.log(300)] * 2),
        (np.uint8([156, 255]), 255, [np.log(300), 0]),
        (np.uint32([2**32 - 100, 2**32 - 1]), 2**32 - 1, [NAN, 0]),
    ],
)
def test_ignore_index_does_not_overflow(variant, labels, ignore_index, expected):
    losses = variant.jit_loss(ignore_index=ignore_index)(np.zeros((2, 300), np.float32), labels)
    assert_values(losses, expected)


@pytest.mark.parametrize("smoothing", [0, 0.1, 1])
@pytest.mark.parametrize("class_count", [4, 5000])
def test_special_values(statistics_variant, smoothing, class_count):
    x, where = make_normal((6, class_count)), np.ones((6, class_count), bool)
    where[0, 1], where[1], x[2, 3], x[3, 3], x[4] = False, False, NAN, INF, -INF
    options = {"where": where, "label_smoothing": smoothing, "z_loss": 0.1}
    loss = statistics_variant.jit_loss(labels=np.ones(6, int), **options)
    losses, gradient = run_vjp(loss, x, np.ones(6, np.float32))
    np.testing.assert_array_equal(losses[:5], [INF, 0, NAN, NAN, INF])
    assert np.isfinite(losses[5])
    np.testing.assert_array_equal(np.isnan(gradient).all(1), [0, 0, 1, 1, 0, 0])
    assert np.isfinite(gradient[0]).all()
    assert not gradient[0, 1] and not gradient[1].any() and not gradient[4].any()


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ([3e8, 3e8 + 32, 3e8], {"label_smoothing": 0.1}),
        ([-INF] * 8192 + [0, 0], {}),
        ([np.finfo(np.float32).min] * 999 + [0, 1], {"label_smoothing": 0.1}),
        ([-INF, INF, 1], {"softcap": 2}),
    ],
)
def test_extreme_logits(statistics_variant, row, options):
    statistics_variant.check_loss(np.float32([row]), np.int32([len(row) - 1]), **options)


def test_large_equal_logits(statistics_variant):
    losses, _ = statistics_variant.check_loss(np.full((1, 3), 3e8, np.float32), np.int32([2]))
    assert_values(losses, [np.log(3)])


@pytest.mark.parametrize("softcap", [None, 30])
def test_small_losses_and_gradients_are_accurate(statistics_variant, softcap):
    x, labels = make_normal((16, 3000), "bfloat16"), np.arange(16) * 199
    x[range(16), labels] = np.linspace(20, 45, 16)
    expected, jacobian = reference.cross_entropy(x, labels, softcap=softcap)
    loss = statistics_variant.jit_loss(labels=labels, softcap=softcap)
    losses, gradient = run_vjp(loss, x, np.ones(16, np.float32))
    assert_values(losses, expected)
    assert_values(gradient[:8], jacobian[:8])


def test_second_derivatives_ignore_nan_in_an_ignored_row(variant):
    x, loss = make_normal((2, 3)), variant.jit_loss(labels=np.int32([-100, 1]), **ALL_LOSS_TERMS)
    corrupted = np.where([[True], [False]], NAN, x)
    for outer in (jax.jacfwd, jax.jacrev):
        hessian = jax.jit(outer(jax.grad(lambda x: (loss(x) ** 2).sum())))
        np.testing.assert_array_equal(hessian(corrupted), hessian(x))


def test_forward_mode_with_smoothing_and_unmasked_negative_infinity(variant):
    x, labels = np.float32([[0, -np.inf, 1]]), np.int32([0])
    tangents = jax.jacfwd(variant.jit_loss(labels=labels, label_smoothing=0.1))(x)
    assert_gradient(tangents[0], reference.cross_entropy(x, labels, label_smoothing=0.1)[1])


def test_ignored_rows_produce_no_intermediate_nan():
    x = make_normal((2, 3))
    with jax.debug_nans():
        gradient = jax.grad(lambda x: cross_entropy(x, [-100, 1], z_loss=0.1).sum())(x)
    assert not gradient[0].any()


def test_class_count_exceeds_the_label_dtype():
    x = jax.ShapeDtypeStruct((1, 2**31 + 5), np.float16)
    with pytest.raises(ValueError, match="labels must be int64 for 2147483653 classes"):
        jax.eval_shape(cross_entropy, x, np.int32([0]))


def test_logits_used_twice(statistics_variant):
    x, labels = make_normal((4, 300)), np.arange(4)
    gradient = jax.grad(lambda x: statistics_variant.jit_loss()(x, labels).sum() + (x**2).sum())
    expected = reference.cross_entropy(x, labels)[1] + 2 * x
    assert compute_relative_error(jax.jit(gradient)(x), expected) < 1e-5


@pytest.mark.parametrize("in_axes", [(0, 0), (0, None), (None, 0), (2, 1)])
def test_vmap_of_the_gradient(variant, in_axes):
    arrays = make_normal((4, 3, 7)), make_labels((4, 3), 7)
    pairs = list(zip(arrays, in_axes, strict=True))
    arguments = [array[0] if axis is None else np.moveaxis(array, 0, axis) for array, axis in pairs]
    step = jax.value_and_grad(lambda x, labels: variant.jit_loss()(x, labels).sum())
    total, gradient = jax.vmap(step, in_axes)(*arguments)
    batched = (a[[0] * 4] if axis is None else a for a, axis in pairs)
    losses, expected = reference.cross_entropy(*batched)
    assert_values(total, losses.sum(1))
    assert compute_relative_error(gradient, expected) < 1e-5


def test_no_rows(variant):
    x, labels = np.zeros((0, 3), np.float32), np.zeros(0, int)
    losses, gradient = run_vjp(variant.jit_loss(labels=labels), x, x[:, 0])
    assert (losses.shape, gradient.shape) == ((0,), (0, 3))


def test_strict_promotion_rules(variant):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        x, labels = make_normal((3, 6), "bfloat16"), np.int8([0, -100, 5])
        variant.check_loss(x, labels, where=np.arange(6) != 2, **ALL_LOSS_TERMS)


@pytest.mark.parametrize(
    ("shape", "axis", "mask_shape"), [((9, 7), -1, (7,)), ((3, 4, 5), (0, 2), (3, 4, 1))]
)
def test_unrolled_columns(monkeypatch, shape, axis, mask_shape):
    """On a GPU, the XLA fallback unrolls the columns of short rows."""
    slice_columns = xla._slice_columns
    monkeypatch.setattr(
        xla,
        "_slice_columns",
        lambda params, *arrays: slice_columns(params.replace(is_unrolled=True), *arrays),
    )
    x, where = make_normal(shape), make_mask(mask_shape)
    labels = make_labels(x.sum(axis).shape, 7)
    KernelVariant("xla").check_loss(x, labels, axis, where, label_smoothing=0.1, softcap=3)
    lowest = np.where(x < 0.5, np.finfo(x.dtype).min, x)
    KernelVariant("xla").check_loss(lowest, labels, axis, label_smoothing=0.1)
    result = KernelVariant("xla").jit_logsumexp(axis=axis, where=where)(x)
    assert_values(result, reference.logsumexp(x, axis, where), log=True)


@pytest.mark.parametrize("options", [{}, ALL_LOSS_TERMS])
@pytest.mark.parametrize("class_count", [3, 9000])
def test_zero_cotangent_gives_zero_gradient(statistics_variant, class_count, options):
    x, labels = make_normal((7, class_count)), np.int32([1, -1, class_count, 0, 0, 0, -1])
    x[3, 1], x[4, 2], x[5], x[6] = NAN, INF, -INF, NAN
    loss = statistics_variant.jit_loss(labels=labels, **options)
    gradient = jax.jit(jax.grad(lambda x: loss(x).mean(where=np.arange(7) == 0)))(x)
    assert_gradient(gradient[:1], reference.cross_entropy(x[:1], labels[:1], **options)[1])
    assert not gradient[1:].any()


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_second_derivatives_of_a_loss_padded_with_minus_one(variant, outer):
    def get_hessian(loss, labels):
        return outer(jax.grad(lambda x: loss(x, labels).mean(where=np.arange(2) == 0)))(x)

    x = make_normal((2, 3))
    expected = get_hessian(optax.softmax_cross_entropy_with_integer_labels, np.int32([1, 0]))
    assert_gradient(get_hessian(variant.jit_loss(), np.int32([1, -1])), np.float64(expected))


def test_vjp_is_linear_at_a_zero_cotangent(variant):
    x, labels = make_normal((2, 3)), np.int32([1, 2])
    _, pullback = jax.vjp(variant.jit_loss(labels=labels), x)
    _, (tangent,) = jax.jvp(pullback, (np.zeros(2, "f"),), (np.ones(2, "f"),))
    assert_gradient(tangent, reference.cross_entropy(x, labels)[1])


@pytest.mark.parametrize(
    "where", [[True, False], [[True], [False]], [[True] * 3, [False] * 3], [1.0, 0.0]]
)
@pytest.mark.parametrize("label", [1, -1])
def test_masked_row_has_zero_loss_and_gradient(statistics_variant, where, label):
    x = np.float32([[1, 2, 3], [1, NAN, 3]])
    loss = statistics_variant.jit_loss(labels=np.int32([0, label]), where=where)
    losses, gradient = run_vjp(loss, x, np.ones(2, "f"))
    np.testing.assert_allclose(losses, [2.407606, 0], rtol=1e-6)
    assert np.isfinite(gradient).all() and not gradient[1].any()


@pytest.mark.parametrize("axis", [0, 1, -1, (2, 0)])
def test_row_mask_agrees_with_optax(axis):
    x = make_normal((4, 5, 6))
    where = x.sum(axis) > 0
    arguments = x, np.ones(where.shape, np.int32), axis, where
    expected = optax.softmax_cross_entropy_with_integer_labels(*arguments)
    np.testing.assert_allclose(cross_entropy(*arguments), expected, rtol=1e-5)


@pytest.mark.parametrize("smoothing", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("z_loss", [0.0, 0.01])
def test_traced_loss_weights(variant, smoothing, z_loss):
    x, labels = make_normal((4, 50)), np.int32([0, 7, -100, 2])
    x[3, 5] = -INF
    weights = {"label_smoothing": smoothing, "z_loss": z_loss}
    loss = functools.partial(variant.jit_loss(labels=labels), **weights)
    losses, gradient = run_vjp(loss, x, np.ones(4, "f"))
    expected = reference.cross_entropy(x, labels, **weights)
    assert_values(losses, expected[0])
    assert_gradient(gradient, expected[1])


def test_traced_loss_weights_support_grad_and_vmap():
    def compute_loss(smoothing, z_loss):
        return cross_entropy(x, labels, label_smoothing=smoothing, z_loss=z_loss).sum()

    x, labels = make_normal((2, 50)), np.int32([3, -100])
    gradients = jax.vmap(jax.grad(compute_loss, (0, 1)), (0, None))(jnp.float32([0, 0.3]), 0.01)
    expected = [[x[0, 3] - x[0].mean()] * 2, [reference.logsumexp(x[0]) ** 2] * 2]
    np.testing.assert_allclose(gradients, expected, rtol=1e-5)


@pytest.mark.parametrize("weights", [{"label_smoothing": 1.5}, {"z_loss": -1.0}])
def test_traced_loss_weight_out_of_range_gives_nan(weights):
    assert np.isnan(jax.jit(cross_entropy)(make_normal((2, 3)), np.arange(2), **weights)).all()


@pytest.mark.parametrize(
    ("ignore_index", "expected"),
    [(-100, [NAN, NAN, 0, 1]), (2**32 + 1, [0, NAN, NAN, 1]), (None, [NAN, NAN, NAN, 1])],
)
def test_64_bit_labels_do_not_overflow(ignore_index, expected):
    labels = np.int64([2**32 + 1, 2**32 - 100, -100, 1])
    losses = cross_entropy(np.zeros((4, 3)), labels, ignore_index=ignore_index)
    assert_values(losses, np.multiply(expected, np.log(3)))


@pytest.mark.parametrize(("label", "expected"), [(1, [6e34, -1, 0]), (0, [6e34, 0, 0])])
def test_z_loss_gradient_does_not_overflow(statistics_variant, label, expected):
    loss = statistics_variant.jit_loss(labels=np.int32(label), z_loss=1e-4)
    assert_values(jax.grad(loss)(np.float32([3e38, 0, 0])), expected)


def test_hessian_tolerates_a_row_max_that_was_rounded_differently(variant):
    """Without jit, the two passes can differ in the last bit of a capped logit."""
    x, labels = make_normal((16, 4)) * 20, np.zeros(16, np.int32)
    loss = variant.bind(cross_entropy, softcap=30.0, scale=0.7)
    compute_hessian = jax.hessian(lambda x: loss(x, labels).sum())
    expected = jax.hessian(lambda x: -jax.nn.log_softmax(30 * jnp.tanh(x * 0.7 / 30))[:, 0].sum())
    with jax.disable_jit():
        np.testing.assert_allclose(compute_hessian(x), expected(x), atol=1e-5)

"""The losses and gradients of `linear_cross_entropy`, against float64 and at known values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax
from jaxsoftmax import linear_cross_entropy
from tests import reference
from tests.helpers.assertions import assert_gradient, assert_values, compute_relative_error
from tests.helpers.inputs import NAN, make_labels, make_normal
from tests.helpers.lowering import get_ffi_targets
from tests.helpers.random_cases import SEEDS

HIDDEN, KERNEL, LABELS = make_normal((6, 4)), make_normal((4, 9), seed=1), np.arange(6)
REDUCTIONS = ["none", "sum", "mean"]


def compute_vjp(loss, arrays, cotangent):
    result, pullback = jax.vjp(lambda arrays: loss(**arrays), arrays)
    return result, pullback(jnp.asarray(cotangent, result.dtype))[0]


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_random_problems(variant, limit_chunk_size, seed):
    rng = np.random.default_rng(seed)
    batch_shape = [(rng.integers(20, 90),), (3, rng.integers(7, 30)), (2, 1, 19)][rng.integers(3)]
    feature_count, class_count = rng.integers(1, 40), rng.choice([5, 64, 131, 1000])
    dtype = str(rng.choice(["float32", "float32", "bfloat16", "float16"]))
    arrays = {
        "hidden": make_normal((*batch_shape, feature_count), dtype, seed),
        "kernel": make_normal((feature_count, class_count), dtype, seed + 1, feature_count**-0.5),
    }
    if rng.random() < 0.5:
        arrays["bias"] = make_normal(class_count, rng.choice([dtype, "float32"]), seed + 2)
    options = {"scale": 0.7, "softcap": 3.0, "label_smoothing": 0.1, "z_loss": 0.01}
    options = {name: value for name, value in options.items() if rng.random() < 0.4}
    labels, reduction = make_labels(batch_shape, class_count, seed), REDUCTIONS[rng.integers(3)]
    weights = rng.random(batch_shape, np.float32) if rng.random() < 0.5 else None
    cotangent = rng.standard_normal(batch_shape if reduction == "none" else (), np.float32)
    limit_chunk_size(int(rng.integers(1, 19)))

    loss = variant.bind(
        linear_cross_entropy,
        labels=labels,
        weights=weights,
        reduction=reduction,
        precision="highest",
        **options,
    )
    result, gradients = jax.jit(lambda arrays: compute_vjp(loss, arrays, cotangent))(arrays)

    factors = np.ones(batch_shape) if weights is None else np.float64(weights)
    factors /= factors[labels != -100].sum() if reduction == "mean" else 1
    losses, *expected = reference.linear_cross_entropy(
        **arrays, labels=labels, cotangent=cotangent * factors, **options
    )
    losses = losses * factors if reduction == "none" else (losses * factors).sum()
    # The logits and their gradient are rounded to `dtype`, as in stock JAX.
    bound = 1e-5 if dtype == "float32" else 2 * float(jnp.finfo(dtype).eps)
    assert result.dtype == np.float32
    assert compute_relative_error(result, losses) < bound
    for name, expected_gradient in zip(arrays, expected, strict=False):
        assert gradients[name].dtype == arrays[name].dtype
        assert_gradient(gradients[name], expected_gradient, bound)


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_kernel_gradient_accumulates_in_float32(variant, limit_chunk_size, reduction):
    limit_chunk_size(4)
    hidden, kernel = HIDDEN[:4].astype(jnp.bfloat16), KERNEL.astype(jnp.bfloat16)

    def compute_gradient(count):
        arrays = np.tile(hidden, (count, 1)), np.tile(LABELS[:4], count)
        loss = variant.bind(linear_cross_entropy, reduction=reduction)
        return jax.grad(lambda kernel: loss(arrays[0], kernel, arrays[1]).sum())(kernel)

    assert_values(compute_gradient(1024), 1024 * np.float64(compute_gradient(1)))


def test_cotangent_selects_one_token(variant):
    loss = variant.bind(
        linear_cross_entropy, hidden=HIDDEN[:2], labels=LABELS[:2], precision="highest"
    )
    _, gradients = compute_vjp(loss, {"kernel": KERNEL}, [0, 1])
    expected = reference.linear_cross_entropy(HIDDEN[1:2], KERNEL, LABELS[1:2], [1])[2]
    assert_gradient(gradients["kernel"], expected)


def test_float16_loss_scale_reaches_the_logits(variant):
    """Each logit's gradient is 2**-14. Without the loss scale it would be 2**-30, which is 0."""
    token_count, class_count = 8192, 2**17
    hidden, labels = np.ones((4, 1), np.float16), np.zeros(4, np.int32)
    weights = np.float32([1, 1, 1, 1]) / token_count

    def compute_scaled_loss(bias):
        kernel = jnp.zeros((1, class_count), np.float16)
        loss = variant.bind(linear_cross_entropy, bias=bias, weights=weights, reduction="sum")
        return 65536 * loss(hidden, kernel, labels)

    gradient = jax.jit(jax.grad(compute_scaled_loss))(np.zeros(class_count, np.float16))
    np.testing.assert_array_equal(gradient[1:], 4 * 2.0**-14)


def test_small_loss_from_the_bias(variant):
    loss = variant.bind(linear_cross_entropy, bias=np.float32([0, 10]))
    assert_values(
        loss(np.ones(3, np.float32), np.zeros((3, 2), np.float32), 1), np.log1p(np.exp(-10))
    )


@pytest.mark.parametrize("options", [{"softcap": 5}, {"scale": -1.0}, {"label_smoothing": 0.5}])
def test_padded_classes_stay_out(variant, options):
    loss = variant.bind(linear_cross_entropy, return_statistics=True, **options)
    result, statistics = loss(np.ones(1, np.float32), np.full((1, 1031), -200, np.float32), 1030)
    assert_values(result, np.log(1031))
    assert_values(statistics.entropy, np.log(1031))
    assert statistics.argmax == 0


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_padding_tokens_may_hold_anything(variant, reduction):
    hidden, labels = HIDDEN.copy(), np.array([0, 1, 2, -100, -1, 5])
    hidden[3:], weights = NAN, np.float32([1, 2, 1, 1, 0, 0])

    def compute_gradients(count):
        loss = variant.bind(linear_cross_entropy, weights=weights[:count], reduction=reduction)
        return jax.value_and_grad(lambda *arrays: loss(*arrays, labels[:count]).sum(), (0, 1))(
            hidden[:count], KERNEL
        )

    (result, gradients), (expected, expected_gradients) = compute_gradients(6), compute_gradients(3)
    np.testing.assert_allclose(result, expected, rtol=1e-3)
    np.testing.assert_array_equal(gradients[0][3:], 0)
    assert_gradient(gradients[1], np.float64(expected_gradients[1]), 2e-3)


def test_nan_and_bad_labels_are_not_hidden(variant):
    loss = variant.bind(linear_cross_entropy, reduction="mean")
    for hidden, labels in ((HIDDEN * [1, 1, NAN, 1], LABELS), (HIDDEN, LABELS + 4)):
        value, gradient = jax.value_and_grad(loss, 1)(np.float32(hidden), KERNEL, labels)
        assert np.isnan(value)
        assert np.isnan(gradient).all()


@pytest.mark.parametrize(
    ("token_count", "options"), [(6, {"weights": 0.0}), (6, {"ignore_index": 3}), (0, {})]
)
def test_mean_without_weight_is_zero(variant, token_count, options):
    loss = variant.bind(linear_cross_entropy, reduction="mean", **options)
    labels = np.full(token_count, 3)
    value, gradient = jax.value_and_grad(loss, 1)(HIDDEN[:token_count], KERNEL, labels)
    np.testing.assert_array_equal([value, *gradient.ravel()], 0)


@pytest.mark.parametrize("dtype", ["float64"])
def test_float64(variant, dtype):
    hidden, kernel = HIDDEN.astype(dtype), KERNEL.astype(dtype)
    expected = reference.linear_cross_entropy(hidden, kernel, LABELS, np.ones(6))
    loss = variant.bind(linear_cross_entropy, reduction="sum")
    value, gradient = jax.value_and_grad(loss, 1)(hidden, kernel, LABELS)
    assert_values(value, expected[0].sum())
    assert_gradient(gradient, expected[2])


def test_explain_names_the_row_kernels(extension):
    step = jax.grad(
        lambda kernel: linear_cross_entropy(HIDDEN, kernel, LABELS, implementation="cuda").sum()
    )
    assert get_ffi_targets(step, KERNEL) == ["row_statistics", "row_statistics_grad"]
    step = jax.grad(lambda kernel: linear_cross_entropy(HIDDEN, kernel, LABELS).sum())
    steps = [(each.op, each.direction) for each in jaxsoftmax.explain(step, KERNEL)]
    assert steps == [("linear_cross_entropy", "forward"), ("linear_cross_entropy", "backward")]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"kernel": KERNEL.T}, ValueError, r"\(6, 4\) and \(9, 4\).*embedding\.T"),
        ({"labels": LABELS[:5]}, ValueError, r"labels must have shape \(6,\)"),
        ({"labels": LABELS * 1.0}, TypeError, "labels must be integers"),
        ({"bias": np.ones(4)}, ValueError, r"bias must have shape \(9,\)"),
        ({"weights": np.ones((6, 1))}, ValueError, r"weights must have shape \(6,\)"),
        ({"scale": np.ones(6)}, ValueError, r"scale must have shape \(6, 1\)"),
        ({"hidden": HIDDEN * 1j}, TypeError, "hidden must be real"),
        ({"reduction": "average"}, ValueError, "reduction must be one of"),
        ({"precision": "exact"}, ValueError, "[Pp]recision"),
        ({"z_loss": -1}, ValueError, "z_loss"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        linear_cross_entropy(**{"hidden": HIDDEN, "kernel": KERNEL, "labels": LABELS} | options)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_weight_of_an_ignored_token_may_hold_anything(reduction):
    labels, weights = np.array([0, -100, -100]), np.float32([1, NAN, np.inf])
    result = linear_cross_entropy(HIDDEN[:3], KERNEL, labels, weights=weights, reduction=reduction)
    np.testing.assert_allclose(result.sum(), linear_cross_entropy(HIDDEN[0], KERNEL, 0), rtol=1e-3)


def test_bad_label_of_weight_zero_leaves_the_gradient_of_other_weights():
    def compute_gradient(labels, weights):
        return jax.grad(
            lambda weights: linear_cross_entropy(
                HIDDEN[:3], KERNEL, labels, weights=weights, reduction="mean"
            )
        )(np.float32(weights))[:2]

    expected = compute_gradient(np.array([0, 1, -100]), [1, 1, 1])
    assert_gradient(compute_gradient(np.array([0, 1, -1]), [1, 1, 0]), np.float64(expected))

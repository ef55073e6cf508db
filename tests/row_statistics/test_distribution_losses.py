"""Entropy, soft labels, KL divergence, and the loss's `scale` and `return_statistics`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsoftmax
from tests import reference
from tests.helpers.assertions import assert_derivatives_close, assert_gradient, assert_values
from tests.helpers.inputs import INF, NAN, make_labels, make_mask, make_normal
from tests.helpers.operators import DISTRIBUTION_LOSSES, cross_entropy
from tests.helpers.transformations import TRANSFORMATIONS, X, run_with_gradients

entropy = jaxsoftmax.softmax_entropy
soft_loss = jaxsoftmax.softmax_cross_entropy
divergence = jaxsoftmax.softmax_kl_divergence
parametrize_losses = pytest.mark.parametrize("name", DISTRIBUTION_LOSSES)


def compute_value_and_gradients(function, *arrays):
    arrays = [np.array(each, np.float32) for each in arrays]
    return jax.jit(jax.value_and_grad(function, range(len(arrays))))(*arrays)


@parametrize_losses
@pytest.mark.parametrize(
    ("dtype", "target_dtype"),
    [("bfloat16", "bfloat16"), ("float16", "float32"), ("float32", "bfloat16"), ("float64",) * 2],
)
def test_values_and_gradients(streaming_variant, name, dtype, target_dtype):
    x, where = make_normal((5, 1003), dtype, scale=3), make_mask((5, 1003))
    targets = np.abs(make_normal(x.shape, seed=2)).astype(target_dtype)
    loss, compute_expected = DISTRIBUTION_LOSSES[name]
    cotangent = make_normal(5, np.promote_types(x.dtype, np.float32), seed=1)
    result, gradients = run_with_gradients(
        streaming_variant.bind(loss), x, cotangent, targets=targets, where=where, scale=0.75
    )
    expected, *jacobians = compute_expected(x, targets, where=where, scale=0.75)
    assert_values(result, expected, log=True)
    for gradient, jacobian in zip((gradients["x"], gradients["targets"]), jacobians, strict=False):
        assert_gradient(gradient, jacobian * cotangent[:, None])
        assert not np.asarray(gradient)[~where].any()


@pytest.mark.parametrize(("shape", "axis"), [((6, 1003), -1), ((3, 70, 5), 1), ((9, 4, 8), (2, 0))])
def test_statistics(streaming_variant, shape, axis):
    x = make_normal(shape, "bfloat16", scale=3).round(0).astype("bfloat16")  # Has ties.
    labels, options = make_labels(x.sum(axis).shape, 70), {"scale": 0.5, "softcap": 5.0}
    loss = streaming_variant.bind(cross_entropy, axis=axis, return_statistics=True, **options)

    def sum_results(x):
        losses, statistics = loss(x, labels, label_smoothing=0.1)
        return (losses + 2 * statistics.logsumexp + 3 * statistics.entropy).sum(), (
            losses,
            statistics,
        )

    gradient, (losses, statistics) = jax.jit(jax.grad(sum_results, has_aux=True))(x)
    z = 5 * np.tanh(np.float64(x) / 10)
    expected, loss_gradient = reference.cross_entropy(
        x, labels, axis, label_smoothing=0.1, **options
    )
    expected_entropy, entropy_gradient = reference.entropy(x, axis, **options)
    assert_values(losses, expected, log=True)
    assert_values(statistics.logsumexp, reference.logsumexp(z, axis), log=True)
    assert_values(statistics.entropy, expected_entropy, log=True)
    rows = np.moveaxis(z, axis, range(-np.size(axis), 0)).reshape(*labels.shape, -1)
    chosen = np.take_along_axis(rows, np.asarray(statistics.argmax)[..., None], -1)
    np.testing.assert_array_equal(chosen[..., 0], rows.max(-1))
    if np.size(axis) == 1:
        np.testing.assert_array_equal(statistics.argmax, rows.argmax(-1))
    logsumexp_gradient = reference.softmax(z, axis) * 0.5 * (1 - (z / 5) ** 2)
    assert_gradient(gradient, loss_gradient + 2 * logsumexp_gradient + 3 * entropy_gradient)


def test_statistics_of_special_rows(streaming_variant):
    x = np.full((6, 300), -INF, np.float32)
    x[0, [7, 200]], x[1, 299], x[2, [3, 9]], x[3, [1, 2]] = 1, np.finfo(x.dtype).min, (1, NAN), INF
    x[5], where = 0, np.arange(6)[:, None] < 5
    loss = streaming_variant.jit_loss(return_statistics=True, where=where)
    losses, statistics = loss(x, np.array([-100, 299, 3, 1, 0, 0]))
    assert_values(losses, np.array([0, 0, NAN, NAN, INF, 0]))
    expected = [1 + np.log(2), x[1, 299], NAN, INF, -INF, -INF]
    assert_values(statistics.logsumexp, np.array(expected, np.float64))
    assert_values(statistics.entropy, np.array([np.log(2), 0, NAN, NAN, 0, 0]))
    np.testing.assert_array_equal(statistics.argmax, [7, 299, -1, 1, -1, -1])


def test_logsumexp_gradient_does_not_depend_on_the_label(variant):
    x, loss = np.float32([[INF, 1, INF]] * 2), variant.jit_loss(return_statistics=True)
    gradient = jax.grad(lambda x: loss(x, np.arange(2))[1].logsumexp.sum())(x)
    assert_values(gradient, np.array([[0.5, 0, 0.5]] * 2))


def test_zero_times_log_zero_is_zero(streaming_variant):
    value, (gradient,) = compute_value_and_gradients(streaming_variant.bind(entropy), [0, 0, -INF])
    assert_values(value, np.log(2))
    np.testing.assert_array_equal(gradient, 0)
    for x in ([0, -INF], [0, -200], [-INF, -INF], [np.finfo(np.float32).min, 0]):
        value, gradients = compute_value_and_gradients(streaming_variant.bind(divergence), x, x)
        np.testing.assert_array_equal([value, *np.ravel(gradients)], 0)
    value, gradients = compute_value_and_gradients(
        streaming_variant.bind(soft_loss), [0, 0, -INF], [1, 0, 0]
    )
    assert_values(value, np.log(2))
    assert_values(jnp.stack(gradients), np.array([[-0.5, 0.5, 0], [np.log(2), np.log(2), 0]]))


def test_target_on_an_impossible_class_gives_infinity(variant):
    x = np.array([0, -INF], np.float32)
    for loss, targets in ((soft_loss, [0.5, 0.5]), (divergence, [0, 0])):
        value, gradients = compute_value_and_gradients(variant.bind(loss), x, targets)
        assert value == INF
        assert_values(gradients[0], np.array([0.5, -0.5]))


def test_divergence_ignores_offsets_and_is_not_negative(streaming_variant):
    x = (make_normal((64, 500), scale=3) * 64).round() / 64
    loss = jax.jit(streaming_variant.bind(divergence))
    np.testing.assert_array_equal(loss(x + 4096, x), 0)
    nearby = loss(x + make_normal(x.shape, seed=1, scale=1e-5), x)
    assert ((nearby >= 0) & (nearby < 1e-6)).all()


def test_teacher_with_an_additive_mask(streaming_variant):
    x, target = make_normal((2, 700)), make_normal((2, 700), seed=1)
    x[:, :400], target[:, :400] = -INF, -1e30
    result = jax.jit(streaming_variant.bind(divergence))(x, target)
    assert_values(result, reference.kl_divergence(x[:, 400:], target[:, 400:])[0], log=True)


@parametrize_losses
def test_zero_cotangent_gives_zero_gradient(variant, name):
    x = make_normal((3, 200))
    x[1], x[2, 0] = NAN, INF
    loss, scale = variant.bind(DISTRIBUTION_LOSSES[name][0]), np.ones((3, 1), np.float32)
    result, gradients = run_with_gradients(
        loss, x, np.float32([1, 0, 0]), targets=np.abs(x[:, ::-1]), scale=scale
    )
    assert np.isnan(result[1:]).all()
    for gradient in gradients.values():
        assert np.isfinite(gradient).all()
        np.testing.assert_array_equal(gradient[1:], 0)


@parametrize_losses
def test_row_mask_and_additive_mask(variant, name):
    loss = functools.partial(variant.bind(DISTRIBUTION_LOSSES[name][0]), X, np.abs(X[::-1]))
    expected = np.asarray(loss()) * [1, 0, 1]
    np.testing.assert_allclose(loss(where=np.array([True, False, True])), expected, rtol=1e-6)
    assert np.isnan(loss(where=np.float32([0, 0, 0, -1e9, 0, 0]))).all()


def compute_stock_loss(name, x, targets, scale):
    log_probabilities = jax.nn.log_softmax(x * scale)
    if name == "soft labels":
        return optax.softmax_cross_entropy(x * scale, targets)
    if name == "divergence":
        return optax.losses.kl_divergence_with_log_targets(
            log_probabilities, jax.nn.log_softmax(targets * scale)
        )
    entropies = -(jnp.exp(log_probabilities) * log_probabilities).sum(-1)
    if name == "entropy":
        return entropies
    return entropies * jax.nn.logsumexp(x * scale, -1) - log_probabilities[:, 2]


def compute_loss(name, x, targets, scale, **options):
    if name != "statistics":
        return DISTRIBUTION_LOSSES[name][0](x, targets, scale=scale, **options)
    labels = np.full(len(x), 2)
    losses, statistics = cross_entropy(x, labels, scale=scale, return_statistics=True, **options)
    return statistics.entropy * statistics.logsumexp + losses


@pytest.mark.parametrize("name", [*DISTRIBUTION_LOSSES, "statistics"])
@pytest.mark.parametrize(
    "transformation", ["jvp", "hessian", "reverse over reverse", "vmap of grad", "grad of vmap"]
)
def test_derivatives_in_logits_targets_and_scale(variant, name, transformation):
    def apply(loss, x):
        return loss(name, x, jnp.sin(x[::-1]) ** 2, 1 + 0.1 * x[:, :1])[:, None] * x / 8

    actual, expected = (
        jax.jit(TRANSFORMATIONS[transformation](functools.partial(apply, loss)))(X)
        for loss in (variant.bind(compute_loss), compute_stock_loss)
    )
    assert_derivatives_close(actual, expected)


@pytest.mark.parametrize("name", [*DISTRIBUTION_LOSSES, "statistics"])
def test_classes_across_a_named_axis(variant, name):
    def compute_split(x):
        loss = functools.partial(variant.bind(compute_loss, axis_name="class"), name, scale=0.5)
        x = x.reshape(3, 2, 3)
        return jax.vmap(loss, 1, axis_name="class")(x, jnp.maximum(x[::-1], 0)).mean(0).sum()

    def compute_whole(x):
        return compute_stock_loss(name, x, jnp.maximum(x[::-1], 0), 0.5).sum()

    for transform in (lambda function: function, jax.grad, jax.hessian):
        assert_derivatives_close(jax.jit(transform(compute_split))(X), transform(compute_whole)(X))


def test_soft_labels_broadcast_and_may_be_integers(variant):
    one_hot = np.eye(6, dtype=np.int32)[[1, 0, 5]]
    for labels in (one_hot, one_hot.astype(bool), np.full(6, 0.5, np.float32)):
        expected = reference.soft_label_cross_entropy(X, labels)[0]
        assert_values(variant.bind(soft_loss)(X, labels), expected, log=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: soft_loss(np.ones((3, 3)), np.arange(3)), TypeError, "with_integer_labels"),
        (lambda: soft_loss(X, np.zeros((3, 1), int)), TypeError, "with_integer_labels"),
        (lambda: divergence(X, X.T), ValueError, r"target_logits of shape \(6, 3\)"),
        (lambda: divergence(X, X * 1j), TypeError, "target_logits must be real"),
        (lambda: entropy(X, scale=np.ones(6)), ValueError, "scale must have size 1"),
        (lambda: entropy(np.ones((3, 3)), where=np.ones(3, bool)), ValueError, "ambiguous"),
        (lambda: cross_entropy(X, [0] * 3, return_statistics="no"), TypeError, "return_statistics"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_strict_promotion_rules_on_large_16_bit_logits():
    logits, labels = make_normal((64, 1024), "bfloat16"), np.arange(64, dtype=np.int32)

    def run_losses():
        return [
            jaxsoftmax.softmax_cross_entropy_with_integer_labels(
                logits, labels, return_statistics=True
            ),
            jaxsoftmax.softmax_cross_entropy(logits, abs(logits)),
            jaxsoftmax.softmax_kl_divergence(logits, -logits),
            jaxsoftmax.softmax_entropy(logits),
            jaxsoftmax.logsumexp(logits, -1),
        ]

    with jax.numpy_dtype_promotion("strict"):
        actual = run_losses()
    jax.tree.map(np.testing.assert_array_equal, actual, run_losses())

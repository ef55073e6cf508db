"""The pure-JAX forms on each side of the sizes in `cpu_tuning`, with XLA's fusions for them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax
from tests import reference
from tests.helpers.assertions import assert_gradient, assert_values
from tests.helpers.inputs import make_labels, make_normal
from tests.helpers.kernel_variants import KernelVariant
from tests.helpers.operators import DISTRIBUTION_LOSSES
from tests.helpers.transformations import run_with_gradients

XLA = KernelVariant("xla")

pytestmark = pytest.mark.parametrize(
    "shape",
    [
        (9, 40, 1),
        (80, 64, 1),
        (80, 500, 1),
        (4100, 40, 1),
        (2100, 16, 1),
        (9000, 4, 1),
        (12, 50, 90),
    ],
    ids=str,
)


def make_special_logits(shape, dtype):
    """Row 0 is dominated, row 1 has two maxima, and rows 2 to 4 hold non-finite logits."""
    logits = make_normal(shape, dtype)
    logits[0, 1], logits[1, :2] = 30, 30
    logits[2, 0], logits[3, 2], logits[4, :2] = -np.inf, np.nan, np.inf
    return logits


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_log_softmax(shape, dtype):
    logits = make_special_logits(shape, dtype)
    result, expected = XLA.jit_softmax(True, axis=1)(logits), reference.get_softmax(True)(logits, 1)
    assert_values(result, expected, log=True)
    np.testing.assert_allclose(np.float32(result[0, 1]), expected[0, 1], rtol=1e-2)


def test_logsumexp(shape):
    logits, cotangent = make_special_logits(shape, "float32"), np.ones(shape[::2], np.float32)
    logits[0] -= 30
    result, gradients = run_with_gradients(XLA.jit_logsumexp(axis=1), logits, cotangent)
    expected = reference.logsumexp(logits, 1)
    assert_values(result, expected, log=True)
    np.testing.assert_allclose(result[0], expected[0], rtol=1e-4)
    assert_gradient(gradients["x"], reference.compute_logsumexp_gradient(logits, 1))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {}),
        ("float64", {"ignore_index": 3}),
        ("bfloat16", {"label_smoothing": 0.1, "z_loss": 1e-3, "softcap": 20.0}),
    ],
)
def test_loss(shape, dtype, options):
    logits, labels = make_special_logits(shape, dtype), make_labels(shape[::2], shape[1])
    logits[5, 0], logits[6, 0] = np.nan, np.inf
    labels[:3], labels[5:7] = 1, options.get("ignore_index", -100)
    XLA.check_loss(logits, labels, axis=1, **options)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "softmax_entropy"])
def test_scaled_logits_are_rounded_before_subtracting_row_max(shape, name):
    function = XLA.jit_operator(getattr(jaxsoftmax, name), axis=1, scale=1 / 0.7)
    result = jax.jit(function)(jnp.full(shape, -1e30, np.float32))
    expected = {"softmax": 1 / shape[1], "log_softmax": -np.log(shape[1])}
    np.testing.assert_allclose(result, expected.get(name, np.log(shape[1])), rtol=1e-5)


@pytest.mark.parametrize("name", DISTRIBUTION_LOSSES)
def test_distribution_loss(shape, name):
    logits, targets = make_special_logits(shape, "bfloat16"), make_normal(shape, "bfloat16", seed=1)
    if name == "divergence":
        targets[5, 1], targets[6, 0] = 30, -np.inf
    else:
        targets = (np.abs(targets) / shape[1]).astype(targets.dtype)
    loss, compute_expected = DISTRIBUTION_LOSSES[name]
    for rows in (slice(None), np.isfinite(logits).all((1, 2))):  # Guarded, then speculative.
        arrays = logits[rows], targets[rows]
        cotangent = np.ones((len(arrays[0]), shape[2]), np.float32)
        cotangent[3] = 0
        expected, jacobian, *_ = compute_expected(*arrays, 1)
        result, gradients = run_with_gradients(
            XLA.jit_operator(loss, axis=1, targets=arrays[1]), arrays[0], cotangent
        )
        assert_values(result, expected, log=True, atol=1e-5)
        assert_gradient(gradients["x"], np.where(cotangent[:, None] == 0, 0, jacobian))


def test_tangent_of_a_nan_row_is_nan(shape):
    logits, tangent = make_special_logits(shape, "float32"), np.zeros(shape, np.float32)
    tangent[:, 0], tangent[:, 1] = 1, -1
    _, result = jax.jvp(XLA.jit_logsumexp(axis=1), (logits,), (tangent,))
    assert np.isnan(result[3]).all() and np.isfinite(result[5:]).all()


def test_gradient_penalty_is_finite_with_an_ignored_row(shape):
    """The slope of the norm is NaN at that row's gradient of 0."""
    logits, labels = make_normal(shape), np.zeros(shape[::2], np.int32)

    @jax.grad
    def differentiate_penalty(weight, logits, labels):
        gradient = jax.grad(lambda x: XLA.jit_loss(axis=1)(x, labels).sum())(logits * weight)
        return jnp.linalg.norm(gradient, axis=1).sum()

    labels[0] = -100
    differentiate = jax.jit(differentiate_penalty)
    expected = differentiate(1.0, logits[1:], labels[1:])
    np.testing.assert_allclose(differentiate(1.0, logits, labels), expected, 1e-4, equal_nan=False)

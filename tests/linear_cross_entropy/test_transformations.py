"""`linear_cross_entropy` under JAX's transformations, against the loss of materialized logits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsoftmax import linear_cross_entropy
from tests.helpers.assertions import assert_derivatives_close
from tests.helpers.inputs import make_labels, make_normal
from tests.helpers.operators import compute_materialized_loss
from tests.helpers.transformations import TRANSFORMATIONS, X

LABELS = np.array([1, -100, 4])
ARRAYS = {
    "hidden": make_normal((2, 7, 4)),
    "kernel": make_normal((2, 4, 9), seed=1),
    "bias": make_normal((2, 9), seed=2),
    "weights": np.abs(make_normal((2, 7), seed=3)),
    "scale": np.float32([0.5, 2]),
    "z_loss": np.float32([0.01, 0.1]),
}


@pytest.fixture(autouse=True)
def use_full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize(
    ("transformation", "reduction"),
    [(name, "mean") for name in TRANSFORMATIONS if name not in ("third order", "hessian of scan")]
    + [(name, "none") for name in ("jvp", "hessian", "reverse over reverse")],
)
def test_derivatives_in_every_argument(variant, limit_chunk_size, transformation, reduction):
    limit_chunk_size(2)

    def apply(loss, x):
        options = {"weights": x[:, 0] ** 2, "scale": 1 + x[:, 1:2] / 4, "z_loss": x[0, 0] ** 2}
        result, statistics = loss(
            x[:, :3],
            jnp.sin(x),
            LABELS,
            bias=x[0],
            reduction=reduction,
            return_statistics=True,
            **options,
        )
        return (result + statistics.entropy)[:, None] * x / 8

    actual, expected = (
        jax.jit(TRANSFORMATIONS[transformation](functools.partial(apply, loss)))(X)
        for loss in (variant.bind(linear_cross_entropy), compute_materialized_loss)
    )
    assert_derivatives_close(actual, expected)


@pytest.mark.parametrize("mapped", [["hidden"], ["kernel"], ["bias", "scale"], [*ARRAYS]], ids=str)
@pytest.mark.parametrize("is_grad_outside", [False, True])
def test_vmap(variant, limit_chunk_size, mapped, is_grad_outside):
    limit_chunk_size(4)
    arrays = {name: each if name in mapped else each[0] for name, each in ARRAYS.items()}
    axes = ({name: 0 if name in mapped else None for name in arrays},)

    def compute_gradients(loss):
        def compute_mean(arrays):
            return loss(**arrays, labels=make_labels(7, 9), reduction="mean")

        if is_grad_outside:
            return jax.grad(
                lambda arrays: jax.vmap(compute_mean, axes)(arrays) @ jnp.array([1.0, 3])
            )
        return jax.vmap(jax.grad(compute_mean), axes)

    actual, expected = (
        jax.jit(compute_gradients(loss))(arrays)
        for loss in (variant.bind(linear_cross_entropy), compute_materialized_loss)
    )
    jax.tree.map(assert_derivatives_close, actual, expected)


def test_export_with_a_symbolic_token_count(limit_chunk_size):
    hidden, kernel, labels = ARRAYS["hidden"][0], ARRAYS["kernel"][0], make_labels(7, 9)
    limit_chunk_size(4)
    step = jax.jit(jax.grad(functools.partial(linear_cross_entropy, reduction="mean"), 1))
    specs = jax.export.symbolic_args_specs((hidden, kernel, labels), ("n, _", None, "n"))
    exported = jax.export.export(step)(*specs)
    assert_derivatives_close(exported.call(hidden, kernel, labels), step(hidden, kernel, labels))

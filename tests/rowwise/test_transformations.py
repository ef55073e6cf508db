"""The operators under JAX transformations and debug modes, against naive formulas."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import reference
from tests.helpers.assertions import assert_derivatives_close, assert_values
from tests.helpers.inputs import INF, NAN, make_mask, make_normal
from tests.helpers.operators import parametrize_operators
from tests.helpers.transformations import TRANSFORMATIONS, WEIGHTS, X, make_loss

WHERE = np.array([[1, 1, 0, 1, 0, 1], [0] * 6, [1] * 6], bool)


def compute_naive_softmax(log, x, where):
    weights = jnp.where(where, jnp.exp(x), 0)
    sum_exp = jnp.where(where.any(-1, keepdims=True), weights.sum(-1, keepdims=True), 1)
    return jnp.where(where, x - jnp.log(sum_exp), -jnp.inf) if log else weights / sum_exp


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_derivatives(variant, log, name):
    def apply_transformation(f):
        return jax.jit(TRANSFORMATIONS[name](lambda x: jnp.where(WHERE, f(x), 0)))(X)

    actual = apply_transformation(variant.jit_softmax(log, where=WHERE))
    expected = apply_transformation(lambda x: compute_naive_softmax(log, x, WHERE))
    assert_derivatives_close(actual, expected)


@pytest.mark.parametrize(
    "name", ["grad", "jvp", "hessian", "reverse over reverse", "remat", "scan", "vmap of grad"]
)
@pytest.mark.parametrize("residual", ["result", "logits"])
def test_derivatives_through_the_options(variant, residual, name):
    is_valid = WHERE & np.tri(3, 6, 2, dtype=bool)

    def get_operands(x):
        if residual == "result":
            return {"scale": 0.7, "bias": jnp.cos(x[0])}
        return {"scale": x[:, :1], "bias": jnp.cos(x[0]), "sink": x[0, 0], "softcap": 1.5}

    def run_operator(x):
        options = {"where": WHERE, "local_window_size": (9, 2)}
        function = variant.jit_softmax(False, **options, **get_operands(x))
        return function(jnp.where(is_valid, x, np.nan))

    def run_formula(x):
        operands = get_operands(x)
        z = x * operands["scale"]
        z = (1.5 * jnp.tanh(z / 1.5) if "softcap" in operands else z) + operands["bias"]
        weights = jnp.where(is_valid, jnp.exp(z), 0)
        sink = jnp.exp(operands["sink"]) if "sink" in operands else ~is_valid.any(-1, keepdims=True)
        return weights / (weights.sum(-1, keepdims=True) + sink)

    actual, expected = (jax.jit(TRANSFORMATIONS[name](f))(X) for f in (run_operator, run_formula))
    assert_derivatives_close(actual, expected)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.parametrize("operator", ["logsumexp", "loss"])
def test_derivatives_of_the_reductions(variant, operator, name):
    labels, where = np.array([3, -100, 0]), WHERE | (np.arange(6) == 0)
    options = {"label_smoothing": 0.2, "z_loss": 0.1, "softcap": 1.5}

    def run_operator(x):
        x = jnp.where(where, x, np.nan)
        if operator == "logsumexp":
            return variant.jit_logsumexp(axis=1, where=where, keepdims=True)(x)
        return variant.jit_loss(labels=labels, where=where, **options)(x)[:, None]

    def run_formula(x):
        z = x if operator == "logsumexp" else 1.5 * jnp.tanh(x / 1.5)
        lse = jnp.log(jnp.exp(z).sum(1, where=where))
        loss = lse - 0.8 * z[[0, 1, 2], [3, 0, 0]] - 0.2 * z.mean(1, where=where) + 0.1 * lse**2
        return (lse if operator == "logsumexp" else loss * (labels >= 0))[:, None]

    actual, expected = (jax.jit(TRANSFORMATIONS[name](f))(X) for f in (run_operator, run_formula))
    assert_derivatives_close(actual, expected)


@pytest.mark.parametrize("mapped", ["x", "scale", "bias", "lengths", "sink"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_vmap_over_one_operand(variant, mapped, axis):
    stacks = {
        "x": make_normal((4, 5, 7)),
        "scale": make_normal((4, 5, 1), seed=1),
        "bias": make_normal((4, 1, 7), seed=2),
        "lengths": np.arange(4).reshape(4, 1, 1),
        "sink": make_normal((4, 1, 1), seed=3),
    }
    arrays = {name: stack if name == mapped else stack[0] for name, stack in stacks.items()}

    def function(value):
        return variant.jit_softmax(False, is_causal=True)(**arrays | {mapped: value})

    result = jax.vmap(function, axis)(np.moveaxis(stacks[mapped], 0, axis))
    assert_values(result, reference.softmax(**arrays, is_causal=True))


@pytest.mark.parametrize("dtype", ["float64"])
def test_second_derivative_where_one_logit_dominates(variant, dtype):
    x = np.array([4, 0, -1], dtype)
    functions = variant.jit_softmax(True), jax.nn.log_softmax
    actual, expected = (jax.hessian(lambda x, f=f: jnp.sum(f(x) ** 2))(x) for f in functions)
    np.testing.assert_allclose(actual, expected, rtol=1e-10)


def test_tangent_has_the_result_dtype(variant, log):
    x = X.astype(jnp.bfloat16)
    _, tangent = jax.jvp(variant.jit_softmax(log, dtype=jnp.float32), (x,), (x,))
    x = x.astype(np.float32)
    _, expected = jax.jvp(variant.jit_softmax(log), (x,), (x,))
    np.testing.assert_allclose(tangent, expected, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    "in_axes", [(0, 0), (0, None), (None, 0), (1, 0), (0, 2), (2, None), (None, 2)]
)
def test_vmap(variant, log, in_axes):
    arrays = make_normal((4, 3, 7)), make_mask((4, 1, 7))
    arguments = [
        array[0] if axis is None else np.moveaxis(array, 0, axis)
        for array, axis in zip(arrays, in_axes, strict=True)
    ]
    softmax = variant.jit_softmax(log)
    result = jax.vmap(lambda x, where: softmax(x, where=where), in_axes)(*arguments)
    x, where = (a[:1] if axis is None else a for a, axis in zip(arrays, in_axes, strict=True))
    assert_values(result, reference.get_softmax(log)(x, where=where), log)


def test_nested_vmap(variant, log):
    x, where = make_normal((2, 3, 4, 7)), make_mask((2, 4, 7))
    map_heads = jax.vmap(lambda x, where: variant.jit_softmax(log)(x, where=where), (0, None))
    expected = reference.get_softmax(log)(x, where=where[:, None])
    assert_values(jax.vmap(map_heads)(x, where), expected, log)


def test_disable_jit(variant, log):
    with jax.disable_jit():
        actual = jax.grad(make_loss(variant.jit_softmax(log)))(X)
    expected = jax.grad(make_loss(variant.jit_softmax(log)))(X)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_strict_promotion_rules(variant, log):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        x = X.astype(jnp.bfloat16)
        variant.check_softmax(log, x, WHERE[0], dtype="float32")
        options = {"scale": 2, "softcap": 3, "min_logit": -1, "is_causal": True, "lengths": 2}
        arrays = {"bias": WEIGHTS[0], "sink": WEIGHTS[:, :1]}
        variant.check_softmax(log, x, fully_masked="uniform", **options, **arrays)


@parametrize_operators
@pytest.mark.parametrize("disables_jit", [False, True])
def test_debug_nans_reports_a_nan_result(function, disables_jit):
    with jax.debug_nans(), jax.disable_jit(disables_jit), pytest.raises(FloatingPointError):
        function(np.float32([[NAN if "logsumexp" in repr(function) else INF, 0]]))


@parametrize_operators
@pytest.mark.parametrize("where", [None, np.ones(3, np.float32)])
def test_debug_modes_accept_finite_logits(function, where):
    step = jax.value_and_grad(lambda x: function(x, where=where)[0].sum())
    expected = step(make_normal((2, 3)))
    with jax.debug_nans(), jax.debug_infs(), jax.disable_jit():
        actual = step(make_normal((2, 3)))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), actual, expected)


@parametrize_operators
@pytest.mark.parametrize("column_count", [64, 5000])
def test_caller_product_is_rounded_before_subtracting_row_max(function, column_count):
    def step(x):
        result, pullback = jax.vjp(function, x / 0.7)
        return result, pullback(jnp.ones_like(result))

    x = np.full((2, column_count), -1e30, np.float32)
    np.testing.assert_allclose(jax.jit(lambda x: function(x / 0.7))(x), step(x)[0], rtol=1e-5)
    compare = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6, equal_nan=False)
    jax.tree.map(compare, jax.jit(step)(x), step(x))

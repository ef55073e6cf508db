"""Rows that span a named vmap axis. On a GPU this runs the same kernels as a sharded row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import reference
from tests.helpers.assertions import (
    GRADIENT_BOUNDS,
    assert_derivatives_close,
    assert_gradient,
    assert_values,
)
from tests.helpers.inputs import (
    INF,
    NAN,
    get_row_shape,
    make_labels,
    make_mask,
    make_normal,
    make_offset_cotangent,
    sum_to_shape,
)
from tests.helpers.transformations import TRANSFORMATIONS, X, run_vjp


def map_over_shards(function, shard_count, axis=-1, is_reduction=False):
    """Splits the arrays along `axis` for a vmap named "shard", and concatenates the results."""

    def run_shards(*arrays):
        shards = (jnp.stack(jnp.split(array, shard_count, axis)) for array in arrays)
        results = jax.vmap(function, axis_name="shard")(*shards)
        return results[-1] if is_reduction else jnp.concatenate(list(results), axis)

    return run_shards


def check_sharded(variant, log, x, shard_count, axis=-1, where=None, cotangent=None, **options):
    cotangent = make_normal(x.shape, x.dtype, seed=1) if cotangent is None else cotangent
    differentiated = [name for name in ("scale", "sink") if name in options]
    masks = () if where is None else (where,)

    def function(arrays):
        operands = options | {name: arrays[name] for name in differentiated}
        local = variant.jit_softmax(log, axis=axis, axis_name="shard", **operands)
        mapped = map_over_shards(lambda x, where=None: local(x, where=where), shard_count, axis)
        return mapped(arrays["x"], *masks)

    arrays = {"x": x} | {name: options[name] for name in differentiated}
    result, gradients = jax.jit(run_vjp, static_argnums=0)(function, arrays, cotangent)
    assert_values(result, reference.get_softmax(log)(x, axis, where, **options), log)
    expected = reference.compute_gradients(log, x, cotangent, axis, where, **options)
    for name, array in arrays.items():
        bound = GRADIENT_BOUNDS[x.dtype.name]
        assert_gradient(gradients[name], sum_to_shape(array.shape, expected[name]), bound)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [((5, 3 * 9001), 1, "bfloat16"), ((70, 3 * 37), 1, "float64"), ((3 * 2001, 77), 0, "float32")],
)
def test_softmax(softmax_variant, log, shape, axis, dtype):
    x = make_normal(shape, dtype, scale=4)
    check_sharded(softmax_variant, log, x, 3, axis, cotangent=make_offset_cotangent(x))


@pytest.mark.parametrize("axis", [0, 2])
def test_combined_options(softmax_variant, log, axis):
    shape = (3000, 4, 5) if axis == 0 else (5, 4, 3000)
    row_shape = get_row_shape(shape, axis)
    options = {
        "scale": 1 + make_normal(row_shape, scale=0.1),
        "sink": make_normal((1, 4, 1), seed=2),
        "lengths": np.linspace(-100, 3100, 20, dtype=int).reshape(row_shape),
        "softcap": 4,
        "min_logit": -1,
        "fully_masked": "uniform",
    }
    x, where = make_normal(shape), make_mask(shape)
    check_sharded(softmax_variant, log, x, 4, axis, where, **options)


@pytest.mark.parametrize("window", [{"is_causal": True}, {"local_window_size": (9, 2**40)}])
def test_key_indices_are_global(variant, window):
    check_sharded(variant, False, make_normal((2, 50, 48)), 4, lengths=45, **window)


def test_special_values(variant, log):
    x, where = make_normal((7, 12)), np.ones((7, 12), bool)
    x[0, 1], x[1, 7], x[2], x[3, :8], x[4], where[5], where[6, 2:] = NAN, INF, -INF, -INF, 3e8, 0, 0
    check_sharded(variant, log, x, 3, where=where)


def test_replicated_logits(variant):
    function = variant.jit_softmax(False, axis_name="shard")
    result = jax.vmap(lambda: function(X), axis_name="shard", axis_size=4)()
    assert_values(result, np.stack([reference.softmax(X) / 4] * 4))


def test_two_axis_names_around_an_unnamed_vmap(variant):
    function = variant.jit_softmax(False, axis_name=("a", "b"), lengths=17)
    function = jax.vmap(jax.vmap(jax.vmap(function, 1, 1, axis_name="b")), axis_name="a")
    x = make_normal((2, 5, 7, 3, 4))
    assert_values(function(x), reference.softmax(x, (0, 3, 4), lengths=17))


@pytest.mark.parametrize("axis", [0, 1])
def test_loss_and_logsumexp(statistics_variant, axis):
    x, labels = make_normal((48, 4 * 1001), "bfloat16", scale=3), make_labels((48,), 4 * 1001)
    x[5, 3000:], labels[:2] = 50, (4004, -1)
    x, options = x if axis else x.T, {"label_smoothing": 0.1, "z_loss": 0.01, "axis": axis}
    shard_loss = statistics_variant.jit_loss(labels=labels, axis_name="shard", **options)
    loss = map_over_shards(shard_loss, 4, axis, is_reduction=True)
    losses, gradient = run_vjp(loss, x, np.ones(48, np.float32))
    expected = reference.cross_entropy(x, labels, **options)
    assert_values(losses, expected[0])
    assert_gradient(gradient, expected[1])
    shard_logsumexp = statistics_variant.jit_logsumexp(axis=axis, axis_name="shard")
    logsumexp = map_over_shards(shard_logsumexp, 4, axis, is_reduction=True)
    assert_values(logsumexp(x), reference.logsumexp(x, axis))


@pytest.mark.parametrize(
    "name", ["jvp", "hessian", "reverse over reverse", "remat", "vmap of grad"]
)
def test_derivatives(variant, log, name):
    sharded = map_over_shards(variant.jit_softmax(log, sink=0.5, axis_name="shard"), 3)
    unsharded = variant.jit_softmax(log, sink=0.5)
    actual, expected = (jax.jit(TRANSFORMATIONS[name](f))(X) for f in (sharded, unsharded))
    assert_derivatives_close(actual, expected)


def test_zero_cotangent_gives_zero_gradient_across_shards(variant):
    x = make_normal((2, 3, 40))
    x[1, 1, 5] = NAN
    loss = variant.jit_loss(labels=np.int32([3, 4, -1]), axis_name="shard")
    logsumexp = variant.jit_logsumexp(axis=-1, axis_name="shard")
    get_first_rows = jax.vmap(lambda x: (loss(x)[0], logsumexp(x)[0]), axis_name="shard")
    gradient = jax.grad(lambda x: sum(get_first_rows(x))[0])(x)
    assert np.isfinite(gradient).all() and not gradient[:, 1:].any()


def test_additive_mask_gives_nan_on_every_shard(variant):
    softmax = variant.jit_softmax(False, axis_name="shard", is_causal=True)
    where = np.float32([[[0, 0]] * 4, [[0, -1e9]] * 4])
    result = jax.vmap(lambda where: softmax(np.zeros((4, 2), "f"), where=where), axis_name="shard")
    assert np.isnan(result(where)[:, -1]).all()

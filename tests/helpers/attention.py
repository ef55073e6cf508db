"""Compares attention and all its gradients with the reference."""

import jax
import numpy as np

from tests import reference
from tests.helpers.inputs import make_normal, sum_to_shape

# Relative errors in the norm. float32 products are in TF32 unless the precision is "highest".
BOUNDS = {"bfloat16": 8e-3, "float16": 1e-3, "float32": 1.5e-3, "highest": 1e-5, "float64": 1e-12}
DIFFERENTIABLE_NAMES = ("query", "key", "value", "bias", "scale", "sink")


def make_sequences(batch, lengths, head_counts, head_dims, dtype="float32", seed=0):
    """Each pair is for the query and the key, except that `head_dims` is for key and value."""
    shapes = {
        "query": (*batch, lengths[0], head_counts[0], head_dims[0]),
        "key": (*batch, lengths[1], head_counts[1], head_dims[0]),
        "value": (*batch, lengths[1], head_counts[1], head_dims[1]),
    }
    return {
        name: make_normal(shape, dtype, seed + index)
        for index, (name, shape) in enumerate(shapes.items())
    }


def make_cotangents(query, value, **_):
    output = make_normal((*query.shape[:-1], value.shape[-1]), query.dtype, seed=11)
    return output, make_normal(query.shape[:-1], np.promote_types(query.dtype, "float32"), seed=12)


def run_attention(attention, **arguments):
    """Returns the output, the logsumexp and the gradients. The arrays are traced."""
    traced = {
        name: each
        for name, each in arguments.items()
        if isinstance(each, np.ndarray | jax.Array) or name == "segment_ids"
    }
    differentiated = {name: traced.pop(name) for name in DIFFERENTIABLE_NAMES if name in traced}

    @jax.jit
    def run_passes(differentiated, traced, cotangents):
        results, pullback = jax.vjp(
            lambda each: attention(**arguments | traced | each, return_residual=True),
            differentiated,
        )
        shardings = [jax.typeof(each).sharding for each in results]
        if any(shardings[0].spec):
            cotangents = tuple(map(jax.reshard, cotangents, shardings))
        return *results, pullback(cotangents)[0]

    return run_passes(differentiated, traced, make_cotangents(**arguments))


def compute_expected(
    precision=None, dropout_rng=None, dropout_rate=0, broadcast_dropout=True, **arguments
):
    query, key, value = (arguments.pop(name) for name in ("query", "key", "value"))
    if dropout_rate:
        *batch, query_count, head_count, _ = query.shape
        shape = (*(() if broadcast_dropout else (*batch, head_count)), query_count, key.shape[-3])
        is_kept = jax.random.bernoulli(dropout_rng, 1 - dropout_rate, shape)
        arguments["dropout_factors"] = np.asarray(is_kept) / (1 - dropout_rate)
    return reference.attention(query, key, value, *make_cotangents(query, value), **arguments)


def assert_attention(results, arguments):
    (output, logsumexp, gradients), expected = results, compute_expected(**arguments)
    dtype = arguments["query"].dtype
    is_exact = dtype == np.float32 and arguments.get("precision") == "highest"
    bound = BOUNDS["highest" if is_exact else dtype.name]

    def assert_close(name, actual, expected, norm):
        assert actual.shape == expected.shape, name
        error = np.linalg.norm(np.asarray(actual, np.float64) - expected)
        assert error <= bound * max(norm, np.linalg.norm(expected)), name

    assert output.dtype == dtype
    assert_close("output", output, expected.output, 0)
    np.testing.assert_allclose(logsumexp, expected.logsumexp, rtol=4 * bound, atol=4 * bound)
    for name, gradient in gradients.items():
        assert gradient.dtype == arguments[name].dtype
        summed = sum_to_shape(gradient.shape, expected.gradients[name])
        # The errors of a sum over all elements are not independent.
        norm = expected.term_norms[name] * (4 if name in ("scale", "sink") else 1)
        assert_close(name, gradient, summed, norm)


def check_attention(attention, **arguments):
    results = run_attention(attention, **arguments)
    assert_attention(results, arguments)
    return results

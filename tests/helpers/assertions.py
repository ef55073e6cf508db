"""Comparisons with the reference at the documented error bounds."""

import jax.numpy as jnp
import numpy as np

GRADIENT_BOUNDS = {"float16": 5e-3, "bfloat16": 5e-3, "float32": 1e-5, "float64": 1e-12}


def assert_values(actual, expected, log=False, atol=0):
    """Compares elementwise at the documented bounds. NaN, zero and infinity must match exactly.

    `atol` is the allowed absolute error, for results that are a difference of larger terms.
    """
    dtype = actual.dtype
    info = jnp.finfo(dtype)
    assert actual.shape == np.shape(expected)
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    with np.errstate(all="ignore"):
        rounded = expected.astype(dtype).astype(np.float64)
    is_exact = ~np.isfinite(rounded) | (expected == 0)
    np.testing.assert_array_equal(actual[is_exact], rounded[is_exact])

    magnitude = np.abs(expected[~is_exact])
    if info.bits == 16:
        bound = float(info.eps) * 2 ** np.floor(np.log2(np.maximum(magnitude, float(info.tiny))))
    elif info.bits == 32:
        bound = np.maximum(1e-5 * magnitude, 1e-6 if log else 0)
    else:
        bound = 1e-12 * magnitude
    # Subnormals of the accumulator dtype are flushed to zero.
    smallest_normal = np.finfo(np.float64 if info.bits == 64 else np.float32).tiny
    atol = np.broadcast_to(np.maximum(atol, smallest_normal), is_exact.shape)[~is_exact]
    error_ratio = np.abs(actual[~is_exact] - expected[~is_exact]) / np.maximum(bound, atol)
    assert np.all(error_ratio <= 1), f"the error is {np.max(error_ratio):.3g} times the bound"


def assert_gradient(actual, expected, bound=None):
    assert actual.shape == expected.shape
    actual_values = np.asarray(actual, np.float64)
    np.testing.assert_array_equal(np.isnan(actual_values), np.isnan(expected))
    is_finite = np.isfinite(expected)
    error = compute_relative_error(actual_values[is_finite], expected[is_finite])
    assert error <= (bound or GRADIENT_BOUNDS[actual.dtype.name])


def assert_derivatives_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max())


def compute_relative_error(actual, expected):
    difference = np.asarray(actual, np.float64) - expected
    return float(np.linalg.norm(difference) / (np.linalg.norm(expected) or 1))

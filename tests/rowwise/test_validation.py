"""Accepted argument forms, and errors that name the invalid argument and its value."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax
from tests.helpers.inputs import make_normal
from tests.helpers.operators import OPERATORS, cross_entropy, get_softmax, parametrize_operators

X = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"axis": 2}, ValueError, "axis 2 .* rank 2"),
        ({"axis": -3}, ValueError, "axis -3 .* rank 2"),
        ({"axis": (1, -1)}, ValueError, r"axis \(1, -1\) .* twice"),
        ({"axis": 1.0}, TypeError, "axis .* got 1.0"),
        ({"axis": "last"}, TypeError, "axis .* got 'last'"),
        ({"where": np.ones(4, bool)}, ValueError, r"where of shape \(4,\) .* \(2, 3\)"),
        ({"axis": ""}, TypeError, "axis .* got ''"),
        ({"where": [[1, 0], [1]]}, TypeError, "where must be a numeric array, got list"),
        ({"dtype": jnp.int32}, TypeError, "dtype .*int32"),
        ({"dtype": "wide"}, TypeError, "dtype .* got 'wide'"),
        ({"implementation": "triton"}, ValueError, "implementation .* got 'triton'"),
        ({"softcap": 0}, ValueError, "softcap must be positive .* got 0"),
        ({"softcap": np.inf}, ValueError, "softcap .* got inf"),
        ({"softcap": np.ones(2)}, TypeError, "softcap must be a static real scalar, got array"),
        ({"min_logit": 1e300}, ValueError, "min_logit .* got 1e.300"),
        ({"min_logit": np.nan}, ValueError, "min_logit .* got nan"),
        (
            {"scale": np.ones(3)},
            ValueError,
            r"scale must have size 1 on the softmax axis .* \(3,\)",
        ),
        ({"scale": 1j}, TypeError, "scale must be real"),
        ({"bias": np.ones(2)}, ValueError, r"bias of shape \(2,\) .* \(2, 3\)"),
        ({"lengths": 2.0}, TypeError, "lengths must be integers, got dtype float32"),
        ({"lengths": np.ones(1, int)}, ValueError, "lengths must be a scalar or have rank 2"),
        ({"sink": np.ones((2, 3))}, ValueError, "sink must have size 1 on the softmax axis"),
        ({"is_causal": True, "axis": 0}, ValueError, r"is_causal needs .* got axis \(0,\)"),
        ({"is_causal": "no"}, TypeError, "is_causal must be a static bool, got 'no'"),
        ({"local_window_size": 1, "axis": None}, ValueError, "local_window_size needs"),
        ({"local_window_size": (1, 2, 3)}, TypeError, r"local_window_size .* \(1, 2, 3\)"),
        ({"local_window_size": -1}, ValueError, "local_window_size .* got -1"),
        ({"fully_masked": "nan"}, ValueError, "fully_masked .* got 'nan'"),
        ({"axis_name": "model"}, ValueError, "axis_name must name axes .* got .*'model'"),
        ({"axis_name": 0}, TypeError, "axis_name .* got 0"),
        ({"axis_name": ("a", "a")}, ValueError, "axis_name .* twice"),
    ],
)
def test_invalid_argument(log, arguments, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda x: get_softmax(log)(x, **arguments), X)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"labels": np.zeros(2)}, TypeError, "labels must be integers, got dtype float32"),
        ({"labels": np.zeros(2, bool)}, TypeError, "labels must be integers, got dtype bool"),
        ({"labels": np.zeros(3, int)}, ValueError, r"labels must have the shape \(2,\) .* \(3,\)"),
        ({"labels": np.zeros((2, 1), int)}, ValueError, r"labels .* got shape \(2, 1\)"),
        ({"logits": X.astype(np.complex64)}, TypeError, "logits must be real, got .*complex64"),
        ({"where": np.ones(4)}, ValueError, r"where of shape \(4,\) .* logits of shape"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index .* got 0.5"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing .* got 1.5"),
        ({"z_loss": -1}, ValueError, "z_loss .* got -1"),
        ({"z_loss": np.nan}, ValueError, "z_loss .* got nan"),
        ({"softcap": 0}, ValueError, "softcap .* got 0"),
    ],
)
def test_invalid_loss_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        cross_entropy(**{"logits": X, "labels": np.zeros(2, int)} | arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"b": np.ones(2)}, ValueError, r"b of shape \(2,\) .* a of shape \(2, 3\)"),
        ({"keepdims": "yes"}, TypeError, "keepdims must be a static bool, got 'yes'"),
        ({"b": 2, "implementation": "cuda"}, ValueError, "no kernel takes b"),
    ],
)
def test_invalid_logsumexp_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        jaxsoftmax.logsumexp(X, **arguments)


def test_traced_axis(log):
    with pytest.raises(TypeError, match="axis must be a static int"):
        jax.jit(get_softmax(log))(X, 1)


def test_real_dtype_for_complex_logits(log):
    with pytest.raises(TypeError, match=r"dtype must be complex .* got float32"):
        get_softmax(log)(X.astype(np.complex64), dtype=np.float32)


def test_non_numeric_logits(log):
    for x in (jax.random.split(jax.random.key(0)), None):
        with pytest.raises(TypeError, match="x must be a numeric array, got"):
            get_softmax(log)(x)


def test_cuda_implementation_raises_on_cpu(log):
    with pytest.raises(ValueError, match=r"implementation='cuda' .* platform is not CUDA"):
        get_softmax(log)(jax.device_put(X, jax.devices("cpu")[0]), implementation="cuda")


def test_ambiguous_row_or_class_mask_raises():
    with pytest.raises(ValueError, match=r"\(3, 1\) to mask rows, or to \(1, 3\) to mask classes"):
        cross_entropy(make_normal((3, 3)), [0, 1, 2], where=[True, True, False])
    with pytest.raises(ValueError, match=r"\(2, 1, 1\) to mask rows, or to \(1, 2, 1\)"):
        cross_entropy(make_normal((2, 2, 5)), np.zeros((2, 2), int), where=[[True], [False]])


def test_row_mask_broadcasts_to_the_labels():
    losses = cross_entropy(np.zeros((2, 3, 5)), np.zeros((2, 3), int), where=[[True], [False]])
    np.testing.assert_allclose(losses, [[np.log(5)] * 3, [0] * 3], rtol=1e-6)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("softmax", {"softcap": 2.0, "min_logit": -0.5, "is_causal": True, "axis": -1}),
        ("log_softmax", {"local_window_size": 1}),
        ("logsumexp", {"keepdims": True, "return_sign": False}),
        ("loss", {"label_smoothing": 0.25, "z_loss": 0.5, "softcap": 2, "ignore_index": 1}),
    ],
)
def test_scalar_options_accept_zero_dimensional_arrays(convert, name, options):
    x, arrays = make_normal((3, 4)), jax.tree.map(convert, options)
    actual = jax.jit(lambda x: OPERATORS[name](x, **arrays))(x)
    np.testing.assert_allclose(actual, OPERATORS[name](x, **options), rtol=1e-6, strict=True)


@parametrize_operators
@pytest.mark.parametrize("class_count", [3, 5000])
def test_additive_mask_gives_nan(variant, function, class_count):
    if function is not OPERATORS["weighted logsumexp"]:
        function = variant.bind(function)
    x, where = make_normal((2, class_count)), np.float32([[1] * class_count, [0] * class_count])
    where[1, 2] = -1e9
    result, pullback = jax.vjp(functools.partial(function, where=where), x)
    (gradient,) = pullback(jnp.ones_like(result))
    np.testing.assert_allclose(result[0], function(x)[0], rtol=1e-5)
    assert np.isnan(result[1]).all() and np.isnan(gradient[1, 2])

"""Runs each kernel variant once on arrays that end in a partial vector, for scripts/sanitize."""

import jax
import numpy as np
import pytest

from tests import reference
from tests.helpers.assertions import assert_gradient, assert_values
from tests.helpers.inputs import get_row_shape, make_labels, make_mask, make_normal
from tests.helpers.operators import DISTRIBUTION_LOSSES
from tests.helpers.transformations import run_with_gradients

LAYOUTS = {
    "short": ((37, 197), -1),
    "long": ((3, 9001), -1),
    "inner": ((2, 301, 37), 1),
    "blocked": ((45, 7, 13), (0, 2)),
}

pytestmark = pytest.mark.parametrize(("shape", "axis"), LAYOUTS.values(), ids=LAYOUTS)


def test_basic_kernels(softmax_variant, log, shape, axis):
    x = make_normal(shape, "float32" if log else "bfloat16")
    softmax_variant.check_softmax(log, x, axis=axis)


def test_general_kernels(softmax_variant, log, shape, axis):
    x, row_shape = make_normal(shape, "bfloat16" if log else "float32"), get_row_shape(shape, axis)
    options = {"bias": make_normal(shape, x.dtype, 2), "sink": make_normal(row_shape), "softcap": 9}
    options |= {"scale": 2 + make_normal(row_shape), "lengths": np.full(row_shape, 190)}
    softmax_variant.check_softmax(log, x, make_mask(shape), axis, **options)


def test_gradient_from_the_result_in_float64(softmax_variant, shape, axis):
    x, bias = make_normal(shape, "float64"), make_normal(shape, "float64", 2)
    with jax.enable_x64():
        softmax_variant.check_softmax(True, x, axis=axis, scale=0.5, bias=bias)


def test_staged_kernels(softmax_variant, shape, axis):
    x = make_normal((2, *shape))
    softmax = softmax_variant.jit_softmax(False, axis=axis, axis_name="shard")
    axes = (0, *(np.ravel(axis) % len(shape) + 1))
    assert_values(jax.vmap(softmax, axis_name="shard")(x), reference.softmax(x, axes))


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_row_statistics_kernels(statistics_variant, dtype, shape, axis):
    x, where = make_normal(shape, dtype), make_mask(shape) if dtype == "bfloat16" else None
    labels = make_labels(x.sum(axis).shape, 197)
    statistics_variant.check_loss(x, labels, axis, where, label_smoothing=0.1)


@pytest.mark.parametrize("name", DISTRIBUTION_LOSSES)
def test_distribution_kernels(streaming_variant, name, shape, axis):
    axis = axis if name == "entropy" else -1  # The kernels with targets take only trailing axes.
    x, where = make_normal(shape, "bfloat16"), make_mask(shape)
    targets = np.abs(make_normal(shape, "float32" if name == "soft labels" else x.dtype, seed=1))
    loss, compute_expected = DISTRIBUTION_LOSSES[name]
    expected = compute_expected(x, targets, axis, where)
    result, gradients = run_with_gradients(
        streaming_variant.bind(loss, axis=axis),
        x,
        np.float32(expected[0] * 0 + 1),
        targets=targets,
        where=where,
    )
    assert_values(result, expected[0], log=True)
    assert_gradient(gradients["x"], expected[1])

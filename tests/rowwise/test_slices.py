"""Operands and results that are slices, which XLA passes to a kernel at any element offset."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax
from tests import reference
from tests.helpers.assertions import assert_gradient, assert_values
from tests.helpers.devices import jit_as_cuda_graph
from tests.helpers.inputs import make_labels, make_mask, make_normal
from tests.helpers.operators import cross_entropy, get_softmax
from tests.helpers.slice_runner import SliceRunner
from tests.helpers.transformations import run_with_gradients

# Each array is a multiple of 256 bytes in every dtype.
LAYOUTS = {
    "short": ((256, 197), -1),
    "long": ((4, 9024), -1),
    "inner": ((2, 96, 48), 1),
    "odd-inner": ((2, 128, 301), 1),
    "blocked": ((48, 7, 16), (0, 2)),
}
parametrize_layouts = pytest.mark.parametrize(("shape", "axis"), LAYOUTS.values(), ids=LAYOUTS)


def count_slice_fusions(program):
    return len(re.findall(r"kind=kCustom, calls=%dynamic-slice-fusion", program))


def check_sliced_call(function, x, cotangent, uses_scan=False, **options):
    slice_runner = SliceRunner(0, uses_scan)
    actual = run_with_gradients(function, x, cotangent, (), slice_runner, **options)
    expected = run_with_gradients(function, x, cotangent, **options)
    for leaf, expected_leaf in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert_gradient(leaf, np.float64(expected_leaf))
    if options["implementation"] == "cuda":
        assert all(map(count_slice_fusions, slice_runner.programs))


@parametrize_layouts
@pytest.mark.parametrize("has_options", [False, True])
def test_softmax(softmax_variant, log, shape, axis, has_options):
    x = make_normal(shape, "float32" if log else "bfloat16")
    options = {"axis": axis, "implementation": softmax_variant.implementation}
    if has_options:
        options |= {"where": make_mask(shape), "bias": make_normal(shape, x.dtype, 2), "scale": 0.5}
    check_sliced_call(get_softmax(log), x, make_normal(shape, x.dtype, 1), log, **options)


@parametrize_layouts
def test_loss(statistics_variant, shape, axis):
    x = make_normal(shape, "bfloat16")
    labels = make_labels(x.sum(axis).shape, 96)
    options = {"axis": axis, "implementation": statistics_variant.implementation, "labels": labels}
    options["where"] = make_mask(shape)
    check_sliced_call(cross_entropy, x, make_normal(labels.shape), **options)


def test_slices_of_a_vocabulary_with_default_arguments():
    x = make_normal((129, 50257))
    assert_values(jax.jit(lambda x: jaxsoftmax.softmax(x[1:]))(x), reference.softmax(x[1:]))
    x, labels = x[None].astype(jnp.bfloat16), make_labels((1, 128), 50257)
    losses = jax.jit(lambda x: cross_entropy(x[:, 1:], labels))(x)
    assert_values(losses, reference.cross_entropy(x[:, 1:], labels)[0])


@parametrize_layouts
@pytest.mark.parametrize("shift", [0, 1, -4099])
def test_result_overwrites_a_slice_that_overlaps_the_logits(softmax_variant, shape, axis, shift):
    size, start, softmax = np.prod(shape), 4104, softmax_variant.jit_softmax(False, axis=axis)

    def update_buffer(buffer):
        result = softmax(buffer[start : start + size].reshape(shape))
        return jax.lax.dynamic_update_slice(buffer, result.ravel(), [start + shift])

    buffer = make_normal((size + 2 * start,))
    expected = np.float64(buffer)
    logits = buffer[start:][:size].reshape(shape)
    expected[start + shift :][:size] = reference.softmax(logits, axis).ravel()
    # The cooperative launch that moves the logits must also work in a CUDA graph.
    assert_values(jit_as_cuda_graph(update_buffer)(buffer), expected)


@pytest.mark.parametrize("shift", [1, -1])
def test_gradient_overwrites_a_slice_that_overlaps_the_cotangent(variant, shift):
    x, buffer = make_normal((256, 20_001)), make_normal((258, 20_001), seed=1)

    def update_buffer(buffer, x):
        (gradient,) = jax.vjp(variant.jit_softmax(False), x)[1](buffer[1:-1])
        return jax.lax.dynamic_update_slice_in_dim(buffer, gradient, 1 + shift, 0)

    gradient = jax.jit(update_buffer)(buffer, x)[1 + shift :][:256]
    assert_gradient(gradient, reference.compute_x_gradient(False, x, buffer[1:-1]))


@pytest.mark.gpu
def test_result_that_overlaps_the_bias_is_an_error():
    def update_buffer(buffer, x):
        result = jaxsoftmax.softmax(x, bias=buffer[:64], implementation="cuda")
        return jax.lax.dynamic_update_slice_in_dim(buffer, result, 1, 0)

    with pytest.raises(jax.errors.JaxRuntimeError, match="result 0 overlaps argument 1"):
        jax.jit(update_buffer)(make_normal((65, 999)), make_normal((64, 999))).block_until_ready()


def test_aligned_slices_are_not_copied(create_target_gpus):
    sharding = jax.sharding.make_single_device_sharding(create_target_gpus()[0])
    x = jax.ShapeDtypeStruct((8, 128, 50257), np.float32, sharding=sharding)
    compiled = jax.jit(functools.partial(jax.lax.map, jaxsoftmax.softmax)).lower(x).compile()
    assert count_slice_fusions(compiled.as_text()) == 1
    assert compiled.memory_analysis().temp_size_in_bytes < 64 * 1024

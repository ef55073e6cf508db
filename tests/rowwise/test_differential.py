"""Random calls of every operator against the reference, each on a random kernel variant.

A third of the calls take slices and write into slices, half of those in a scan.
A seed gives the same call on every machine. JAXSOFTMAX_RANDOM_CASES sets the number of seeds.
"""

import math

import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax
from tests import reference
from tests.helpers.assertions import assert_values
from tests.helpers.inputs import INF
from tests.helpers.kernel_variants import SOFTMAX_VARIANTS, STATISTICS_VARIANTS
from tests.helpers.operators import cross_entropy, get_softmax
from tests.helpers.random_cases import (
    SEEDS,
    RandomCase,
    assert_gradient_within_rounding,
    parametrize_seeds,
)

# The reference also computes with infinite and extreme values.
pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")


@parametrize_seeds([seed for seed in SEEDS if seed % 6 < 4], "softmax_variant", SOFTMAX_VARIANTS)
def test_softmax_and_log_softmax(seed, softmax_variant):
    case, log = RandomCase(seed), seed % 2 == 1
    options = case.draw_softmax_options()
    # The bounds exclude logits whose differences are lost in rounding `x * scale + bias`.
    max_magnitude = 15 if options.keys() & {"scale", "bias"} else INF
    x = case.draw_logits(options.get("where"), max_magnitude)
    cotangent = case.draw_normal(case.shape, case.result_dtype)
    operands = {name: options.get(name) for name in ("scale", "bias", "sink")}
    arrays = {"x": x} | {name: a for name, a in operands.items() if isinstance(a, np.ndarray)}
    is_valid = reference.build_mask(case.shape, case.axes, **options)
    case.corrupt_masked(is_valid, cotangent, *arrays.values())
    constants = [*case.draw_subset(0.25, arrays)][: len(arrays) - 1]

    softmax = softmax_variant.bind(get_softmax(log), axis=case.draw_axis(), dtype=case.result_dtype)
    result, gradients = case.run_passes(softmax, x, cotangent, constants, **options)

    assert result.dtype == case.result_dtype
    assert_values(result, reference.get_softmax(log)(x, case.axes, **options), log)
    expected = reference.compute_gradients(log, x, cotangent, case.axes, **options)
    terms = compute_softmax_terms(log, x, cotangent, case.axes, is_valid, options)
    for name, gradient in gradients.items():
        assert gradient.shape == arrays[name].shape
        assert_gradient_within_rounding(gradient, expected[name], terms[name], is_valid, x, result)


def compute_softmax_terms(log, x, cotangent, axes, is_valid, options):
    """Evaluates each gradient's formula with the absolute value of every term."""
    x, g = np.float64(x), np.where(is_valid, np.abs(np.float64(cotangent)), 0)
    # A saved probability that is subnormal has an error of up to the smallest normal number.
    probabilities = reference.softmax(x, axes, **options) + float(jnp.finfo(cotangent.dtype).tiny)
    weighted = g if log else g * probabilities
    bias_terms = weighted + probabilities * weighted.sum(axes, keepdims=True)
    if "min_logit" in options:
        # The gradient is discontinuous at `min_logit`, so rounding can select either branch.
        above, below = (
            reference.compute_gradients(log, x, g, axes, **options | {"min_logit": min_logit})
            for min_logit in (options["min_logit"] + 1e-5, options["min_logit"] - 1e-5)
        )
        bias_terms = np.where((above["bias"] == 0) == (below["bias"] == 0), bias_terms, INF)
    return {
        "x": bias_terms * np.abs(options.get("scale", 1)),
        "scale": bias_terms * np.abs(np.where(np.isfinite(x), x, 0)),
        "bias": bias_terms,
        "sink": np.abs(reference.compute_gradients(log, x, g, axes, **options)["sink"]),
    }


@parametrize_seeds(SEEDS[4::6], "statistics_variant", STATISTICS_VARIANTS)
def test_logsumexp(seed, statistics_variant):
    case = RandomCase(seed)
    where, keepdims = case.choose(None, case.draw_mask()), case.draw_bool(0.3)
    x, is_valid = case.draw_logits(where), reference.build_mask(case.shape, case.axes, where)
    case.corrupt_masked(is_valid, x)
    weights = case.draw_normal(case.row_shape, case.result_dtype)
    cotangent = weights if keepdims else weights.squeeze(case.axes)

    options = {"axis": case.draw_axis(), "dtype": case.result_dtype, "keepdims": keepdims}
    logsumexp = statistics_variant.bind(jaxsoftmax.logsumexp, **options)
    result, gradients = case.run_passes(logsumexp, x, cotangent, where=where)

    assert result.dtype == case.result_dtype
    expected = reference.logsumexp(x, case.axes, where).reshape(cotangent.shape)
    # The result is row_max + log(sum_exp). The terms can cancel, and sum_exp <= column_count.
    atol = 4 * np.finfo(case.compute_dtype).eps * math.log(case.column_count)
    assert_values(result, expected, log=True, atol=atol)
    expected = reference.compute_logsumexp_gradient(x, case.axes, where) * np.float64(weights)
    assert_gradient_within_rounding(gradients["x"], expected, np.abs(expected), is_valid, result)


@parametrize_seeds(SEEDS[5::6], "statistics_variant", STATISTICS_VARIANTS)
def test_loss(seed, statistics_variant):
    case = RandomCase(seed)
    ignore_index = case.choose(-100, -100, 0, None)
    options = {
        "where": case.draw_mask(),
        "label_smoothing": case.choose(0.1, 0.1, 1.0),
        "z_loss": case.choose(1e-4, 0.01),
        "softcap": case.choose(4.0, 50.0),
    }
    options = case.draw_subset(0.4, options) | {"ignore_index": ignore_index}
    where, labels = options.get("where"), case.draw_labels(ignore_index)
    x = case.draw_logits(where)
    if where is not None and where.ndim == len(case.shape) - len(case.axes):
        # A `where` with the rank of `labels` would mask rows instead of classes.
        where = options["where"] = np.expand_dims(where, tuple(range(len(case.axes))))
    is_valid = reference.build_mask(case.shape, case.axes, where) & (labels != ignore_index)
    case.corrupt_masked(is_valid, x)
    is_label = reference.build_label_mask(case.shape, case.axes, labels)
    weights = case.draw_normal(case.row_shape, case.compute_dtype)
    weights *= case.rng.random(case.row_shape) < 0.8
    options["labels"], cotangent = labels.squeeze(case.axes), weights.squeeze(case.axes)

    loss = statistics_variant.bind(cross_entropy, axis=case.draw_axis())
    losses, gradients = case.run_passes(loss, x, cotangent, **options)

    assert losses.dtype == case.compute_dtype
    expected, jacobian = reference.cross_entropy(x, axis=case.axes, **options)
    assert_values(losses, expected, log=True)
    terms = compute_loss_terms(x, is_label, case.axes, is_valid, options) * np.abs(weights)
    expected = np.where(weights == 0, 0, jacobian * weights)
    assert_gradient_within_rounding(gradients["x"], expected, terms, is_valid)


def compute_loss_terms(x, is_label, axes, is_valid, options):
    """Like `compute_softmax_terms`, for a cotangent of 1."""
    softcap = options.get("softcap")
    z = softcap * np.tanh(np.float64(x) / softcap) if softcap else x
    logsumexp = np.nan_to_num(reference.logsumexp(z, axes, is_valid), neginf=0)
    z_loss_factor = 1 + 2 * options.get("z_loss", 0) * np.abs(np.expand_dims(logsumexp, axes))
    smoothing = options.get("label_smoothing", 0) / np.maximum(is_valid.sum(axes, keepdims=True), 1)
    probabilities = reference.compute_logsumexp_gradient(z, axes, is_valid)
    return (probabilities + is_label) * z_loss_factor + smoothing

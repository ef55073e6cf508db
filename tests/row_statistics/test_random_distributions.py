"""Random calls of entropy, soft labels and KL divergence against the reference."""

import numpy as np
import pytest

from tests import reference
from tests.helpers.assertions import assert_values
from tests.helpers.inputs import DTYPES
from tests.helpers.kernel_variants import STREAMING_VARIANTS, list_runnable_variants
from tests.helpers.operators import DISTRIBUTION_LOSSES
from tests.helpers.random_cases import SEEDS, RandomCase, assert_gradient_within_rounding

pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")


def choose_variant(seed):
    case = RandomCase(seed)
    has_trailing_axes = {*case.axes} == {*range(min(case.axes), len(case.shape))}
    has_kernel = has_trailing_axes and case.column_count > 1
    return case.choose(*list_runnable_variants(STREAMING_VARIANTS, has_kernel))


@pytest.mark.parametrize(
    ("seed", "streaming_variant"),
    [(seed, choose_variant(seed)) for seed in SEEDS[::2]],
    indirect=["streaming_variant"],
)
def test_distribution_loss(seed, streaming_variant):
    case = RandomCase(seed)
    name = case.choose(*DISTRIBUTION_LOSSES)
    scale = case.rng.uniform(0.2, 1.5, case.draw_shape(case.row_shape)).astype(np.float32)
    options = {"scale": case.choose(0.25, scale), "where": case.draw_mask()}
    options = case.draw_subset(0.4, options | ({} if name == "divergence" else {"softcap": 4.0}))
    if "where" in options:  # With a lower rank it could mask rows.
        options["where"] = options["where"][(None,) * (len(case.shape) - options["where"].ndim)]
    is_valid = reference.build_mask(case.shape, case.axes, options.get("where"))
    x = np.broadcast_to(case.draw_logits(None, max_magnitude=15), case.shape).copy()
    target_dtype = case.choose(case.dtype, *([] if case.dtype == "float64" else DTYPES[:3]))
    targets = case.draw_normal(case.shape, target_dtype)
    if name == "soft labels":
        targets = np.maximum(targets, 0).astype(target_dtype)
    case.corrupt_masked(is_valid, x, targets)
    weights = case.draw_normal(case.row_shape, case.compute_dtype)
    weights *= case.rng.random(case.row_shape) < 0.8
    loss, compute_expected = DISTRIBUTION_LOSSES[name]
    expected, *jacobians = compute_expected(x, targets, case.axes, **options)
    # The gradient of a loss that is not finite is undefined in places.
    weights *= np.isfinite(expected).reshape(case.row_shape)

    loss = streaming_variant.bind(loss, axis=case.draw_axis())
    cotangent = weights.squeeze(case.axes)
    result, gradients = case.run_passes(loss, x, cotangent, ["scale"], targets=targets, **options)

    assert result.dtype == case.compute_dtype
    label_sum = np.where(is_valid, np.float64(targets), 0).sum(case.axes, keepdims=True)
    factor = np.maximum(label_sum, 1) if name == "soft labels" else np.ones(case.row_shape)
    # The result is a difference of logarithms of this magnitude.
    magnitude = np.log(case.column_count) + 4
    atol = 4 * np.finfo(case.compute_dtype).eps * magnitude * factor.squeeze(case.axes)
    assert_values(np.asarray(result) + 1, expected + 1, log=True, atol=atol)
    for gradient, jacobian in zip((gradients["x"], gradients["targets"]), jacobians, strict=False):
        jacobian = np.where(weights == 0, 0, jacobian * weights)
        terms = np.abs(jacobian).max(case.axes, keepdims=True) + np.abs(weights) * factor / 8
        terms = np.abs(jacobian) + np.broadcast_to(terms, case.shape)
        assert_gradient_within_rounding(gradient, jacobian, terms, is_valid)

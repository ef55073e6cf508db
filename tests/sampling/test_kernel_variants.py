"""The kernel draws the tokens of the pure-JAX version. `scripts/sanitize` runs this file."""

import functools

import jax
import numpy as np
import pytest

from jaxsoftmax import filter_logits, sample_tokens
from tests.helpers.inputs import INF, NAN, make_mask, make_normal
from tests.helpers.kernel_variants import SAMPLING_DEVICES
from tests.helpers.slice_runner import SliceRunner

pytestmark = pytest.mark.parametrize("sampling_variant", SAMPLING_DEVICES, indirect=True)

KEYS = jax.random.split(jax.random.key(0), 8)
PARAMETERS = {
    "temperature": np.float32([1, 0.8, 0.8, 2, 0, 1, 1, 1]),
    "top_k": np.int32([0, 50, 0, 900, 0, 0, 5, 5]),
    "top_p": np.float32([1, 1, 0.9, 0.6, 1, 1, 0.5, 0.5]),
    "min_p": np.float32([0, 0, 0, 0, 0, 0.1, 0, 0]),
}


def assert_fallback_tokens(actual, *arguments, **options):
    expected = sample_tokens(
        *arguments, return_log_probability=True, implementation="xla", **options
    )
    np.testing.assert_array_equal(actual[0], expected[0])
    # Rounding may move the end of the top-p prefix by a token.
    np.testing.assert_allclose(actual[1], expected[1], atol=2e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("class_count", [1, 300, 4099, 50257, 151936])
def test_all_filters(sampling_variant, dtype, class_count):
    logits = make_normal((8, class_count), dtype, scale=2)
    logits[6, -1], logits[7] = NAN, -INF
    sample = sampling_variant.jit_operator(sample_tokens, return_log_probability=True)
    assert_fallback_tokens(sample(KEYS, logits, **PARAMETERS), KEYS, logits, **PARAMETERS)


def test_rows_do_not_depend_on_the_batch(sampling_variant):
    """Fewer rows get larger clusters."""
    logits, keys = make_normal((160, 20000), scale=0.1), jax.random.split(KEYS[0], 160)
    sample = sampling_variant.jit_operator(sample_tokens, top_p=0.9, return_log_probability=True)
    for batch, single in zip(sample(keys, logits), sample(keys[1], logits[1]), strict=True):
        assert batch[1] == single


def test_rare_tokens_keep_their_weight(sampling_variant, monkeypatch):
    """A tail token of probability 2e-9 wins exactly when its variates are that small."""
    logits = np.where(np.arange(131072) == 0, 0, -20).astype(np.float32)
    noise = np.ones((2, 512 + 256), np.float32)
    noise[:, 300], noise[:, 512 + 7] = 256 * np.exp(-20) * np.array([0.999, 1.001]), 0.5
    monkeypatch.setattr("jaxsoftmax._ops.sampling.api.draw_noise", lambda *_, **__: noise)
    jax.clear_caches()
    tokens = sampling_variant.jit_operator(sample_tokens)(KEYS[0], np.tile(logits, (2, 1)))
    jax.clear_caches()
    np.testing.assert_array_equal(tokens, [300 * 256 + 7, 0])


def test_broadcast_operands(sampling_variant):
    logits, keys = make_normal((2, 4, 1000), "bfloat16"), KEYS.reshape(2, 4)
    options = {"top_k": np.int32([[3], [40]]), "where": make_mask((4, 1000)), "min_p": 0.01}
    sample = sampling_variant.jit_operator(sample_tokens, return_log_probability=True)
    assert_fallback_tokens(sample(keys, logits, **options), keys, logits, **options)
    # All rows share the noise.
    tokens, log_probabilities = jax.vmap(functools.partial(sample, KEYS[0]))(logits)
    assert_fallback_tokens((tokens[1], log_probabilities[1]), KEYS[0], logits[1])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_sliced_operands(sampling_variant, dtype):
    logits, top_k = make_normal((64, 2056), dtype), np.arange(64, dtype=np.int32)
    sample = sampling_variant.bind(sample_tokens, return_log_probability=True)
    actual = SliceRunner(0)(lambda x, k: sample(KEYS[0], x, top_k=k), logits, top_k)
    assert_fallback_tokens(actual, KEYS[0], logits, top_k=top_k)


def test_derivatives_use_the_kept_set_of_the_kernel(sampling_variant):
    logits = make_normal((8, 50257), scale=0.01)
    run_filter = sampling_variant.jit_operator(filter_logits, top_p=0.9)
    filtered, tangent = jax.jvp(run_filter, (logits,), (np.ones_like(logits),))
    np.testing.assert_array_equal(filtered, run_filter(logits))
    np.testing.assert_array_equal(tangent, filtered > -INF)

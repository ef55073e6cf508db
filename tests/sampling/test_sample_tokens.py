"""The frequencies, log-probabilities and transformations of `sample_tokens`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxsoftmax
from jaxsoftmax import filter_logits, sample_tokens
from jaxsoftmax._ops.sampling import xla
from jaxsoftmax._ops.sampling.params import SamplingInputs
from tests import reference
from tests.helpers.assertions import assert_gradient, assert_values
from tests.helpers.devices import has_gpu
from tests.helpers.inputs import INF, NAN, make_normal

KEY = jax.random.key(0)
LOGITS, KEYS = make_normal((8, 50), scale=2), jax.random.split(KEY, 8)
OPTIONS = {"temperature": 0.7, "top_k": 20, "top_p": 0.9}


@pytest.mark.parametrize(
    "options", [{}, OPTIONS, {"temperature": 2.0, "min_p": 0.2}], ids=["plain", "top", "min_p"]
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_frequencies_and_log_probabilities(variant, options, dtype):
    logits, count = make_normal(37, dtype), 100_000
    is_kept = reference.find_kept_tokens(logits, **options)
    expected = reference.log_softmax(logits, where=is_kept, scale=1 / options.get("temperature", 1))
    tokens, log_probabilities = variant.bind(sample_tokens)(
        KEY, np.tile(logits, (count, 1)), return_log_probability=True, **options
    )
    assert tokens.dtype == np.int32
    assert_values(log_probabilities, expected[tokens], log=True)
    counts = np.bincount(tokens, minlength=len(logits))
    assert not counts[~is_kept].any()
    expected_counts = count * np.exp(expected[is_kept])
    chi_square = ((counts[is_kept] - expected_counts) ** 2 / expected_counts).sum()
    assert jax.scipy.stats.chi2.sf(chi_square, is_kept.sum() - 1) > 1e-4


def test_tail_of_tokens_below_the_resolution_of_float32():
    """Each tail token has a probability of 2e-9. Their total is 2.7e-4."""
    logits = np.where(np.arange(131072) == 0, 0, -20).astype(np.float32)

    def draw(key):  # Unlike the public function under vmap, this sums the weights only once.
        noise = xla.draw_noise(key, (), len(logits))
        return xla.sample_tokens(None, SamplingInputs(logits, np.ones(1, np.float32), noise=noise))[
            0
        ]

    keys = jax.random.split(KEY, 200_000)
    tokens = jax.jit(lambda keys: jax.lax.map(draw, keys, batch_size=5000))(keys)
    assert 28 <= np.count_nonzero(tokens) <= 84  # Poisson, with a mean of 54.


def test_noise_resolves_small_variates(monkeypatch):
    """A token of probability p wins against a certain one if its variate is about p."""
    words = np.pad(np.uint32([[0, 0, 42], [0, 2**31, 0]]), [(0, 0), (0, 6)])
    monkeypatch.setattr(jax.random, "bits", lambda *_: jnp.asarray(words))
    noise = xla.draw_noise(KEY, (), 3)[:3]
    assert_values(noise, np.array([2.0**-65, 2.0**-33, 42 * 2.0**-32]))


def test_special_rows_leave_the_others_unchanged(variant):
    sample = variant.bind(sample_tokens)
    logits = np.float32([[1, -INF, 2], [1, -INF, 2], [0, NAN, 1], [-INF] * 3, [0, INF, 9]])
    tokens, log_probabilities = sample(
        KEYS[:5], logits, temperature=np.array([0, 1, 1, 1, 1]), return_log_probability=True
    )
    token = sample(KEYS[1], logits[1])
    np.testing.assert_array_equal(tokens, [2, token, -1, -1, 1])
    expected = [0, reference.log_softmax(logits[1])[token], NAN, NAN, 0]
    assert_values(log_probabilities, np.array(expected), log=True)
    np.testing.assert_array_equal(sample(KEY, np.zeros((2, 0))), [-1, -1])


@pytest.mark.parametrize("generator", ["rbg", "unsafe_rbg"])
def test_each_row_uses_its_own_rbg_key(generator):
    keys, logits = jax.random.split(jax.random.key(0, impl=generator), 4), np.zeros((4, 1000))
    np.testing.assert_array_equal(sample_tokens(keys, logits), [*map(sample_tokens, keys, logits)])


def test_temperature_derivative_beside_the_lowest_logit():
    def compute_derivative(masked):
        sample = functools.partial(
            sample_tokens, KEY, np.float32([1, 2, masked]), return_log_probability=True
        )
        return jax.grad(lambda temperature: sample(temperature=temperature)[1])(0.7)

    assert_values(
        compute_derivative(np.finfo(np.float32).min), np.float64(compute_derivative(-INF))
    )


@pytest.mark.parametrize("temperature", [1e-30, INF])
def test_temperature_derivative_of_tied_maxima(temperature):
    sample = functools.partial(
        sample_tokens, KEY, np.float32([1, 2, -INF, 2, 0]), top_k=3, return_log_probability=True
    )
    assert jax.grad(lambda each: sample(temperature=each)[1])(temperature) == 0


def test_derivative_sees_the_rounded_logits(variant):
    """On a GPU, XLA may skip the rounding to bfloat16 in one use of the logits."""

    def sum_log_probabilities(hidden):
        logits = (hidden * 1.3).astype("bfloat16")
        options = {"temperature": 1e-4, "return_log_probability": True}
        return variant.bind(sample_tokens)(KEYS, logits, **options)[1].sum()

    value, gradient = jax.jit(jax.value_and_grad(sum_log_probabilities))(LOGITS)
    assert value == 0 and not gradient.any()


def test_temperature_of_negative_zero_is_greedy(variant):
    assert variant.bind(sample_tokens)(KEY, np.float32([1, 3, 2]), temperature=-0.0) == 1


def test_greedy_token_with_subnormal_logits(variant):
    assert variant.bind(sample_tokens)(KEY, np.float32([0, 1e-40, -1]), temperature=0, top_k=1) == 1


def test_keys_for_each_row(variant):
    sample = variant.bind(sample_tokens, **OPTIONS)
    expected = [*map(sample, KEYS, LOGITS)]
    np.testing.assert_array_equal(sample(KEYS, LOGITS), expected)
    np.testing.assert_array_equal(sample(jax.random.key_data(KEYS), LOGITS), expected)
    np.testing.assert_array_equal(jax.vmap(sample, (0, 1))(KEYS, LOGITS.T), expected)
    np.testing.assert_array_equal(
        sample(KEYS.reshape(2, 4), LOGITS.reshape(2, 4, -1)).ravel(), expected
    )


def test_gradient_of_the_log_probability(variant):
    def sum_log_probabilities(logits):
        tokens, values = variant.bind(sample_tokens)(
            KEYS, logits, return_log_probability=True, **OPTIONS
        )
        return values.sum(), tokens

    logits = np.where(LOGITS < -2, -INF, LOGITS)
    gradient, tokens = jax.grad(jax.checkpoint(sum_log_probabilities), has_aux=True)(logits)
    is_kept = filter_logits(logits, **OPTIONS) > -INF
    expected = reference.cross_entropy(logits, tokens, where=is_kept, scale=1 / 0.7)[1]
    assert_gradient(gradient, -expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_meshes(axis_type):
    def run_both(keys, logits):
        return sample_tokens(keys, logits, **OPTIONS), filter_logits(logits, **OPTIONS)

    expected, expected_for_one_key = run_both(KEYS, LOGITS), run_both(KEY, LOGITS)
    with jax.set_mesh(
        jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    ):
        keys, logits = jax.device_put((KEYS, LOGITS), (P("a"), P("a", "b")))
        results = [
            jax.jit(run_both)(keys, logits),
            jax.jit(run_both)(jax.device_put(KEY, P()), logits),
            jax.jit(jax.shard_map(run_both, in_specs=P("a"), out_specs=P("a")))(
                keys, jax.device_put(LOGITS, P("a"))
            ),
        ]
    jax.tree.map(np.testing.assert_array_equal, results, [expected, expected_for_one_key, expected])


def test_explain():
    (step,) = jaxsoftmax.explain(sample_tokens, KEY, LOGITS, top_k=5)
    assert str(step).startswith("sample_tokens forward float32[8, 50]: ")
    assert (step.kernel is not None) == has_gpu()


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (0, TypeError, "key must come from"),
        (LOGITS, TypeError, r"got float32\[8,50\]"),
        (np.zeros(3, np.uint32), TypeError, r"key must come from .*uint32\[3\]"),
        (KEYS[:3], ValueError, r"\(8,\) keys"),
    ],
)
def test_bad_keys(key, error, message):
    with pytest.raises(error, match=message):
        sample_tokens(key, LOGITS)

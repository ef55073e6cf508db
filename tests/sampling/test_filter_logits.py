"""The kept set, against a stable sort and at known values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsoftmax import filter_logits
from tests import reference
from tests.helpers.inputs import INF, NAN, make_normal


def find_kept(variant, logits, **options):
    filtered = variant.bind(filter_logits)(np.float32(logits), **options)
    return np.flatnonzero(filtered > -INF).tolist()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("class_count", [7, 1031, 32003])
def test_random_rows_with_their_own_parameters(sampling_variant, dtype, class_count):
    check_random_rows(sampling_variant.jit_operator(filter_logits), dtype, class_count)


@pytest.mark.parametrize("dtype", ["float64"])
def test_random_rows_without_a_kernel(dtype):
    check_random_rows(filter_logits, dtype, 1031)


def check_random_rows(run_filter, dtype, class_count):
    rng, row_count = np.random.default_rng(class_count), 32
    logits = make_normal((row_count, class_count), "float64") * rng.choice(
        [0.01, 1, 8], (row_count, 1)
    )
    logits[::3] = logits[::3].round()  # Many ties, also between 0 and -0.
    logits, where = logits.astype(dtype), rng.random(logits.shape) < 0.9
    parameters = {
        "temperature": rng.choice([0, 0.3, 0.8, 1, 1, 5], row_count),
        "top_k": rng.choice([-1, 0, 1, 5, 50, class_count // 2, 2 * class_count], row_count),
        "top_p": np.where(rng.random(row_count) < 0.3, 1, rng.random(row_count)),
        "min_p": rng.choice([0, 0, 1e-3, 0.2, 1], row_count),
    }
    actual = run_filter(np.where(where, logits, NAN).astype(dtype), where=where, **parameters)
    assert actual.dtype == logits.dtype
    for row, is_kept in enumerate(np.asarray(actual > -INF)):
        options = {name: values[row] for name, values in parameters.items()}
        # Rounding may move the end of the top-p prefix.
        factors = (1, 1) if options["top_p"] == 1 else (1 - 1e-5, 1 + 1e-5)
        fewest, most = (
            reference.find_kept_tokens(
                np.where(where[row], logits[row], -INF),
                **options | {"top_p": options["top_p"] * factor},
            )
            for factor in factors
        )
        assert (fewest <= is_kept).all() and (is_kept <= most).all()
        np.testing.assert_array_equal(np.asarray(actual)[row, is_kept], logits[row, is_kept])


@pytest.mark.parametrize(
    ("probabilities", "options", "expected"),
    [
        ([0.25] * 4, {"top_k": 2}, [0, 1]),
        ([0.25] * 4, {"top_k": np.int64(2**32 + 1)}, [0, 1, 2, 3]),
        ([0.1] * 10, {"top_p": 0.3}, [0, 1, 2]),
        ([0.5, 0.25, 0.125, 0.125], {"top_p": 0.7}, [0, 1]),
        ([0.5, 0.25, 0.125, 0.125], {"top_p": 0.75}, [0, 1]),
        ([0.25, 0.5, 0.125, 0.125], {"top_p": 0}, [1]),
        ([0.25, 0.5, 0.125, 0.125], {"top_p": 1e-8}, [1]),
        ([0.25, 0.5, 0.125, 0.125], {"min_p": 0.5}, [0, 1]),
        ([0.1, 0.2, 0.3, 0.4], {"top_k": 2, "top_p": 0.5}, [3]),
        ([0.2, 0.4, 0.4], {"temperature": 0}, [1]),
        ([0.2, 0, 0.8], {"temperature": INF, "top_p": 0.5}, [2]),
        ([1, 1e-300], {"top_p": jnp.ones(1)}, [0, 1]),
        ([1, INF, INF, INF], {"top_p": 0.5}, [1, 2]),
    ],
)
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_known_sets(variant, probabilities, options, expected):
    assert find_kept(variant, np.log(probabilities), **options) == expected


@pytest.mark.parametrize("row_count", [1, 300])
def test_ties_at_any_batch_size(variant, row_count):
    filtered = variant.bind(filter_logits)(np.zeros((row_count, 4)), top_k=2)
    np.testing.assert_array_equal(filtered, np.tile([0, 0, -INF, -INF], (row_count, 1)))


def test_top_k_beside_a_dominant_token(variant):
    logits = np.where(np.arange(1000) % 2, -INF, np.log(0.1 / 499))
    logits[700] = np.log(0.9)
    assert find_kept(variant, logits, top_k=50) == [*range(0, 98, 2), 700]


@pytest.mark.parametrize(
    ("logits", "options", "expected"),
    [
        ([3e38, -3e38, -INF], {"temperature": INF, "min_p": 1}, [0, 1]),
        ([-3e38, 3e38, 0], {"top_p": 0.99}, [1]),
        ([1, 2, 2], {"temperature": 1e-37, "top_p": 0.9}, [1, 2]),
        ([-INF, 1, -INF, 0], {"top_k": 3}, [1, 3]),
        ([INF, 1, INF, INF], {"top_k": 2, "top_p": 0.9, "min_p": 0.5}, [0, 2]),
        ([-0.0, 0.0, -0.0, -1], {"top_k": 2}, [0, 1]),
        ([-INF] * 3, {"top_p": 0.5}, []),
    ],
)
def test_extreme_logits(variant, logits, options, expected):
    assert find_kept(variant, logits, **options) == expected


def test_top_p_within_a_tail_of_tiny_weights(variant):
    """Each tail token has a weight of 8.3e-7, and half of the tail is kept."""
    logits, tail_weight = np.where(np.arange(65537) == 0, 0, -14), 65536 * np.exp(-14)
    kept = find_kept(variant, logits, top_p=(1 + tail_weight / 2) / (1 + tail_weight))
    assert kept == [*range(len(kept))] and abs(len(kept) - 32769) <= 4


def test_invalid_rows_give_nan(variant):
    logits = make_normal((5, 3))
    logits[0, 1], where = NAN, np.float32([[1, 1, 1]] * 3 + [[0, 0, -1e9], [1, 1, 1]])
    options = {"temperature": jnp.array([1, -1, 1, 1, 1]), "top_p": jnp.array([1, 1, NAN, 1, 1])}
    filtered = variant.bind(filter_logits)(logits, where=where, **options)
    np.testing.assert_array_equal(filtered, [*[[NAN] * 3] * 3, [-INF, -INF, NAN], logits[4]])


def test_gradient_passes_through_the_kept_entries(variant):
    logits, cotangent = make_normal((3, 9)), make_normal((3, 9), seed=1)
    filtered, pullback = jax.vjp(variant.bind(filter_logits, temperature=0.5, top_p=0.8), logits)
    np.testing.assert_array_equal(pullback(cotangent)[0], np.where(filtered > -INF, cotangent, 0))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature must be from 0"),
        ({"temperature": None}, TypeError, "temperature must be a real number"),
        ({"top_p": 90}, ValueError, "top_p must be from 0 to 1, got 90"),
        ({"min_p": np.array([0, NAN])}, ValueError, "min_p must be from 0 to 1"),
        ({"top_k": 0.9}, TypeError, "top_k must be integers"),
        ({"top_k": jnp.ones(2)}, TypeError, "top_k must be integers"),
        ({"top_k": np.ones(3, int)}, ValueError, r"top_k must be a scalar or have shape \(2,\)"),
        ({"where": np.ones(2, bool)}, ValueError, r"where of shape \(2,\)"),
        ({"implementation": "triton"}, ValueError, "implementation must be one of"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        filter_logits(np.zeros((2, 3)), **options)

"""Special values, extreme sizes and the accuracy bound of attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax
from tests import reference
from tests.helpers.assertions import compute_relative_error
from tests.helpers.attention import check_attention, make_sequences, run_attention
from tests.helpers.inputs import INF, NAN, make_mask, make_normal

# Only 16-bit inputs reach the sm90 kernels.
each_width = pytest.mark.parametrize("dtype", ["bfloat16", "float32"])


def make_column(values, dtype="float32"):
    """Returns a sequence with one head and one feature."""
    return np.asarray(values, dtype)[:, None, None]


@each_width
def test_infinite_bias_masks_its_key(attention, dtype):
    x = np.ones((3, 1, 4), dtype)
    arguments = {"mask": np.tri(3), "bias": np.float32([-INF, 0, 0]), "precision": "highest"}
    output, _, _ = check_attention(attention, query=x, key=x, value=x, **arguments)
    np.testing.assert_allclose(np.float32(output), 1, rtol=1e-6)


@pytest.mark.parametrize(("options", "expected"), [({}, 2), ({"sink": np.zeros(1)}, 0)])
@each_width
def test_query_with_no_key(attention, options, expected, dtype):
    x = make_column([1, 3], dtype)
    assert (attention(x, x, x, mask=np.zeros(2, bool), **options) == expected).all()


def test_logits_beyond_the_float16_range(attention):
    x = np.full((2, 1, 64), 100, np.float16)
    assert (attention(x, x, make_column([1, 3], "float16")) == 2).all()


def test_bfloat16_logits_are_not_rounded(attention):
    query, key = np.ones((1, 1, 2), jnp.bfloat16), np.array([[[256, 0]], [[256, 1]]], jnp.bfloat16)
    output = attention(query, key, make_column([0, 1], jnp.bfloat16), scale=1)
    assert output.item() == pytest.approx(0.731, abs=4e-3)


@pytest.mark.parametrize("scale", [0.3, 3.0])
def test_very_large_logits_select_one_key(attention, scale):
    key, value = make_column([1e9, 3e9, 2e9], "bfloat16"), make_column([1, 2, 3], "bfloat16")
    output, pullback = jax.vjp(functools.partial(attention, key, key, scale=scale), value)
    assert (output == 2).all()
    np.testing.assert_array_equal(pullback(jnp.ones_like(output))[0], make_column([0, 3, 0]))


IS_FILLED = np.arange(150) < 70


@pytest.mark.parametrize(
    ("dtype", "head_dim"), [("bfloat16", 16), ("bfloat16", 128), ("float32", 16)]
)
@pytest.mark.parametrize(
    "options",
    [
        {"key_value_seq_lengths": np.array(70)},
        {"mask": IS_FILLED, "softcap": 5.0},
        {"is_causal": True, "query_offset": -60, "fully_masked": "zeros"},
        {"mask": np.tile(IS_FILLED, (130, 1))},
        {"bias": np.where(IS_FILLED, np.float32(1), -INF)},
        {"mask": IS_FILLED, "bias": make_normal((130, 150)), "scale": np.array(0.2, "float32")},
    ],
    ids=lambda options: ",".join(options),
)
def test_dropped_keys_and_values_may_be_nan(attention, options, dtype, head_dim):
    arrays = make_sequences((), (130, 150), (2, 1), (head_dim, head_dim), dtype)
    expected = check_attention(attention, **arrays, **options)
    arrays["key"][70:] = arrays["value"][70:] = NAN
    actual = run_attention(attention, **arrays, **options)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    assert not actual[2]["key"][70:].any()
    assert not actual[2]["value"][70:].any()


def test_mean_of_the_values_skips_a_dropped_nan(attention):
    x = make_column([NAN, 2, 4], "bfloat16")
    output = attention(np.zeros_like(x), x, x, mask=np.array([0, 1, 1]), is_causal=True)
    np.testing.assert_array_equal(output, make_column([2, 2, 3]))


@each_width
def test_queries_past_their_length_may_be_nan(attention, dtype):
    arrays = make_sequences((), (8, 8), (1, 1), (8, 8), dtype) | {"query_seq_lengths": np.array(5)}
    expected = check_attention(attention, **arrays)
    arrays["query"][5:] = NAN
    jax.tree.map(np.testing.assert_array_equal, run_attention(attention, **arrays), expected)


@each_width
def test_rows_past_the_lengths_are_zeros_beside_nan(attention, dtype):
    arrays = make_sequences((), (70, 70), (1, 1), (8, 8), dtype)
    for array in arrays.values():
        array[0] = NAN
    lengths = {"query_seq_lengths": np.array(5), "key_value_seq_lengths": np.array(5)}
    output, _, gradients = run_attention(attention, **arrays, **lengths)
    for array in output, *gradients.values():
        assert np.isnan(array[0]).all() and not array[5:].any()


@pytest.mark.parametrize(("dtype", "head_dim"), [("float32", 8), ("float16", 8), ("float16", 128)])
def test_tile_padding_does_not_score_zero(attention, dtype, head_dim):
    arrays = make_sequences((), (200, 200), (1, 1), (head_dim, head_dim), dtype)
    arrays["query"] *= (8 / head_dim) ** 0.5
    arrays["query"][..., 0], arrays["key"][..., 0] = 16, -8
    check_attention(attention, **arrays, scale=1.0, precision="highest", softcap=None)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("bfloat16", 1e-3)])
def test_lowest_finite_bias(attention, dtype, tolerance):
    arrays = make_sequences((), (3, 441), (1, 1), (8, 8), dtype)
    bias = np.zeros((3, 441), np.float32)
    bias[:, :128] = bias[2] = np.finfo(np.float32).min
    output, _, _ = check_attention(attention, **arrays, bias=bias, precision="highest")
    np.testing.assert_allclose(
        np.float32(output[2]), np.float32(arrays["value"]).mean(0), atol=tolerance
    )


def test_large_bias_repeats_bit_for_bit(attention):
    positions = np.arange(1025, dtype=np.float32)
    arguments = make_sequences((), (1025, 1025), (1, 1), (72, 72), "bfloat16")
    arguments |= {"is_causal": True, "bias": positions[:, None] - positions}
    results = check_attention(attention, **arguments)
    jax.tree.map(np.testing.assert_array_equal, run_attention(attention, **arguments), results)


def test_strict_dtype_promotion(attention):
    arguments = make_sequences((), (9, 9), (2, 1), (8, 8), "bfloat16")
    arguments |= {"mask": make_mask((9, 9)), "key_value_seq_lengths": np.array(7)}
    with jax.numpy_dtype_promotion("strict"):
        check_attention(attention, **arguments, sink=make_normal((2,)), scale=np.array(0.2, "f"))


@each_width
def test_window(attention, dtype):
    zeros, value = make_column([0] * 8, dtype), make_column(range(8), dtype)
    assert attention(zeros, zeros, value, local_window_size=(2, 0))[5].item() == pytest.approx(4)


@each_width
def test_sink(attention, dtype):
    zeros, ones = make_column([0] * 3, dtype), make_column([1] * 3, dtype)
    output = attention(zeros, zeros, ones, sink=np.zeros(1))
    np.testing.assert_allclose(np.float32(output), 0.75, 1e-6)


def test_single_query_is_at_the_last_kept_key(attention):
    zeros, value = np.zeros((2, 8, 1, 1), "float32"), np.stack([make_column(range(8))] * 2)
    options = {"key_value_seq_lengths": np.int32([8, 4]), "mask": np.arange(8) < 6}
    output = attention(zeros[:, :1], zeros, value, local_window_size=(2, 0), **options)
    np.testing.assert_allclose(output.ravel(), [4, 2], 1e-6)


def test_indices_beyond_32_bits_do_not_wrap(attention):
    zeros, value = make_column([0] * 4), make_column([1, 3, 5, 7])
    output = attention(
        zeros,
        zeros,
        value,
        segment_ids=np.int64([0, 0, 2**32, 2**32]),
        key_value_seq_lengths=np.int64(2**32 + 1),
        local_window_size=2**40,
    )
    np.testing.assert_allclose(output.ravel(), [2, 2, 6, 6], 1e-6)


def test_partial_attentions_merge_by_their_residuals(attention):
    query, key, value = make_sequences((), (9, 20), (2, 2), (8, 8)).values()
    attend = functools.partial(attention, precision="highest")

    def merge(key):
        parts = [
            attend(query, key[each], value[each], return_residual=True)
            for each in (slice(7), slice(7, None))
        ]
        outputs, residuals = map(jnp.stack, zip(*parts, strict=True))
        return (jax.nn.softmax(residuals, 0)[..., None] * outputs).sum(0)

    actual, expected = (
        jax.jit(jax.value_and_grad(lambda key, f=f: jnp.sin(f(key)).sum()))(key)
        for f in (merge, lambda key: attend(query, key, value))
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), actual, expected)


@pytest.mark.parametrize("attention_variant", ["sm80", "sm90"], indirect=True)
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_more_tiles_than_one_warp_classifies_at_once(attention, head_dim):
    """The stages also wrap around many times, with empty, partial and full tiles."""
    for lengths in (70, 4400), (4400, 70):
        arrays = make_sequences((), lengths, (1, 1), (head_dim, head_dim), "bfloat16")
        queries, keys = np.ogrid[: lengths[0], : lengths[1]]
        check_attention(attention, **arrays, mask=(queries // 300 + keys // 300) % 3 != 1)


def test_many_queries_on_few_keys(attention):
    """Several blocks then share the gradient of each key."""
    arrays = make_sequences((), (1100, 40), (2, 1), (16, 16), "bfloat16")
    check_attention(attention, **arrays, mask=make_mask((1100, 1)), bias=make_normal((40,)))


@pytest.mark.parametrize("offset", [1, 3])
def test_unaligned_slices(attention, offset):
    arrays = make_sequences((), (70, 70), (2, 2), (16, 16), "bfloat16")
    buffer = np.concatenate([np.zeros(offset, "bfloat16"), *map(np.ravel, arrays.values())])

    def update(buffer):
        size = arrays["query"].size
        slices = (buffer[offset + i * size :][:size].reshape(70, 2, 16) for i in range(3))
        return jax.lax.dynamic_update_slice(buffer, attention(*slices).ravel(), [1])[1 : size + 1]

    expected = attention(**arrays).ravel()
    np.testing.assert_array_equal(jax.jit(update)(buffer), expected)


@pytest.mark.parametrize("attention_variant", ["sm80", "sm90"], indirect=True)
def test_gradients_do_not_depend_on_alignment(attention):
    arrays = make_normal((4, 600, 1, 128), "bfloat16")

    @functools.partial(jax.jit, static_argnums=1)
    def run_passes(buffer, offset):
        size = arrays[0].size
        *primals, cotangent = (
            buffer[offset + i * size :][:size].reshape(arrays.shape[1:]) for i in range(4)
        )
        attend = functools.partial(attention, key_value_seq_lengths=np.array(590))
        output, pullback = jax.vjp(attend, *primals)
        return output, pullback(cotangent)

    results = (run_passes(np.pad(arrays.ravel(), (offset, 0)), offset) for offset in (1, 0))
    jax.tree.map(np.testing.assert_array_equal, *results)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("inputs", ["normal", "large logits", "key equals query", "value offset"])
def test_error_is_at_most_twice_that_of_jax_nn(attention, dtype, inputs):
    arrays = make_sequences((1,), (200, 200), (2, 2), (64, 64), dtype)
    arrays["query"] *= 3 if inputs == "large logits" else 1
    arrays["value"] += 4 if inputs == "value offset" else 0
    if inputs == "key equals query":
        arrays["key"] = arrays["query"]
    cotangent = make_normal(arrays["query"].shape, dtype, seed=5)
    expected = reference.attention(*arrays.values(), cotangent, is_causal=True)

    def measure_errors(function):
        output, pullback = jax.vjp(functools.partial(function, is_causal=True), *arrays.values())
        references = expected.output, *(expected.gradients[name] for name in arrays)
        return np.array([*map(compute_relative_error, (output, *pullback(cotangent)), references)])

    baseline = functools.partial(jax.nn.dot_product_attention, implementation="xla")
    assert (measure_errors(attention) <= 2 * measure_errors(baseline)).all()


@pytest.mark.parametrize("dtype", ["float64"])
def test_float64(dtype):
    arrays = make_sequences((2,), (9, 9), (2, 1), (8, 4), dtype)
    ids = np.int64([[0] * 4 + [2**40] * 5] * 2)
    check_attention(jaxsoftmax.dot_product_attention, **arrays, segment_ids=(ids, ids))


@pytest.mark.parametrize("lengths", [(0, 3), (3, 0)])
def test_empty_sequences(variant, lengths):
    arrays = make_sequences((2,), lengths, (2, 1), (8, 8))
    output = variant.bind(jaxsoftmax.dot_product_attention)(**arrays)
    np.testing.assert_array_equal(output, np.zeros_like(arrays["query"]), strict=True)


@pytest.mark.parametrize("attention_variant", ["sm80", "sm90"], indirect=True)
def test_large_batch(attention):
    x = make_normal((70000, 1, 1, 8), "bfloat16")
    np.testing.assert_array_equal(attention(x, x, x), x)


@pytest.mark.parametrize("attention_variant", ["sm80", "sm90"], indirect=True)
def test_mask_with_more_than_32_bits_of_elements(attention):
    arrays = make_sequences((), (65537, 65537), (1, 1), (8, 8), "bfloat16")

    def attend_with_mask(limit, **arguments):
        positions = jnp.arange(65537)
        return attention(**arguments, mask=positions[:, None] + positions < limit)

    actual = run_attention(attend_with_mask, **arrays, limit=np.array(2**20))
    jax.tree.map(np.testing.assert_array_equal, actual, run_attention(attention, **arrays))

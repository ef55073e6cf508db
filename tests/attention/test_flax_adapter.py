"""dot_product_attention in Flax layers, compared with Flax's default attention function."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxsoftmax
from tests import reference
from tests.helpers.assertions import assert_gradient
from tests.helpers.inputs import make_mask, make_normal
from tests.helpers.lowering import get_ffi_targets
from tests.helpers.transformations import run_vjp

LENGTH, FEATURE_COUNT, HEAD_COUNT = 11, 32, 4


@pytest.fixture(autouse=True)
def use_highest_matmul_precision():
    with jax.default_matmul_precision("highest"):
        yield


def make_padded_causal_mask(batch):
    """Returns a float32 causal mask that also masks padded queries and keys."""
    valid = np.arange(LENGTH) < np.random.default_rng(0).integers(2, LENGTH, (*batch, 1))
    return nn.combine_masks(nn.make_attention_mask(valid, valid), nn.make_causal_mask(valid))


def assert_trees_close(actual, expected, bound=1e-5):
    """Bounds each leaf's error relative to max(its norm, half the median norm of all leaves)."""
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    actual, expected = (
        [np.asarray(x, np.float64) for x in jax.tree.leaves(t)] for t in (actual, expected)
    )
    min_norm = 0.5 * np.median([np.linalg.norm(leaf) for leaf in expected])
    for leaf, baseline in zip(actual, expected, strict=True):
        assert np.linalg.norm(leaf - baseline) <= bound * max(np.linalg.norm(baseline), min_norm)


def run_vjp_with_aux(function, *arguments):
    @jax.jit
    def run_passes(arguments):
        result, pullback, aux = jax.vjp(function, *arguments, has_aux=True)
        return result, aux, pullback(make_normal(result.shape, result.dtype, seed=1))

    return run_passes(arguments)


def make_halving_einsum():
    return lambda subscripts, a, b: jnp.einsum(subscripts, a, b) / 2


LINEN_LAYERS = {
    "default": {},
    "bfloat16": {"dtype": jnp.bfloat16},
    "forced float32": {"dtype": jnp.bfloat16, "force_fp32_for_softmax": True},
    "broadcast dropout": {"dropout_rate": 0.3, "deterministic": False},
    "full dropout": {"dropout_rate": 0.3, "deterministic": False, "broadcast_dropout": False},
    "dropout disabled": {"dropout_rate": 0.3, "deterministic": True},
    "einsum hooks": {
        "qk_attn_weights_einsum_cls": make_halving_einsum,
        "attn_weights_value_einsum_cls": make_halving_einsum,
    },
}


@pytest.mark.parametrize("name", LINEN_LAYERS)
@pytest.mark.parametrize(
    ("batch", "sow"), [((3,), True), ((3,), False), ((2, 3), False), ((), True)], ids=str
)
def test_linen(attention, name, batch, sow):
    x, mask = make_normal((*batch, LENGTH, FEATURE_COUNT)), make_padded_causal_mask(batch)
    baseline = nn.MultiHeadDotProductAttention(HEAD_COUNT, **LINEN_LAYERS[name])
    variables = baseline.init(jax.random.key(0), x)

    def run_layer(layer):
        options = {"mask": mask, "sow_weights": sow, "mutable": "intermediates"}
        apply = functools.partial(layer.apply, rngs={"dropout": jax.random.key(1)}, **options)
        return run_vjp_with_aux(apply, variables, x)

    bound = 0.025 if "dtype" in LINEN_LAYERS[name] else 2e-5
    layer = baseline.clone(attention_fn=attention)
    assert_trees_close(run_layer(layer), run_layer(baseline), bound)


def decode_with_linen(layer, variables, x):
    def step(cache, token):
        return layer.apply(variables | cache, token[:, None], mutable="cache")[::-1]

    _, outputs = jax.lax.scan(step, {"cache": variables["cache"]}, x.swapaxes(0, 1))
    return outputs[:, :, 0].swapaxes(0, 1)


def test_linen_decodes_from_its_cache(attention):
    x = make_normal((2, LENGTH, FEATURE_COUNT))
    baseline = nn.MultiHeadDotProductAttention(HEAD_COUNT)
    layer = baseline.clone(decode=True, attention_fn=attention)
    variables = layer.init(jax.random.key(0), x)
    parameters = {"params": variables["params"]}
    expected = baseline.apply(parameters, x, mask=nn.make_causal_mask(x[..., 0]))
    assert_trees_close(decode_with_linen(layer, variables, x), expected)


def make_nnx_layer(**options):
    options |= {"rngs": nnx.Rngs(0), "deterministic": False}
    return nnx.MultiHeadAttention(HEAD_COUNT, FEATURE_COUNT, **options)


@pytest.mark.parametrize("key_head_count", [HEAD_COUNT, 2, 1])
@pytest.mark.parametrize(
    ("batch", "dropout", "sow", "is_causal"),
    [
        ((3,), 0.0, False, False),
        ((2, 3), 0.0, True, True),
        ((3,), 0.3, True, False),
        ((3,), 0.3, False, True),
    ],
)
def test_nnx(attention, key_head_count, batch, dropout, sow, is_causal):
    x = make_normal((*batch, LENGTH, FEATURE_COUNT))
    mask = make_mask((*batch, 1, LENGTH, LENGTH)) * (np.arange(LENGTH)[:, None] < 8)

    def run_layer(**options):
        options |= {"num_kv_heads": key_head_count, "dropout_rate": dropout}
        layer = make_nnx_layer(decode=False, **options)
        graph, parameters, state = nnx.split(layer, nnx.Param, ...)

        def apply(parameters, x):
            layer = nnx.merge(graph, parameters, state, copy=True)
            output = layer(x, mask=mask.astype(np.float32), sow_weights=sow, is_causal=is_causal)
            return output, jax.tree.leaves(nnx.state(layer, nnx.Intermediate))

        return run_vjp_with_aux(apply, parameters, x)

    actual = run_layer(attention_fn=attention)
    assert len(actual[1]) == sow
    assert_trees_close(actual, run_layer(), 2e-5)


def test_nnx_decodes_grouped_heads_from_its_cache(attention):
    x = make_normal((2, 5, FEATURE_COUNT))

    def run_layer(**options):
        layer = make_nnx_layer(num_kv_heads=2, decode=True, **options)
        layer.init_cache(x.shape)
        return [layer(x[:, [i]]) for i in range(x.shape[1])]

    assert_trees_close(run_layer(attention_fn=attention), run_layer())


@pytest.mark.parametrize("options", [{}, {"local_window_size": (2, 0)}], ids=str)
def test_bound_causal_linen_layer_decodes_like_the_whole_sequence(variant, options):
    attend = jaxsoftmax.make_attention_fn(
        is_causal=True, implementation=variant.implementation, **options
    )
    x = make_normal((2, LENGTH, FEATURE_COUNT))
    layer = nn.MultiHeadDotProductAttention(HEAD_COUNT, attention_fn=attend, decode=True)
    variables = layer.init(jax.random.key(0), x)
    parameters = {"params": variables["params"]}
    expected = layer.clone(decode=False).apply(parameters, x)
    assert_trees_close(decode_with_linen(layer, variables, x), expected)


@pytest.mark.parametrize("options", [{}, {"local_window_size": (2, 0)}], ids=str)
def test_bound_causal_nnx_layer_decodes_like_the_stock_layer(variant, options):
    attend = jaxsoftmax.make_attention_fn(
        is_causal=True, implementation=variant.implementation, **options
    )
    x = make_normal((2, 5, FEATURE_COUNT))
    mask = np.triu(np.tril(np.ones((1, 1, 5, 5), bool)), -2 if options else -5)
    expected = make_nnx_layer(decode=False)(x, mask=mask)
    layer = make_nnx_layer(attention_fn=attend)
    assert_trees_close(layer(x, decode=False), expected)
    layer.init_cache(x.shape)
    assert_trees_close(jnp.hstack([layer(x[:, [i]], decode=True) for i in range(5)]), expected)


def test_make_attention_fn_rejects_positional_parameters():
    with pytest.raises(TypeError, match=r"takes only .* got \['mask'\]"):
        jaxsoftmax.make_attention_fn(mask=None)


def test_explain_reports_sown_weights():
    layer = nn.MultiHeadDotProductAttention(2, attention_fn=jaxsoftmax.dot_product_attention)
    x = make_normal((LENGTH, FEATURE_COUNT))
    variables = layer.init(jax.random.key(0), x)
    steps = jaxsoftmax.explain(lambda x: layer.apply(variables, x, sow_weights=True), x)
    assert [step.op for step in steps] == ["attention", "softmax"]
    assert "sown weights" in steps[0].reason


def test_nnx_computes_16_bit_logits_in_float32(attention):
    x = make_normal((2, 64, FEATURE_COUNT), scale=6)
    options = {"dtype": jnp.bfloat16, "decode": False}
    actual = make_nnx_layer(attention_fn=attention, **options)(x)
    assert_trees_close(actual, make_nnx_layer(**options)(x), 5e-3)


@pytest.mark.parametrize("name", ["mask", "bias"])
@pytest.mark.parametrize(
    ("batch", "shape"), [((1,), (2, 1, 3, 3)), ((), (1, 1, 3, 3)), ((3, 1), (5, 1, 2, 2, 1, 3))]
)
def test_mask_and_bias_broadcast_batch_axes(attention, name, batch, shape):
    arrays = make_normal((3, *batch, 3, 2, 4))
    operand = {name: make_mask(shape) if name == "mask" else make_normal(shape, seed=2)}
    actual, expected = (
        run_vjp_with_aux(lambda *arrays, f=f: (f(*arrays, **operand), None), *arrays)
        for f in (attention, nn.dot_product_attention)
    )
    assert_trees_close(actual, expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_additive_mask_gives_nan_for_its_queries(attention, dtype):
    x, mask = make_normal((2, 3, 2, 4), dtype), np.ones((2, 1, 3, 3), np.float32)
    mask[1, 0, 0] = 0, -1e9, -1e9
    output = attention(x, x, x, mask=mask, is_causal=True)
    expected = np.zeros(x.shape, bool)
    expected[1, 0] = True
    np.testing.assert_array_equal(np.isnan(output), expected)


def test_options_beyond_the_flax_signature(attention):
    query, (key, value) = make_normal((2, 9, 6, 8)), make_normal((2, 2, 13, 3, 8), seed=1)
    bias, sink = make_normal((6, 9, 13), seed=2), make_normal((6,), seed=3)
    options = {"scale": 0.7, "softcap": 2.0, "is_causal": True, "local_window_size": 4}
    logits = np.einsum("bqhd,bkhd->bhqk", query.astype(float), key.repeat(2, axis=2))
    reference_options = options | {"bias": bias, "sink": sink[:, None, None]}
    weights = reference.softmax(logits, **reference_options)
    expected = np.einsum("bhqk,bkhd->bqhd", weights, value.repeat(2, axis=2))

    function = functools.partial(attention, query, key, value, bias, **options)
    result, gradient = run_vjp(lambda sink: function(sink=sink), sink, query)
    assert_gradient(result, expected)
    cotangent = np.einsum("bqhd,bkhd->bhqk", query.astype(float), value.repeat(2, axis=2))
    gradients = reference.compute_gradients(False, logits, cotangent, **reference_options)
    assert_gradient(gradient, gradients["sink"].sum((0, 2, 3)))


@pytest.mark.usefixtures("extension")
def test_layer_calls_forward_and_backward_kernels():
    layer = nn.MultiHeadDotProductAttention(8, attention_fn=jaxsoftmax.dot_product_attention)
    x = jax.ShapeDtypeStruct((8, 512, 64), np.float32)
    mask = jax.ShapeDtypeStruct((8, 1, 512, 512), np.float32)
    variables = jax.eval_shape(layer.init, jax.random.key(0), x)
    gradient = jax.grad(lambda variables, x, mask: layer.apply(variables, x, mask=mask).sum())
    assert sorted(get_ffi_targets(gradient, variables, x, mask)) == ["attention", "attention_grad"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"query": np.zeros((5, 8))}, "query and key must be"),
        ({"query": np.zeros((2, 5, 4, 7))}, "same head_dim"),
        ({"query": np.zeros((2, 5, 3, 8))}, "multiple of those of key"),
        ({"value": np.zeros((2, 6, 2, 8))}, "key and value may differ in head_dim only"),
        ({"mask": np.ones((2, 5, 7))}, r"mask must broadcast to \(2, 4, 5, 7\)"),
        ({"bias": np.ones((3, 4, 5, 7))}, "bias must broadcast"),
        ({"sink": np.ones(2)}, r"sink must have shape \(4,\)"),
        ({"scale": np.ones(8)}, r"scale must have shape \(\)"),
        ({"scale": 1j}, "scale must be real"),
        ({"query": np.zeros((2, 1, 4, 8)), "is_causal": True}, "pass query_offset"),
        ({"query": np.zeros((2, 1, 4, 8)), "local_window_size": 2}, "pass query_offset"),
        ({"query_offset": np.zeros(3, int)}, r"query_offset must broadcast to \(2,\)"),
        ({"segment_ids": np.zeros((2, 5), int)}, r"segment_ids must broadcast to \(2, 7\)"),
        ({"segment_ids": (np.zeros(5, int),)}, "an array or a pair, got 1 items"),
        ({"fully_masked": "nan"}, "fully_masked must be one of"),
        ({"dropout_rate": 0.1}, "needs a dropout_rng"),
        ({"dropout_rate": 1.5}, "dropout_rate must be .* got 1.5"),
        ({"qk_attn_weights_einsum": jnp.einsum}, "must be given together"),
    ],
)
def test_invalid_argument(overrides, message):
    key = np.zeros((2, 7, 2, 8))
    arguments = {"query": np.zeros((2, 5, 4, 8)), "key": key, "value": key}
    with pytest.raises(ValueError, match=message):
        jaxsoftmax.dot_product_attention(**arguments | overrides)

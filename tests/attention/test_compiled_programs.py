"""The memory, copies and collectives of attention programs that are compiled for GPUs."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxsoftmax
from jaxsoftmax._core.extension import get_extension


def compute_gradients(query, key, value, cotangent, **options):
    def attend(*arrays):
        return jaxsoftmax.dot_product_attention(*arrays, **options)

    return jax.vjp(attend, query, key, value)[1](cotangent)


def compute_packed_gradients(query, key, value, cotangent, ids):
    mask = nn.combine_masks(nn.make_attention_mask(ids, ids, jnp.equal), nn.make_causal_mask(ids))
    return compute_gradients(query, key, value, cotangent, mask=mask)


def get_kernel_operand_sizes(text):
    pattern = r'target="jaxsoftmax_attention\w*", operand_layout_constraints=\{\w+\[([\d,]+)\]'
    return [np.prod([*map(int, each.split(","))]) for each in re.findall(pattern, text)]


@pytest.fixture
def make_array(create_target_gpus):
    sharding = jax.sharding.SingleDeviceSharding(create_target_gpus()[0])
    return lambda shape, dtype=jnp.bfloat16: jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def test_causal_training_has_linear_memory_and_no_copy(make_array):
    x = make_array((1, 131072, 8, 128))
    compiled = jax.jit(lambda *x: compute_gradients(*x, is_causal=True)).lower(*[x] * 4).compile()
    # The output with its remainder, and a few floats for each query.
    assert compiled.memory_analysis().temp_size_in_bytes < 1.2 * 4 * x.size
    assert get_kernel_operand_sizes(compiled.as_text()) == [x.size] * 2


def test_flax_mask_exists_only_as_bits(make_array):
    x, ids = make_array((2, 16384, 1, 64)), make_array((2, 16384), np.int32)
    compiled = jax.jit(compute_packed_gradients).lower(*[x] * 4, ids).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.2 * ids.size * 16384 / 8


def test_shared_bias_is_not_expanded_under_grad_of_vmap(make_array):
    def compute_loss(bias, x):
        attend = jax.vmap(jaxsoftmax.dot_product_attention, (0, 0, 0, None))
        return attend(x, x, x, bias).astype(np.float32).sum()

    bias, x = make_array((8, 4096, 4096)), make_array((8, 4096, 8, 32))
    compiled = jax.jit(jax.grad(compute_loss)).lower(bias, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * bias.size


def test_long_cache_is_not_gathered_for_few_queries(create_target_gpus):
    mesh = jax.sharding.Mesh(create_target_gpus(4), "a")
    query, key = (
        jax.ShapeDtypeStruct(
            (4, size, 8, 128), jnp.bfloat16, sharding=jax.NamedSharding(mesh, spec)
        )
        for size, spec in ((32, P()), (8192, P(None, "a")))
    )
    compiled = jax.jit(jaxsoftmax.dot_product_attention).lower(query, key, key).compile()
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shards_of_batch_and_heads_need_no_collective(create_target_gpus, axis_type):
    devices = np.reshape(create_target_gpus(4), (2, 2))
    mesh = jax.sharding.Mesh(devices, ("a", "b"), axis_types=(axis_type,) * 2)
    sharding = jax.NamedSharding(mesh, P("a", None, "b"))
    query = jax.ShapeDtypeStruct((128,) * 4, jnp.bfloat16, sharding=sharding)
    key = query.update(shape=(128, 128, 2, 128))
    ids = jax.ShapeDtypeStruct((128, 128), np.int32, sharding=jax.NamedSharding(mesh, P("a")))
    text = jax.jit(compute_packed_gradients).lower(query, key, key, query, ids).compile().as_text()
    assert get_kernel_operand_sizes(text) == [query.size // 4] * 2
    assert not re.search(r" (all-|collective-|reduce-scatter)[a-z-]*\(", text)


@pytest.mark.parametrize(
    ("query_count", "head_dim", "dtype", "reason"),
    [
        (20, 64, "bfloat16", "1280 queries in all heads"),
        (4096, 264, "bfloat16", "head_dim 264 exceeds 256"),
        (4096, 64, "float8_e4m3fn", "no fused kernel takes float8_e4m3fn"),
    ],
)
def test_explain_gives_the_reason_for_materialized_weights(
    make_array, query_count, head_dim, dtype, reason
):
    query, key = (make_array((8, size, 8, head_dim), dtype) for size in (query_count, 4096))
    (step,) = jaxsoftmax.explain(jaxsoftmax.dot_product_attention, query, key, key)
    assert reason in step.reason


@pytest.mark.parametrize(
    ("capability", "dtype", "expected"),
    [
        ((9, 0), "bfloat16", "fused wgmma in bfloat16"),
        ((9, 0), "float16", "fused wgmma in float16"),
        ((9, 0), "float32", "fused mma.sync in tf32"),
        ((8, 0), "bfloat16", "fused mma.sync in bfloat16"),
        ((10, 0), "bfloat16", "fused mma.sync in bfloat16"),
    ],
)
def test_only_hopper_gets_wgmma(create_target_gpus, capability, dtype, expected):
    sharding = jax.sharding.SingleDeviceSharding(create_target_gpus(1, capability)[0])
    x = jax.ShapeDtypeStruct((8, 1024, 8, 64), jnp.dtype(dtype), sharding=sharding)
    steps = jaxsoftmax.explain(compute_gradients, *[x] * 4)
    assert [step.kernel for step in steps] == [expected] * 2


def test_exported_program_gets_the_portable_kernels(make_array):
    attend = functools.partial(jaxsoftmax.dot_product_attention, implementation="cuda")
    check = jax.export.DisabledSafetyCheck.custom_call("jaxsoftmax_attention")
    export = jax.export.export(jax.jit(attend), platforms=["cuda"], disabled_checks=[check])
    text = export(*[make_array((8, 1024, 8, 64))] * 3).mlir_module()
    assert f"family = {get_extension().attention.KernelFamily.sm80.value} : i32" in text


def test_decoding_loop_does_not_copy_the_cache(make_array):
    def decode(caches, queries, updates):
        def run_step(caches, inputs):
            index, query, update = inputs
            caches = [
                jax.lax.dynamic_update_slice_in_dim(each, update, index, 1) for each in caches
            ]
            mask = jnp.arange(8192) <= index
            return caches, jaxsoftmax.dot_product_attention(query, *caches, mask=mask)

        return jax.lax.scan(run_step, caches, (jnp.arange(16), queries, updates))

    cache = make_array((4, 8192, 8, 128))
    arguments = [cache] * 2, make_array((16, 4, 1, 32, 128)), make_array((16, 4, 1, 8, 128))
    (step,) = jaxsoftmax.explain(decode, *arguments)
    assert step.kernel.endswith("split keys")
    compiled = jax.jit(decode, donate_argnums=0).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.size // 8

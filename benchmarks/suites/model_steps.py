"""Jitted steps from common models, with jaxsoftmax and with the functions that it replaces."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

import jaxsoftmax
from benchmarks.harness.runner import StepBenchmark
from benchmarks.suites import attention
from benchmarks.suites.inputs import make_normal_arrays

LIBRARIES = {"jaxsoftmax": jaxsoftmax, "baseline": jax.nn}


def _make_nnx_step(dtype: str) -> StepBenchmark:
    """Without dropout, flax.nnx defaults to jax.nn.dot_product_attention."""

    def make_inputs() -> tuple[Array, ...]:
        query_shape, kv_shape = (4, 1024, 32, 64), (4, 1024, 8, 64)
        *arrays, cotangent = make_normal_arrays(dtype, query_shape, kv_shape, kv_shape, query_shape)
        return *arrays, nn.make_causal_mask(jnp.ones(query_shape[:2])), cotangent

    functions = {
        "jaxsoftmax": jaxsoftmax.dot_product_attention,
        "baseline": attention.run_jax_attention,
    }
    steps = {name: attention.make_training_step(attend) for name, attend in functions.items()}
    return StepBenchmark(f"nnx, grouped heads, 4x32x1024x1024, {dtype}", make_inputs, steps)


def _make_decode_step(dtype: str) -> StepBenchmark:
    def decode_tokens(attend: Callable[..., Array], query: Array, *kv_cache: Array) -> Array:
        def decode_token(query: Array, position: Array) -> tuple[Array, None]:
            mask = jnp.broadcast_to(jnp.arange(4096) <= position, (8, 1, 1, 4096))
            return query + attend(query, *kv_cache, mask=mask), None

        return jax.lax.scan(decode_token, query, jnp.arange(3000, 3008))[0]

    functions = {
        "jaxsoftmax": jaxsoftmax.dot_product_attention,
        "baseline": jax.nn.dot_product_attention,
    }
    steps = {name: partial(decode_tokens, attend) for name, attend in functions.items()}
    make_inputs = partial(make_normal_arrays, dtype, (8, 1, 32, 128), *[(8, 4096, 8, 128)] * 2)
    return StepBenchmark(f"8 decode steps, grouped heads, 8x32x1x4096, {dtype}", make_inputs, steps)


def _make_small_attention_step(dtype: str) -> StepBenchmark:
    return attention.make_benchmark(attention.Case("causal", (8, 128, 4, 4, 32), dtype))


def _make_router_step(dtype: str) -> StepBenchmark:
    def compute_loss(library: Any, logits: Array) -> Array:
        return jnp.square(jax.lax.top_k(library.softmax(logits), 2)[0]).sum()

    steps = {k: jax.value_and_grad(partial(compute_loss, each)) for k, each in LIBRARIES.items()}
    make_inputs = partial(make_normal_arrays, dtype, (32768, 8))
    return StepBenchmark(f"router and top-k, 32768x8, {dtype}", make_inputs, steps)


def _make_entropy_step(dtype: str) -> StepBenchmark:
    def compute_loss(library: Any, logits: Array, is_legal: Array) -> Array:
        log_policy = library.log_softmax(logits, where=is_legal)
        return -(jnp.exp(log_policy) * jnp.where(is_legal, log_policy, 0)).sum(-1).mean()

    def make_inputs() -> tuple[Array, Array]:
        logits, noise = make_normal_arrays(dtype, *[(1024, 362)] * 2)
        return logits, noise > 0

    steps = {k: jax.value_and_grad(partial(compute_loss, each)) for k, each in LIBRARIES.items()}
    return StepBenchmark(f"masked policy entropy, 1024x362, {dtype}", make_inputs, steps)


def generate_benchmarks() -> Iterator[StepBenchmark]:
    for make_step in (
        _make_decode_step,
        _make_router_step,
        _make_entropy_step,
        _make_nnx_step,
        _make_small_attention_step,
    ):
        yield from map(make_step, ("bfloat16", "float32"))


GROUPS = {"steps": generate_benchmarks}

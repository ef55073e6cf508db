"""Decode steps in a scan: a cache update, then attention over a partly filled cache."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jaxsoftmax
from benchmarks.harness.runner import StepBenchmark
from benchmarks.suites.attention import run_jax_attention, run_linen_attention
from benchmarks.suites.inputs import make_normal_arrays

STEP_COUNT = 32


class Case(NamedTuple):
    batch_size: int
    cache_length: int
    filled_length: int
    head_count: int
    key_head_count: int
    head_dim: int

    def __str__(self) -> str:
        layout = "batch {}, cache {}, filled {}, {} heads, {} key heads of {}".format(*self)
        return f"{STEP_COUNT} steps, {layout}"

    def make_inputs(self) -> tuple[Array, ...]:
        cache_shape = self.batch_size, self.cache_length, self.key_head_count, self.head_dim
        query_shape = self.batch_size, 1, self.head_count, self.head_dim
        return make_normal_arrays("bfloat16", query_shape, cache_shape, cache_shape)


CASES = [
    Case(1, 512, 200, 12, 12, 64),
    Case(1, 32768, 16000, 32, 8, 128),
    Case(16, 8192, 2048, 32, 8, 128),
    Case(64, 2048, 1000, 16, 16, 64),
    Case(8, 16384, 16000, 8, 4, 256),
]


def _run_steps(case: Case, attend: Callable[..., Array], *arrays: Array) -> Array:
    """Each implementation pays for one copy of the caches, which are not donated."""

    def run_step(state: tuple[Array, ...], index: Array) -> Any:
        query, *caches = state
        update = query[:, :, : case.key_head_count]
        caches = [jax.lax.dynamic_update_slice_in_dim(each, update, index, 1) for each in caches]
        mask = jnp.broadcast_to(
            jnp.arange(case.cache_length) <= index, (case.batch_size, 1, 1, case.cache_length)
        )
        return (attend(query, *caches, mask=mask), *caches), None

    return jax.lax.scan(run_step, arrays, case.filled_length + jnp.arange(STEP_COUNT))[0][0]


def make_benchmark(case: Case) -> StepBenchmark:
    functions: dict[str, Callable[..., Array]] = {
        "jaxsoftmax": jaxsoftmax.dot_product_attention,
        "baseline": run_linen_attention,
        "jax.nn": run_jax_attention,
        "cache update alone": lambda query, key, value, mask: (
            query + key[:, :1, :1] + value[:, :1, :1]
        ),
    }
    if case.head_dim <= 128 and jax.default_backend() == "gpu":
        functions["cuDNN"] = partial(run_jax_attention, implementation="cudnn")
    steps = {name: partial(_run_steps, case, attend) for name, attend in functions.items()}
    return StepBenchmark(str(case), case.make_inputs, steps)


GROUPS = {"decoding": lambda: map(make_benchmark, CASES)}

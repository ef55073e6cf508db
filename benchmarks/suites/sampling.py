"""Sampling a token for each row of logits, against `lax.top_k` or a sort and `categorical`."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxsoftmax
from benchmarks.harness.runner import StepBenchmark
from benchmarks.suites.inputs import make_normal_arrays

TEMPERATURE = 0.8
FILTERS: list[dict[str, Any]] = [{}, {"top_k": 50}, {"top_p": 0.9}]
# The rows, the classes, the dtype, and the standard deviation of the logits.
PROBLEMS = [
    (1, 151936, "bfloat16", 1),
    (64, 151936, "bfloat16", 1),
    (256, 32000, "float32", 4),
    (8, 262144, "float32", 4),
]


def sample_with_stock_jax(
    key: Array, logits: Array, top_k: int | None = None, top_p: float | None = None
) -> Array:
    logits = logits.astype("float32") / TEMPERATURE
    if top_k:
        logits = jnp.where(logits >= jax.lax.top_k(logits, top_k)[0][..., -1:], logits, -jnp.inf)
    if top_p:
        descending = jnp.sort(logits, descending=True)
        probabilities = jax.nn.softmax(descending)
        is_kept = probabilities.cumsum(-1) - probabilities < top_p
        threshold = descending.min(-1, keepdims=True, where=is_kept, initial=jnp.inf)
        logits = jnp.where(logits >= threshold, logits, -jnp.inf)
    return jax.random.categorical(key, logits)


def _make_inputs(row_count: int, class_count: int, dtype: str, deviation: int) -> tuple[Array, ...]:
    return jax.random.key(1), make_normal_arrays(dtype, (row_count, class_count))[0] * deviation


def generate_benchmarks() -> Iterator[StepBenchmark]:
    for problem, options in itertools.product(PROBLEMS, FILTERS):
        steps = {
            "jaxsoftmax": partial(jaxsoftmax.sample_tokens, temperature=TEMPERATURE, **options),
            "baseline": partial(sample_with_stock_jax, **options),
        }
        name = "{} rows of {}, {}, deviation {}".format(*problem)
        yield StepBenchmark(
            f"{name}, {options or 'no filter'}", partial(_make_inputs, *problem), steps
        )


GROUPS = {"sampling": generate_benchmarks}

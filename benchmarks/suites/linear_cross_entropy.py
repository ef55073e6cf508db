"""The output projection of a language model and its mean loss, with both gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import optax
from jax import Array

import jaxsoftmax
from benchmarks.harness.runner import StepBenchmark
from benchmarks.suites.inputs import make_normal_arrays
from benchmarks.suites.optional_peers import import_tokamax
from benchmarks.suites.torch_losses import find_torch_losses


class Case(NamedTuple):
    token_count: int
    feature_count: int
    class_count: int

    def __str__(self) -> str:
        return "{} tokens, {} features, {} classes, bfloat16".format(*self)

    def make_inputs(self) -> tuple[Array, ...]:
        """The last array is the kernel with its classes padded to a multiple of 128."""
        hidden, kernel = make_normal_arrays("bfloat16", self[:2], self[1:])
        kernel *= self.feature_count**-0.5
        labels = jax.random.randint(jax.random.key(1), self[:1], 0, self.class_count)
        return hidden, kernel, labels, jax.numpy.pad(kernel, ((0, 0), (0, -self.class_count % 128)))


CASES = [
    Case(8192, 768, 50257),
    Case(8192, 2304, 256000),
    Case(16384, 2048, 128256),
    Case(4096, 4096, 128256),
    Case(11000, 1536, 151665),
    Case(700, 512, 30522),
]


def _run_step(compute_loss: Callable[..., Array], *arrays: Array) -> Any:
    return jax.value_and_grad(lambda *each: compute_loss(*each).mean(), (0, 1))(*arrays[:3])


def _run_products(hidden: Array, _: Array, __: Array, padded_kernel: Array) -> Any:
    """The lower bound: the three matrix products, with no loss between them."""
    logits = jax.lax.optimization_barrier(hidden @ padded_kernel)
    return logits @ padded_kernel.T, hidden.T @ logits


def compute_stock_losses(hidden: Array, kernel: Array, labels: Array) -> Array:
    logits = (hidden @ kernel).astype("float32")
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def _compute_materialized(hidden: Array, kernel: Array, labels: Array) -> Array:
    return jaxsoftmax.softmax_cross_entropy_with_integer_labels(hidden @ kernel, labels)


def make_benchmark(case: Case) -> StepBenchmark:
    losses = {
        "jaxsoftmax": partial(jaxsoftmax.linear_cross_entropy, reduction="mean"),
        "baseline": compute_stock_losses,
        "per-token losses": jaxsoftmax.linear_cross_entropy,
        "materialized logits": _compute_materialized,
    }
    if tokamax := import_tokamax():
        losses["tokamax"] = lambda x, kernel, y: tokamax.linear_softmax_cross_entropy_loss(
            x, y, kernel, reduction="mean", implementation="chunked_xla"
        )
    steps = {name: partial(_run_step, loss) for name, loss in losses.items()}
    steps["products"] = _run_products
    return StepBenchmark(str(case), case.make_inputs, steps, find_torch_losses())


GROUPS = {"projection": lambda: map(make_benchmark, CASES)}

"""Entropy, KL divergence, soft labels and the loss's statistics, forward and backward."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxsoftmax
from benchmarks.harness.runner import StepBenchmark, run_vjp
from benchmarks.suites.inputs import make_normal_arrays

SHAPES = [(4096, 151936), (3000, 50257), (64, 32000), (20000, 1000)]
CPU_SHAPES = [(128, 32000), (4096, 256), (500, 50257)]


def _compute_stock_entropy(logits: Array, *_: Array) -> Array:
    log_probabilities = jax.nn.log_softmax(logits.astype("float32"))
    return -(jnp.exp(log_probabilities) * log_probabilities).sum(-1)


def _compute_stock_divergence(logits: Array, targets: Array) -> Array:
    pair = (jax.nn.log_softmax(each.astype("float32")) for each in (logits, targets))
    return optax.losses.kl_divergence_with_log_targets(*pair)


def _compute_label_loss(logits: Array, _: Array, return_statistics: bool) -> Array:
    result = jaxsoftmax.softmax_cross_entropy_with_integer_labels(
        logits, jnp.arange(len(logits)) % logits.shape[1], return_statistics=return_statistics
    )
    return sum(jax.tree.leaves(result))


# name: (jaxsoftmax, baseline), each of the logits and the targets
LOSSES: dict[str, tuple[Callable[..., Array], Callable[..., Array]]] = {
    "entropy": (lambda logits, _: jaxsoftmax.softmax_entropy(logits), _compute_stock_entropy),
    "KL divergence": (jaxsoftmax.softmax_kl_divergence, _compute_stock_divergence),
    "soft labels": (
        jaxsoftmax.softmax_cross_entropy,
        lambda logits, labels: optax.softmax_cross_entropy(logits.astype("float32"), labels),
    ),
    "loss with statistics, against the loss alone": (
        partial(_compute_label_loss, return_statistics=True),
        partial(_compute_label_loss, return_statistics=False),
    ),
}


def _make_inputs(shape: tuple[int, int]) -> tuple[Array, ...]:
    logits, targets = make_normal_arrays("bfloat16", shape, shape)
    return logits, jnp.abs(targets), *make_normal_arrays("float32", shape[:1])


def _run_both(loss: Callable[..., Array], logits: Array, targets: Array, cotangent: Array) -> Any:
    return run_vjp(lambda logits: loss(logits, targets), [logits], cotangent)


def _run_forward(loss: Callable[..., Array], logits: Array, targets: Array, _: Array) -> Array:
    return loss(logits, targets)


def generate_benchmarks(shapes: list[tuple[int, int]]) -> Iterator[StepBenchmark]:
    passes = {"forward": _run_forward, "both": _run_both}
    for name, shape, direction in itertools.product(LOSSES, shapes, passes):
        ours, baseline = (partial(passes[direction], loss) for loss in LOSSES[name])
        steps = {"jaxsoftmax": ours, "baseline": baseline, "copy": lambda x, *_: jnp.copy(x)}
        title = f"{name}, bfloat16 {list(shape)}, {direction}"
        yield StepBenchmark(title, partial(_make_inputs, shape), steps)


GROUPS = {
    "distribution_losses": partial(generate_benchmarks, SHAPES),
    "distribution_losses_cpu": partial(generate_benchmarks, CPU_SHAPES),
}

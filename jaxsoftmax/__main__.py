"""`python -m jaxsoftmax`: checks softmax and its gradient here, and times them beside jax.nn."""

import functools
import sys
import timeit
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

import jaxsoftmax
from jaxsoftmax._core.device import get_device

COLUMN_COUNTS = (197, 4096, 50257)
ERROR_BOUNDS = {"bfloat16": 5e-3, "float32": 1e-5}
CHECKED_ROW_COUNT = 8
ROW_FORMAT = "{:>13}  {:<8}  {:<8}  {:<4}  {:>7}  {:>10}  {:>8}  {:>7}"

type Softmax = Callable[[Array], Array]


def run_forward(softmax: Softmax, x: Array, _: Array) -> tuple[Array, ...]:
    return (softmax(x),)


def run_gradient(softmax: Softmax, x: Array, cotangent: Array) -> tuple[Array, ...]:
    result, pullback = jax.vjp(softmax, x)
    # In a model the cotangent waits for the result, which keeps XLA from merging the two passes.
    result, cotangent = jax.lax.optimization_barrier((result, cotangent))
    return result, pullback(cotangent)[0]


def measure_microseconds(compiled: Callable[..., Any], *arguments: Array) -> float:
    call_count = 10

    def run_batch() -> None:
        for _ in range(call_count):
            outputs = compiled(*arguments)
        jax.block_until_ready(outputs)

    return min(timeit.repeat(run_batch, number=1, repeat=3)) / call_count * 1e6


def check_and_time(shape: tuple[int, int], dtype: str) -> bool:
    """Prints a line for each pass, and returns whether both were correct."""
    x, cotangent = jax.random.normal(jax.random.key(0), (2, *shape)).astype(dtype)
    weights, g = (
        np.exp(np.array(x[-CHECKED_ROW_COUNT:], float)),
        np.array(cotangent[-CHECKED_ROW_COUNT:], float),
    )
    p = weights / weights.sum(-1, keepdims=True)
    passes = {
        "forward": (run_forward, p),
        "gradient": (run_gradient, p * (g - (p * g).sum(-1, keepdims=True))),
    }
    errors = []
    for name, (step, expected) in passes.items():
        lowered, baseline = (
            jax.jit(functools.partial(step, softmax)).lower(x, cotangent)
            for softmax in (jaxsoftmax.softmax, jax.nn.softmax)
        )
        path = "cuda" if "custom_call @jaxsoftmax" in lowered.as_text() else "xla"
        compiled = lowered.compile()
        actual = np.array(compiled(x, cotangent)[-1][-CHECKED_ROW_COUNT:], float)
        errors.append(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
        times = [
            measure_microseconds(each, x, cotangent) for each in (compiled, baseline.compile())
        ]
        figures = (f"{errors[-1]:.0e}", *map(round, times), f"{times[1] / times[0]:.2f}x")
        print(ROW_FORMAT.format("x".join(map(str, shape)), dtype, name, path, *figures))
    return bool(np.max(errors) <= ERROR_BOUNDS[dtype])


def main() -> int:
    device = jax.devices()[0]
    print(f"JAX {jax.__version__} on {device.device_kind}")
    limits = get_device(device.client)
    if isinstance(limits, str):
        print(f"jaxsoftmax can only use pure JAX: {limits}")
    elif device.platform == "gpu":
        print(f"Kernels are configured for {limits}")
    print("Microseconds a call; 'gradient' is the forward and backward passes together.\n")
    print(
        ROW_FORMAT.format(
            "shape", "dtype", "pass", "path", "error", "jaxsoftmax", "jax.nn", "speedup"
        )
    )
    element_count = 2**20 if device.platform == "cpu" else 2**26
    shapes = [(element_count // count, count) for count in COLUMN_COUNTS]
    is_correct = [check_and_time(shape, dtype) for shape in shapes for dtype in ERROR_BOUNDS]
    print(
        "\nAll results match NumPy in float64." if all(is_correct) else "\nSome results are WRONG."
    )
    return 0 if all(is_correct) else 1


if __name__ == "__main__":
    sys.exit(main())

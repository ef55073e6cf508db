"""Wall time outside jit against a jitted baseline: `python -m benchmarks.suites.eager_overhead`."""

from functools import partial

import jax
import numpy as np
import optax

import jaxsoftmax
from benchmarks.harness import report, timing

LOSS = "softmax_cross_entropy_with_integer_labels"


def measure_op(op: str, shape: tuple[int, int]) -> report.Row:
    logits, labels = jax.random.normal(jax.random.key(0), shape), np.zeros(shape[0], np.int32)
    inputs = (logits, jax.device_put(labels)) if op == LOSS else (logits,)
    eager = partial(getattr(jaxsoftmax, op), axis=-1)
    baseline = jax.jit(partial(getattr(optax if op == LOSS else jax.nn, op), axis=-1))
    calls = [timing.make_blocking_call(function, inputs) for function in (eager, baseline)]
    times = timing.measure_wall_times(calls)
    row = {"op": op, "shape": f"{shape[0]}x{shape[1]}"}
    return row | {"eager (µs)": f"{times[0]:.1f}", "jitted baseline (µs)": f"{times[1]:.1f}"}


if __name__ == "__main__":
    ops, shapes = ("softmax", "log_softmax", "logsumexp", LOSS), ((32, 128), (8, 50257))
    print(report.format_table([measure_op(op, shape) for op in ops for shape in shapes]))

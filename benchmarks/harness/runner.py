"""Runs groups of benchmarks and saves their records with a description of the environment."""

import json
import pathlib
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from benchmarks.harness.report import Record
from benchmarks.harness.timing import Call, Timer, make_blocking_call


class StepBenchmark(NamedTuple):
    """A whole jitted step. `implementations` must contain "jaxsoftmax" and "baseline"."""

    name: str
    make_inputs: Callable[[], tuple[Any, ...]]
    implementations: dict[str, Callable[..., Any]]
    # Peers outside JAX. Each takes the inputs, and returns a blocking call.
    external_peers: Mapping[str, Callable[..., Call]] = {}


def run_vjp(function: Callable[..., Array], primals: Sequence[Array], cotangent: Array) -> Any:
    """Returns the output of `function` and the gradients of `primals`."""
    output, pullback = jax.vjp(function, *primals)
    # In a model the cotangent depends on the output, so XLA cannot fuse the two passes.
    output, cotangent = jax.lax.optimization_barrier((output, cotangent))
    return output, pullback(cotangent)


def measure_step(step: StepBenchmark, timer: Timer) -> Record:
    inputs = jax.block_until_ready(jax.jit(step.make_inputs)())
    # Compile serially: concurrent work would disturb XLA's autotuning of matrix multiplications.
    executables = {
        name: jax.jit(each).lower(*inputs).compile() for name, each in step.implementations.items()
    }
    memory = {name: each.memory_analysis() for name, each in executables.items()}
    calls = {name: make_blocking_call(each, inputs) for name, each in executables.items()}
    for name, bind_inputs in step.external_peers.items():
        try:
            call = bind_inputs(*inputs)
            call()
            calls[name] = call
        except Exception as error:  # Its compiler rejects some cases, with errors of many types.
            print(f"{name} failed on {step.name}: {error!r:.200}", file=sys.stderr)
    times = timer(list(calls.values()))
    return {
        "name": step.name,
        "microseconds": {name: round(time, 3) for name, time in zip(calls, times, strict=True)},
        "temporary_bytes": {name: each.temp_size_in_bytes for name, each in memory.items()},
        "peak_bytes": {name: each.peak_memory_in_bytes for name, each in memory.items()},
    }


def measure_copy_bandwidth(timer: Timer) -> float:
    """Returns the bytes read and written per microsecond by a 512 MB device copy."""
    array = jax.random.bits(jax.random.key(0), (2**27,))
    return 2 * array.nbytes / timer([make_blocking_call(jax.numpy.copy, (array,))])[0]


def get_commit() -> str | None:
    """Returns the commit hash, with "-dirty" for local changes, or None outside a git checkout."""
    root = pathlib.Path(__file__).parents[2]
    command = ["git", "--git-dir=.git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(command, cwd=root, stderr=subprocess.PIPE, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def run_groups(
    groups: list[str],
    measure_group: Callable[[str], tuple[str, list[Record]]],
    timer: Timer,
    output_path: pathlib.Path,
) -> Record:
    """Saves after each group. `measure_group` returns a section of the results and its records."""
    device = jax.devices()[0]
    results: Record = {
        "device": device.device_kind,
        "commit": get_commit(),
        "platform_version": device.client.platform_version,
        "copy_bytes_per_microsecond": round(measure_copy_bandwidth(timer)),
        "groups": {},
        "models": {},
    }
    output_path.parent.mkdir(parents=True, exist_ok=True)
    for group in groups:
        print(f"timing {group}", file=sys.stderr)
        section, records = measure_group(group)
        results[section][group] = records
        imported = [name for name in ("jax", "jaxlib", "torch") if name in sys.modules]
        results["versions"] = {name: sys.modules[name].__version__ for name in imported}
        output_path.write_text(json.dumps(results) + "\n")
    return results

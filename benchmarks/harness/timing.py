"""Timers that return microseconds per call: kernel time on a GPU, wall time on a CPU."""

import functools
import itertools
import pathlib
import statistics
import tempfile
import timeit
from collections.abc import Callable
from typing import Any

import jax

type Call = Callable[[], object]
type Timer = Callable[[list[Call]], list[float]]

WARMUP_COUNT = 3


def make_blocking_call(function: Callable[..., Any], inputs: tuple[Any, ...]) -> Call:
    return lambda: jax.block_until_ready(function(*inputs))


def measure_wall_times(calls: list[Call], round_count: int = 100) -> list[float]:
    """Returns each call's minimum time. Calls are interleaved so that host load affects all."""
    rounds = [
        [min(timeit.repeat(call, number=1, repeat=3)) for call in calls] for _ in range(round_count)
    ]
    return [min(times) * 1e6 for times in zip(*rounds, strict=True)]


def measure_kernel_times(calls: list[Call], round_count: int = 21) -> list[float]:
    """Returns the median total duration of each call's GPU kernels and copies.

    Calls must block until complete. JAX's profiler reads CUPTI, which includes PyTorch's kernels.
    """
    # One trace covers all calls, delimited by a cbrt kernel, which no benchmark uses.
    run_delimiter = functools.partial(jax.lax.cbrt, jax.numpy.ones(3, "float32"))
    for call in [*calls, run_delimiter] * WARMUP_COUNT:
        jax.block_until_ready(call())
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as trace_directory:
        with jax.profiler.trace(trace_directory, profiler_options=options):
            for call, _ in itertools.product(calls, range(round_count)):
                call()
                run_delimiter().block_until_ready()
        (trace_path,) = pathlib.Path(trace_directory).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(trace_path))
    events = sorted(
        (event.start_ns, event.duration_ns, event.name)
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    )
    times = [
        sum(duration for _, duration, _ in call_events) / 1e3
        for is_delimiter, call_events in itertools.groupby(events, lambda event: "cbrt" in event[2])
        if not is_delimiter
    ]
    if len(times) != (expected_count := len(calls) * round_count):
        raise RuntimeError(f"expected {expected_count} calls in the GPU trace, got {len(times)}")
    return [statistics.median(batch) for batch in itertools.batched(times, round_count)]

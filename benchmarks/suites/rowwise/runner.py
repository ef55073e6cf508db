"""Compiles and times row-wise cases."""

import concurrent.futures
import math
from typing import Any

import jax
from jax import Array

from benchmarks.harness.report import PASSES, Record
from benchmarks.harness.timing import Timer
from benchmarks.suites.rowwise import implementations
from benchmarks.suites.rowwise.cases import GROUPS, Case

# The case, the executable that creates its inputs, and its implementations by name.
type CompiledCase = tuple[Case, Any, dict[str, implementations.BindInputs]]


def compile_case(case: Case, names: list[str], noise: Array) -> CompiledCase:
    """Compiles the implementations in `names`. The inputs are slices of the 1-D array `noise`."""
    with jax.enable_x64(case.dtype == "float64"):
        make_inputs = jax.jit(implementations.make_inputs, static_argnums=0)
        executable = make_inputs.lower(case, noise).compile()
        compilers = implementations.IMPLEMENTATIONS
        return (
            case,
            executable,
            {name: compilers[name](case, executable.out_info) for name in names},
        )


def time_case(compiled: CompiledCase, noise: Array, timer: Timer) -> Record:
    case, make_inputs, binders = compiled
    with jax.enable_x64(case.dtype == "float64"):
        inputs = jax.block_until_ready(make_inputs(noise))
        calls = [bind_inputs(inputs) for bind_inputs in binders.values()]
        measured = iter(timer([each[key] for each in calls for key in PASSES]))
        traffic = implementations.get_operator_module(case).compute_traffic(case)
    times = {name: {key: round(next(measured), 3) for key in PASSES} for name in binders}
    return {**case._asdict(), "bytes": case.nbytes, "traffic": traffic, "microseconds": times}


def measure_group(group: str, extra_names: list[str], timer: Timer) -> list[Record]:
    names = list(dict.fromkeys(implementations.get_default_names(group) + extra_names))
    cases = list(GROUPS[group]())
    noise = jax.random.normal(jax.random.key(0), (max(math.prod(c.shape) for c in cases) + 1,))
    # XLA's autotuner runs kernels, so all compilation must finish before timing starts.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiled = list(pool.map(lambda case: compile_case(case, names, noise), cases))
    return [time_case(each, noise, timer) for each in compiled]

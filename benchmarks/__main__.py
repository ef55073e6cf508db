"""Times jaxsoftmax against XLA, PyTorch and a device copy, then prints and saves the results."""

import argparse
import functools
import os
import pathlib

import jax

from benchmarks.harness import report, runner, timing
from benchmarks.suites import (
    attention,
    decoding,
    distribution_losses,
    linear_cross_entropy,
    model_steps,
    sampling,
    whole_models,
)
from benchmarks.suites.rowwise import cases, implementations
from benchmarks.suites.rowwise import runner as rowwise_runner

STEP_GROUPS = (
    attention.GROUPS
    | decoding.GROUPS
    | model_steps.GROUPS
    | linear_cross_entropy.GROUPS
    | distribution_losses.GROUPS
    | sampling.GROUPS
    | whole_models.GROUPS
)
GROUP_NAMES = [*cases.GROUPS, *STEP_GROUPS]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add_option = parser.add_argument
    add_option("--groups", nargs="+", choices=GROUP_NAMES, help="default: all for the backend")
    add_option("--also", nargs="+", default=[], choices=implementations.IMPLEMENTATIONS)
    add_option("--rounds", type=int, help="timing rounds (default: 21 on a GPU, 100 on a CPU)")
    add_option("--output", type=pathlib.Path, default="build/benchmarks.json")
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {arguments.rounds}")

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Leaves device memory for PyTorch.
    is_gpu = jax.default_backend() == "gpu"
    timer = timing.measure_kernel_times if is_gpu else timing.measure_wall_times
    if arguments.rounds:
        timer = functools.partial(timer, round_count=arguments.rounds)

    def measure_group(group: str) -> tuple[str, list[report.Record]]:
        if group in STEP_GROUPS:
            return "models", [runner.measure_step(step, timer) for step in STEP_GROUPS[group]()]
        return "groups", rowwise_runner.measure_group(group, arguments.also, timer)

    groups = arguments.groups or [name for name in GROUP_NAMES if name.endswith("cpu") != is_gpu]
    print(report.format_report(runner.run_groups(groups, measure_group, timer, arguments.output)))


if __name__ == "__main__":
    main()

"""Prints saved results as Markdown tables: `python -m benchmarks.harness.report RESULTS`."""

import json
import math
import pathlib
import statistics
import sys
from typing import Any

type Record = dict[str, Any]
type Row = dict[str, str]  # Cells by column header.

PASSES = ("forward", "both")  # "both" is the forward and the backward pass in one jitted step.


def compute_metrics(record: Record, copy_bandwidth: float) -> dict[str, float]:
    """Returns the speedups over XLA and the fractions of the copy bandwidth, by column header."""
    times, baseline = record["microseconds"]["jaxsoftmax"], record["microseconds"]["xla"]
    forward_bound, backward_bound = (
        n * record["bytes"] / copy_bandwidth for n in record["traffic"]
    )
    backward_time = times["both"] - times["forward"]  # Noise can make this <= 0 on tiny arrays.
    return {f"speedup, {name}": baseline[name] / times[name] for name in PASSES} | {
        "bandwidth, forward": forward_bound / times["forward"],
        "bandwidth, backward": backward_bound / backward_time if backward_time > 0 else math.nan,
    }


def format_table(rows: list[Row]) -> str:
    headers = list(dict.fromkeys(header for row in rows for header in row))
    body = [[row.get(header, "") for header in headers] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in (headers, ["---"] * len(headers), *body))


def _format_case(record: Record, copy_bandwidth: float) -> Row:
    axis = f"axis {record['axis']}" if record["axis"] != -1 else ""
    details = ("x".join(map(str, record["shape"])), axis, record["variant"], *record["options"])
    row = {"op": record["op"], "shape": ", ".join(filter(None, details)), "dtype": record["dtype"]}
    for implementation, times in record["microseconds"].items():
        row |= {f"{implementation}, {name} (µs)": f"{times[name]:.1f}" for name in PASSES}
    return row | {key: f"{x:.2f}" for key, x in compute_metrics(record, copy_bandwidth).items()}


def _format_step(record: Record) -> Row:
    times = record["microseconds"]
    row = {"step": record["name"], "speedup": f"{times['baseline'] / times['jaxsoftmax']:.2f}"}
    row |= {f"{name} (µs)": f"{time:.1f}" for name, time in times.items()}
    for name, size in record["temporary_bytes"].items():
        row[f"{name}, temporary (MB)"] = f"{size / 2**20:.0f}"
    return row


def _format_summary(group: str, records: list[Record], copy_bandwidth: float) -> Row:
    metrics = [compute_metrics(record, copy_bandwidth) for record in records]
    slower_count = sum(min(each[f"speedup, {name}"] for name in PASSES) < 0.97 for each in metrics)
    return {"group": group, "cases": str(len(records)), "under 0.97x": str(slower_count)} | {
        f"{label} {key}": f"{aggregate(each[key] for each in metrics):.2f}"
        for key in metrics[0]
        for label, aggregate in (("min", min), ("mean", statistics.geometric_mean))
    }


def format_report(results: Record) -> str:
    bandwidth, groups = results["copy_bytes_per_microsecond"], results["groups"]
    environment = results["versions"] | {k: results.get(k) for k in ("commit", "platform_version")}
    versions = ", ".join(f"{name} {version}" for name, version in environment.items() if version)
    tables = {name: [_format_case(each, bandwidth) for each in groups[name]] for name in groups}
    tables |= {name: list(map(_format_step, steps)) for name, steps in results["models"].items()}
    tables["Summary"] = [_format_summary(name, groups[name], bandwidth) for name in groups]
    introduction = (
        f"{results['device']}; {versions}. Bandwidth is a fraction of a device copy's "
        f"{bandwidth / 1e6:.3g} TB/s. 'both' is forward plus backward. Means are geometric."
    )
    sections = (f"## {title}\n\n{format_table(rows)}" for title, rows in tables.items() if rows)
    return "\n\n".join([introduction, *sections])


if __name__ == "__main__":
    print(format_report(json.loads(pathlib.Path(sys.argv[1]).read_text())))

"""Draws the README's chart: `python -m benchmarks.harness.chart RESULTS OUTPUT_SVG`."""

import json
import pathlib
import sys

import matplotlib.pyplot as plt

from benchmarks.harness.report import Record

# Group, shape and variant of each bfloat16 case. At 2048 columns XLA also saturates bandwidth.
CASES = {
    "197 columns": ("rows", [681308, 197], ""),
    "2048 columns": ("rows", [65536, 2048], ""),
    "50,257 columns": ("rows", [2670, 50257], ""),
    "one row of 128,256": ("few_rows", [1, 128256], ""),
    "causal, 2048 keys": ("masked", [4, 16, 2048, 2048], "causal"),
    "21 channels on axis 1": ("inner_axis", [16, 21, 512, 512], ""),
    "loss, 128,256 classes": ("loss", [4096, 128256], ""),
}
BARS = {
    "jaxsoftmax": ("jaxsoftmax", "#1f6fd0"),
    "xla": ("jax.nn, optax", "#777777"),
    "torch.compile": ("torch.compile", "#e6a23c"),
}
PANELS = {"forward": "Forward", "both": "Forward and backward"}


def get_times(results: Record, group: str, shape: list[int], variant: str) -> Record:
    (record,) = (
        each
        for each in results["groups"][group]
        if (each["shape"], each["variant"], each["dtype"]) == (shape, variant, "bfloat16")
    )
    return record["microseconds"]


def draw_chart(results: Record, output_path: str) -> None:
    cases = [get_times(results, *case) for case in CASES.values()]
    # Keep text as SVG text elements, and make the output deterministic.
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    figure, panels = plt.subplots(
        1, 2, figsize=(8, 4.4), sharex=True, sharey=True, layout="constrained"
    )
    for panel, (key, title) in zip(panels, PANELS.items(), strict=True):
        for index, (name, (label, color)) in enumerate(BARS.items()):
            speedups = [times["xla"][key] / times[name][key] for times in cases]
            positions = [row + (index - 1) * 0.27 for row in range(len(cases))]
            bars = panel.barh(positions, speedups, 0.25, color=color, label=label)
            if name != "xla":
                panel.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
        panel.set(title=title, xlabel="Speed relative to the JAX baseline", xmargin=0.1)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(cases)), CASES)
    panels[0].invert_yaxis()
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.suptitle(f"bfloat16 on an {results['device']}")
    figure.savefig(output_path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw_chart(json.loads(pathlib.Path(sys.argv[1]).read_text()), sys.argv[2])

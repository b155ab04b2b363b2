"""Draws the README's plot from the tables of docs/performance.md.

python tools/plot_headlines.py
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"

# How a row of the tables starts, and its label.
HEADLINES = {
    "`large`, sustained": "large, sustained (cuBLAS)",
    "`medium`": "medium (cuBLAS)",
    "`decode`": "decode (cuBLAS)",
    "`deep`": "deep K (cuBLAS)",
    "`fp8`, block": "FP8, block scales, M ≥ 1024 (torch._scaled_mm)",
    "`int4` at M ≤ 16": "INT4 weights, M ≤ 16 (bf16 cuBLAS)",
    "MXFP4 at M ≤ 16": "MXFP4 weights, M ≤ 16 (bf16 cuBLAS)",
}


def figures(start):
    """The geometric mean and the worst ratio of the first such row."""
    row = rf"^\| {re.escape(start)}[^|]*\| ([\d.]+) \|[^|]*\| ([\d.]+) \|"
    return tuple(map(float, re.search(row, (DOCS / "performance.md").read_text(), re.MULTILINE).groups()))


if __name__ == "__main__":
    means, worst = zip(*map(figures, HEADLINES), strict=True)
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes, labels = figure.subplots(), list(HEADLINES.values())
    bars = axes.barh(labels, means, color="#9ecae1", label="geometric mean")
    axes.bar_label(bars, fmt="%.2f", padding=4)
    axes.plot(worst, labels, "d", color="#08306b", markersize=4, label="worst case")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel("the rival's time over gemmsmith's, on an H100")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(DOCS / "headlines.png", dpi=100)

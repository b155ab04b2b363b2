"""Draws the README's plot from the tables of docs/performance.md.

python tools/plot_headlines.py
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"

# The first cell of a row of the tables, and its label.
HEADLINES = {
    "`large`, sustained": "large, sustained (cuBLAS)",
    "`medium`": "medium (cuBLAS)",
    "`decode`": "decode (cuBLAS)",
    "`deep`": "deep K (cuBLAS)",
    "`fp32`, M, N, K ≥ 1024": "large, in fp32 (cuBLAS)",
    "`fp8`, block scales, M ≥ 1024": "FP8, block scales, M ≥ 1024 (torch._scaled_mm)",
    "`int4`, M ≤ 16": "INT4 weights, M ≤ 16 (bf16 cuBLAS)",
    "`mxfp4`, M ≤ 16": "MXFP4 weights, M ≤ 16 (bf16 cuBLAS)",
}
MODELS = {
    "training, Llama-3-8B, 2×4096 tokens": "training, Llama-3-8B (H100)",
    "training, Qwen3-30B-A3B, 2×4096 tokens": "training, Qwen3-30B-A3B (H100)",
    "LoRA, Llama-3-8B, 2×4096 tokens": "LoRA, Llama-3-8B (H100)",
    "prefill, Llama-3-8B, 4096 tokens": "prefill, Llama-3-8B",
    "decode, Llama-3-8B": "decode, Llama-3-8B",
    "decode, Llama-3.2-1B": "decode, Llama-3.2-1B",
    "decode, Qwen3-30B-A3B": "decode, Qwen3-30B-A3B",
    "decode, Llama-3-8B in `int4`": "decode, Llama-3-8B in INT4",
}


def cells(first):
    """Returns the other cells of the row that has this first one."""
    row = re.search(rf"^\| {re.escape(first)} \|(.*)", (DOCS / "performance.md").read_text(), re.MULTILINE)
    return row[1].split("|")


def model_ratios():
    return {label: float(cells(first)[1]) for first, label in MODELS.items()}


def figures(first):
    """Returns a row's geometric mean and its worst ratio."""
    _, mean, _, worst, *_ = cells(first)
    return float(mean), float(worst)


def draw_bars(axes, title, labels, ratios):
    bars = axes.barh(labels, ratios, color="#9ecae1")
    axes.bar_label(bars, fmt="%.2f", padding=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    (means, worst), labels, models = zip(*map(figures, HEADLINES), strict=True), [*HEADLINES.values()], model_ratios()
    figure = Figure(figsize=(8.5, 6), layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    draw_bars(above, "Four layers of a model, against torch.compile in bf16", list(models), list(models.values()))
    draw_bars(below, "Products, as a geometric mean", labels, means)
    below.plot(worst, labels, "d", color="#08306b", markersize=4, label="worst case")
    below.set_xlabel("the rival's time over gemmsmith's, on an H200 unless marked")
    below.legend(frameon=False, loc="upper right")
    figure.savefig(DOCS / "headlines.png", dpi=100)

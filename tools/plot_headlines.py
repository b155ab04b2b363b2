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

# Of the table of models: a row's first two cells, and a label for each of its ratios.
MODELS = {
    ("training, 2×4096 tokens", "Llama-3-8B"): ["training, Llama-3-8B"],
    ("training, 2×4096", "Qwen3-30B-A3B"): ["training, Qwen3-30B-A3B"],
    ("LoRA of rank 16, 2×4096", "Llama-3-8B"): ["LoRA, Llama-3-8B"],
    ("prefill, 4096", "Llama-3-8B"): ["prefill, Llama-3-8B"],
    ("decode, batch 1", "Llama-3-8B; Llama-3.2-1B"): ["decode, Llama-3-8B", "decode, Llama-3.2-1B"],
    ("decode, batch 1", "Llama-3-8B in `int4`; MXFP4; `fp8_block`"): ["decode, Llama-3-8B in INT4"],
}


def model_ratios():
    text, ratios = (DOCS / "performance.md").read_text(), {}
    for cells, labels in MODELS.items():
        row = re.search(rf"^\| {re.escape(' | '.join(cells))} \|[^|]*\|([^|]*)\|", text, re.MULTILINE)
        ratios |= zip(labels, map(float, row[1].split(";")), strict=False)
    return ratios


def figures(start):
    """The geometric mean and the worst ratio of the first such row."""
    row = rf"^\| {re.escape(start)}[^|]*\| ([\d.]+) \|[^|]*\| ([\d.]+) \|"
    return tuple(map(float, re.search(row, (DOCS / "performance.md").read_text(), re.MULTILINE).groups()))


def draw_bars(axes, title, labels, ratios):
    bars = axes.barh(labels, ratios, color="#9ecae1")
    axes.bar_label(bars, fmt="%.2f", padding=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    (means, worst), labels, models = zip(*map(figures, HEADLINES), strict=True), [*HEADLINES.values()], model_ratios()
    figure = Figure(figsize=(8.5, 5.6), layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    draw_bars(above, "Four layers of a model, against torch.compile in bf16", list(models), list(models.values()))
    draw_bars(below, "Products, as a geometric mean", labels, means)
    below.plot(worst, labels, "d", color="#08306b", markersize=4, label="worst case")
    below.set_xlabel("the rival's time over gemmsmith's, on an H100")
    below.legend(frameon=False, loc="upper right")
    figure.savefig(DOCS / "headlines.png", dpi=100)

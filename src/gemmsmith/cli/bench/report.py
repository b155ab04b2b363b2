"""Shows measurements as a table or a plot."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from gemmsmith.cli.bench import head, serving
from gemmsmith.cli.bench.cases import Case
from gemmsmith.cli.bench.host import HostTime
from gemmsmith.cli.bench.measure import Measurement
from gemmsmith.cli.bench.model import Row
from gemmsmith.cli.bench.overlap import Overlap
from gemmsmith.cli.bench.quantizing import Pass
from gemmsmith.cli.bench.reserved import Slowdown
from gemmsmith.cli.bench.workload import Workload
from gemmsmith.ir.layout import SECTOR_BYTES, VECTOR_BYTES

Rates = Mapping[int, Mapping[str, float]]  # TFLOP/s, by a position along a sweep and then a contender.


def _table(title: str, headers: Sequence[str]) -> Table:
    table = Table(title=title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index else "left", no_wrap=True)
    return table


def summary(rows: Sequence[Measurement]) -> dict[str, float]:
    ratios, spaced = [row.ratio for row in rows], [row.spaced_ratio for row in rows if row.spaced_ratio]
    result = {"cases": len(ratios), "geometric mean": statistics.geometric_mean(ratios), "worst": min(ratios)}
    if len(ratios) >= 20:
        result["5th percentile"] = statistics.quantiles(ratios, n=20, method="inclusive")[0]
    return result | ({"geometric mean, spaced": statistics.geometric_mean(spaced)} if spaced else {})


def families(rows: Sequence[Measurement]) -> dict[str, dict[str, float]]:
    names = dict.fromkeys(row.family for row in rows if row.family)
    return {name: summary([row for row in rows if row.family == name]) for name in names}


def error_ratios(rows: Sequence[Measurement]) -> dict[str, dict[str, float]]:
    """Sums up our errors over the rival's, where the order and the width of a sum decide them."""
    ratios = [row.error / row.rival_error for row in rows if row.error and row.rival_error]
    if not ratios:
        return {}
    figures = {"cases": len(ratios), "geometric mean": statistics.geometric_mean(ratios), "worst": max(ratios)}
    return {"our error over the rival's": figures}


def aligned(cases: Sequence[Workload], rows: Sequence[Measurement]) -> dict[str, dict[str, float]]:
    """Sums up the dense cases whose lines TMA can address, and those whose lines also start with a sector of L2.

    cuBLAS is several times slower on the rest, which would flatter a mean.
    """
    alignments = [case.alignment if isinstance(case, Case) else 0 for case in cases]
    parts = {
        f"aligned to {least} bytes": [
            row for row, alignment in zip(rows, alignments, strict=True) if alignment >= least
        ]
        for least in (VECTOR_BYTES, SECTOR_BYTES)
    }
    return {name: summary(part) for name, part in parts.items() if part}


def ratio_table(title: str, rows: Sequence[Measurement], parts: Mapping[str, Mapping[str, float]]) -> Table:
    headers = ("case", "µs", "rival\nµs", "ratio", "ratio,\nspaced", "TFLOP/s", "of\nfloor", "error", "rival\nerror")
    fused = any(row.plain_us for row in rows)
    table = _table(title, (*headers, "host\nµs", "rival\nhost", "plan\nµs", *["over\nplain"] * fused))
    for row in rows:
        table.add_row(
            row.case,
            f"{row.us:.1f}",
            f"{row.rival_us:.1f}",
            f"{row.ratio:.3f}",
            f"{row.spaced_ratio:.3f}" if row.spaced_ratio else "-",
            f"{row.tflops:.3g}" if row.tflops < 100 else f"{row.tflops:.0f}",
            f"{row.floor_us / row.us:.0%}" if row.floor_us else "-",
            f"{row.error:.1e}",
            "-" if row.rival_error is None else f"{row.rival_error:.1e}",
            f"{row.host_us:.1f}",
            f"{row.rival_host_us:.1f}",
            f"{row.planning_us:.0f}",
            *[f"{row.us / row.plain_us:.3f}" if row.plain_us else "-"] * fused,
        )
    lines = {"ratio is the rival's time over ours": summary(rows), **parts}
    table.caption = "\n".join(f"{name}: {_in_words(figures)}" for name, figures in lines.items())
    return table


def _in_words(figures: Mapping[str, float]) -> str:
    return "; ".join(f"{name} {figure:{'.0f' if name == 'cases' else '.3f'}}" for name, figure in figures.items())


def plan_table(cases: Sequence[Workload], explanations: Sequence[Any]) -> Table:
    """Sums up what a GPU would run, for a machine that has none."""
    table = _table("The plans at full size, for an H100", ("case", "back end", "launches", "tile", "µs", "TFLOP/s"))
    for case, explanation in zip(cases, explanations, strict=True):
        plans = explanation.plans
        us, longest = sum(plan.estimated_us for plan in plans), max(plans, key=lambda plan: plan.estimated_us)
        launches, tile = sum(len(plan.launches) for plan in plans), "x".join(map(str, longest.schedule.tile or "-"))
        table.add_row(
            str(case), longest.schedule.backend, str(launches), tile, f"{us:.1f}", f"{case.flops / us / 1e6:.0f}"
        )
    table.caption = "These are estimates. `gemmsmith explain MxNxK` shows a whole plan."
    return table


def bandwidth_table(title: str, rows: Sequence[Pass]) -> Table:
    table = _table(title, ("format", "µs", "GB/s", "of floor", "error"))
    for format, us, nbytes, floor_us, error in rows:
        share = f"{floor_us / us:.0%}" if floor_us else "-"
        table.add_row(format, f"{us:.1f}", f"{nbytes / us / 1e3:.0f}", share, f"{error:.2%}")
    return table


def slowdown_table(title: str, rows: Sequence[Slowdown]) -> Table:
    table = _table(title, ("case", "alone, µs", "held, µs", "ratio"))
    for row in rows:
        table.add_row(row.case, f"{row.alone_us:.1f}", f"{row.held_us:.1f}", f"{row.ratio:.3f}")
    ratios = [row.ratio for row in rows]
    table.caption = f"held over alone: geometric mean {statistics.geometric_mean(ratios):.3f}; worst {max(ratios):.3f}"
    return table


def overlap_table(title: str, rows: Sequence[Overlap]) -> Table:
    table = _table(title, ("case", "plain\nproduct, µs", "transfer\nµs", "both\nµs", "ratio"))
    for row in rows:
        table.add_row(row.case, *(f"{us:.0f}" for us in row[1:]), f"{row.ratio:.3f}")
    table.caption = "over the longer of the product, and the transfer plus the product of one piece"
    return table


def host_table(title: str, rows: Sequence[HostTime]) -> Table:
    table = _table(title, ("case", "µs", "F.linear\nµs", "over\nF.linear"))
    for row in rows:
        table.add_row(row.case, f"{row.us:.1f}", f"{row.rival_us:.1f}", f"{row.ratio:.2f}")
    return table


def model_table(title: str, rows: Sequence[Row]) -> Table:
    table = _table(
        title, ("case", "ours\nµs", "rival\nµs", "ratio", "ratio,\nspaced", "peak\nmemory", "first\ncall", "rival")
    )
    for row in rows:
        ratios = row.ratio, row.spaced_ratio, row.memory_ratio, row.first_call_ratio
        texts = (f"{ratio:.3f}" if ratio else "-" for ratio in ratios)
        table.add_row(row.case, f"{row.ours:.0f}", f"{row.stock:.0f}", *texts, row.setting)
    table.caption = (
        "a ratio is the fastest rival's time over ours, and a step with a spaced ratio is sustained\n"
        "peak memory and the first call are ours over torch.compile's; LoRA's cases need PEFT\n"
        "four layers with random weights stand for each model"
    )
    return table


def head_table(title: str, rows: Sequence[head.Row]) -> Table:
    table = _table(
        title, ("tokens x classes x width", "ours\nµs", "rival\nµs", "ratio", "peak GiB,\nours; rival", "errors")
    )
    for row in rows:
        peaks = "; ".join(f"{count / 2**30:.2f}" if count else "-" for count in (row.our_bytes, row.stock_bytes))
        errors = "; ".join(f"{ratio:.2f}" for ratio in row.error_ratios)
        table.add_row(row.case, f"{row.ours:.0f}", f"{row.stock:.0f}", f"{row.ratio:.3f}", peaks, errors)
    table.caption = "errors are ours over the rival's: of the loss, the input's gradient and the weight's"
    return table


def requests_table(title: str, rows: Sequence[serving.Row]) -> Table:
    times = "total\ns", "median\nms", "worst\nms", "total\nratio", "median\nratio", "worst\nratio", "one\nprompt"
    table = _table(title, ("case", *times, "waiting\ns", "compiles", "warm\ns", "warm\nkernels", "new count\nµs"))
    for row in rows:
        figures = row.total_seconds, row.median_ms, row.worst_ms, row.total_ratio, row.median_ratio, row.worst_ratio
        table.add_row(
            row.case,
            *(f"{figure:.2f}" for figure in (*figures, row.worst_prompt_ratio)),
            "-" if row.waiting_seconds is None else f"{row.waiting_seconds:.1f}",
            str(row.compiles),
            *((f"{row.warm_seconds:.1f}", str(row.warm_compiles)) if row.warm_seconds else ("-", "-")),
            f"{max(row.new_count_us.values()):.0f}" if row.new_count_us else "-",
        )
    table.caption = (
        "a ratio is our time over the stock model's, and under `one prompt` the largest for any one prompt\n"
        "a new count is the host's time for each product, in the slowest layer\n"
        "four layers with random weights stand for the model"
    )
    return table


def sweep_table(axis: str, title: str, sweep: Rates) -> Table:
    names = list(next(iter(sweep.values())))
    table = _table(f"{title}: TFLOP/s", (axis, *(name.replace(", ", "\n").replace("_", "_\n") for name in names)))
    for position, rates in sweep.items():
        table.add_row(str(position), *(f"{rates[name]:.3g}" for name in names))
    return table


def _figure(height: float) -> Any:
    from matplotlib.figure import Figure  # Slow to import, and most runs draw nothing.

    return Figure(figsize=(9, height), layout="constrained")


def plot_formats() -> list[str]:
    return sorted(_figure(1).canvas.get_supported_filetypes())


def plot_ratios(path: Path, title: str, rows: Sequence[Measurement | Row | head.Row]) -> None:
    figure = _figure(min(60, 1.5 + 0.22 * len(rows)))
    axes = figure.subplots()
    colours = ["tab:blue" if row.ratio >= 1 else "tab:red" for row in rows]
    bars = axes.barh(range(len(rows)), [row.ratio - 1 for row in rows], left=1, color=colours)
    axes.bar_label(bars, [f"{row.ratio:.2f}" for row in rows], padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), [row.case for row in rows], fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(x=0.08, y=0.01)
    axes.invert_yaxis()
    axes.set(title=title, xlabel="PyTorch's time over gemmsmith's")
    figure.savefig(path, dpi=110)


def plot_requests(path: Path, title: str, rows: Sequence[serving.Row]) -> None:
    figure = _figure(4.5)
    axes = figure.subplots()
    for row in rows:
        axes.semilogy([seconds * 1e3 for seconds in row.seconds], ".", label=row.case)
    axes.set(title=title, xlabel="request", ylabel="ms")
    figure.legend(loc="outside right upper", fontsize=9)
    figure.savefig(path, dpi=110)


def plot_host_times(path: Path, title: str, rows: Sequence[HostTime]) -> None:
    _plot_bars(path, title, "µs", {row.case: row.us for row in rows})


def plot_bandwidths(path: Path, title: str, rows: Sequence[Pass]) -> None:
    _plot_bars(path, title, "GB/s", {row.format: row.bytes / row.us / 1e3 for row in rows})


def plot_slowdowns(path: Path, title: str, rows: Sequence[Slowdown]) -> None:
    _plot_bars(path, title, "time when held, over time alone", {row.case: row.ratio for row in rows})


def plot_overlaps(path: Path, title: str, rows: Sequence[Overlap]) -> None:
    _plot_bars(path, title, "time, over that of a perfect overlap", {row.case: row.ratio for row in rows})


def _plot_bars(path: Path, title: str, unit: str, values: Mapping[str, float]) -> None:
    figure = _figure(3)
    axes = figure.subplots()
    axes.barh(list(values), list(values.values()))
    axes.set(title=title, xlabel=unit)
    figure.savefig(path, dpi=110)


def plot_sweep(axis: str, path: Path, title: str, sweep: Rates) -> None:
    figure = _figure(5.5)
    axes = figure.subplots()
    for index, name in enumerate(next(iter(sweep.values()))):
        style = {"color": "black", "linewidth": 2.5} if index == 0 else {"linestyle": "--" if "atomic" in name else "-"}
        axes.plot(list(sweep), [rates[name] for rates in sweep.values()], label=name, **style)
    axes.set(title=title, xlabel=axis, ylabel="TFLOP/s")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", fontsize=9)
    figure.savefig(path, dpi=110)

"""Runs `gemmsmith bench`."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.cli.bench import (
    draws,
    fused,
    grouped,
    head,
    host,
    isolation,
    model,
    moe,
    overlap,
    quantized,
    quantizing,
    reductions,
    report,
    reserved,
    serving,
)
from gemmsmith.cli.bench.cases import SUITES as DENSE_SUITES
from gemmsmith.cli.bench.measure import measure, turn_seconds
from gemmsmith.cli.bench.shapes import parse_shape, read_shapes
from gemmsmith.cli.bench.workload import Workload
from gemmsmith.runtime.copy_engines import can_meet_kernels

SUITES: dict[str, Sequence[Workload]] = {
    **DENSE_SUITES,
    "fused": fused.SUITE,
    "grouped": grouped.SUITE,
    "moe": moe.SUITE,
    "fp8": quantized.FP8_SUITE,
    "grouped-fp8": quantized.GROUPED_FP8_SUITE,
    "mxfp4": quantized.MXFP4_SUITE,
    "int4": quantized.weights_suite("int4", "fp8_row"),
    "nvfp4": quantized.weights_suite("nvfp4"),
    "int8": quantized.weights_suite("int8", "int8"),
    "quantized-moe": moe.QUANTIZED_SUITE,
}

_SEEDED_SUITES = (*draws.RANGES, "requests")
_SUSTAINED_SUITES = ("large",)
_FP32_SUITES = ("fp32", "tf32")
_BRIEF_SECONDS = 0.1  # Below this, what surrounds a race would take most of the survey's time.
_CPU_SIZE = 128
_MOST_BYTES = 2 * 10**9  # Of a row of a shapes file. Its check takes several times as much.
_RIVALS = {
    "fp8": "torch._scaled_mm",
    "grouped-fp8": "our dense product of as many rows",
    **dict.fromkeys(("mxfp4", "int4", "nvfp4", "int8"), "bf16 weights in PyTorch"),
    "quantized-moe": "gs.moe with bf16 experts",
    "fused": "the faster of eager and compiled PyTorch",
    "grouped": "F.grouped_mm, or a loop of torch.matmul",
    "moe": "a layer of F.grouped_mm, the faster of eager and compiled",
}

Item = TypeVar("Item")
Rows = TypeVar("Rows")


@dataclass(frozen=True, slots=True)
class Request:
    targets: Sequence[str]
    shapes: Path | None
    json: Path | None
    plot: Path | None
    schedule: gs.Schedule | None
    batch_invariant: bool
    seconds: float
    seed: int | None = None


class _Bench(NamedTuple):
    """A request, and where it runs."""

    request: Request
    device: str
    machine: str
    console: Console


def run(request: Request) -> None:
    groups = _groups(request)
    _check_seed(request.seed, groups)
    _check_outputs(request)
    console = Console()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    machine = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    if device == "cpu":
        console.print(
            f"No GPU found: timing the reference back end, with sizes cut to {_CPU_SIZE}. These say nothing of a GPU."
        )
    torch.manual_seed(0)
    results: dict[str, Any] = {"device": machine, "torch": torch.__version__, "gemmsmith": gs.__version__}
    bench = _Bench(request, device, machine, console)
    with isolation.compiling_in_background(False):  # It would take cores from the host's timings.
        if (name := next(iter(groups))) in _SOLITARY_SUITES:
            results[name] = _SOLITARY_SUITES[name](bench)
            _save(results, request.json)
        else:
            for name, figures in _run_ratios(bench, groups):
                results.setdefault("suites", {})[name] = figures
                _save(results, request.json)  # A run that is cut short keeps its finished suites.
    if device == "cpu" and (cases := [*chain(*groups.values())]):
        with gs.batch_invariant(request.batch_invariant):
            _print(console, report.plan_table(cases, _explained(cases, request.schedule, "h100")))


def _groups(request: Request) -> dict[str, Sequence[Workload]]:
    for name in set(_SOLITARY_SUITES) & set(request.targets):
        fields = request.schedule and replace(request.schedule, backend=None) != gs.Schedule()
        backend = request.schedule and name not in reductions.SWEEPS
        if len(request.targets) > 1 or request.shapes or fields or backend or request.batch_invariant:
            raise ValueError(f"the {name} suite runs by itself, with its own shapes and schedules")
        points = reductions.SWEEPS[name](False).points if name in reductions.SWEEPS else ()
        return {name: list(dict.fromkeys(point.case for point in points))}
    groups: dict[str, Sequence[Workload]] = {}
    for target in request.targets or (() if request.shapes else ("large",)):
        if (seed := _seed_of(target, request)) is not None:
            groups[target] = draws.drawn(target, seed)
        elif target in SUITES:
            groups[target] = SUITES[target]
        elif target[:1].isdigit():
            groups["shapes"] = [*groups.get("shapes", ()), parse_shape(target)]
        else:
            raise ValueError(
                f"{target!r} is neither a suite ({', '.join(SUITE_NAMES)}) nor a shape such as 4096x4096x1024"
            )
    if request.shapes:
        groups["shapes"] = [*groups.get("shapes", ()), *_rows_that_fit(request.shapes)]
    return groups


def _seed_of(suite: str, request: Request) -> int | None:
    """Returns the seed that draws a suite, if one does. A suite with no shapes of its own takes 0 by default."""
    if suite not in draws.RANGES:
        return None
    return request.seed if suite in SUITES else request.seed or 0


def _rows_that_fit(path: Path) -> list[Workload]:
    rows = read_shapes(path)
    kept: list[Workload] = [case for case in rows if case.bytes <= _MOST_BYTES]
    advice = "give such a shape on the command line to time it"
    if not kept:
        raise ValueError(f"every row of {path} takes over 2 GB; {advice}")
    if skipped := len(rows) - len(kept):
        print(f"gemmsmith: skipped {skipped} of {len(rows)} rows of {path}, at over 2 GB; {advice}", file=sys.stderr)
    return kept


def _check_seed(seed: int | None, names: Iterable[str]) -> None:
    """A seed that changed nothing would pass off the fitted shapes as fresh ones."""
    if seed is not None and not set(names) & set(_SEEDED_SUITES):
        raise ValueError(f"--seed draws nothing for {', '.join(names)}; it serves {', '.join(_SEEDED_SUITES)}")


def _check_outputs(request: Request) -> None:
    """Checks the output files before the run, so that its results are not lost at the end."""
    for flag, path in (("--json", request.json), ("--plot", request.plot)):
        if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
            raise ValueError(f"{flag} {path} cannot be written")
    if request.plot and request.plot.suffix[1:].lower() not in report.plot_formats():
        raise ValueError(f"--plot {request.plot} must end in one of .{', .'.join(report.plot_formats())}")


def _save(results: dict[str, Any], path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(results, indent=1) + "\n")


def _sized_for(device: str, cases: Sequence[Workload]) -> Sequence[Workload]:
    return cases if device == "cuda" else list(dict.fromkeys(case.shrunk(_CPU_SIZE) for case in cases))


def _explained(cases: Iterable[Workload], schedule: gs.Schedule | None, gpu: str) -> list[Any]:
    return [case.explained(case.operands("meta"), schedule, gpu) for case in cases]


def _on_the_host(schedule: gs.Schedule | None) -> gs.Schedule | None:
    return schedule and replace(schedule, backend=None)


def _progress(cases: Sequence[Item], name: str) -> Iterable[Item]:
    return track(cases, name, console=Console(stderr=True), transient=True)


def _print(console: Console, table: Table) -> None:
    """Prints the table at its full width: a narrow terminal may wrap lines, but no figure is cut."""
    width = console.measure(table, options=console.options.update_width(1000)).maximum
    Console(width=max(width, console.width)).print(table)


def _compile(cases: Iterable[Workload], schedule: gs.Schedule | None, device: str) -> None:
    """Compiles the cases' kernels side by side. Otherwise each would wait for its own, with the GPU idle."""
    if device == "cuda":
        backends.compile_kernels(kernel for case in cases for kernel in _kernels_of(case, schedule, "cuda"))


def _kernels_of(case: Workload, schedule: gs.Schedule | None, gpu: str) -> list[backends.Kernel]:
    with case.precision():
        plans = case.explained(case.operands("meta"), schedule, gpu).plans
        return [kernel for plan in plans for kernel in backends.kernels_of(plan)]


def _run_ratios(bench: _Bench, groups: dict[str, Sequence[Workload]]) -> Iterator[tuple[str, Any]]:
    """Yields each group's name and figures as soon as it has been timed."""
    (request, device, machine, console), everything = bench, []
    schedule = request.schedule if device == "cuda" else _on_the_host(request.schedule)
    with gs.batch_invariant(request.batch_invariant):
        _compile(chain(*groups.values()), schedule, device)
    for name, cases in groups.items():
        cases, sustained = _sized_for(device, cases), name in _SUSTAINED_SUITES and device == "cuda"
        brief = name == "survey" and request.seconds < _BRIEF_SECONDS
        rows = [
            measure(case, device, schedule, request.batch_invariant, request.seconds, sustained, brief)
            for case in _progress(cases, name)
        ]
        families = report.families(rows) | (report.aligned(cases, rows) if name == "shapes" else {})
        errors = report.error_ratios(rows) if name in _FP32_SUITES else {}
        seed = _seed_of(name, request)
        turn = turn_seconds(request.seconds) if sustained else None
        title = name + f", seed {seed}" * (seed is not None) + ", batch-invariant" * request.batch_invariant
        title += f", sustained for {turn:.2g} s" if sustained else ""
        rival = _RIVALS.get(name, "torch.matmul")
        _print(console, report.ratio_table(f"{title} against {rival}, on {machine}", rows, families | errors))
        listed = [asdict(row) | {"ratio": row.ratio, "tflops": row.tflops} for row in rows]
        figures = {"summary": report.summary(rows), "families": families, **errors, "cases": listed}
        yield name, {"seed": seed, "sustained_seconds": turn, **figures}
        everything += rows
    if request.plot:
        report.plot_ratios(request.plot, f"{', '.join(groups)} on {machine}", everything)


def _show(
    bench: _Bench, title: str, rows: Rows, table: Callable[[str, Rows], Table], plot: Callable[[Path, str, Rows], None]
) -> None:
    title = f"{title}, on {bench.machine}"
    _print(bench.console, table(title, rows))
    if bench.request.plot:
        plot(bench.request.plot, title, rows)


def _listed(rows: Iterable[Any]) -> list[dict[str, Any]]:
    """Returns records as JSON takes them, each with its ratio if it has one."""
    return [row._asdict() | ({"ratio": row.ratio} if hasattr(row, "ratio") else {}) for row in rows]


def _run_sweep(name: str, bench: _Bench) -> report.Rates:
    request, device = bench.request, bench.device
    title, axis, rival, points = reductions.SWEEPS[name](device == "cpu")
    if request.schedule and device == "cuda":
        points = [reductions.on_backend(point, request.schedule.backend) for point in points]
    if device == "cuda":
        backends.compile_all(plan for point in points for plan in reductions.plans(point, "cuda"))
    rates = {
        point.position: reductions.tflops(point, rival, device, request.seconds) for point in _progress(points, name)
    }
    _show(bench, title, rates, partial(report.sweep_table, axis), partial(report.plot_sweep, axis))
    return rates


def _run_quantize(bench: _Bench) -> Any:
    size = quantizing.SIZE if bench.device == "cuda" else _CPU_SIZE
    formats = _progress(quantizing.FORMATS, "quantize")
    rows = [quantizing.measure(format, size, bench.device, bench.request.seconds) for format in formats]
    _show(bench, f"quantize of {size}x{size} bf16 values", rows, report.bandwidth_table, report.plot_bandwidths)
    return _listed(rows)


def _run_reserved(bench: _Bench) -> Any:
    cases = _sized_for(bench.device, SUITES["large"])
    for sms in (0, reserved.HELD_SMS):
        with gs.reserve_sms(sms):
            _compile(cases, None, bench.device)
    rows = [reserved.measure(case, bench.device, bench.request.seconds) for case in _progress(cases, "reserved")]
    title = f"large with {reserved.HELD_SMS} SMs reserved and held"
    _show(bench, title, rows, report.slowdown_table, report.plot_slowdowns)
    return _listed(rows)


def _run_overlap(bench: _Bench) -> Any:
    if not can_meet_kernels(torch.device(bench.device, 0)):
        raise ValueError(f"the overlap suite needs a Hopper GPU, and this is a {bench.machine}")
    rows = list(overlap.rows(bench.request.seconds))
    _show(bench, "one of eight ranks, with the host for its peers", rows, report.overlap_table, report.plot_overlaps)
    return _listed(rows)


def _run_host(bench: _Bench) -> Any:
    small, large = (1024, 4096) if bench.device == "cuda" else (_CPU_SIZE, _CPU_SIZE)
    rows = [*host.repeated(small, bench.device), *host.new_token_counts(large, bench.device)]
    _show(bench, "host time over F.linear's", rows, report.host_table, report.plot_host_times)
    return _listed(rows)


def _run_model(bench: _Bench) -> Any:
    _need_transformers("model")
    cases = [case for case in model.CASES if case.kind != "LoRA" or find_spec("peft")]
    chosen = _progress(cases if bench.device == "cuda" else list(model.CPU_CASES), "model")
    rows = [model.row_of(case, bench.device, bench.request.seconds) for case in chosen]
    _show(bench, "gs.compile against torch.compile", rows, report.model_table, report.plot_ratios)
    return _listed(rows)


def _run_head(bench: _Bench) -> Any:
    cases = _progress(list(head.CASES if bench.device == "cuda" else head.CPU_CASES), "head")
    rows = [head.row_of(case, bench.device, bench.request.seconds) for case in cases]
    _show(bench, "gs.linear_cross_entropy against torch.compile", rows, report.head_table, report.plot_ratios)
    return _listed(rows)


def _run_requests(bench: _Bench) -> Any:
    _need_transformers("requests")
    count, longest = (200, 4096) if bench.device == "cuda" else (8, _CPU_SIZE)
    seed = bench.request.seed or 0
    rows = list(serving.rows(serving.Prompts.drawn(count, longest, seed), bench.device))
    title = f"{count} requests of up to {longest} tokens to {serving.MODEL}, seed {seed}"
    _show(bench, title, rows, report.requests_table, report.plot_requests)
    return _listed(rows)


def _need_transformers(suite: str) -> None:
    if not find_spec("transformers"):
        raise ValueError(f'the {suite} suite needs Transformers; run: pip install "transformers>=5.17,<6"')


_SOLITARY_SUITES: dict[str, Callable[[_Bench], Any]] = {
    **{name: partial(_run_sweep, name) for name in reductions.SWEEPS},
    "quantize": _run_quantize,
    "reserved": _run_reserved,
    "overlap": _run_overlap,
    "model": _run_model,
    "head": _run_head,
    "requests": _run_requests,
    "host": _run_host,
}
SUITE_NAMES = (*(SUITES | draws.RANGES), *_SOLITARY_SUITES)

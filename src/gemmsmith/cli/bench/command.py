"""Runs `gemmsmith bench`."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.cli.bench import fused, grouped, host, model, moe, quantized, quantizing, reductions, report, reserved
from gemmsmith.cli.bench.cases import SUITES as DENSE_SUITES
from gemmsmith.cli.bench.measure import measure
from gemmsmith.cli.bench.shapes import parse_shape, read_shapes
from gemmsmith.cli.bench.workload import Workload

SUITES: dict[str, Sequence[Workload]] = {
    **DENSE_SUITES,
    "fused": fused.SUITE,
    "grouped": grouped.SUITE,
    "moe": moe.SUITE,
    "fp8": quantized.FP8_SUITE,
    "mxfp4": quantized.MXFP4_SUITE,
    "quantized-moe": moe.QUANTIZED_SUITE,
}
_SOLITARY_SUITES = (*reductions.SWEEPS, "quantize", "reserved", "model", "host")
SUITE_NAMES = (*SUITES, *_SOLITARY_SUITES)

_CPU_SIZE = 128
_RIVALS = {
    "fp8": "torch._scaled_mm",
    "mxfp4": "bf16 weights in PyTorch",
    "quantized-moe": "gs.moe with bf16 experts",
    "fused": "the faster of eager and compiled PyTorch",
    "grouped": "F.grouped_mm, or a loop of torch.matmul",
    "moe": "a layer of F.grouped_mm, the faster of eager and compiled",
}

Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class Request:
    targets: Sequence[str]
    shapes: Path | None
    json: Path | None
    plot: Path | None
    schedule: gs.Schedule | None
    batch_invariant: bool
    seconds: float


def run(request: Request) -> None:
    groups = _groups(request)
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
    if (name := next(iter(groups))) in reductions.SWEEPS:
        results[name] = _run_sweep(request, name, device, machine, console)
    elif name == "quantize":
        results[name] = _run_quantize(request, device, machine, console)
    elif name == "reserved":
        results[name] = _run_reserved(request, device, machine, console)
    elif name == "host":
        results[name] = _run_host(request, device, machine, console)
    elif name == "model":
        results[name] = _run_model(request, device, machine, console)
    else:
        results["suites"] = _run_ratios(request, groups, device, machine, console)
    if request.json:
        request.json.write_text(json.dumps(results, indent=1) + "\n")
    if device == "cpu" and any(groups.values()):
        _print_plans((case for cases in groups.values() for case in cases), request)


def _groups(request: Request) -> dict[str, Sequence[Workload]]:
    for name in set(_SOLITARY_SUITES) & set(request.targets):
        fields = request.schedule and replace(request.schedule, backend=None) != gs.Schedule()
        backend = request.schedule and name not in reductions.SWEEPS
        if len(request.targets) > 1 or request.shapes or fields or backend or request.batch_invariant:
            raise ValueError(f"the {name} suite runs by itself, with its own shapes and schedules")
        points = reductions.SWEEPS[name](False).points if name in reductions.SWEEPS else ()
        return {name: list(dict.fromkeys(point.case for point in points))}
    groups: dict[str, Sequence[Workload]] = {}
    for target in request.targets:
        if target in SUITES:
            groups[target] = SUITES[target]
        elif target[:1].isdigit():
            groups["shapes"] = [*groups.get("shapes", ()), parse_shape(target)]
        else:
            raise ValueError(
                f"{target!r} is neither a suite ({', '.join(SUITE_NAMES)}) nor a shape such as 4096x4096x1024"
            )
    if request.shapes:
        groups["shapes"] = [*groups.get("shapes", ()), *read_shapes(request.shapes)]
    return groups or {"large": SUITES["large"]}


def _check_outputs(request: Request) -> None:
    """Checks the output files before the run, so that its results are not lost at the end."""
    for flag, path in (("--json", request.json), ("--plot", request.plot)):
        if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
            raise ValueError(f"{flag} {path} cannot be written")
    if request.plot and request.plot.suffix[1:].lower() not in report.plot_formats():
        raise ValueError(f"--plot {request.plot} must end in one of .{', .'.join(report.plot_formats())}")


def _sized_for(device: str, cases: Sequence[Workload]) -> Sequence[Workload]:
    return cases if device == "cuda" else list(dict.fromkeys(case.shrunk(_CPU_SIZE) for case in cases))


def _explained(cases: Iterable[Workload], request: Request, gpu: str) -> list[Any]:
    with gs.batch_invariant(request.batch_invariant):
        return [case.explained(case.operands("meta"), request.schedule, gpu) for case in cases]


def _on_the_host(schedule: gs.Schedule | None) -> gs.Schedule | None:
    return schedule and replace(schedule, backend=None)


def _progress(cases: Sequence[Item], name: str) -> Iterable[Item]:
    return track(cases, name, console=Console(stderr=True), transient=True)


def _print(console: Console, table: Table) -> None:
    """Prints the table at its full width: a narrow terminal may wrap lines, but no figure is cut."""
    width = console.measure(table, options=console.options.update_width(1000)).maximum
    Console(width=max(width, console.width)).print(table)


def _run_ratios(
    request: Request, groups: dict[str, Sequence[Workload]], device: str, machine: str, console: Console
) -> Any:
    results, everything = {}, []
    for name, cases in groups.items():
        cases = _sized_for(device, cases)
        if device == "cuda":
            backends.compile_all(
                plan for explanation in _explained(cases, request, "cuda") for plan in explanation.plans
            )
        rows = [
            measure(
                case,
                device,
                request.schedule if device == "cuda" else _on_the_host(request.schedule),
                request.batch_invariant,
                request.seconds,
            )
            for case in _progress(cases, name)
        ]
        rival = _RIVALS.get(name, "torch.matmul")
        mode = ", batch-invariant" if request.batch_invariant else ""
        _print(console, report.ratio_table(f"{name}{mode} against {rival}, on {machine}", rows))
        listed = [asdict(row) | {"ratio": row.ratio, "tflops": row.tflops} for row in rows]
        results[name] = {"summary": report.summary(rows), "families": report.families(rows), "cases": listed}
        everything += rows
    if request.plot:
        report.plot_ratios(request.plot, f"{', '.join(groups)} on {machine}", everything)
    return results


def _run_sweep(request: Request, name: str, device: str, machine: str, console: Console) -> report.Rates:
    title, axis, rival, points = reductions.SWEEPS[name](device == "cpu")
    if request.schedule and device == "cuda":
        points = [reductions.on_backend(point, request.schedule.backend) for point in points]
    rates = {
        point.position: reductions.tflops(point, rival, device, request.seconds) for point in _progress(points, name)
    }
    _print(console, report.sweep_table(f"{title} on {machine}", axis, rates))
    if request.plot:
        report.plot_sweep(request.plot, f"{title} on {machine}", axis, rates)
    return rates


def _run_quantize(request: Request, device: str, machine: str, console: Console) -> Any:
    size = quantizing.SIZE if device == "cuda" else _CPU_SIZE
    rows = [
        quantizing.measure(format, size, device, request.seconds)
        for format in _progress(quantizing.FORMATS, "quantize")
    ]
    title = f"quantize of {size}x{size} bf16 values, on {machine}"
    _print(console, report.bandwidth_table(title, rows))
    if request.plot:
        report.plot_bandwidths(request.plot, title, rows)
    return [row._asdict() for row in rows]


def _run_reserved(request: Request, device: str, machine: str, console: Console) -> Any:
    cases = _sized_for(device, SUITES["large"])
    rows = [reserved.measure(case, device, request.seconds) for case in _progress(cases, "reserved")]
    title = f"large with {reserved.HELD_SMS} SMs reserved and held, on {machine}"
    _print(console, report.slowdown_table(title, rows))
    if request.plot:
        report.plot_slowdowns(request.plot, title, rows)
    return [row._asdict() | {"ratio": row.ratio} for row in rows]


def _run_host(request: Request, device: str, machine: str, console: Console) -> Any:
    small, large = (1024, 4096) if device == "cuda" else (_CPU_SIZE, _CPU_SIZE)
    rows = [*host.repeated(small, device), *host.new_token_counts(large, device)]
    title = f"host time over F.linear's, on {machine}"
    _print(console, report.host_table(title, rows))
    if request.plot:
        report.plot_host_times(request.plot, title, rows)
    return [row._asdict() | {"ratio": row.ratio} for row in rows]


def _run_model(request: Request, device: str, machine: str, console: Console) -> Any:
    if not find_spec("transformers"):
        raise ValueError('the model suite needs Transformers; run: pip install "transformers>=5.17,<6"')
    rows = [row for name in _progress(list(model.MODELS), "model") for row in model.rows(name, device, request.seconds)]
    title = f"model against stock Transformers, on {machine}"
    _print(console, report.model_table(title, rows))
    if request.plot:
        report.plot_ratios(request.plot, title, [row for row in rows if "weights" not in row.case])
    return [row._asdict() for row in rows]


def _print_plans(cases: Iterable[Workload], request: Request) -> None:
    print("The plans at full size, for an H100:")
    print(*_explained(cases, request, "h100"), sep="\n\n")

"""The `gemmsmith` command."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.cli import doctor, warm
from gemmsmith.cli.bench import command
from gemmsmith.cli.bench.cases import Case
from gemmsmith.cli.bench.measure import WrongResultError
from gemmsmith.cli.bench.shapes import parse_shape, read_shapes
from gemmsmith.formats.table import FORMATS
from gemmsmith.nn.quantizing import quantize_weight
from gemmsmith.planning.gpus import GPUS
from gemmsmith.planning.schedule import from_text
from gemmsmith.runtime import tuning as store

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_SHAPE_HELP = "MxNxK, in bf16 as x @ weight.T; MxNxK:NT gives another layout, where T is row-major"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gemmsmith", description=gs.__doc__)
    parser.add_argument("--version", action="version", version=f"gemmsmith {gs.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    bench = commands.add_parser("bench", help="time products against PyTorch's")
    suites = ", ".join(command.SUITE_NAMES)
    bench.add_argument("targets", nargs="*", metavar="SUITE|MxNxK", help=f"{suites} (default: large), or {_SHAPE_HELP}")
    bench.add_argument("--shapes", type=Path, metavar="FILE", help="a CSV file of M, N, K and optionally layout")
    bench.add_argument("--json", type=Path, metavar="FILE", help="write every figure here")
    bench.add_argument("--plot", type=Path, metavar="FILE", help="draw the results here, as .png, .svg or .pdf")
    bench.add_argument("--seconds", type=float, default=0.6, help="how long to time each case (default: 0.6)")
    bench.add_argument("--seed", type=int, metavar="S", help="draw the suites' shapes afresh")
    bench.set_defaults(run=_bench)

    explain = commands.add_parser("explain", help="print the plan for a product")
    explain.add_argument("shape", metavar="MxNxK", help=_SHAPE_HELP)
    explain.add_argument("--dtype", choices=_DTYPES, default="bf16")
    explain.set_defaults(run=_explain)

    tune = commands.add_parser("tune", help="time schedules, keep the winners, and leave their kernels in the cache")
    tune.add_argument("targets", nargs="*", metavar="MxNxK", help=_SHAPE_HELP)
    tune.add_argument("--shapes", type=Path, metavar="FILE", help="a CSV file of M, N, K and optionally layout")
    tune.add_argument("--dtype", choices=_DTYPES, default="bf16")
    tune.set_defaults(run=_tune)

    ahead = commands.add_parser("warm", help="compile a Transformers model's kernels, with no GPU")
    ahead.add_argument("model", metavar="MODEL", help="a folder, a config.json, or a name on the Hugging Face hub")
    ahead.add_argument("--max-tokens", type=int, required=True, metavar="N", help="the most tokens in one batch")
    ahead.add_argument("--dtype", choices=_DTYPES, help="default: the config's, or bf16 if it names none")
    ahead.add_argument("--backward", action="store_true", help="compile the gradients' kernels too")
    ahead.add_argument("--batch-invariant", action="store_true", help="plan under gs.batch_invariant()")
    ahead.set_defaults(run=_warm)

    for remote in (explain, ahead):
        remote.add_argument("--gpu", type=str.lower, choices=GPUS, help="default: this machine's, or else h100")
    for quantizing in (explain, tune, ahead):
        quantizing.add_argument("--format", choices=FORMATS, help="quantise weights to this")
        quantizing.add_argument("--activation-format", choices=FORMATS, help="quantise what they multiply to this")

    for planning in (bench, explain, tune):
        planning.add_argument("--schedule", metavar="FIELDS", help="such as \"tile=(128, 128, 64), store='tma'\"")
        planning.add_argument("--batch-invariant", action="store_true", help="plan under gs.batch_invariant()")

    check = commands.add_parser("doctor", help="check this installation, and each feature on this machine")
    check.set_defaults(run=lambda given: doctor.run(given.backend))

    for subcommand in (bench, explain, tune, check):
        subcommand.add_argument(
            "--backend", choices=("hopper", "triton", "reference"), help="default: the best for the GPU"
        )
    return parser


def _schedule(given: argparse.Namespace) -> gs.Schedule | None:
    schedule = from_text(given.schedule or "")
    if given.backend and schedule.backend not in (None, given.backend):
        raise ValueError(f"--backend {given.backend} contradicts backend={schedule.backend!r} in --schedule")
    return replace(schedule, backend=given.backend or schedule.backend) if given.schedule or given.backend else None


def _bench(given: argparse.Namespace) -> int:
    if not 0 <= given.seconds <= 3600:
        raise ValueError(f"--seconds {given.seconds} must be from 0 to 3600")
    files, schedule = (given.shapes, given.json, given.plot), _schedule(given)
    command.run(command.Request(given.targets, *files, schedule, given.batch_invariant, given.seconds, given.seed))
    return 0


def _gpu(given: argparse.Namespace, what: str) -> str:
    if given.gpu or torch.cuda.is_available():
        return given.gpu or "cuda"
    print(f"No GPU found: {what} for an H100.")
    return "h100"


def _operands(case: Case, device: str, given: argparse.Namespace) -> list[torch.Tensor]:
    """Returns a case's operands in the formats asked, each quantised along its contiguous dimension."""
    operands = []
    formats = given.activation_format, given.format
    # A weight in "int4" gets the group that `convert` would give it.
    quantizers: list[Callable[[torch.Tensor, str], gs.QuantizedTensor]] = [gs.quantize, quantize_weight]
    for operand, letter, format, quantize in zip(case.operands(device), case.layout, formats, quantizers, strict=True):
        if format:
            operand = quantize(operand, format) if letter == "T" else quantize(operand.mT, format).mT
        operands.append(operand)
    return operands


def _explain(given: argparse.Namespace) -> int:
    case, gpu = replace(parse_shape(given.shape), dtype=_DTYPES[given.dtype]), _gpu(given, "this is the plan")
    with gs.batch_invariant(given.batch_invariant):
        print(gs.explain(gs.matmul, *_operands(case, "meta", given), gpu=gpu, schedule=_schedule(given)))
    return 0


def _warm(given: argparse.Namespace) -> int:
    gpu, formats = _gpu(given, "the kernels are compiled"), (given.format, given.activation_format)
    with gs.batch_invariant(given.batch_invariant):
        warm.run(warm.Request(given.model, given.max_tokens, gpu, _DTYPES.get(given.dtype), *formats, given.backward))
    return 0


def _tune(given: argparse.Namespace) -> int:
    cases = [*map(parse_shape, given.targets), *(read_shapes(given.shapes) if given.shapes else ())]
    if not cases:
        raise ValueError("there is nothing to tune; give shapes such as 16x4096x4096, or --shapes FILE")
    schedule, on_gpu = _schedule(given), torch.cuda.is_available()
    if not on_gpu:
        print("No GPU found: nothing is timed, and the kernels that an H100 would take are compiled into the cache.")
    with gs.batch_invariant(given.batch_invariant):
        for case in dict.fromkeys(replace(case, dtype=_DTYPES[given.dtype]) for case in cases):
            if on_gpu:
                chosen = gs.tune(gs.matmul, *_operands(case, "cuda", given), schedule=schedule)
            else:
                (plan,) = case.explained(_operands(case, "meta", given), schedule, "h100").plans
                backends.compile_all([plan])
                chosen = plan.schedule
            print(f"{case}: {chosen}", flush=True)
    if on_gpu and store.is_saved():
        print(f"The winners are in {store.path()}.")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(arguments)
    try:
        return int(given.run(given))
    except (ValueError, OSError, WrongResultError, torch.OutOfMemoryError) as error:
        print(f"gemmsmith: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError | OSError) else 1

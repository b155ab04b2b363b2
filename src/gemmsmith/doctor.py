"""`gemmsmith doctor`: what is installed, whether it works, and what to do if not."""

import os
import platform
import time
from collections.abc import Callable
from importlib import metadata

import torch

import gemmsmith as gs
from gemmsmith.backends.hopper import disk_cache
from gemmsmith.planning.schedule import SPLIT_REDUCTIONS, STREAM_REDUCTIONS


def run() -> int:
    """Returns 1 if a check fails that this machine's products depend on."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    on_hopper = device == "cuda" and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
    checks: list[tuple[str, Callable[[], str], bool]] = [
        ("gemmsmith", lambda: f"{gs.__version__} on Python {platform.python_version()}", True),
        ("torch", lambda: f"{torch.__version__}, built for CUDA {torch.version.cuda or '(none)'}", True),
        ("GPU", _gpu, True),
        ("bindings", _bindings, on_hopper),
        ("NVRTC", _nvrtc, on_hopper),
        ("back end", lambda: _backend(device), True),
        ("cache", _cache, True),
        ("self-test", lambda: _self_test(device, on_hopper), True),
    ]
    failed = False
    for name, check, needed in checks:
        try:
            outcome = check()
        except Exception as error:  # Whatever went wrong, the other checks still say something.
            outcome = f"{'FAILED' if needed else 'unavailable, and needed only on Hopper'}: {error}"
            failed |= needed
        print(f"{name:<11}{outcome}")
    return int(failed)


def _gpu() -> str:
    if torch.cuda.is_available():
        properties = torch.cuda.get_device_properties()
        return f"{properties.name}, sm_{properties.major}{properties.minor}, {properties.multi_processor_count} SMs"
    if torch.version.cuda or torch.version.hip:
        return "none found; if there is one, check its driver and CUDA_VISIBLE_DEVICES"
    return "none: this PyTorch is for CPUs alone; to use a GPU, install a CUDA build of torch"


def _bindings() -> str:
    cuda = (torch.version.cuda or "13").split(".")[0]
    advice = f'run: pip install "cuda-bindings=={cuda}.*"'
    try:
        version = metadata.version("cuda-bindings")
    except metadata.PackageNotFoundError:
        raise RuntimeError(f"cuda-bindings is not installed; {advice}") from None
    if torch.version.cuda and not version.startswith(f"{cuda}."):
        raise RuntimeError(f"cuda-bindings {version} does not match PyTorch's CUDA {cuda}; {advice}")
    return f"cuda-bindings {version}"


def _nvrtc() -> str:
    _bindings()
    from gemmsmith.backends.hopper import compiler, launcher

    major, minor = compiler.version()
    a = torch.empty(256, 256, dtype=torch.bfloat16, device="meta")
    started = time.perf_counter()
    compiler.compile_source(launcher.source_of(gs.explain(gs.matmul, a, a, gpu="h100").plans[0]))
    return f"{major}.{minor}, compiled a kernel in {time.perf_counter() - started:.1f} s"


def _backend(device: str) -> str:
    a = torch.empty(256, 256, dtype=torch.bfloat16, device=device)
    plan = gs.explain(gs.matmul, a, a).plans[0]
    return "; ".join((f"{plan.schedule.backend} for bf16 and fp16", *plan.notes))


def _cache() -> str:
    folder = disk_cache.folder()
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return (
            f"{folder} cannot be written, so each process compiles anew; set GEMMSMITH_CACHE_DIR to a folder that can"
        )
    sizes = [path.stat().st_size for path in folder.glob("*.kernel")]
    return f"{folder}, {len(sizes)} kernels, {sum(sizes) / 2**20:.1f} MiB"


def _self_test(device: str, on_hopper: bool) -> str:
    """Small integers, whose products are exact."""
    reductions = SPLIT_REDUCTIONS + STREAM_REDUCTIONS if on_hopper else ()
    schedules = [None, *(gs.Schedule(reduction=name) for name in reductions)]
    a, b, bias = (torch.randint(-3, 4, shape).to(torch.bfloat16) for shape in ((200, 1000), (1000, 136), (136,)))
    expected = (a.double() @ b.double() + bias.double()).relu()
    a, b, bias = (tensor.to(device) for tensor in (a, b, bias))
    for schedule in schedules:
        result = gs.matmul(a, b, bias=bias, activation="relu", out_dtype=torch.float32, schedule=schedule)
        if not torch.equal(result.cpu().double(), expected):
            raise RuntimeError(f"a wrong result with {schedule or 'the default schedule'}")
    return f"passed: {len(schedules)} exact product(s) on {device}"

"""`gemmsmith doctor`: what is installed, whether it works, and what to do if not."""

import os
import platform
import time
from collections.abc import Callable
from importlib import import_module, metadata

import torch

import gemmsmith as gs
from gemmsmith.backends import backend_named, disk_cache, gpu_of
from gemmsmith.cli.selftest import Checks, verify


def run(backend: str | None = None) -> int:
    """Returns 1 if a check fails that this machine's products depend on."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    on_hopper = device == "cuda" and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
    checks: list[tuple[str, Callable[[], str], str | None]] = [
        ("gemmsmith", lambda: f"{gs.__version__} on Python {platform.python_version()}", None),
        ("torch", lambda: f"{torch.__version__}, built for {_toolkit()}", None),
        ("GPU", _gpu, None),
        ("bindings", _bindings, None if on_hopper else "on Hopper"),
        ("NVRTC", _nvrtc, None if on_hopper else "on Hopper"),
        ("Triton", _triton, None if device == "cuda" and not on_hopper else "on other GPUs, and for fp32 by codes"),
        ("back end", lambda: _backend(device), None),
        ("cache", _cache, None),
        ("self-test", lambda: _self_test(device, backend), None),
    ]
    failed = False
    for name, check, only in checks:
        try:
            outcome = check()
        except Exception as error:  # Whatever went wrong, the other checks still say something.
            outcome = f"{f'unavailable, and needed only {only}' if only else 'FAILED'}: {error}"
            failed |= not only
        print(f"{name:<11}{outcome}", flush=True)
    return int(failed)


def _toolkit() -> str:
    return f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda or '(none)'}"


def _gpu() -> str:
    if torch.cuda.is_available():
        properties = torch.cuda.get_device_properties()
        architecture = properties.gcnArchName if torch.version.hip else f"sm_{properties.major}{properties.minor}"
        return f"{properties.name}, {architecture}, {properties.multi_processor_count} SMs"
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


def _triton() -> str:
    if advice := backend_named("triton").missing():
        raise RuntimeError(advice)
    return f"{import_module('triton').__version__}, with a C compiler and Python's headers"


def _backend(device: str) -> str:
    parts = []
    for dtype, name in ((torch.bfloat16, "16 bits and less"), (torch.float32, "fp32")):
        a = torch.empty(256, 256, dtype=dtype, device=device)
        plan = gs.explain(gs.matmul, a, a).plans[0]
        parts.append(f"{plan.schedule.backend} for {name}" + "".join(f" ({note})" for note in plan.notes))
    return "; ".join(parts)


def _cache() -> str:
    folder = disk_cache.folder()
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return (
            f"{folder} cannot be written, so each process compiles anew; set GEMMSMITH_CACHE_DIR to a folder that can"
        )
    sizes = [path.stat().st_size for path in folder.glob("*.kernel")]
    return f"{folder}, {len(sizes)} kernels, {sum(sizes) / 2**20:.1f} MiB"


def _self_test(device: str, backend: str | None) -> str:
    gpu = gpu_of(torch.empty(0, device=device).device)
    backend = backend or next((name for name in gpu.backends if name not in dict(gpu.missing)), "reference")
    features, failures = Checks(device, backend).features(), []
    for name, feature in features.items():
        started = time.perf_counter()
        try:
            verify(feature)
            outcome = "exact"
        except Exception as error:
            outcome = f"FAILED: {error}"
            failures.append(name)
        print(f"  {name:<24}{outcome}, {time.perf_counter() - started:.1f} s", flush=True)
    if failures:
        raise RuntimeError(f"{', '.join(failures)} on the {backend} back end")
    return f"passed: {len(features)} features on the {backend} back end"

"""Turns a kernel's source into a cubin with NVRTC, through the disk cache. It needs no GPU."""

import hashlib
import logging
import os
import time
from functools import cache
from typing import Any, NamedTuple

import torch

from gemmsmith.backends import disk_cache
from gemmsmith.backends.hopper.source import KERNEL_FOLDER, Source, kernel_files

# Without contraction into FMAs, an epilogue gives the same bits in every kernel that it is part of.
# The diagnostics are of code that a constant of this kernel makes unreachable or pointless.
OPTIONS = (
    "-arch=sm_90a",
    "-std=c++20",
    "--fmad=false",
    "-default-device",
    "-diag-suppress=111,128,186",
    "--ptxas-options=-v",
)
PROBE = Source("probe.cu")  # An empty kernel, for asking the driver how many clusters fit.

_log = logging.getLogger("gemmsmith")


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str  # With the assembler's report of registers and spills.


@cache
def version() -> tuple[int, int]:
    """Asks the NVRTC that compiles, which need not be the one that PyTorch has loaded."""
    return _bindings().nvrtcVersion()[1:]  # type: ignore[no-any-return]


def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        cuda = (torch.version.cuda or "13").split(".")[0]
        package = "nvidia-cuda-nvrtc" + ("-cu12" if cuda == "12" else "")
        advice = f'run: pip install "cuda-bindings=={cuda}.*" {package}'
        raise RuntimeError(f"cuda-bindings or NVRTC cannot be loaded; {advice}") from error
    return nvrtc


def cubin_of(source: Source) -> bytes:
    key = cache_key(source)
    if (cubin := disk_cache.read(key)) is not None:
        return cubin
    with disk_cache.compiling(key):
        if (cubin := disk_cache.read(key)) is None:
            started = time.perf_counter()
            cubin = compile_source(source).cubin
            _log.info("compiled kernel %s in %.2f s", key[:12], time.perf_counter() - started)
            disk_cache.write(key, cubin)
    return cubin


def cache_key(source: Source) -> str:
    return hashlib.sha256(repr((source, _files_digest(), OPTIONS, version())).encode()).hexdigest()


@cache
def _files_digest() -> str:
    """Hashes the kernels' files. It reads them itself, since `kernel_files` would add 3 ms to a first call."""
    digest = hashlib.sha256()
    for folder, _, names in sorted(os.walk(KERNEL_FOLDER)):
        for name in sorted(names):
            with open(os.path.join(folder, name), "rb") as file:
                digest.update(name.encode() + hashlib.sha256(file.read()).digest())
    return digest.hexdigest()


def compile_source(source: Source) -> Compiled:
    nvrtc = _bindings()
    files = kernel_files() | dict(source.generated)
    main = files.pop(source.main).encode()
    texts, names = [text.encode() for text in files.values()], [name.encode() for name in files]
    program = _checked(nvrtc.nvrtcCreateProgram(main, source.main.encode(), len(files), texts, names))
    try:
        # NVRTC's own cache would only repeat ours, and it starts the driver.
        options = [option.encode() for option in OPTIONS] + [b"--no-cache"] * (version() >= (12, 9))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status:
            raise RuntimeError(f"NVRTC {version()} cannot compile {source.main}:\n{log}")
        cubin = _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return Compiled(cubin, _output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _output(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(_checked(get_size(program)))
    _checked(get(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[-1]

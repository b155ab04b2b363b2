"""Compiles kernels for any target, with no GPU. Types and constants are stated, so Triton specialises on no value."""

import hashlib
import linecache
import logging
import os
import time
from functools import lru_cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gemmsmith.backends import disk_cache
from gemmsmith.backends.triton.kernel import functions
from gemmsmith.backends.triton.source import epilogue_text
from gemmsmith.ir.epilogue import Graph
from gemmsmith.planning.gpus import Gpu

_log = logging.getLogger("gemmsmith")


class Kernel(NamedTuple):
    """A function of one run-time argument, a nest of tuples of numbers, and then of constants, the last its name."""

    function: Any
    types: Any  # Of that argument, nested alike.
    constants: tuple[Any, ...]
    warps: int
    stages: int = 1
    dependent: bool = False
    least_stages: int = 1  # The planner can only estimate how many fit.
    asserts: bool = False  # Whether its assertions hold outside a debug build too.


@lru_cache(maxsize=1024)
def graph_function(graph: Graph) -> Any:
    text = epilogue_text(graph)
    name = f"<gemmsmith epilogue {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name  # Triton reads the source again.
    scope = {"__name__": __name__, "tl": tl, **{name: getattr(functions, name) for name in functions.__all__}}
    exec(compile(text, name, "exec"), scope)
    return triton.jit(scope["graph"])


def target_of(gpu: Gpu) -> GPUTarget:
    if gpu.architecture.startswith("gfx"):
        return GPUTarget("hip", gpu.architecture, gpu.features.warp_size)
    return GPUTarget("cuda", int(gpu.architecture.removeprefix("sm_")), gpu.features.warp_size)


def compiled(kernel: Kernel, gpu: Gpu) -> Any:
    """Compiles with as many stages as fit. Triton keeps the result on disk."""
    first, *others = kernel.function.arg_names
    signature = {first: kernel.types} | dict.fromkeys(others, "constexpr")
    options = {
        "num_warps": kernel.warps,
        "num_stages": kernel.stages,
        "enable_fp_fusion": False,  # So that an epilogue gives the same bits in every kernel.
        "sanitize_overflow": False,
        "debug": kernel.asserts or os.environ.get("GEMMSMITH_DEBUG") == "1",
    }
    if kernel.dependent:
        options["launch_pdl"] = True
    source = ASTSource(kernel.function, signature, dict(zip(others, kernel.constants, strict=True)))
    started = time.perf_counter()
    with disk_cache.compiling(hashlib.sha256(repr((source.hash(), gpu.architecture, options)).encode()).hexdigest()):
        result = triton.compile(source, target_of(gpu), options)
    _log.info("Triton made or found %s for %s in %.2f s", result.name, gpu.architecture, time.perf_counter() - started)
    if result.metadata.shared > gpu.shared_bytes and kernel.stages > kernel.least_stages:
        return compiled(kernel._replace(stages=kernel.stages - 1), gpu)
    return result

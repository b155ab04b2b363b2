"""Keeps a measurement apart from the compiler's work: from kernels compiled before it, and from those beside it."""

import contextlib
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

from gemmsmith.backends import disk_cache
from gemmsmith.runtime.warming import background

Result = TypeVar("Result")

_CACHE_VARIABLES = ("GEMMSMITH_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")  # The last is the driver's.
_KERNEL_SUFFIXES = (".kernel", ".cubin", ".hsaco")  # Hopper's, and Triton's for NVIDIA and AMD.


@contextlib.contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)


def compiling_in_background(wanted: bool) -> contextlib.AbstractContextManager[None]:
    return _environment({background.SWITCH: str(int(wanted))})


def from_a_cold_cache(function: Callable[[], Result]) -> Result:
    """Calls a function in a new process, whose caches of kernels are one empty folder."""
    with (
        tempfile.TemporaryDirectory(prefix="gemmsmith-bench-", ignore_cleanup_errors=True) as folder,
        _environment(dict.fromkeys(_CACHE_VARIABLES, folder)),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(function).result()


def cached_kernels() -> set[Path]:
    """Lists what any process has compiled into the cache."""
    folders = os.walk(disk_cache.folder())
    return {Path(folder, name) for folder, _, names in folders for name in names if name.endswith(_KERNEL_SUFFIXES)}

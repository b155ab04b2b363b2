"""Runs the Hopper back end on CPU tensors: the real planner, launcher and kernel source, on simulated PTX.

It shows that the kernel's logic is right given what we believe of the hardware. Only a GPU checks that belief.
"""

import ctypes
import hashlib
import itertools
import os
import shutil
import subprocess
import tempfile
import threading
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from gemmsmith.backends.counters import CounterPool
from gemmsmith.backends.hopper.source import kernel_files
from gemmsmith.planning.gpus import GPUS

FOLDER = Path(__file__).parent
BUILDS = FOLDER.parents[1] / "build" / "simulator"
COMPILER = shutil.which("g++")
FLAGS = ["-std=c++20", "-Og", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-fvisibility=hidden", "-w"]

# Few SMs, so that small products take several waves.
GPU = replace(GPUS["h100"], name="simulated H100", sm_count=8, resident_clusters=(8, 4, 2, 2, 1, 1, 1, 1))


@cache
def _own_files():
    paths = sorted(path for pattern in ("*.h", "*.cpp", "ptx/*.cuh") for path in FOLDER.glob(pattern))
    return {path.relative_to(FOLDER).as_posix(): path.read_text() for path in paths}


def _build(name, files, command):
    """Runs the compiler in a folder of `files`, unless an earlier run has left the result."""
    target = BUILDS / hashlib.sha256(repr((files, command)).encode()).hexdigest()[:24] / name
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILDS) as folder:
            for path, text in files.items():
                Path(folder, path).parent.mkdir(exist_ok=True)
                Path(folder, path).write_text(text)
            subprocess.run([COMPILER, *FLAGS, *command, "-I.", "-o", "result"], cwd=folder, check=True)
            os.replace(Path(folder, "result"), target)
    return target


@cache
def _built_once():
    """The compiler's arguments for what all kernels share, which would take longer to compile than any of them."""
    includes = "".join(line for line in _own_files()["machine.h"].splitlines(True) if line.startswith("#include <"))
    header = _build("standard.h.gch", {"standard.h": includes}, ["-x", "c++-header", "standard.h"])
    machine = _build(
        "machine.so", kernel_files() | _own_files(), ["-O2", "-fvisibility=default", "-shared", "machine.cpp"]
    )
    return "-include", str(header.with_suffix("")), str(machine), "-nodefaultlibs", "-lgcc"


@cache
def _library(source):
    files = kernel_files() | dict(source.generated) | _own_files()
    command = [f'-DSOURCE="{source.main}"', "-shared", "main.cpp", *_built_once()]
    library = ctypes.CDLL(_build("kernel.so", files, command))
    library.simulate.restype = ctypes.c_char_p
    return library


_CopyEngines = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_bool)


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("blocks", "threads", "cluster", "shared_bytes", "resident", "seed")),
        ("forbidden_address", ctypes.c_uint64),
        ("laggards", ctypes.c_uint32),
        ("copy_engines", _CopyEngines),
    )


class SimulatedDevice:
    """Stands in for `driver.Device`."""

    torch_device = torch.device("cpu")
    forbidden_address = 0  # No thread may load or store this byte.
    laggards, copy_engines = 0, None  # As in machine.h.
    held = None  # If it is a list, launches wait there, as in a stream.

    def __init__(self):
        self.lock = threading.Lock()
        self.counters = CounterPool(self._allocate_zeros, lambda stream: stream)
        self.pool = None
        self._launches = itertools.count()

    def _allocate_zeros(self, nbytes):
        self.pool = torch.zeros(nbytes // 4, dtype=torch.int32)
        return self.pool.data_ptr()

    def current_stream(self):
        return 0

    def upload(self, table, stream):
        copy = torch.frombuffer(table, dtype=torch.uint8).clone()
        return copy.data_ptr(), copy

    def kernel(self, source, launch, arguments, dependent):
        library = _library(source)

        def run(stream):
            if self.held is not None:
                return self.held.append(lambda: run(stream))
            seed = next(self._launches)
            resident = (3, 1, 8)[seed % 3]  # Another kernel may hold the other SMs.
            engines = _CopyEngines(self.copy_engines) if self.copy_engines else _CopyEngines()
            shape = _Launch(*launch[1:], resident, seed, self.forbidden_address, self.laggards, engines)
            if failure := library.simulate(launch.name.encode(), ctypes.c_void_p(arguments), ctypes.byref(shape)):
                raise RuntimeError(f"simulated {launch.name}: {failure.decode()}")

        return run

    def tensor_map(self, shape, place):
        # The limits of cuTensorMapEncodeTiled.
        assert all(0 < size <= 2**32 for size in shape.sizes)
        assert all(stride % 16 == 0 and stride < 2**40 for stride in shape.stride_bytes)
        assert all(0 < size <= 256 for size in shape.box)
        assert shape.box[0] * shape.dtype.itemsize == shape.span

        def point(address):
            assert address % 16 == 0
            sizes, strides = (*shape.sizes, 0)[:4], (*shape.stride_bytes, 0)[:3]
            fields = (address, shape.dtype.itemsize, *sizes, *strides, *shape.box[:2], shape.span, shape.rounds_to_tf32)
            (ctypes.c_uint64 * len(fields)).from_address(place)[:] = fields

        return point

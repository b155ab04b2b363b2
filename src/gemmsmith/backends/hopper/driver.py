"""One GPU, through the CUDA driver. Everything here may be called while a graph is being captured."""

import ctypes
import threading
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from cuda.bindings import driver

from gemmsmith.backends.contexts import Green, contexts_of
from gemmsmith.backends.counters import CounterPool
from gemmsmith.backends.hopper.arguments import MapShape
from gemmsmith.backends.hopper.compiler import PROBE, cubin_of
from gemmsmith.backends.hopper.planning.geometry import MOST_CLUSTER_BLOCKS, WARPGROUP
from gemmsmith.backends.hopper.planning.shared_memory import MAP_BYTES
from gemmsmith.backends.hopper.source import Source
from gemmsmith.formats.table import CODE_TYPES
from gemmsmith.internals import current_raw_stream
from gemmsmith.planning.gpus import KIB
from gemmsmith.planning.plan import Launch

_MAP_TYPES = {
    **dict.fromkeys(CODE_TYPES, driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8),
    torch.bfloat16: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
    torch.float16: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
    torch.float32: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
}
_ROUNDING_TO_TF32 = driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32  # To nearest even, as it loads.
_SWIZZLES = {
    16: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
    32: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
    64: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}
_UPLOAD_BYTES = 64 * KIB  # The most that the driver promises to copy from ordinary host memory without waiting.

_devices: dict[int, "Device"] = {}
_opening = threading.Lock()


def open_device(device: torch.device) -> "Device":
    with _opening:
        if device.index not in _devices:
            _devices[device.index] = Device(device)
        return _devices[device.index]


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("the CUDA driver is out of memory")
    if result[0]:
        raise RuntimeError(f"the CUDA driver failed with {result[0].name}")
    return result[-1]


class Device:
    def __init__(self, device: torch.device) -> None:
        _checked(driver.cuInit(0))
        self.torch_device = device
        self.current_stream: Callable[[], int] = partial(current_raw_stream, device.index)
        self.lock = threading.Lock()
        self.counters = CounterPool(
            lambda nbytes: self._permanent_copy(array("B", bytes(nbytes))), self._identify, self._identify_capture
        )
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device.index))))
        self._contexts = contexts_of(device)
        self._modules: dict[Source, Any] = {}  # Never unloaded, since a captured graph may launch them.
        self._functions: dict[tuple[Source, str, int], Any] = {}

    @contextmanager
    def made_current(self, green: Green | None = None) -> Iterator[None]:
        """Makes the primary context or a green one current, and lets this thread load and allocate during a capture."""
        context = _checked(driver.cuCtxFromGreenCtx(driver.CUgreenCtx(green.handle))) if green else self._context
        _checked(driver.cuCtxPushCurrent(context))
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        previous = _checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
        try:
            yield
        finally:
            driver.cuThreadExchangeStreamCaptureMode(previous)
            driver.cuCtxPopCurrent()

    def resident_clusters(self, shared_bytes: int) -> tuple[int, ...]:
        """Counts the clusters of each size that run at once in the caller's context."""
        probes = [Launch("probe", size, WARPGROUP, size, shared_bytes) for size in range(1, MOST_CLUSTER_BLOCKS + 1)]
        with self.made_current():
            function = self._function(PROBE, probes[0])
        with self.made_current(self._contexts.green()):
            configs = [_config(probe, [_cluster_attribute(probe)]) for probe in probes]
            results = [driver.cuOccupancyMaxActiveClusters(function, config) for config in configs]
        too_large = driver.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE
        return tuple(0 if result[0] == too_large else _checked(result) for result in results)

    def load(self, source: Source) -> None:
        """Loads a kernel ahead of its first launch, which would otherwise take a millisecond or two longer."""
        with self.made_current():
            self._loaded(source, source.name)

    def kernel(self, source: Source, launch: Launch, arguments: int, dependent: bool) -> Callable[[int], None]:
        """Returns a function of a stream that launches with whatever is then at the address `arguments`."""
        if (key := (source, launch.name, launch.shared_bytes)) not in self._functions:
            with self.made_current():
                self._functions[key] = self._function(source, launch)
        function = self._functions[key]
        attributes = [_cluster_attribute(launch)] if launch.cluster_blocks > 1 else []
        config = _config(launch, attributes + ([_dependent_attribute()] if dependent else []))
        pointers = (ctypes.c_void_p * 1)(arguments)
        last_stream, launch_kernel, address_of = 0, driver.cuLaunchKernelEx, ctypes.addressof

        def run(stream: int) -> None:
            nonlocal last_stream
            if stream != last_stream:
                config.hStream = last_stream = stream
            result = launch_kernel(config, function, address_of(pointers), 0)
            if result[0]:
                _checked(result)

        return run

    def tensor_map(self, shape: MapShape, place: int) -> Callable[[int], None]:
        """Returns a function of an address that makes the tensor map at `place` describe the tensor there."""
        tensor_map, encoded = driver.CUtensorMap(_ptr=place), False

        def point(address: int) -> None:
            nonlocal encoded
            if not encoded:
                fresh = _encode(shape, address)
                ctypes.memmove(place, fresh.getPtr(), MAP_BYTES)
                encoded = True
            elif (result := driver.cuTensorMapReplaceAddress(tensor_map, address))[0]:
                _checked(result)

        return point

    def upload(self, table: "array[int]", stream: int) -> tuple[int, object]:
        """Copies the table for the stream's next kernel. Returns its address, and what keeps it alive until then."""
        if self._identify(stream) is None:  # A graph may be replayed at any time.
            return self._permanent_copy(table), None
        source, nbytes = table.buffer_info()[0], len(table) * table.itemsize
        copy = torch.empty(nbytes, dtype=torch.uint8, device=self.torch_device)
        address = copy.data_ptr()
        for start in range(0, nbytes, _UPLOAD_BYTES):
            _checked(
                driver.cuMemcpyHtoDAsync(address + start, source + start, min(_UPLOAD_BYTES, nbytes - start), stream)
            )
        return address, copy

    def _loaded(self, source: Source, symbol: str) -> Any:
        if source not in self._modules:
            self._modules.setdefault(source, _checked(driver.cuModuleLoadData(cubin_of(source))))
        return _checked(driver.cuModuleGetFunction(self._modules[source], symbol.encode()))

    def _function(self, source: Source, launch: Launch) -> Any:
        function = self._loaded(source, source.symbol(launch.name))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, limit, launch.shared_bytes))
        return function

    def _permanent_copy(self, table: "array[int]") -> int:
        """Copies into memory that is never freed, outside PyTorch's allocator and so outside any graph's pool."""
        source, nbytes = table.buffer_info()[0], len(table) * table.itemsize
        with self.made_current():
            address = _checked(driver.cuMemAlloc(nbytes))
            stream = _checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
            _checked(driver.cuMemcpyHtoDAsync(address, source, nbytes, stream))
            _checked(driver.cuStreamSynchronize(stream))  # Waits for this copy alone.
            _checked(driver.cuStreamDestroy(stream))
            return int(address)

    def _identify(self, stream: int) -> int | None:
        """Each context has a stream 0 of its own. The primary one's cannot be captured, and a green one's can."""
        if not stream and not (green := self._contexts.of_stream_zero()):
            return -1
        if _checked(driver.cuStreamIsCapturing(stream)):
            return None
        return int(_checked(driver.cuStreamGetId(stream))) if stream else -green

    @staticmethod
    def _identify_capture(stream: int) -> int:
        result = driver.cuStreamGetCaptureInfo(stream)
        _checked(result)
        return int(result[2])


def _encode(shape: MapShape, address: int) -> Any:
    return _checked(
        driver.cuTensorMapEncodeTiled(
            _ROUNDING_TO_TF32 if shape.rounds_to_tf32 else _MAP_TYPES[shape.dtype],
            len(shape.sizes),
            address,
            list(map(driver.cuuint64_t, shape.sizes)),
            list(map(driver.cuuint64_t, shape.stride_bytes)),
            list(map(driver.cuuint32_t, shape.box)),
            [driver.cuuint32_t(1)] * len(shape.sizes),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            _SWIZZLES[shape.span],
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,  # 256 bytes measures 3% slower.
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def _config(launch: Launch, attributes: list[Any]) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.blockDimX, config.sharedMemBytes = launch.blocks, launch.threads, launch.shared_bytes
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _cluster_attribute(launch: Launch) -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size = attribute.value.clusterDim
    size.x, size.y, size.z = launch.cluster_blocks, 1, 1
    return attribute


def _dependent_attribute() -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute

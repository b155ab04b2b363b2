"""Launches the kernels that are no product."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_uint32, c_uint64

from torch import Tensor

from gemmsmith.backends.hopper.driver import Device
from gemmsmith.backends.hopper.source import Source
from gemmsmith.planning.plan import Launch

Run = Callable[[Sequence[Tensor]], None]


def bind_small(
    source: Source,
    launch: Launch,
    tensors: int,
    numbers: tuple[int, ...],
    device: Device,
    dependent: bool,
    number_type: type[c_uint32 | c_uint64] = c_uint32,
) -> Run:
    """For a kernel whose argument is some addresses and then some numbers."""
    fields = [("addresses", c_uint64 * tensors), ("numbers", number_type * len(numbers))]
    arguments = type("Arguments", (ctypes.Structure,), {"_fields_": fields})()
    arguments.numbers[:] = numbers
    addresses, kernel = arguments.addresses, device.kernel(source, launch, ctypes.addressof(arguments), dependent)

    def run(tensors: Sequence[Tensor]) -> None:
        if not device.is_current():
            with device.made_current():
                return run(tensors)
        with device.lock:
            addresses[:] = [tensor.data_ptr() for tensor in tensors]
            kernel(device.current_stream())

    return run

"""Binds a small kernel whose arguments are only addresses and numbers."""

import ctypes
import struct
from collections.abc import Sequence
from ctypes import c_uint64
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gemmsmith.backends.hopper.source import Source
from gemmsmith.backends.protocol import SmallRunner
from gemmsmith.planning.plan import Launch

if TYPE_CHECKING:
    from gemmsmith.backends.hopper.driver import Device


def bind_source(
    source: Source, launch: Launch, count: int, numbers: Any, device: "Device", dependent: bool
) -> SmallRunner:
    """Binds a kernel whose argument is `count` addresses and then a C array of numbers."""
    arguments = (c_uint64 * (count + len(numbers)))()
    ctypes.memmove(ctypes.addressof(arguments) + 8 * count, numbers, ctypes.sizeof(numbers))
    kernel = device.kernel(source, launch, ctypes.addressof(arguments), dependent)
    write_addresses, address_of = struct.Struct(f"{count}Q").pack_into, Tensor.data_ptr

    def run(tensors: Sequence[Tensor]) -> None:
        with device.lock:
            write_addresses(arguments, 0, *map(address_of, tensors))
            kernel(device.current_stream())

    return run

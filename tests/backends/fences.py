"""Device memory with nothing mapped on either side, so that a stray access faults."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

PAGE = 2 << 20


@contextmanager
def fenced(values, at_end):
    """A copy of a contiguous tensor that starts, or ends, with the only mapped page."""
    from cuda.bindings import driver

    from gemmsmith.backends.hopper.driver import _checked

    properties, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (properties.location, access.location):
        location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, values.device.index
    reserved = int(_checked(driver.cuMemAddressReserve(3 * PAGE, 0, 0, 0)))
    page, memory = reserved + PAGE, _checked(driver.cuMemCreate(PAGE, properties, 0))
    _checked(driver.cuMemMap(page, PAGE, 0, memory, 0))
    _checked(driver.cuMemSetAccess(page, PAGE, [access], 1))
    start = page + PAGE - values.nbytes if at_end else page
    interface = {"shape": (values.nbytes,), "typestr": "|u1", "data": (start, False), "version": 2}
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=values.device)
    yield raw.view(values.dtype).view(values.shape).copy_(values)
    torch.cuda.synchronize()
    _checked(driver.cuMemUnmap(page, PAGE))
    _checked(driver.cuMemRelease(memory))
    _checked(driver.cuMemAddressFree(reserved, 3 * PAGE))

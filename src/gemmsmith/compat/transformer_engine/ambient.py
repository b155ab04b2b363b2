"""The settings under which a call runs: no autocast, and the SMs that `NVTE_EXT_MARGIN_SM` leaves free."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from gemmsmith.internals import is_any_autocast_enabled
from gemmsmith.runtime.settings import for_this_call

_MARGIN = "NVTE_EXT_MARGIN_SM"


def margin() -> int:
    """Returns how many SMs to leave free. As in TransformerEngine, each eager call reads the variable again."""
    if torch.compiler.is_compiling() or not (text := os.environ.get(_MARGIN)):
        return 0
    if not text.strip().isdecimal():
        raise ValueError(f"{_MARGIN} must be a count of SMs, not {text!r}")
    return int(text)


def as_given(device: torch.device, reserved_sms: int) -> AbstractContextManager[None]:
    """Turns off autocast, since callers are `autograd.Function`s that have made their own casts, and reserves SMs."""
    casts = is_any_autocast_enabled() and device.type != "meta" and torch.is_autocast_enabled(device.type)
    return _changed(device, casts, reserved_sms) if casts or reserved_sms else nullcontext()


@contextmanager
def _changed(device: torch.device, casts: bool, reserved_sms: int) -> Iterator[None]:
    with (
        torch.autocast(device.type, enabled=False) if casts else nullcontext(),
        for_this_call(reserved_sms=reserved_sms) if reserved_sms else nullcontext(),
    ):
        yield

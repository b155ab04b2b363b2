"""The settings that a call reads.

A user's are process-wide, because autograd recomputes on threads of its own. Only `for_this_call` is thread-local.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from gemmsmith.internals import fp32_precision
from gemmsmith.planning.plan import Mode


class Settings(NamedTuple):
    """The settings as one call read them. Another thread may have changed them since."""

    batch_invariant: bool
    reserved_sms: int
    epoch: int  # Raising it makes every call bind again, to take a new winner of tuning or to be seen by `warm`.
    fp32_precision: str = "ieee"  # PyTorch's, for products on a GPU.

    def mode(self, batch_invariant: bool) -> Mode:
        """A program keeps the batch invariance under which it was built."""
        return Mode(batch_invariant, self.reserved_sms, self.fp32_precision == "tf32")


class _Current:
    def __init__(self) -> None:
        self.batch_invariant = False
        self.reserved_sms = self.epoch = 0

    def read(self) -> Settings:
        reserved = this_call.reserved_sms or self.reserved_sms
        return Settings(self.batch_invariant, reserved, self.epoch, fp32_precision("cuda", "matmul"))


class _ThisCall(threading.local):
    reserved_sms = 0


settings, this_call = _Current(), _ThisCall()


@contextmanager
def for_this_call(*, reserved_sms: int) -> Iterator[None]:
    """Makes the products of one of our own functions leave at least so many SMs free. No other thread's do."""
    before = this_call.reserved_sms
    this_call.reserved_sms = max(reserved_sms, before, settings.reserved_sms)
    try:
        yield
    finally:
        this_call.reserved_sms = before


class _Change:
    """Changes a setting at once. As a context manager, it puts the old value back at the end."""

    def __init__(self, name: str, value: int) -> None:
        self._name, self._previous = name, getattr(settings, name)
        setattr(settings, name, value)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: Any) -> None:
        setattr(settings, self._name, self._previous)


def batch_invariant(enabled: bool = True) -> _Change:
    """Gives a row of a product the same bits whatever M is and wherever the row sits.

    A plain call sets it for the process; a `with` block restores the old setting at its end.

    >>> with batch_invariant():
    ...     pass
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False, not {enabled!r}")
    return _Change("batch_invariant", enabled)


def reserve_sms(count: int) -> _Change:
    """Makes every plan leave `count` SMs free, for NCCL or any other kernel that runs beside ours.

    A plain call sets it for the process; a `with` block restores the old setting at its end.

    >>> with reserve_sms(16):
    ...     pass
    """
    if not isinstance(count, int) or isinstance(count, bool):
        raise TypeError(f"count must be an integer, not {count!r}")
    if count < 0:
        raise ValueError(f"count must be 0 or more, not {count}")
    return _Change("reserved_sms", count)

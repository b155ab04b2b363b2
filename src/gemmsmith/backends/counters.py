"""The counters of reductions. Kernels leave them at zero, so a slice can serve launch after launch.

Launches that may run at once need different slices. A stream's launches never do, so it keeps one.
A captured launch may be replayed on any stream at any time, so it gets its own for good.
"""

from collections.abc import Callable

POOL_COUNTERS = 1 << 20
STREAM_COUNTERS = 1 << 12
_COUNTER_BYTES = 4


class CounterPool:
    """For one device, under its lock. The pool is allocated at its first use and never moves."""

    def __init__(self, allocate_zeros: Callable[[int], int], identify: Callable[[int], int | None]) -> None:
        """`identify` gives a stream's id, or None while it captures. `allocate_zeros` gives 0 if it cannot now."""
        self._allocate_zeros, self._identify = allocate_zeros, identify
        self._address = self._used = 0
        self._streams: dict[int | None, int | None] = {}

    def take(self, stream: int, count: int) -> int | None:
        """The address of `count` zeros, or None if the caller must zero memory of its own."""
        if count > STREAM_COUNTERS:
            return None
        identity = self._identify(stream)
        if identity is None:
            return self._slice(count)
        if identity not in self._streams and self._used + STREAM_COUNTERS <= POOL_COUNTERS:
            self._streams[identity] = self._slice(STREAM_COUNTERS)
        return self._streams.get(identity)

    def abandon(self, stream: int) -> None:
        """For a call that was cut short between its kernels, and may have left counters raised."""
        self._streams.pop(self._identify(stream), None)

    def _slice(self, count: int) -> int | None:
        if self._used + count > POOL_COUNTERS:
            return None
        self._address = self._address or self._allocate_zeros(POOL_COUNTERS * _COUNTER_BYTES)
        if not self._address:
            return None
        self._used += count
        return self._address + (self._used - count) * _COUNTER_BYTES

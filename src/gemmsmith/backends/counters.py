"""The counters of reductions. Kernels leave them at zero, so a slice can serve launch after launch.

Launches that may run at once need different slices. A stream's launches never do, so it keeps one.
A graph may be replayed on any stream at any time, so each stream of a capture gets its own for good.
"""

from collections.abc import Callable

POOL_COUNTERS = 1 << 20
STREAM_COUNTERS = 1 << 12
_COUNTER_BYTES = 4


class CounterPool:
    """For one device, under its lock. The pool is allocated at its first use and never moves."""

    def __init__(
        self,
        allocate_zeros: Callable[[int], int],
        identify: Callable[[int], int | None],
        identify_capture: Callable[[int], object] = lambda stream: object(),
    ) -> None:
        """`identify` gives a stream's id, or None while it captures. `allocate_zeros` gives 0 if it cannot now.

        Without `identify_capture`, every captured launch counts as a capture of its own.
        """
        self._allocate_zeros, self._identify, self._identify_capture = allocate_zeros, identify, identify_capture
        self._address = self._used = 0
        self._streams: dict[int | None, int | None] = {}
        self._captures: dict[int, tuple[object, int, int | None]] = {}  # A stream's latest, with a count and a slice.

    def take(self, stream: int, count: int) -> int | None:
        """Returns the address of `count` zeros, or None if the caller must zero memory of its own."""
        if count > STREAM_COUNTERS:
            return None
        identity = self._identify(stream)
        if identity is None:
            return self._captured_slice(stream, count)
        if identity not in self._streams and self._used + STREAM_COUNTERS <= POOL_COUNTERS:
            self._streams[identity] = self._slice(STREAM_COUNTERS)
        return self._streams.get(identity)

    def abandon(self, stream: int) -> None:
        """Drops a stream's slice after a call was cut short between its kernels, which may leave counters raised."""
        self._streams.pop(self._identify(stream), None)
        self._captures.pop(stream, None)

    def _captured_slice(self, stream: int, count: int) -> int | None:
        capture = self._identify_capture(stream)
        latest, room, address = self._captures.get(stream, (None, 0, None))
        if latest != capture or room < count:
            address = self._slice(count)
            self._captures[stream] = capture, count if address else 0, address
        return address

    def _slice(self, count: int) -> int | None:
        if self._used + count > POOL_COUNTERS:
            return None
        self._address = self._address or self._allocate_zeros(POOL_COUNTERS * _COUNTER_BYTES)
        if not self._address:
            return None
        self._used += count
        return self._address + (self._used - count) * _COUNTER_BYTES

"""The one cache of everything that is worked out for a call: programs by structure, and executables by signature.

It holds plain data and bound kernels, and never a user's tensor or module. Nothing in it decides a result, so any
entry may be dropped at any time, and threads may race to make the same one.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

CAPACITY = 8192  # In the weights of entries. Most have a weight of 1, and take a few kilobytes.

Kept = TypeVar("Kept")

entries: dict[Any, Any] = {}  # Oldest first. A repeated call reads this directly.
_weights: dict[Any, int] = {}  # Of the entries whose weight is above 1.


def remember(key: Any, value: Kept, weight: int = 1) -> Kept:
    """Keeps a value as the newest entry. When the cache is full, the oldest quarter makes room."""
    entries.pop(key, None)
    _weights.pop(key, None)
    if (load := len(entries) + sum(list(_weights.values()))) + weight > CAPACITY:
        for oldest in list(entries):
            if load <= CAPACITY * 3 // 4:
                break
            with contextlib.suppress(KeyError):  # Another thread may be making room too.
                del entries[oldest]
            load -= 1 + _weights.pop(oldest, 0)
    entries[key] = value
    if weight > 1:
        _weights[key] = min(weight, CAPACITY // 16) - 1
    return value


def cached(key: Any, make: Callable[[], Kept], weight: int = 1) -> Kept:
    """Returns the entry, made if it is missing. Using it this way keeps it from being dropped."""
    if (value := entries.pop(key, None)) is None:
        return remember(key, make(), weight)
    entries[key] = value
    return value  # type: ignore[no-any-return]


def clear() -> None:
    entries.clear()
    _weights.clear()

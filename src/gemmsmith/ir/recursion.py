"""Recursion through generators, since a program may be deeper than Python's stack."""

from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

Key = TypeVar("Key")
Result = TypeVar("Result")


def recurse(step: Callable[[Key], Generator[Key, Result, Result]], key: Key, known: dict[Key, Result]) -> Result:
    """Runs a recursive function of any depth, once for each key. `step` yields a key where it would call itself."""
    if key in known:
        return known[key]
    stack = [(key, step(key))]
    result: Any = None
    while stack:
        try:
            needed = stack[-1][1].send(result)
        except StopIteration as finished:
            result = known[stack.pop()[0]] = finished.value
            continue
        if needed in known:
            result = known[needed]
        else:
            stack.append((needed, step(needed)))
            result = None
    return known[key]


def each(keys: Iterable[Key]) -> Generator[Key, Any, list[Any]]:
    """For a step of `recurse`: `yield from each(keys)` gives the result of every key."""
    results = []
    for key in keys:
        results.append((yield key))
    return results

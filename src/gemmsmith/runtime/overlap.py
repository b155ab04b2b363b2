"""Refuses an `out` that shares memory with itself or with a tensor that the call reads."""

import bisect
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

_MOST_WORK = 100_000  # Steps of NumPy's exact search, after which we assume the worst.
_FUNCTION_PREFIX = "activation"  # Of the names of the tensors that a user's function reads.


class OverlapCheck:
    """Checks the addresses of each call whose tensors lie as these do. `written` has the index of each `out`."""

    def __init__(self, names: Sequence[str], written: Sequence[int], tensors: Sequence[Tensor]) -> None:
        seen: Counter[str] = Counter()
        self._names, self._groups, self._written = names, [], set(written)
        for name in names:
            self._groups.append(seen[name])
            seen[name] += 1
        self._is_list = len(written) > 1
        device = tensors[written[0]].device
        used = [at for at, tensor in enumerate(tensors) if tensor.numel() and tensor.device == device]
        self._extents = [] if device.type == "meta" else [(at, _extent_bytes(tensors[at])) for at in used]
        for at in written:
            if not _has_distinct_elements(out := tensors[at]):
                layout = f"with shape {tuple(out.shape)} and strides {out.stride()}"
                rule = "each stride must step past all that the smaller ones cover"
                raise self._error(at, f"out overlaps itself: {layout}, {rule}")

    def __call__(self, tensors: Sequence[Tensor]) -> bool:
        """Returns whether kernels may store straight into `out`, which they may not if a user's function reads it."""
        is_apart = True
        for out, other in self._suspects(tensors):
            name, pair = self._names[other], (tensors[out], tensors[other])
            is_its_c = name == "c" and self._groups[other] == self._groups[out]
            if (is_its_c and _elements(pair[0]) == _elements(pair[1])) or not _share_memory(*pair):
                continue
            if name.startswith(_FUNCTION_PREFIX):
                is_apart = False
                continue
            way_out = "c must be out itself, or lie apart from it" if is_its_c else "give out memory of its own"
            whose = f" of group {self._groups[other]}" if self._is_list else ""
            raise self._error(out, f"out overlaps {name}{whose}; {way_out}")
        return is_apart

    def _suspects(self, tensors: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
        """Yields each `out` with every tensor that may share memory with it."""
        spans = sorted([(begin := tensors[at].data_ptr(), begin + extent, at) for at, extent in self._extents])
        runs: list[list[tuple[int, int, int]]] = []  # Of spans that reach into each other.
        reach = 0
        for span in spans:
            if span[0] >= reach:
                runs.append([])
            runs[-1].append(span)
            reach = max(reach, span[1])
        for run in runs:
            if len(run) > 1 and not self._written.isdisjoint(at for _, _, at in run):
                yield from self._meeting(_within_a_row(run, tensors) or run)

    def _meeting(self, spans: list[tuple[int, int, int]]) -> Iterator[tuple[int, int]]:
        outs: list[tuple[int, int]] = []  # Those that reach past the start of the next, in the order of their ends.
        others: list[tuple[int, int]] = []
        for begin, end, at in sorted(spans):
            for earlier in (outs, others):
                del earlier[: bisect.bisect(earlier, (begin + 1,))]
            is_out = at in self._written
            yield from ((at, other) for _, other in outs + others) if is_out else ((out, at) for _, out in outs)
            bisect.insort(outs if is_out else others, (end, at))

    def _error(self, out: int, message: str) -> ValueError:
        return ValueError(f"group {self._groups[out]}: " * self._is_list + message)


def _within_a_row(run: list[tuple[int, int, int]], tensors: Sequence[Tensor]) -> list[tuple[int, int, int]] | None:
    """Returns the spans modulo the tensors' common pitch, if they have one.

    Slices of one buffer's columns all reach into each other, but can meet only where they do so within a row.
    """
    period, spans = math.gcd(*[_pitch_bytes(tensors[at]) for _, _, at in run]), []
    for begin, _, at in run if period else ():
        start, length = (begin - run[0][0]) % period, _extent_bytes(tensors[at], period)
        if length > period:
            return None
        spans.append((start, start + length, at))
        if start + length > period:  # It wraps around.
            spans.append((start - period, start + length - period, at))
    return spans or None


def _pitch_bytes(tensor: Tensor) -> int:
    """Returns what divides every step from one run of adjacent elements to another, or 0 if there is only one run."""
    run, pitch = 1, 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride > run:
            pitch = math.gcd(pitch, stride)
        else:
            run += (size - 1) * stride
    return pitch * tensor.element_size()


def _extent_bytes(tensor: Tensor, period: int = 0) -> int:
    """Measures from the first element to the end of the last, leaving out steps that are multiples of `period`."""
    size = tensor.element_size()
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return size + sum((count - 1) * stride * size for count, stride in steps if not period or stride * size % period)


def _has_distinct_elements(out: Tensor) -> bool:
    covered = 1
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)) if out.numel() else ():
        if size > 1 and stride < covered:
            return False
        covered += (size - 1) * stride
    return True


def _share_memory(out: Tensor, tensor: Tensor) -> bool:
    import numpy

    first, second = numpy.asarray(_stand_in(out)), numpy.asarray(_stand_in(tensor))
    try:
        return bool(numpy.shares_memory(first, second, max_work=_MOST_WORK))  # type: ignore[arg-type]
    except numpy.exceptions.TooHardError:
        return True


def _elements(tensor: Tensor) -> tuple[Any, ...]:
    dimensions = enumerate(zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True))
    return tensor.data_ptr(), tensor.dtype, [(index, pair) for index, pair in dimensions if pair[0] > 1]


def _stand_in(tensor: Tensor) -> Any:
    """Gives NumPy a tensor's addresses to reason about. It never reads them."""
    size = tensor.element_size()
    return SimpleNamespace(
        __array_interface__={
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "typestr": f"|V{size}",
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * size for stride in tensor.stride()),
        }
    )

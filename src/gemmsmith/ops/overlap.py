"""Refuses an `out` that shares memory with itself or with a tensor that the call reads."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from gemmsmith.ops.checks import naming_group

_MOST_WORK = 100_000  # Steps of NumPy's exact search, after which we assume the worst.


def extent_bytes(tensor: Tensor) -> int:
    """From the first element to the end of the last."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def extents_meet(out: Tensor, tensor: Tensor) -> bool:
    if out.is_meta or tensor.device != out.device:
        return False
    return -extent_bytes(tensor) < tensor.data_ptr() - out.data_ptr() < extent_bytes(out)


def check_no_self_overlap(out: Tensor) -> None:
    covered = 1
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)) if out.numel() else ():
        if size > 1 and stride < covered:
            raise ValueError(
                f"out overlaps itself: with shape {tuple(out.shape)} and strides {out.stride()}, "
                "each stride must step past all that the smaller ones cover"
            )
        covered += (size - 1) * stride


def check_disjoint(out: Tensor, name: str, tensor: Tensor) -> None:
    """Tensors whose extents meet may still be apart, as two column ranges of one matrix are."""
    if name == "c" and _elements(tensor) == _elements(out):
        return
    import numpy

    first, second = numpy.asarray(_stand_in(out)), numpy.asarray(_stand_in(tensor))
    try:
        shared = numpy.shares_memory(first, second, max_work=_MOST_WORK)  # type: ignore[arg-type]
    except numpy.exceptions.TooHardError:
        shared = True
    if shared:
        way_out = "c must be out itself, or lie apart from it" if name == "c" else "give out memory of its own"
        raise ValueError(f"out overlaps {name}; {way_out}")


def check_lists_disjoint(out: Sequence[Tensor], inputs: Mapping[str, Sequence[Tensor]]) -> None:
    """Each `out` against every other tensor of the call. Only a group's own `c` may be the same."""
    extents = sorted(
        (tensor.data_ptr(), tensor.data_ptr() + extent_bytes(tensor), name, group)
        for name, tensors in {**inputs, "out": out}.items()
        for group, tensor in enumerate(tensors)
        if tensor.numel() and not tensor.is_meta
    )
    outs: list[tuple[int, str, int]] = []  # Those that reach past the start of the next, with their ends.
    others: list[tuple[int, str, int]] = []
    for begin, end, name, group in extents:
        outs = [extent for extent in outs if extent[0] > begin]
        if name == "out":
            others = [extent for extent in others if extent[0] > begin]
            pairs = [(group, other, index) for _, other, index in outs + others]
        else:
            pairs = [(index, name, group) for _, _, index in outs]
        for own, other, index in pairs:
            label = other if (other, index) == ("c", own) else f"{other} of group {index}"
            with naming_group(own):
                check_disjoint(out[own], label, inputs.get(other, out)[index])
        (outs if name == "out" else others).append((end, name, group))


def _elements(tensor: Tensor) -> tuple[Any, ...]:
    dimensions = enumerate(zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True))
    return tensor.data_ptr(), tensor.dtype, [(index, pair) for index, pair in dimensions if pair[0] > 1]


def _stand_in(tensor: Tensor) -> Any:
    """The tensor's addresses, for NumPy to reason about. It never reads them."""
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

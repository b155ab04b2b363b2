"""PyTorch's views, in terms of a program's. Each result shares its argument's memory.

Sizes stay symbolic. A function asks for one only where it decides how many results there are, or their rank.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from gemmsmith.formats.table import WHOLE
from gemmsmith.frontend.recording import Recording
from gemmsmith.frontend.tracer.arithmetic import Spelling, dimension_of, sizes_of
from gemmsmith.ir.program import Cut, Node
from gemmsmith.ir.sizes import Shape, Size, Symbolic, compute, either, element_count, equal


def _inferred(shape: Shape, wanted: Shape) -> Shape:
    """Replaces a -1 by whatever is left of `shape`."""
    left, divisors = list(shape), []
    for size in wanted:
        if size in left:
            left.remove(size)
        elif size != -1:
            divisors.append(size)
    return tuple(element_count(left) // element_count(divisors) if size == -1 else size for size in wanted)


def _reshape(recording: Recording, input: Node, *sizes: Any, shape: Any = None, size: Any = None) -> Node:
    wanted = sizes_of(sizes or [size if shape is None else shape])
    if any(isinstance(size, torch.dtype) for size in wanted):
        raise recording.refuse("it reinterprets bits")
    if wanted.count(-1) > 1 or any(type(size) is int and size < -1 for size in wanted):
        raise recording.refuse(f"{wanted} is no shape: one size may be -1, and no other negative")
    return recording.reshape(input, _inferred(input.shape, wanted))


def _flatten(recording: Recording, input: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    start, end, shape = dimension_of(input, start_dim), dimension_of(input, end_dim) + 1, input.shape
    return recording.reshape(input, (*shape[:start], element_count(shape[start:end]), *shape[end:]))


def _unflatten(recording: Recording, input: Node, dim: int, sizes: Sequence[Size]) -> Node:
    dim, shape = dimension_of(input, dim), input.shape
    return recording.reshape(input, (*shape[:dim], *_inferred(shape[dim : dim + 1], tuple(sizes)), *shape[dim + 1 :]))


def _squeeze(recording: Recording, input: Node, *dims: Any, dim: Any = None) -> Node:
    given = [dimension_of(input, at) for at in sizes_of(dims or [list(range(input.ndim)) if dim is None else dim])]
    ones = [index for index in given if input.ndim and recording.ask(equal(input.shape[index], 1))]
    return recording.reshape(input, tuple(size for index, size in enumerate(input.shape) if index not in ones))


def _unsqueeze(recording: Recording, input: Node, dim: int) -> Node:
    dim = dimension_of(input, dim, spare=1)
    return recording.reshape(input, (*input.shape[:dim], 1, *input.shape[dim:]))


def _expand(recording: Recording, input: Node, *sizes: Any, size: Any = None) -> Node:
    wanted = sizes_of(sizes or [size])
    kept = (None,) * (len(wanted) - input.ndim) + input.shape
    if len(wanted) < input.ndim or (None, -1) in zip(kept, wanted, strict=True):
        raise recording.refuse(f"a tensor of {input.ndim} dimensions cannot be expanded to {wanted}")
    return recording.expand(input, tuple(old if new == -1 else new for old, new in zip(kept, wanted, strict=True)))


def _permute(recording: Recording, input: Node, *order: Any, dims: Any = None) -> Node:
    return recording.permute(input, [dimension_of(input, index) for index in sizes_of(order or [dims])])


def _transpose(recording: Recording, input: Node, dim0: int, dim1: int) -> Node:
    first, second = dimension_of(input, dim0), dimension_of(input, dim1)
    return recording.permute(input, [{first: second, second: first}.get(at, at) for at in range(input.ndim)])


def _movedim(recording: Recording, input: Node, source: Any, destination: Any) -> Node:
    places = ([dimension_of(input, index) for index in sizes_of([given])] for given in (destination, source))
    moved = dict(zip(*places, strict=True))
    others = (index for index in range(input.ndim) if index not in moved.values())
    return recording.permute(input, [moved[at] if at in moved else next(others) for at in range(input.ndim)])


def _cut(recording: Recording, value: Node, cut: Cut) -> Node:
    """Of a quantised tensor it cuts the codes and scales, which must be between blocks."""
    if not value.is_quantized:
        return recording.slice(value, cut)
    decoding, rank = value.attribute, value.ndim
    if cut.dimension < rank - 2:
        return recording.dequantize([recording.slice(part, cut) for part in value.arguments], decoding, value.dtype)
    if cut.step != 1:
        raise recording.refuse("it takes a quantised matrix apart; slice the product instead")
    along = (cut.dimension - (rank - 2)) ^ decoding.transposed
    if (side := decoding.row.cut_multiple(along)) > 1:
        for bound in (cut.start, cut.stop):
            between = either(equal(bound % side, 0), equal(bound, value.shape[cut.dimension]))
            message = "a slice from {} to {} cuts a block of {!r}, which is {} long"
            recording.require(between, message, cut.start, cut.stop, decoding.row.name, side)

    def sliced(part: Node, side: int) -> Node:
        bounds = ((bound + side - 1) // side if side > 1 else bound for bound in (cut.start, cut.stop))
        return part if side == WHOLE else recording.slice(part, Cut(rank - 2 + along, *bounds))

    parts = [sliced(part, block[along]) for part, block in zip(value.arguments, decoding.blocks, strict=True)]
    return recording.dequantize(parts, decoding, value.dtype)


def _slice(recording: Recording, value: Node, dim: int, start: Any = None, stop: Any = None, step: Any = None) -> Node:
    size, step = value.shape[dim], 1 if step is None else recording.ask(step)
    if type(step) is not int or step < 1 or not {type(start), type(stop)} <= {int, Symbolic, type(None)}:
        raise recording.refuse("a slice must be of integers, with a step above zero")
    start = 0 if start in (None, 0) else compute("clamp_index", start, size)
    stop = size if stop in (None, size) else compute("clamp_index", stop, size)
    stop = stop if start == 0 or stop == size else compute("max", start, stop)
    return _cut(recording, value, Cut(dim, start, stop, step))


def _position(recording: Recording, index: Size, size: Size, room: Size) -> Size:
    """Checks an index that may count from the end, and that must be followed by `room` elements."""
    start = index + size if recording.ask(compute("lt", index, 0)) else index
    for holds in (compute("ge", start, 0), compute("le", start + room, size)):
        recording.require(holds, "index {} is out of range for a dimension of size {}", index, size)
    return start


def _narrow(recording: Recording, input: Node, dim: int, start: Size, length: Size) -> Node:
    dim = dimension_of(input, dim)
    start = _position(recording, start, input.shape[dim], length)
    return _cut(recording, input, Cut(dim, start, start + length))


def _select(recording: Recording, input: Node, dim: int, index: Size) -> Node:
    dim, rank = dimension_of(input, dim), input.ndim
    start, shape = _position(recording, index, input.shape[dim], 1), input.shape[:dim] + input.shape[dim + 1 :]
    base = input.arguments[0] if input.operation == "reshape" else input
    unflattened = base.ndim == rank - 1 > 0 and dim >= rank - 2
    if unflattened and all(recording.ask(equal(*pair)) for pair in zip(base.shape[:-1], shape, strict=False)):
        width = input.shape[-1]  # The columns were unflattened: into interleaved ones, or into halves.
        if dim == rank - 1:
            return recording.slice(base, Cut(rank - 2, start, base.shape[-1], recording.ask(width)))
        return recording.slice(base, Cut(rank - 2, start * width, (start + 1) * width))
    part = _cut(recording, input, Cut(dim, start, start + 1))
    if input.is_quantized and dim < rank - 2:
        parts = [recording.reshape(node, node.shape[:dim] + node.shape[dim + 1 :]) for node in part.arguments]
        return recording.dequantize(parts, part.attribute, part.dtype)
    return recording.reshape(part, shape)


def _index(recording: Recording, value: Node, index: Any) -> Node:
    items = index if type(index) is tuple else (index,)
    if items.count(...) > 1 or not {type(item) for item in items} <= {int, Symbolic, slice, type(None), type(...)}:
        raise recording.refuse("only integers, slices, None and ... may index a tensor")
    skipped, dim = value.ndim - sum(item is not None and item is not ... for item in items), 0
    if skipped < 0:
        raise IndexError(f"too many indices for a tensor of {value.ndim} dimensions")
    for item in items:
        if type(item) is slice:
            value = _slice(recording, value, dim, *recording.nodes_of((item.start, item.stop, item.step)))
        elif item is not ...:
            value = _unsqueeze(recording, value, dim) if item is None else _select(recording, value, dim, item)
        dim += skipped if item is ... else item is None or type(item) is slice
    return value


def _between(recording: Recording, value: Node, dim: int, bounds: Sequence[Size]) -> list[Node]:
    return [_cut(recording, value, Cut(dim, *pair)) for pair in itertools.pairwise(bounds)]


def _split(recording: Recording, tensor: Node, *given: Any, dim: int | None = None, **named: Any) -> list[Node]:
    sizes, *rest = (*given, *named.values())
    dim = dimension_of(tensor, rest[0] if rest else dim or 0)
    size = tensor.shape[dim]
    if type(sizes) in (tuple, list):
        bounds = list(itertools.accumulate(sizes, initial=0))
        recording.require(equal(bounds[-1], size), "sizes {} do not add up to {}", tuple(sizes), size)
        return _between(recording, tensor, dim, bounds)
    count = max(1, recording.ask((size + sizes - 1) // sizes))
    return _between(recording, tensor, dim, [*(index * sizes for index in range(count)), size])


def _chunk(recording: Recording, input: Node, chunks: int, dim: int = 0) -> list[Node]:
    dim, chunks = dimension_of(input, dim), recording.ask(chunks)
    size = input.shape[dim]
    if not recording.ask(equal(size % chunks, 0)):
        return _split(recording, input, (size + chunks - 1) // chunks, dim)
    return _between(recording, input, dim, [0, *(size // chunks * index for index in range(1, chunks)), size])


def _tensor_split(
    recording: Recording, input: Node, sections: Any = None, dim: int = 0, indices: Any = None
) -> list[Node]:
    dim, sections = dimension_of(input, dim), indices if sections is None else sections
    if type(sections) in (tuple, list):
        return [_slice(recording, input, dim, *pair) for pair in itertools.pairwise([None, *sections, None])]
    size, count = input.shape[dim], recording.ask(sections)
    longer = recording.ask(size % count)
    return _between(recording, input, dim, [0, *(size // count * at + min(at, longer) for at in range(1, count)), size])


def _even_split(recording: Recording, input: Node, sections: Any, dim: int) -> list[Node]:
    if type(sections) not in (tuple, list):
        size = input.shape[dimension_of(input, dim)]
        recording.require(equal(size % sections, 0), "a size of {} does not split into {} equal parts", size, sections)
    return _tensor_split(recording, input, sections, dim)


def _unbind(recording: Recording, input: Node, dim: int = 0) -> list[Node]:
    return [_select(recording, input, dim, at) for at in range(recording.ask(input.shape[dimension_of(input, dim)]))]


def _named(names: str, spelling: Spelling) -> dict[str, Spelling]:
    return dict.fromkeys(names.split(), spelling)


RESHAPES: dict[str, Spelling] = {
    **_named("view reshape _unsafe_view", _reshape),
    "alias": lambda r, input: input,
    "view_as": lambda r, input, other: r.reshape(input, other.shape),
    "reshape_as": lambda r, input, other: r.reshape(input, other.shape),
    "flatten": _flatten,
    "ravel": _flatten,
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "atleast_1d": lambda r, input: r.reshape(input, (1,) * (1 - input.ndim) + input.shape),
    "atleast_2d": lambda r, input: r.reshape(input, (1,) * (2 - input.ndim) + input.shape),
    "atleast_3d": lambda r, input: r.reshape(input, (1,) * (2 - input.ndim) + input.shape + (1,) * (input.ndim < 3)),
    "detach": lambda r, input: (
        input if input.is_quantized or not input.dtype.is_floating_point else r.apply("detach", input)
    ),
}
PERMUTATIONS: dict[str, Spelling] = {
    "permute": _permute,
    **_named("transpose swapdims", _transpose),
    "swapaxes": lambda r, input, axis0, axis1: _transpose(r, input, axis0, axis1),
    **_named("movedim moveaxis", _movedim),
    **_named("t T H", lambda r, input: r.permute(input, range(input.ndim)[::-1])),
    **_named("mT mH adjoint", lambda r, input: _transpose(r, input, -2, -1) if input.ndim else input),
}
SLICES: dict[str, Spelling] = {
    "getitem": _index,
    "narrow": _narrow,
    "select": _select,
    "unbind": _unbind,
    "chunk": _chunk,
    **_named("split split_with_sizes", _split),
    "tensor_split": _tensor_split,
    "hsplit": lambda r, input, sections: _even_split(r, input, sections, min(1, input.ndim - 1)),
    "vsplit": lambda r, input, sections: _even_split(r, input, sections, 0),
    "dsplit": lambda r, input, sections: _even_split(r, input, sections, 2),
    "slice": lambda r, input, dim=0, start=None, end=None, step=1: _slice(
        r, input, dimension_of(input, dim), start, end, step
    ),
    **_named("expand broadcast_to", _expand),
    "expand_as": lambda r, input, other: r.expand(input, other.shape),
}

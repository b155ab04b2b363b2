"""Finds the program of a call, or builds it. A program serves every call of one structure that meets its guards."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith import internals
from gemmsmith.frontend.arguments import TENSOR, Spec, Unflattener, Walk, flatten
from gemmsmith.frontend.closures import Unread
from gemmsmith.frontend.recording import Build, Description, Memory, Recording, Traced
from gemmsmith.frontend.sharded import is_dtensor
from gemmsmith.frontend.signature import ambient_state
from gemmsmith.frontend.tracer.writes import with_puts
from gemmsmith.ir.program import Node, Program, unfusable, viewed
from gemmsmith.ir.sizes import Symbolic, evaluate, symbols_in
from gemmsmith.runtime import cache

_MOST_PATHS = 64  # That are kept for one structure.


class Built(NamedTuple):
    program: Program
    result: Spec  # How the outputs make up what the call returns.
    guards: tuple[tuple[Symbolic, str], ...]  # Each with the `repr` of its value, so that NaN equals NaN.

    @property
    def depends_on_numbers(self) -> bool:
        return any(name[0] == "n" for name in symbols_in(self.guards))


class Call(NamedTuple):
    built: Built
    spec: tuple[Spec, ...]
    tensors: list[Tensor]
    numbers: list[Any]


def layout_of(tensor: Tensor) -> str:
    if is_dtensor(tensor):
        return "sharded"
    return "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")


def _describe(tensor: Tensor) -> Description:
    return Description(tensor.dtype, tensor.ndim, tensor.device, layout_of(tensor))


def symbol_values(tensors: Sequence[Tensor], numbers: Sequence[Any]) -> dict[str, Any]:
    """Names the sizes and numbers as a `Recording` does."""
    sizes = [size for shape in internals.shapes_of(tensors) for size in shape]
    return {
        f"{letter}{at}": value for letter, values in (("s", sizes), ("n", numbers)) for at, value in enumerate(values)
    }


def structure_key(build: Build, spec: Spec, descriptions: Any, batch_invariant: bool) -> tuple[Any, ...]:
    return Built, build, spec, descriptions, batch_invariant, torch.is_grad_enabled(), ambient_state()


def prepare(build: Build, arguments: Sequence[Any], batch_invariant: bool) -> Call:
    """Flattens a call, and finds or builds its program."""
    tensors: list[Tensor] = []
    numbers: list[Any] = []
    originals: list[Any] = []
    spec = flatten(arguments, tensors, numbers, Walk(originals=originals))
    descriptions = tuple([_describe(tensor) for tensor in tensors])
    paths: list[Built] = cache.cached(structure_key(build, spec, descriptions, batch_invariant), list)
    values = symbol_values(tensors, numbers) if not paths or paths[0].guards else {}

    def answer(question: Symbolic) -> Any:
        return internals.settled(evaluate(question, values))

    for built in reversed(paths):
        if all(repr(answer(question)) == value for question, value in built.guards):
            return Call(built, spec, tensors, numbers)
    values = symbol_values(tensors, numbers)
    try:
        built = record(build, spec, descriptions, batch_invariant, answer, originals)
    except Unread:
        return prepare(build, arguments, batch_invariant)
    if originals:  # The function may have changed what it closes over, to count its calls for instance.
        found: list[Any] = []
        if (after := flatten(arguments, found, found)) != spec and len(found) == len(tensors) + len(numbers):
            spec, paths = after, cache.cached(structure_key(build, after, descriptions, batch_invariant), list)
    paths[:] = [*paths[1 - _MOST_PATHS :], built]
    return Call(built, spec, tensors, numbers)


@internals.never_compiled
def record(
    build: Build, spec: Spec, descriptions: Any, batch_invariant: bool, answer: Callable[[Symbolic], Any],
    originals: list[Any] | None,
) -> Built:  # fmt: skip
    """Builds a program. A function that cannot do with symbols for its sizes and floats is given their values."""

    def attempt(recording: Recording) -> Built:
        items, arguments = Unflattener(recording, None if originals is None else iter(originals)), []
        for recording.input_name, item in zip(list(inspect.signature(build).parameters)[1:], spec, strict=False):
            arguments.append(items.item(item))
        return _finished(recording, recording.run(build, arguments), build.__name__.strip("_"), batch_invariant)

    described = [Description(*fields) for fields in descriptions]
    recording = Recording(described, answer, concrete=False)
    try:
        return attempt(recording)
    except Exception:
        if not (recording.has_traced and recording.has_symbols):
            raise
    return attempt(Recording(described, answer, concrete=True))


def _finished(recording: Recording, result: Any, name: str, batch_invariant: bool) -> Built:
    tensors: list[Any] = []
    (spec,) = flatten((result,), tensors, [])
    are_computed = set(_leaves(spec)) <= {None, TENSOR} and all(isinstance(tensor, Traced) for tensor in tensors)
    if not (tensors or recording.puts) or not are_computed:
        raise ValueError("a fused function must return tensors that it has computed, alone or in a tuple, list or dict")
    outputs = _outputs(recording, tensors) if recording.has_traced else [tensor.node for tensor in tensors]
    fields: Any = {"name": recording.name or name, "schedule": recording.schedule, "batch_invariant": batch_invariant}
    fields["exchange"] = recording.exchange
    program = recording.program(outputs, must_fuse=len(outputs) * recording.has_traced, **fields)
    if recording.in_float64 and {node.dtype for node in program.nodes if node.operation == "product"} - {torch.float64}:
        reason = "it is in float64, and the epilogue of this product is fp32; do it outside"
        raise unfusable(recording.in_float64, reason)
    return Built(program, spec, tuple((question, repr(value)) for question, value in recording.guards.items()))


def _leaves(spec: Spec) -> Iterator[Any]:
    if type(spec) is tuple and spec[0] in ("tuple", "list", "dict"):
        for part in spec[-1]:
            yield from _leaves(part)
    else:
        yield TENSOR if type(spec) is tuple and spec[0] == "quantized" else spec


def _outputs(recording: Recording, tensors: Sequence[Traced]) -> list[Node]:
    """Returns a traced function's outputs, which are contiguous and share memory as eager PyTorch's would."""
    owners: dict[Node, Memory | None] = dict.fromkeys(recording.inputs)
    outputs: list[Node] = []
    for tensor in tensors:
        node, memory = recording.nodes_of(tensor), None if tensor.memory.is_input else tensor.memory
        may_share = tensor.may_be_copy and (memory is None or sum(other.memory is memory for other in tensors) > 1)
        if node.operation in ("store", "part"):
            pass
        elif owners.setdefault(viewed(node), memory) is not memory or may_share:
            node = recording.contiguous(node, len(outputs))
        elif tensor.order == "dense" and node.operation != "product":
            node = recording.contiguous(node)
        outputs.append(node)
    return with_puts(recording, tensors, outputs)

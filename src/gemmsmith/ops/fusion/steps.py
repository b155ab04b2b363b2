"""The steps of a lowered program, and the passes over them.

A step reads and writes numbered slots, of which the first are the program's sources.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from gemmsmith.ir.gemm import Gemm
from gemmsmith.ops.fusion.values import Value


class TorchStep(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[int, ...]
    result: int
    launch: str | None = None  # What it does, if it is more than a view or an allocation.


class KernelStep(NamedTuple):
    gemm: Gemm
    named: tuple[dict[str, int], ...]  # The slots of its tensors, for each member.
    scalars: tuple[int, ...]
    written: tuple[int, ...]
    coded: tuple[Value, ...]  # The "quantized" values that its epilogue makes.
    list_key: Any = None  # Steps that share one can be members of one list.

    @property
    def tensors(self) -> tuple[int, ...]:
        return tuple(self.gemm.in_launch_order(*self.named))

    @property
    def hardest_to_code(self) -> tuple[Value, ...]:
        """Of each member, the last of `coded` with the tallest block, and then the widest."""
        blocks = self.gemm.output_blocks
        _, first = max((block, number) for number, block in enumerate(blocks))
        return self.coded[first :: len(blocks)]


Step = TorchStep | KernelStep


def without_unused_views(steps: list[Step], outputs: list[int]) -> list[Step]:
    """A kernel needs only an address, so most views are never made."""
    used, kept = set(outputs), []
    for step in reversed(steps):
        if isinstance(step, KernelStep) or step.launch or step.result in used:
            used.update(step.tensors if isinstance(step, KernelStep) else step.arguments)
            kept.append(step)
    return kept[::-1]


def with_lists_joined(steps: list[Step]) -> list[Step]:
    """A list's members are held back, and run as one kernel when something needs the memory that one writes."""
    result: list[Step] = []
    held: dict[Any, tuple[list[KernelStep], set[int]]] = {}
    bases: dict[int, int] = {}  # Of each view.

    def memory(slots: tuple[int, ...]) -> set[int]:
        return {bases.get(slot, slot) for slot in slots}

    for step in steps:
        if isinstance(step, TorchStep) and not step.launch:
            bases.update((step.result, base) for base in memory(step.arguments))
            result.append(step)
            continue
        touched = memory(step.tensors if isinstance(step, KernelStep) else step.arguments)
        result += [_joined(held.pop(key)[0]) for key in list(held) if held[key][1] & touched]
        if isinstance(step, KernelStep) and step.list_key:
            members, written = held.setdefault(step.list_key, ([], set()))
            members.append(step)
            written |= memory(step.written)
        else:
            result.append(step)
    return result + [_joined(members) for members, _ in held.values()]


def _joined(members: list[KernelStep]) -> KernelStep:
    written = tuple(slot for member in members for slot in member.written)
    coded = tuple(value for member in members for value in member.coded)
    problem = Gemm.listing([member.gemm for member in members])
    return KernelStep(problem, tuple(member.named[0] for member in members), members[0].scalars, written, coded)

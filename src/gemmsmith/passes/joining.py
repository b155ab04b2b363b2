"""Joins a lowered program's launches, where the back end takes them so.

Each join is an identity: the joined Gemm gives the results of the launches that it replaces. It runs where the last of
them would have, so all its tensors exist by then.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from gemmsmith.ir.epilogue import Graph
from gemmsmith.ir.gemm import MOST_SEGMENTS, Gemm, GemmTensor
from gemmsmith.ir.kernels import HeadForm, Reduce, Rotary
from gemmsmith.ir.layout import ROW_SUM_SIZE, VECTOR_BYTES, Layout, PartialReduction, Strided
from gemmsmith.passes.steps import Allocate, Launch, Step, View, slots_read, without_unused

_HEADS = "heads"  # The name of the output that passes through a Gemm's rotary.


def with_lists_joined(steps: list[Step], can_list: Callable[[Gemm], bool]) -> list[Step]:
    """Holds a list's members back, and runs them as one kernel when something needs the memory that one writes."""
    if not any(isinstance(step, Launch) and step.list_key for step in steps):
        return steps
    result: list[Step] = []
    held: dict[Any, tuple[list[Launch], set[int]]] = {}
    root = _root_finder(steps)
    for step in steps:
        touched = set() if isinstance(step, View) else set(map(root, slots_read(step)))
        result += [_as_list(held.pop(key)[0]) for key in list(held) if not held[key][1].isdisjoint(touched)]
        if isinstance(step, Launch) and isinstance(step.kernel, Gemm) and step.list_key and can_list(step.kernel):
            members, written = held.setdefault((step.list_key, step.kernel.list_kind, repr(step.scalars)), ([], set()))
            members.append(step)
            written.update(map(root, step.written))
        else:
            result.append(step)
    return result + [_as_list(members) for members, _ in held.values()]


def _as_list(members: list[Launch]) -> Launch:
    kernels, tensors, written, scalars, quantized, _ = zip(*members, strict=True)
    return Launch(Gemm.listing(kernels), sum(tensors, ()), sum(written, ()), scalars[0], sum(quantized, ()))


def _root_finder(steps: Sequence[Step]) -> Callable[[int], int]:
    """Returns a function from any slot to its *root*, the slot whose memory it shows."""
    roots: dict[int, int] = {}
    for step in steps:
        if isinstance(step, View):
            roots[step.slot] = roots.get(step.base, step.base)
    return lambda slot: roots.get(slot, slot)


def with_launches_joined(steps: list[Step], outputs: Sequence[int], can_join: Callable[[Gemm], bool]) -> list[Step]:
    """Moves `Reduce` and `Rotary` kernels into epilogues, and joins Gemms that share `a`."""
    if not any(_is_dense(step) for step in steps) or sum(isinstance(step, Launch) for step in steps) < 2:
        return steps
    joiner = _Joiner(steps, outputs, can_join)
    for join, kind in ((joiner.finish_in_readers, Reduce), (joiner.rotate_in_writer, Rotary), (joiner.widen, Gemm)):
        for index, step in enumerate(joiner.steps):
            if isinstance(step, Launch) and isinstance(step.kernel, kind):
                join(index, step)
    joined = [step for step in joiner.steps if step]
    return steps if len(joined) == len(steps) else without_unused(joined, outputs)


def _is_dense(step: Step | None) -> bool:
    """Whether it launches a Gemm of one matrix, with no groups."""
    if not (isinstance(step, Launch) and isinstance(gemm := step.kernel, Gemm)):
        return False
    return not (gemm.grouping or step.list_key) and gemm.batches == 1 and gemm.flops > 0


def _gemm(launch: Launch) -> Gemm:
    assert isinstance(launch.kernel, Gemm)
    return launch.kernel


class _Joiner:
    """Joins launches in place. One that has been joined to another leaves None in `steps`."""

    def __init__(self, steps: list[Step], outputs: Sequence[int], can_join: Callable[[Gemm], bool]) -> None:
        self.steps: list[Step | None] = list(steps)
        self._can_join, self._root = can_join, _root_finder(steps)
        self._outputs = set(map(self._root, outputs))

    def _users(self) -> dict[int, list[int]]:
        """Lists, for the memory of each root, the steps that read or write it."""
        users = defaultdict(list)
        for index, step in enumerate(self.steps):
            for root in () if step is None or isinstance(step, View) else set(map(self._root, slots_read(step))):
                users[root].append(index)
        return users

    def _can_wait(self, launch: Launch, index: int, until: int) -> bool:
        """Says whether the launch at `index` can move to `until`, because no step between uses what it writes."""
        users = self._users()
        return not any(index < user < until for slot in launch.written for user in users[self._root(slot)])

    def finish_in_readers(self, index: int, launch: Launch) -> None:
        """Drops a `Reduce` of rows, if every epilogue that reads its result can add up the partial sums itself."""
        node, (partials, result) = launch.kernel, launch.tensors
        assert isinstance(node, Reduce)
        if (node.operation, node.dtype, node.shape[2]) != ("sum", torch.float32, 1) or result in self._outputs:
            return
        users = self._users()
        if len(users[partials]) != 2 or not (found := self._summing(users[partials][0], partials, node)):
            return
        writer, layout = found
        readers = {at: self._finishing(at, result, partials, layout) for at in users[result] if at != index}
        if all(readers.values()):
            made = next(
                at for at, step in enumerate(self.steps) if isinstance(step, Allocate) and step.slot == partials
            )
            memory = Allocate(partials, Strided.fresh((layout.rows, _in_whole_vectors(layout.columns)), node.dtype))
            for at, step in {made: memory, users[partials][0]: writer, index: None, **readers}.items():
                self.steps[at] = step

    def _summing(self, index: int, partials: int, node: Reduce) -> tuple[Launch, Layout] | None:
        """Returns the launch that writes partial sums with a "row_sum" in their place, and the layout of that."""
        launch = self.steps[index]
        if not (isinstance(launch, Launch) and isinstance(gemm := launch.kernel, Gemm)) or gemm.grouping:
            return None
        output = next(tensor for tensor in gemm.outputs if launch.tensors[0][tensor.name] == partials)
        if output.layout.partial != ("sum", False, 1) or (gemm.batches, gemm.m) != (1, node.shape[0]):
            return None
        count, partial = -(-gemm.n // ROW_SUM_SIZE), PartialReduction("row_sum", False, node.divisor)
        pitch = _in_whole_vectors(count) * (gemm.m > 1)
        layout = Layout(node.dtype, gemm.m, count, pitch, 1, (0,), VECTOR_BYTES, True, partial)
        gemm = _with_layout(gemm, output, layout)
        return (launch._replace(kernel=gemm), layout) if self._can_join(gemm) else None

    def _finishing(self, index: int, result: int, partials: int, layout: Layout) -> Launch | None:
        """Returns a launch with the partial sums as its input in place of their `result`, if it can take them."""
        launch = self.steps[index]
        if not (isinstance(launch, Launch) and _is_dense(launch)):
            return None
        gemm, (slots,) = _gemm(launch), launch.tensors
        read, *others = (gemm.named[name] for name, slot in slots.items() if self._root(slot) == result)
        by_rows = gemm.m == layout.rows and (read.layout.row_stride, read.layout.column_stride) == (gemm.m > 1, 0)
        if others or read.role != "input" or not by_rows or slots[read.name] != result or gemm.partial_input:
            return None
        gemm = _with_layout(gemm, read, layout)
        return launch._replace(kernel=gemm, tensors=(slots | {read.name: partials},)) if self._can_join(gemm) else None

    def rotate_in_writer(self, index: int, launch: Launch) -> None:
        """Has the epilogue that makes some heads finish them."""
        node, values = launch.kernel, launch.tensors[0]
        assert isinstance(node, Rotary)
        users = self._users()[self._root(values)]
        writer = self.steps[users[0]]
        if not (isinstance(writer, Launch) and _is_dense(writer) and self._can_wait(writer, users[0], index)):
            return
        names = [tensor.name for tensor in _gemm(writer).outputs if writer.tensors[0][tensor.name] == values]
        is_kept = len(users) > 2 or values in self._outputs
        joined = names and _rotating(writer, names[0], launch, is_kept)
        if joined and self._can_join(_gemm(joined)):
            self.steps[users[0]], self.steps[index] = None, joined

    def widen(self, index: int, launch: Launch) -> None:
        """Takes in an earlier launch that has the same `a`, as further segments of N."""
        if not _is_dense(launch) or _gemm(launch).token_axis != "m":
            return
        for at in reversed(self._users()[self._root(launch.tensors[0]["a"])]):
            earlier = self.steps[at]
            if at < index and isinstance(earlier, Launch) and _is_dense(earlier) and self._can_wait(earlier, at, index):
                depends = not set(map(self._root, earlier.written)).isdisjoint(map(self._root, launch.slots))
                joined = None if depends else _side_by_side([*_members(earlier), *_members(launch)])
                if joined and self._can_join(_gemm(joined)):
                    self.steps[at], self.steps[index] = None, (launch := joined)


def _in_whole_vectors(floats: int) -> int:
    return floats + -floats % (VECTOR_BYTES // 4)


def _with_layout(gemm: Gemm, changed: GemmTensor, layout: Layout) -> Gemm:
    tensors = [tensor._replace(layout=layout) if tensor is changed else tensor for tensor in gemm.tensors]
    return replace(gemm, tensors=tuple(tensors))


def _rotating(writer: Launch, name: str, rotary: Launch, is_kept: bool) -> Launch | None:
    """Passes one of a Gemm's outputs through a `Rotary` kernel. If it `is_kept`, it is also stored as it was."""
    gemm, (slots,), node, (_, *inputs, target) = _gemm(writer), writer.tensors, rotary.kernel, rotary.tensors
    assert isinstance(node, Rotary)
    (sequences, tokens, heads), output = node.shape, gemm.named[name]
    is_whole = (gemm.m, gemm.n) == (sequences * tokens, heads * node.form.size) and output.layout.dtype == node.dtype
    if gemm.rotary or not is_whole or output.format or output.layout.partial or not _is_packed(output.layout):
        return None
    stored = dict(zip(gemm.outputs, gemm.epilogue.outputs, strict=True))
    stored[output._replace(name=_HEADS)] = stored[output] if is_kept else stored.pop(output)
    tensors = (*[tensor for tensor in gemm.tensors if tensor.role != "output"], *stored)
    gemm = replace(gemm, tensors=tensors, epilogue=Graph(gemm.epilogue.nodes, tuple(stored.values())), rotary=node)
    slots = slots | {_HEADS: target} | dict(zip(Rotary.INPUTS, inputs, strict=True))
    written = tuple([slots[tensor.name] for tensor in gemm.tensors if tensor.role.startswith("output")])
    return Launch(gemm, (slots,), written, writer.scalars + rotary.scalars, writer.quantized)


def _is_packed(layout: Layout) -> bool:
    return layout.column_stride == 1 and layout.row_stride == layout.columns * (layout.rows > 1)


def _members(launch: Launch) -> list[Launch]:
    gemm = _gemm(launch)
    if not gemm.joined_along:
        return [launch]
    members, count = [], gemm.scalar_count
    for place, (member, slots) in enumerate(zip(gemm.members, launch.tensors, strict=True)):
        written = tuple([slots[tensor.name] for tensor in member.outputs])
        members.append(Launch(member, (slots,), written, launch.scalars[place * count :][:count]))
    return members


def _side_by_side(members: list[Launch]) -> Launch | None:
    """Joins launches as segments of N, if they are alike. Where some finish heads, the others copy theirs."""
    if size := next((rotary.form.size for member in members if (rotary := _gemm(member).rotary)), None):
        members = [member if _gemm(member).rotary else _passing(member, size) or member for member in members]
    gemms = [_gemm(member) for member in members]
    kinds = [
        (member.tensors[0]["a"], gemm.a, gemm.list_kind, bool(gemm.rotary))
        for member, gemm in zip(members, gemms, strict=True)
    ]
    are_plain = not any(len(gemm.products) > 1 or gemm.quantized_outputs for gemm in gemms)
    if len(members) > MOST_SEGMENTS or not are_plain or kinds.count(kinds[0]) < len(kinds):
        return None
    _, tensors, written, scalars, *_ = zip(*members, strict=True)
    return Launch(Gemm.side_by_side(gemms), sum(tensors, ()), sum(written, ()), sum(scalars, ()))


def _passing(launch: Launch, size: int) -> Launch | None:
    """Gives a launch a rotary that changes nothing, so that it can share a kernel with those that have one."""
    gemm, output = _gemm(launch), _gemm(launch).outputs[-1]
    if output.layout.alignment < VECTOR_BYTES:
        return None
    node = Rotary((1, gemm.m, gemm.n // size), output.layout.dtype, HeadForm(size), ((0, gemm.n, size),) * 3)
    return _rotating(launch, output.name, Launch(node, (launch.tensors[0][output.name],) * 6, (), (0.0,)), False)

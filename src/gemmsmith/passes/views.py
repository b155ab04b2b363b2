"""Gives a program its sizes, and moves views so that none lies between a product and the pointwise work on it.

A reshape or a permutation is moved after the operation, whose other arguments are viewed the other way. A slice of
the last dimension is moved before the product, onto the weight: that is how a gate over one weight becomes two
products, and a joined QKV three. Slices and gathers of a quantised tensor are moved onto its codes and scales.

This pass sees real sizes, so here a dimension of 1 broadcasts and one of 0 is empty. It runs after the gradients are
taken, and drops what only they need.
"""

import functools
import itertools
import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import torch

from gemmsmith.formats.table import WHOLE
from gemmsmith.ir.builder import OWN_KERNEL, Builder, check_limit
from gemmsmith.ir.program import ORDINARY, VIEWS, Cut, Encoding, Node, ProductOptions, Program, ancestors, viewed
from gemmsmith.ir.recursion import each, recurse
from gemmsmith.ir.sizes import Shape, Values, substitute
from gemmsmith.passes.patterns import with_patterns_replaced
from gemmsmith.passes.quantizing import has_local_scales
from gemmsmith.passes.rotations import is_run_of_columns, sliced_for

# Other operations work out their shapes from their arguments.
_WITH_A_GIVEN_SHAPE = ("number", "reshape", "expand", "sum_to", "assemble", "ones", "spread", "sort", "unsort")

Recursion = Generator[Node, Node, Node]


def at_sizes(program: Program, shapes: Sequence[Shape], values: Values, contiguous: Sequence[bool]) -> Program:
    """Returns the program for inputs of these shapes, with only its numbers left symbolic."""
    for node, shape in zip(program.inputs, shapes, strict=True):
        check_limit(node.attribute, shape)
    program.check(values)
    program = with_patterns_replaced(program, values)
    mover, rebuilt = _ViewMover(), dict[Node, Any]()
    for node, shape in zip(program.inputs, shapes, strict=True):
        rebuilt[node] = mover.input(node.attribute, shape, node.dtype)
    mover.contiguous_inputs.update(compress(mover.inputs, contiguous))
    projections = _parts_of_joined_projections(program)
    for node in program.nodes:
        if node not in rebuilt:
            mover.origin = node.origin
            shape = substitute(node.shape, values) if node.operation in _WITH_A_GIVEN_SHAPE else ()
            arguments = [rebuilt[argument] for argument in node.arguments]
            rebuilt[node] = mover.rebuild(node, arguments, shape, substitute(node.attribute, values))
            if node in projections:
                rebuilt[node] = mover.without_slice(rebuilt[node])
    outputs = mover.from_moved_slices([rebuilt[output] for output in program.outputs])
    owners: dict[Node, Node] = {}
    for index, given in enumerate(program.outputs[: program.must_fuse]):
        if owners.setdefault(viewed(outputs[index]), viewed(given)) is not viewed(given):  # Equal only at these sizes.
            outputs[index] = mover.contiguous(outputs[index], index)
    return replace(program, inputs=tuple(mover.inputs), outputs=tuple(outputs), checks=(), sizes=())


def _parts_of_joined_projections(program: Program) -> set[Node]:
    """Finds Q, K and V where they are slices of one product. Each can be a product of its own if nothing needs more."""
    parts = set()
    for whole in {sliced_for(node.arguments[0]) for node in program.nodes if node.operation == "rotary"}:
        users = [node for node in program.nodes if whole in node.arguments]
        if whole not in program.outputs and all(map(is_run_of_columns, users)):
            cuts = sorted(user.attribute for user in users)
            if all(first.stop <= second.start for first, second in itertools.pairwise(cuts)):
                parts.update(users)
    return parts


class _ViewMover(Builder):
    """A builder that moves views as it makes nodes.

    A node's *anchor* is the position of the product that it is a pointwise function of, perhaps through views. It is
    that of the latest product if there are several, and -1 if there is none.
    """

    def __init__(self) -> None:
        super().__init__()
        self.contiguous_inputs: set[Node] = set()
        self._anchors: dict[Node, int] = {}
        self._moved_slices: dict[Node, Node] = {}
        self._known: dict[Any, dict[Node, Node]] = {}  # The results so far of each recursion.

    def _anchor(self, node: Node) -> int:
        return self._anchors.get(node, -1)

    def _anchored(self, node: Node, anchor: int) -> Node:
        if anchor >= 0:
            self._anchors.setdefault(node, anchor)
        return node

    def product(self, a: Node, b: Node, dtype: torch.dtype, *offsets: Node, options: ProductOptions = ORDINARY) -> Node:
        self.require(a.dtype == b.dtype, "operands are {} and {}; both must have one dtype", a.dtype, b.dtype)
        product = super().product(a, b, dtype, *offsets, options=options)
        return self._anchored(product, product.position)

    def straight_through(self, rounded: Node, original: Node, *kept: Node) -> Node:
        return rounded

    def ignoring(self, value: Node, unread: Node) -> Node:
        return value

    # Pointwise operations and reductions go before views.

    def _pointwise(self, operation: str, arguments: list[Node], shape: Shape, dtype: torch.dtype, mark: Any) -> Node:
        arguments = [
            self.reshape(value, shape) if value in self._anchors and _same_size(value.shape, shape) else value
            for value in arguments
        ]
        if joined := self._joined_halves(arguments, shape):
            parts = [[part if value is joined else value for value in arguments] for part in joined.arguments]
            return self.assemble(
                [self.apply(operation, *half, dtype=dtype) for half in parts], joined.attribute, shape, dtype
            )
        anchor = max([self._anchor(value) for value in arguments if value.shape == shape], default=-1)
        if anchor >= 0:
            arguments = [self.without_slice(value) if self._anchor(value) == anchor else value for value in arguments]
            leader = max([value for value in arguments if value.shape == shape], key=self._anchor)
            if leader.operation in ("reshape", "permute"):
                seen = [self._seen_before(leader, value) for value in arguments]
                inner = self.apply(operation, *seen, dtype=dtype, attribute=mark)
                return self.rebuild(leader, [inner], leader.shape, leader.attribute)  # type: ignore[no-any-return]
            anchor = -1 if leader.operation in VIEWS else anchor
        return self._anchored(
            self.node(operation, arguments, shape, dtype, mark if mark == OWN_KERNEL else None), anchor
        )

    def _joined_halves(self, arguments: list[Node], shape: Shape) -> Node | None:
        """Returns the argument that an epilogue writes in two parts, if the others are alike for both of them."""
        wide = [value for value in arguments if value.shape[-1:] not in ((), (1,))]
        if len(wide) != 1 or wide[0].operation != "assemble" or wide[0].shape != shape or len(wide[0].arguments) != 2:
            return None
        are_columns = wide[0].attribute[0].dimension == len(shape) - 1
        return wide[0] if are_columns and all(part in self._anchors for part in wide[0].arguments) else None

    def _seen_before(self, view: Node, argument: Node) -> Node:
        """Makes an argument that broadcasts to a view's shape broadcast to what that is a view of."""
        before = view.arguments[0].shape

        def step(value: Node) -> Recursion:
            if view.operation == "reshape" and value in self._anchors and value.shape == view.shape:
                return self.reshape(value, before)
            if value.operation == "number":
                return self.number(value.attribute, (), value.dtype)
            if not value.shape:
                return value
            if value.is_pointwise and value not in self._anchors:
                return self.apply(value.operation, *(yield from each(value.arguments)), dtype=value.dtype)
            padded = self.reshape(value, (1,) * (view.ndim - value.ndim) + value.shape)
            if view.operation == "permute":
                return self.unpermute(padded, view.attribute)
            if view.shape[-1:] == before[-1:] and all(size == 1 for size in value.shape[:-1]):
                return self.reshape(value, value.shape[-1:])
            return self.reshape(self.expand(padded, view.shape), before)

        return recurse(step, argument, self._known.setdefault((view.attribute, view.shape, before), {}))

    def reduce(self, operation: str, value: Node, dimensions: Sequence[int], dtype: torch.dtype) -> Node:
        is_view = value.operation in ("reshape", "permute") and value in self._anchors
        if not is_view or (inner := _dimensions_before(value, dimensions)) is None:
            return super().reduce(operation, value, dimensions, dtype)
        reduced = self.reduce(operation, value.arguments[0], inner, dtype)
        shape = tuple(1 if index in dimensions else size for index, size in enumerate(value.shape))
        return self.rebuild(value, [reduced], shape, value.attribute)  # type: ignore[no-any-return]

    def sum_to(self, value: Node, shape: Shape, dtype: torch.dtype) -> Node:
        padded = (1,) * (value.ndim - len(shape)) + shape
        dimensions = [index for index, size in enumerate(padded) if size == 1 != value.shape[index]]
        return self.reshape(
            self.reduce("sum", value, dimensions, dtype) if dimensions else self.cast(value, dtype), shape
        )

    def store(self, value: Node, out: Node) -> Node:
        if value.operation == "permute" and value.arguments[0].operation == "rotary":
            return super().store(value.arguments[0], self.unpermute(out, value.attribute))
        if value.operation == "reshape":
            (before,) = value.arguments
            if out in self.contiguous_inputs or _without_ones(before.shape) == _without_ones(out.shape):
                return super().store(before, self.reshape(out, before.shape))  # Always a view.
        return super().store(value, out)

    def put(self, value: Node, out: Node, positions: Node, dimension: int) -> Node:
        """Heads are put as [sequences, tokens, heads, size], whichever way the cache is viewed."""
        if value.ndim != 4 or dimension != 2:
            return super().put(value, out, positions, dimension)
        return super().put(self.permute(value, (0, 2, 1, 3)), self.permute(out, (0, 2, 1, 3)), positions, 1)

    # Views keep their argument's anchor.

    def reshape(self, value: Node, shape: Shape) -> Node:
        return self._anchored(super().reshape(value, shape), self._anchor(value))

    def permute(self, value: Node, order: Sequence[int]) -> Node:
        return self._anchored(super().permute(value, order), self._anchor(value))

    def expand(self, value: Node, shape: Shape) -> Node:
        return self.reshape(value, shape) if _same_size(value.shape, shape) else super().expand(value, shape)

    def contiguous(self, value: Node, copy: int | None = None) -> Node:
        return super().contiguous(value, copy) if value.operation in VIEWS or copy is not None else value

    def slice(self, value: Node, cut: Cut) -> Node:
        view = self._anchored(super().slice(value, cut), self._anchor(value))
        return (view is not value and value.is_quantized and self._rows_of_codes(value, cut)) or view

    def assemble(self, parts: Sequence[Node], cuts: Sequence[Cut], shape: Shape, dtype: torch.dtype) -> Node:
        """Makes only nodes that kernels can write in place: of one part, or of parts that cover the whole."""
        if len(parts) == 2 and cuts[1].start < cuts[0].start:
            parts, cuts = parts[::-1], cuts[::-1]
        if len(parts) > 1 and not _cover(cuts, shape[cuts[0].dimension]):
            alone = [self.assemble([part], [cut], shape, dtype) for part, cut in zip(parts, cuts, strict=True)]
            return functools.reduce(functools.partial(self.apply, "add"), alone)
        if len(parts) == 1 and parts[0].shape == shape:
            return parts[0]
        if parts and all(part.operation == "permute" and part.attribute == parts[0].attribute for part in parts):
            order = parts[0].attribute
            cuts = [cut._replace(dimension=order[cut.dimension]) for cut in cuts]
            before = tuple(shape[order.index(index)] for index in range(len(shape)))
            return self.permute(self.assemble([part.arguments[0] for part in parts], cuts, before, dtype), order)
        return super().assemble(parts, cuts, shape, dtype)

    # Slices of columns go before products.

    def without_slice(self, value: Node) -> Node:
        if value.operation == "reshape":
            return self.reshape(self.without_slice(value.arguments[0]), value.shape)
        if value.operation == "slice" and value.attribute.dimension == value.ndim - 1 and value.shape[-1] > 0:
            moved = self._sliced(value.arguments[0], value.attribute, self._anchor(value))
            return self._moved_slices.setdefault(value, moved)
        return value

    def _sliced(self, whole: Node, cut: Cut, anchor: int) -> Node:
        """Cuts a value's last dimension, as early in the graph as that can be done."""

        def step(value: Node) -> Recursion:
            if not value.shape or value.shape[-1] == 1:
                return value
            view = self.slice(value, cut._replace(dimension=value.ndim - 1))
            if value.operation == "product" and self._anchor(value) == anchor:
                (a, b, *offsets), key = value.arguments, value.attribute.list_key
                columns = self.slice(b, cut._replace(dimension=b.ndim - 1))
                options = value.attribute._replace(list_key=key and (*key, cut.start == 0))
                return self._anchored(Builder.product(self, a, columns, value.dtype, *offsets, options=options), anchor)
            if value.operation == "spread":
                return self.spread((yield value.arguments[0]), value.arguments[1], value.shape[0])
            if value.operation == "number":
                return self.number(value.attribute, view.shape, value.dtype)
            if value.is_pointwise and self._anchor(value) in (anchor, -1):
                return self.apply(value.operation, *(yield from each(value.arguments)), dtype=value.dtype)
            if value.regroups_rows and self._anchor(value) == anchor:
                return self.reshape((yield value.arguments[0]), view.shape)
            return view

        return recurse(step, whole, self._known.setdefault((cut, anchor), {}))

    def from_moved_slices(self, outputs: list[Node]) -> list[Node]:
        """Where a gate has computed the parts of a product, they serve for outputs that are its slices or the whole."""
        anchors = {self._anchor(node.arguments[0] if node.operation == "contiguous" else node) for node in outputs}
        moved = {view: part for view, part in self._moved_slices.items() if self._anchor(view) in anchors}
        live = set(ancestors(outputs)) if moved else set()
        moved = {view: part for view, part in moved.items() if live & {*ancestors([part])} - {*ancestors([view])}}
        return [self._from_moved(output, moved) for output in outputs] if moved else outputs

    def _from_moved(self, output: Node, moved: dict[Node, Node]) -> Node:
        if output.operation == "contiguous" and output.arguments[0] in moved:
            return self.contiguous(moved[output.arguments[0]], output.attribute)
        whole = self._anchor(output), output.shape
        cuts = [view.attribute for view in moved if (self._anchor(view), view.arguments[0].shape) == whole]
        for pair in ((first, second) for first in cuts for second in cuts) if output.operation not in VIEWS else ():
            if pair[0].completes(pair[1], output.shape[-1]):
                parts = [self._sliced(output, cut, whole[0]) for cut in pair]
                return self.assemble(parts, pair, output.shape, output.dtype)
        return moved.get(output, output)

    # Quantised tensors stay quantised.

    def quantize(self, value: Node, encoding: Encoding, *fixed_scale: Node) -> list[Node]:
        if encoding.row.is_for_weights or fixed_scale:
            return super().quantize(value, encoding, *fixed_scale)
        base = value.arguments[0] if value.operation in ("reshape", "permute") and value in self._anchors else value
        # An epilogue can quantise columns too.
        if value.is_transpose and (base is not value or has_local_scales(encoding)):
            return super().quantize(value.arguments[0], encoding._replace(transposed=True))
        if base is value or base.ndim < 2 or not value.regroups_rows or encoding.row.block[0] > 1:
            return super().quantize(value, encoding)
        return [self.reshape(part, (*value.shape[:-1], part.shape[-1])) for part in self.quantize(base, encoding)]

    def routed(self, operation: str, values: Node, tokens: Node, rows: Node) -> Node:
        if operation != "gather" or not values.is_quantized or values.attribute.transposed:
            return super().routed(operation, values, tokens, rows)
        (codes, scales, *further), (side, length) = values.arguments, values.attribute.block
        if side != WHOLE:
            scales, side = self.routed(operation, self._for_each_row(scales, side), tokens, rows), 1
        if further and not values.attribute.row.is_shared_along(0):
            further = [self.routed(operation, part, tokens, rows) for part in further]
        parts = [self.routed(operation, codes, tokens, rows), scales, *further]
        return self.dequantize(parts, values.attribute._replace(block=(side, length)), values.dtype)

    def _rows_of_codes(self, value: Node, cut: Cut) -> Node | None:
        """Makes a slice that leaves every row whole into slices of the codes and scales."""
        (codes, scales, *further), decoding, rank = value.arguments, value.attribute, value.ndim
        if cut.dimension < rank - 2:
            return self.dequantize([self.slice(part, cut) for part in value.arguments], decoding, value.dtype)
        if cut.dimension != rank - 2 + decoding.transposed:
            return None
        cut, (side, length) = cut._replace(dimension=rank - 2), decoding.block
        ends_with_a_block = cut.stop % side == 0 or cut.stop == codes.shape[-2]
        if side == WHOLE:
            pass
        elif side % cut.step == 0 and cut.start % side < cut.step and ends_with_a_block:  # Of every step-th row.
            scales = self.slice(scales, Cut(rank - 2, cut.start // side, (cut.stop + side - 1) // side))
            side //= cut.step
        else:
            scales, side = self.slice(self._for_each_row(scales, side), cut), 1
        further = further if decoding.row.is_shared_along(0) else [self.slice(part, cut) for part in further]
        parts = [self.slice(codes, cut), scales, *further]
        return self.dequantize(parts, decoding._replace(block=(side, length)), value.dtype)

    def _for_each_row(self, scales: Node, side: int) -> Node:
        """Repeats the scales of blocks for each of their rows. A partial last block leaves some rows to spare."""
        *batch, blocks, width = scales.shape
        repeated = self.expand(self.reshape(scales, (*batch, blocks, 1, width)), (*batch, blocks, side, width))
        return self.reshape(repeated, (*batch, blocks * side, width))


def _same_size(shape: Shape, other: Shape) -> bool:
    return bool(math.prod(shape) == math.prod(other) != 0)


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _dimensions_before(view: Node, dimensions: Sequence[int]) -> list[int] | None:
    """Returns the dimensions of the same reduction on what `view` is a view of, where there is one."""
    rank, before = view.ndim, view.arguments[0].shape
    if view.operation == "permute":
        return [view.attribute[index] for index in dimensions]
    if len(dimensions) == rank:
        return list(range(len(before)))
    if view.shape[-1:] == before[-1:] and sorted(dimensions) == list(range(rank - 1)) and len(before) > 1:
        return list(range(len(before) - 1))
    return [len(before) - 1] if view.shape[-1:] == before[-1:] and list(dimensions) == [rank - 1] else None


def _cover(cuts: Sequence[Cut], size: int) -> bool:
    """Whether the cuts follow each other from end to end, or are the even and the odd places."""
    ends = [0, *(cut.stop for cut in cuts)]
    in_turn = [Cut(cuts[0].dimension, start, stop) for start, stop in itertools.pairwise(ends)]
    return (list(cuts) == in_turn and ends[-1] == size) or (len(cuts) == 2 and cuts[0].completes(cuts[1], size))

"""The gradients of a Program, as another Program.

The backward program is fused like any other, so an activation's derivative lands in the epilogue of the
product that feeds it. The forward pass saves the arguments of nonlinear operations, and the rest is recomputed.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gemmsmith.ir.pointwise import OPERATIONS
from gemmsmith.ops.fusion.rewrites import Builder
from gemmsmith.ops.fusion.values import ROW_WEIGHTS, Cut, Program, Shape, Value, ancestors, broadcast_dimensions, viewed

_LINEAR = ("add", "sub", "neg", "copy", "detach", "to_bfloat16", "to_float16", "to_float32")


class Backward(NamedTuple):
    """The program takes `recalled`, values of the forward program, and then the gradients that are present."""

    program: Program
    recalled: tuple[Value, ...]
    reached: tuple[int, ...]  # The forward source that each output is the gradient of.


def with_saved_values(program: Program, needs: Sequence[bool]) -> tuple[Program, tuple[Value, ...]]:
    """The program with further outputs for its backward pass, and all that the backward pass may recall."""
    while True:
        recalled = derive(program, needs, [True] * len(program.outputs)).recalled
        extra = [value for value in recalled if value not in program.sources + program.outputs]
        if not extra:
            return program, recalled
        program = program._replace(outputs=(*program.outputs, *extra))  # A second derivative passes through these too.


def differentiable(program: Program, needs: Sequence[bool]) -> set[Value]:
    values = {source for source, needed in zip(program.sources, needs, strict=True) if needed}
    for value in ancestors(program.outputs):
        passes = value.kind not in OPERATIONS or OPERATIONS[value.kind].derivative
        if passes and value.dtype.is_floating_point and values.intersection(value.arguments):
            values.add(value)
    return values


def derive(program: Program, needs: Sequence[bool], present: Sequence[bool]) -> Backward:
    """`needs` says which sources want a gradient, and `present` which outputs have one."""
    deriver = _Deriver(program, differentiable(program, needs))
    builder = deriver.builder
    given = [(index, output) for index, output in enumerate(program.outputs) if present[index]]
    grads = [builder.value("source", (), output.shape, output.dtype, index) for index, output in given]
    for (_, output), grad in zip(given, grads, strict=True):
        deriver.contributions[output].append(grad)
    totals = {}
    for value in reversed(ancestors([*program.outputs, *(whole for whole, _ in deriver.wholes.values())])):
        if value in deriver.wanted and (total := deriver.total(value)):
            totals[value] = total
            deriver.pass_back(value, total)
    reached = [index for index, source in enumerate(program.sources) if source in totals]
    outputs = [builder.cast(totals[program.sources[index]], program.sources[index].dtype) for index in reached]
    recalled = [value for value in ancestors(outputs) if isinstance(value.detail, Value)]
    return Backward(
        Program((*recalled, *grads), tuple(outputs)), tuple(value.detail for value in recalled), tuple(reached)
    )


class _Deriver:
    def __init__(self, program: Program, wanted: set[Value]) -> None:
        live = ancestors(program.outputs)
        self.builder, self.wholes = Builder(), _wholes_of_pairs(live)
        self.wanted = wanted | {whole for part, (whole, _) in self.wholes.items() if part in wanted}
        self.contributions: dict[Value, list[Value]] = defaultdict(list)
        self._slices: dict[Value, dict[str, tuple[Cut, Value]]] = defaultdict(dict)
        # What a weighted product multiplies is cheaper to compute again than to keep.
        weighted = {value.arguments[0] for value in live if value.detail is ROW_WEIGHTS}
        products = [value for value in live if value.kind == "product" and value not in weighted]
        operands = {viewed(operand) for product in products for operand in product.arguments}
        self._stored = {value for value in (*operands, *program.outputs) if value.anchor >= 0}
        self._ragged = [value for value in live if value.kind == "product" and value.row_offsets]

    def saved(self, value: Value) -> Value:
        kind = "number" if value.kind == "number" else "source"
        return self.builder.value(kind, (), value.shape, value.dtype, value)

    def recall(self, value: Value) -> Value:
        """A forward value, in the backward graph."""
        builder = self.builder
        if value.kind == "constant":
            return builder.constant(value.detail, value.shape, value.dtype)
        if value.is_pointwise and value.kind != "number" and not (value in self._stored or _is_linear(value)):
            return builder.apply(value.kind, *map(self.recall, value.arguments), dtype=value.dtype)
        if value.kind in ("reshape", "expand"):
            return getattr(builder, value.kind)(self.recall(value.arguments[0]), value.shape)  # type: ignore[no-any-return]
        if value.kind in ("permute", "slice"):
            return getattr(builder, value.kind)(self.recall(value.arguments[0]), value.detail)  # type: ignore[no-any-return]
        if value.kind in ("spread", "gather"):
            return builder.value(value.kind, [*map(self.recall, value.arguments)], value.shape, value.dtype)
        if value.kind == "dequantized" and len(value.arguments) == 3:
            return self.recall(value.arguments[2])
        if value.kind == "dequantized":
            return builder.dequantized([*map(self.recall, value.arguments)], value.detail, value.dtype)
        return self.saved(value)

    def total(self, value: Value) -> Value | None:
        parts, builder = self.contributions[value], self.builder
        slices = sorted(self._slices[value].values(), key=lambda pair: pair[0].start)
        paired = slices and _are_pair([cut for cut, _ in slices], value)
        for group in [slices] if paired else [[pair] for pair in slices]:
            grads = [builder.cast(grad, value.dtype) for _, grad in group]
            parts.append(builder.assemble(grads, [cut for cut, _ in group], value.shape))
        return functools.reduce(operator.add, parts) if parts else None

    def pass_back(self, value: Value, grad: Value) -> None:
        if value.kind == "slice" or value in self.wholes:
            whole, cut = self.wholes.get(value) or (value.arguments[0], value.detail)
            self._slices[whole][repr(cut)] = cut, grad
            return
        if value.detail is ROW_WEIGHTS:
            self._pass_through_weighted(*value.arguments, grad=grad)
            return
        for index, argument in enumerate(value.arguments):
            if argument in self.wanted and (part := self._gradient(value, index, grad)):
                self.contributions[argument].append(self._summed_to(part, argument))

    def _pass_through_weighted(self, product: Value, weights: Value, *, grad: Value) -> None:
        """As if the weights scaled the left operand, so that no gradient needs the product itself."""
        a, b, _ = product.arguments
        grad, left, column = self.builder.cast(grad, a.dtype), self.recall(a), self.recall(weights)
        unweighted = self._operand_gradient(product, 0, grad, self.recall(b))
        self.contributions[a].append(unweighted * column)
        self.contributions[weights].append(self._summed_to(unweighted * left, weights))
        self.contributions[b].append(
            self._operand_gradient(product, 1, grad, self.builder.cast(left * column, a.dtype))
        )

    def _gradient(self, value: Value, index: int, grad: Value) -> Value | None:
        """For one argument, before broadcasting is undone."""
        builder, argument = self.builder, value.arguments[index]
        if value.kind == "product":
            other = self.recall(value.arguments[1 - index])
            return self._operand_gradient(value, index, builder.cast(grad, argument.dtype), other)
        if value.kind == "spread":
            return self._group_sums(grad, value)
        if value.kind in ("gather", "combine"):
            inverse = "combine" if value.kind == "gather" else "gather"
            return builder.routed(inverse, grad, *map(self.recall, value.arguments[1:]))
        if value.kind == "reduce":
            return self._reduced_gradient(value, grad)
        if value.kind == "reshape":
            return builder.reshape(grad, argument.shape)
        if value.kind == "permute":
            return builder.unpermute(grad, value.detail)
        if value.kind == "assemble":
            return builder.slice(grad, value.detail[index])
        if value.kind in ("expand", "contiguous", "dequantized"):
            return grad
        derivative = OPERATIONS[value.kind].derivative
        assert derivative
        part: Value | None = derivative(builder.apply, grad, self.recall(value), *map(self.recall, value.arguments))[
            index
        ]
        return part

    def _operand_gradient(self, product: Value, index: int, grad: Value, other: Value) -> Value:
        builder, operand, offsets = self.builder, product.arguments[index], product.arguments[2:]
        transpose = builder.transpose

        def times(a: Value, b: Value) -> Value:
            of_list = product.detail and (product.detail, index)
            return builder.product(a, b, operand.dtype, *map(self.recall, offsets), of_list=of_list)

        if offsets and product.row_offsets is None:  # Both operands are ragged, and must come first.
            return transpose(times(other, transpose(grad))) if index == 0 else times(transpose(other), grad)
        if index == 0:
            return times(grad, transpose(other))
        if len(operand.shape) == 2:  # The batch is more of K.
            other, grad = (
                builder.reshape(side, (math.prod(side.shape[:-1]), side.shape[-1])) for side in (other, grad)
            )
        if _is_transposed(operand):  # A gradient in its weight's layout needs no copy.
            return transpose(times(transpose(grad), other))
        return times(transpose(other), grad)

    def _group_sums(self, grad: Value, spread: Value) -> Value:
        """By a product with ones, in the dtype of the results that have this bias."""
        builder, offsets = self.builder, self.recall(spread.arguments[1])
        dtypes = [product.dtype for product in self._ragged if product.row_offsets is spread.arguments[1]]
        grad = builder.cast(grad, functools.reduce(torch.promote_types, dtypes or [grad.dtype]))
        ones = builder.value("ones", (), (1, grad.shape[0]), grad.dtype)
        return builder.reshape(builder.product(ones, grad, _wide(grad), offsets), (offsets.shape[0], grad.shape[1]))

    def _reduced_gradient(self, reduced: Value, grad: Value) -> Value:
        builder, (base,), (operation, dimensions) = self.builder, reduced.arguments, reduced.detail
        if operation == "amax":
            # Rounding keeps order, so the stored maximum is the maximum of the stored values. Ties share.
            stored = (
                builder.apply("abs", self.saved(base.arguments[0]))
                if base.kind == "abs" and base.arguments[0].anchor >= 0
                else self.saved(base)
            )
            wins = builder.apply("eq", stored, builder.reduce("amax", stored, dimensions, stored.dtype))
            return wins * (grad / builder.reduce("sum", wins, dimensions, _wide(base)))
        spread = builder.expand(grad, base.shape)
        return spread / math.prod(base.shape[index] for index in dimensions) if operation == "mean" else spread

    def _summed_to(self, grad: Value, argument: Value) -> Value:
        shape: Shape = argument.shape
        if dimensions := list(broadcast_dimensions(shape, grad.shape)):
            grad = self.builder.reduce("sum", grad, dimensions, argument.dtype)
        return self.builder.reshape(grad, shape)


def _wholes_of_pairs(live: list[Value]) -> dict[Value, tuple[Value, Cut]]:
    """Where a gate has cut a product in two, the gradients join again, for one product in place of two."""
    cuts = {part: part.builder.wholes[part] for part in live if part in part.builder.wholes}
    parts: dict[Value, list[Cut]] = defaultdict(list)
    for whole, cut in cuts.values():
        parts[whole].append(cut)
    return {part: (whole, cut) for part, (whole, cut) in cuts.items() if _are_pair(parts[whole], whole)}


def _are_pair(cuts: list[Cut], whole: Value) -> bool:
    first, *others = sorted(cuts, key=lambda cut: cut.start)
    return len(others) == 1 and first.completes(others[0], whole.shape[first.dimension])


def _wide(value: Value) -> torch.dtype:
    return torch.promote_types(value.dtype, torch.float32)


def _is_transposed(value: Value) -> bool:
    return value.kind == "permute" or (value.kind == "slice" and _is_transposed(value.arguments[0]))


def _is_linear(value: Value) -> bool:
    """Whether this is a pre-activation: products, scaled and shifted."""
    anchored = [argument for argument in value.arguments if argument.anchor >= 0]
    scales = (
        value.kind == "mul"
        and len(anchored) == 1
        and all(a.kind in ("number", "constant") for a in value.arguments if a.anchor < 0)
    )
    linear = value.kind in _LINEAR or scales
    return value.kind == "product" or (
        value.anchor >= 0 and linear and all(_is_linear(a) or not a.is_pointwise for a in anchored)
    )

"""The gradients of a program, as another program. This is the one place that differentiates.

The backward program is fused like any other, so an activation's derivative lands in the epilogue of the product that
feeds it. The forward pass saves the arguments of nonlinear operations, and the rest is computed again. Forward mode
needs no rules of its own: the backward program is linear in the gradients, so its own gradients are the tangents.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from gemmsmith.ir.builder import ALPHA, ROW_WEIGHTS, Builder
from gemmsmith.ir.pointwise import OPERATIONS
from gemmsmith.ir.program import VIEWS, Cut, Node, ProductOptions, Program, ancestors, viewed
from gemmsmith.ir.recursion import each, recurse
from gemmsmith.ir.sizes import element_count

_LINEAR = ("add", "sub", "neg", "copy", "detach", "to_bfloat16", "to_float16", "to_float32", "ignoring")
_CHEAP = (*VIEWS, "number", "ones", "conjugate", "spread", "gather", "dequantize")  # Never worth saving.
_OFFSETS_PART, _ROWS_PART = 0, 2  # Of a "route". The second is the row of each choice.


class Wanted(NamedTuple):
    """For each input of a program, whether it wants a gradient, and whether its matrices are column-major."""

    needs: tuple[bool, ...]
    column_major: tuple[bool, ...]
    keeps_codes: bool = False  # Whether a quantised copy may be saved in place of a value, which ends its derivatives.


class Derivative(NamedTuple):
    """`program` takes the tensors that `recalled` names, and then the gradients or tangents that are present."""

    program: Program
    recalled: tuple[int, ...]  # Among the forward program's inputs and then its outputs.
    reached: tuple[int, ...]  # For each of its outputs: whose gradient, or whose tangent, that is.


def with_saved_values(program: Program, wanted: Wanted) -> tuple[Program, tuple[int, ...]]:
    """Adds the outputs that the backward pass needs. Also returns all that it may recall, as in `Derivative`."""
    while True:  # A second derivative passes through the added outputs too.
        deriver = _Deriver(program, wanted)
        recalled, kept = deriver.derive([True] * len(program.outputs))[1], _places(program)
        if not (extra := [node for node in recalled if node not in kept]):
            return program, tuple(kept[node] for node in recalled)
        program = replace(program, outputs=(*program.outputs, *extra))


def gradients(forward: Program, wanted: Wanted, present: Sequence[bool], saves: bool = True) -> Derivative:
    """Derives the backward program.

    `forward` comes from `with_saved_values`, and `present` says which of its outputs have a gradient.
    """
    program, recalled, reached = _Deriver(forward, wanted, saves).derive(present)
    places = _places(forward)
    return Derivative(program, tuple(places[node] for node in recalled), reached)


def tangents(forward: Program, wanted: Wanted) -> Derivative:
    """Derives the program of forward mode, which takes the tangent of every input that `wanted` needs."""
    backward = gradients(forward, wanted, [True] * len(forward.outputs))
    count, inputs = len(backward.recalled), backward.program.inputs
    # An input that no gradient reaches changes nothing, but still has its place among the tangents.
    grads = dict(zip(backward.reached, backward.program.outputs, strict=True))
    unreached = Builder()
    outputs = [
        grads.get(index) or unreached.number(0, node.shape, node.dtype)
        for index, node in enumerate(forward.inputs)
        if wanted.needs[index]
    ]
    linear = Wanted((False,) * count + (True,) * (len(inputs) - count), (False,) * len(inputs))
    program, recalled, reached = gradients(
        replace(backward.program, outputs=tuple(outputs)), linear, [True] * len(outputs), saves=False
    )
    return Derivative(program, tuple(backward.recalled[at] for at in recalled), tuple(at - count for at in reached))


def differentiable(program: Program, needs: Sequence[bool]) -> set[Node]:
    """Returns the nodes that depend differentiably on the inputs that need a gradient."""
    nodes = {node for node, needed in zip(program.inputs, needs, strict=True) if needed}
    for node in program.nodes:
        passes = node.operation not in OPERATIONS or OPERATIONS[node.operation].derivative
        if passes and (node.dtype.is_floating_point or node.dtype.is_complex) and not nodes.isdisjoint(node.arguments):
            nodes.add(node)
    return nodes


def _places(program: Program) -> dict[Node, int]:
    return {node: index for index, node in reversed(list(enumerate(program.inputs + program.outputs)))}


@dataclass(frozen=True, slots=True)
class _Term:
    """A node with arithmetic operators, for the formulas of the pointwise table."""

    builder: Builder
    node: Node

    def apply(self, operation: str, *arguments: Any) -> "_Term":
        nodes = [argument.node if isinstance(argument, _Term) else argument for argument in arguments]
        return _Term(self.builder, self.builder.apply(operation, *nodes))

    def __add__(self, other: Any) -> "_Term":
        return self.apply("add", self, other)

    def __radd__(self, other: float) -> "_Term":
        return self.apply("add", other, self)

    def __sub__(self, other: Any) -> "_Term":
        return self.apply("sub", self, other)

    def __rsub__(self, other: float) -> "_Term":
        return self.apply("sub", other, self)

    def __mul__(self, other: Any) -> "_Term":
        return self.apply("mul", self, other)

    def __truediv__(self, other: Any) -> "_Term":
        return self.apply("div", self, other)

    def __neg__(self) -> "_Term":
        return self.apply("neg", self)


class _Deriver:
    """Builds one backward program. Without `saves`, that computes every forward value again from the inputs."""

    def __init__(self, forward: Program, wanted: Wanted, saves: bool = True) -> None:
        self.builder, self.forward, self._saves, self._keeps_codes = Builder(), forward, saves, wanted.keeps_codes
        self._wanted = differentiable(forward, wanted.needs)
        self._column_major = {node for node, flag in zip(forward.inputs, wanted.column_major, strict=True) if flag}
        self._contributions: dict[Node, list[Node]] = defaultdict(list)
        self._slices: dict[Node, list[tuple[Node, Cut]]] = defaultdict(list)
        self._saved: dict[Node, Node] = {}
        self._recalled: dict[Node, Any] = {}
        self._after_product, self._linear = _preactivations(forward.nodes)
        self._routes = _routes(forward.nodes)
        # What a weighted product multiplies is cheaper to compute again than to keep.
        weighted = {node.arguments[0] for node in forward.nodes if node.is_pointwise and node.attribute == ROW_WEIGHTS}
        products = [node for node in forward.nodes if node.operation == "product" and node not in weighted]
        operands = {viewed(operand) for product in products for operand in product.arguments}
        self._shown_by = {_unless_reshaped(node): node for node in reversed(forward.outputs) if saves}
        self._in_memory = self._after_product & (operands | self._shown_by.keys())

    def derive(self, present: Sequence[bool]) -> tuple[Program, list[Node], tuple[int, ...]]:
        """Returns the backward program, the forward nodes that it recalls, and the inputs that it reaches."""
        builder, forward, grads, totals = self.builder, self.forward, [], {}
        for index, output in enumerate(forward.outputs):
            if present[index]:
                grads.append(builder.input(f"gradient {index}", output.shape, output.dtype))
                self._contributions[output].append(grads[-1])
        for node in reversed(forward.nodes):
            if node in self._wanted and (total := self._total(node)):
                totals[node] = total
                self._pass_back(node, total)
        reached = tuple(index for index, node in enumerate(forward.inputs) if node in totals)
        outputs = [builder.cast(totals[forward.inputs[index]], forward.inputs[index].dtype) for index in reached]
        live = set(ancestors(outputs))
        saved = {node: recalled for node, recalled in self._saved.items() if recalled in live}
        options = {"name": f"{forward.name}_backward", "batch_invariant": forward.batch_invariant}
        program = builder.program(outputs, [*saved.values(), *grads], **options)
        return replace(program, checks=()), list(saved), reached  # The forward pass has checked the sizes.

    def saved(self, node: Node) -> Node:
        """Returns a forward value as an input of the backward program, where `recall` may compute it again."""
        if not self._saves and node.operation != "input":
            return self.recall(node)
        if node.operation != "input" and (output := self._shown_by.get(node, node)) is not node:
            return self.builder.reshape(self.saved(output), node.shape)
        if node not in self._saved:
            name = node.attribute if node.operation == "input" else f"saved {node.operation}"
            self._saved[node] = self.builder.input(name, node.shape, node.dtype)
        return self._saved[node]

    def recall(self, node: Node) -> Node:
        """Returns a forward value, in the backward program."""
        return recurse(self._recall, node, self._recalled)  # type: ignore[no-any-return]

    def _recall(self, node: Node) -> Generator[Node, Any, Any]:
        if node.operation == "straight_through":
            return (yield node.arguments[-1 if self._keeps_codes else 1])
        if node.operation in ("ignoring", "contiguous"):
            return (yield node.arguments[0])
        if node.operation == "input" or (self._saves and self._is_kept(node)):
            return self.saved(node)
        return self.builder.rebuild(node, (yield from each(node.arguments)), node.shape, node.attribute)

    def _is_kept(self, node: Node) -> bool:
        if node.operation == "slice":  # A gate stores its halves apart.
            whole = node.arguments[0]
            return whole in self._linear and whole not in self._in_memory and node.attribute.dimension == node.ndim - 1
        if node.operation in OPERATIONS:
            return node in self._in_memory or node in self._linear
        return node.operation not in _CHEAP

    def _total(self, node: Node) -> Node | None:
        builder, parts = self.builder, self._contributions[node]
        if slices := self._slices[node]:
            grads = [builder.cast(grad, node.dtype) for grad, _ in slices]
            parts.append(builder.assemble(grads, [cut for _, cut in slices], node.shape, node.dtype))
        return functools.reduce(functools.partial(builder.apply, "add"), parts) if parts else None

    def _pass_back(self, node: Node, grad: Node) -> None:
        if node.operation == "slice":
            self._slices[node.arguments[0]].append((grad, node.attribute))
        elif (node.operation, node.attribute) == ("mul", ROW_WEIGHTS):
            is_bias = node.arguments[0].operation == "spread"
            (self._pass_to_weighted_bias if is_bias else self._pass_through_weighted)(*node.arguments, grad=grad)
        elif (node.operation, node.attribute) == ("mul", ALPHA):
            product, alpha = node.arguments
            for index, operand in enumerate(product.arguments[:2]):
                if operand in self._wanted:
                    self._contributions[operand].append(self.operand_gradient(product, index, grad, alpha=alpha))
        else:
            rule = _pointwise if node.operation in OPERATIONS else _RULES.get(node.operation)
            for index, argument in enumerate(node.arguments):
                if rule and argument in self._wanted and (part := rule(self, node, index, grad)):
                    self._contributions[argument].append(part)

    def _pass_through_weighted(self, product: Node, weights: Node, *, grad: Node) -> None:
        """Acts as if the weights scaled the left operand, so that no gradient needs the product itself."""
        builder, (a, b, _) = self.builder, product.arguments
        grad, left, column = builder.cast(grad, a.dtype), self.recall(a), self.recall(weights)
        unweighted = self.operand_gradient(product, 0, grad)
        self._contributions[a].append(builder.apply("mul", unweighted, column))
        self._contributions[weights].append(self.summed_to(builder.apply("mul", unweighted, left), weights))
        weighted = builder.cast(builder.apply("mul", left, column), a.dtype)
        self._contributions[b].append(self.operand_gradient(product, 1, grad, other=weighted))

    def _pass_to_weighted_bias(self, spread: Node, weights: Node, *, grad: Node) -> None:
        """Makes both gradients by products, whose loads can gather the rows of `grad`."""
        builder, (bias, offsets) = self.builder, map(self.recall, spread.arguments)
        grad, row = builder.cast(grad, bias.dtype), builder.transpose(builder.cast(self.recall(weights), bias.dtype))
        columns = builder.transpose(builder.reshape(bias, (bias.shape[0], 1, bias.shape[1])))
        self._contributions[weights].append(builder.product(grad, columns, _wide(weights), offsets))
        sums = builder.product(row, grad, _wide(bias), offsets)
        self._contributions[spread.arguments[0]].append(builder.reshape(sums, bias.shape))

    def operand_gradient(
        self, product: Node, index: int, grad: Node, other: Node | None = None, alpha: Node | None = None
    ) -> Node:
        """Returns the gradient of a product's operand `index`. `other` stands in for the other operand."""
        builder, operand, offsets = self.builder, product.arguments[index], product.arguments[2:]
        (list_key, recipe, group_multiple), transpose = product.attribute, builder.transpose
        grad = builder.cast(grad, operand.dtype)
        other = builder.conjugate(other or self.recall(product.arguments[1 - index]))

        if index and offsets and group_multiple == 1:  # A block along K would give two groups one scale.
            recipe = None

        def in_fp8(rows: Node, format: str) -> Node:
            return rows if rows.is_quantized else builder.rounded(rows, format, grad.dtype)

        def times(a: Node, b: Node) -> Node:
            if recipe:
                a, b = in_fp8(a, "fp8_group"), transpose(in_fp8(transpose(b), "fp8_group" if index else "fp8_block"))
            options = ProductOptions(list_key and (*list_key, index), group_multiple=group_multiple)
            result = builder.product(a, b, operand.dtype, *map(self.recall, offsets), options=options)
            if alpha:
                result = builder.apply("mul", result, self.recall(alpha), dtype=operand.dtype, attribute=ALPHA)
            batch = result.shape[:-2] if offsets else operand.shape[:-2]
            return builder.sum_to(result, (*batch, *result.shape[-2:]), operand.dtype)

        if offsets and product.row_offsets is None:  # Both operands are ragged, and must come first.
            return transpose(times(other, transpose(grad))) if index == 0 else times(transpose(other), grad)
        if index == 0:
            return times(grad, transpose(other))
        if operand.ndim == 2:  # The batch is more of K.
            other, grad = (builder.reshape(x, (element_count(x.shape[:-1]), x.shape[-1])) for x in (other, grad))
        if self._is_column_major(operand):  # A gradient in its weight's layout is accumulated without a copy.
            return transpose(times(transpose(grad), other))
        return times(transpose(other), grad)

    def _is_column_major(self, operand: Node) -> bool:
        turned = False
        while operand.operation in ("permute", "slice", "straight_through"):
            turned ^= operand.is_transpose
            operand = operand.arguments[operand.operation == "straight_through"]
        return turned ^ (operand in self._column_major)

    def summed_to(self, grad: Node, argument: Node) -> Node:
        return self.builder.sum_to(grad, argument.shape, torch.promote_types(grad.dtype, argument.dtype))

    def route_part(self, route: Node, part: int) -> Node:
        (found,) = (node for node in self.forward.nodes if node.arguments == (route,) and node.attribute == part)
        return self.recall(found)

    def of_routed_rows(self, grad: Node, node: Node, argument: Node) -> Node:
        """Zeroes a gradient in the rows past the last expert's, where a gate may be NaN.

        Only a tensor that the gate closes over needs that, since its gradient sums over all rows.
        """
        if (route := self._routes.get(node)) is None or argument in self._routes or grad.shape[:1] != route.shape[:1]:
            return grad
        builder, offsets = self.builder, self.route_part(route, _OFFSETS_PART)
        is_routed = builder.spread(builder.number(1, (1, 1), torch.float32), offsets, grad.shape[0])
        return builder.apply("where", is_routed, grad, 0, dtype=grad.dtype)

    def group_sums(self, spread: Node, grad: Node) -> Node:
        """Sums each group's rows by a product with ones, in the dtype of the results that have this bias."""
        builder, (values, offsets) = self.builder, spread.arguments
        products = [node for node in self.forward.nodes if node.operation == "product" and node.row_offsets is offsets]
        grad = builder.cast(grad, functools.reduce(torch.promote_types, [node.dtype for node in products or [grad]]))
        sums = builder.product(builder.ones(grad.shape[0], grad.dtype), grad, _wide(grad), self.recall(offsets))
        return self.summed_to(builder.reshape(sums, (offsets.shape[0], grad.shape[1])), values)

    def reduced_gradient(self, reduced: Node, grad: Node) -> Node:
        builder, (base,), (operation, dimensions) = self.builder, reduced.arguments, reduced.attribute
        if operation == "logsumexp":
            softmax = builder.apply("exp", builder.apply("sub", self.recall(base), self.recall(reduced)))
            return builder.apply("mul", softmax, grad)
        if operation != "amax":
            spread, count = builder.expand(grad, base.shape), element_count(base.shape[at] for at in dimensions)
            return builder.apply("div", spread, count) if operation == "mean" else spread
        # Rounding keeps order, so the stored maximum is the maximum of the stored values. Ties share.
        signed = base.operation == "abs" and base.arguments[0] in self._after_product
        stored = builder.apply("abs", self.saved(base.arguments[0])) if signed else self.saved(base)
        wins = builder.apply("eq", stored, builder.reduce("amax", stored, dimensions, stored.dtype))
        share = builder.apply("div", grad, builder.reduce("sum", wins, dimensions, _wide(base)))
        return builder.apply("mul", wins, share)


def _pointwise(deriver: _Deriver, node: Node, index: int, grad: Node) -> Node | None:
    derivative, term = OPERATIONS[node.operation].derivative, functools.partial(_Term, deriver.builder)
    assert derivative
    recalled = [term(deriver.recall(value)) for value in (node, *node.arguments)]
    part, argument = derivative(term(grad).apply, term(grad), *recalled)[index], node.arguments[index]
    return part and deriver.summed_to(deriver.of_routed_rows(part.node, node, argument), argument)


def _routed(inverse: str) -> Callable[..., Node]:
    return lambda d, node, _, grad: d.builder.routed(inverse, grad, *map(d.recall, node.arguments[1:]))


def _reordered(inverse: str) -> Callable[..., Node]:
    return lambda d, node, _, grad: d.builder.reorder(
        inverse, grad, d.recall(node.arguments[1]), node.arguments[0].shape
    )


def _unsorted(deriver: _Deriver, route: Node, index: int, grad: Node) -> Node:
    rows = deriver.route_part(route, _ROWS_PART)
    return deriver.builder.reorder("unsort", grad, rows, rows.shape)


def _ignored(deriver: _Deriver, node: Node, index: int, grad: Node) -> Node:
    unread = node.arguments[1]
    return deriver.builder.assemble([], [], unread.shape, unread.dtype) if index else grad


# For every operation but the pointwise ones and "slice": (deriver, node, index, grad) -> that argument's gradient.
_RULES: dict[str, Callable[[_Deriver, Node, int, Node], Node | None]] = {
    "product": lambda d, node, index, grad: d.operand_gradient(node, index, grad),
    "reduce": lambda d, node, _, grad: d.reduced_gradient(node, grad),
    "sum_to": lambda d, node, _, grad: d.builder.expand(grad, node.arguments[0].shape),
    "expand": lambda d, node, _, grad: d.summed_to(grad, node.arguments[0]),
    "reshape": lambda d, node, _, grad: d.builder.reshape(grad, node.arguments[0].shape),
    "permute": lambda d, node, _, grad: d.builder.unpermute(grad, node.attribute),
    "assemble": lambda d, node, index, grad: d.builder.slice(grad, node.attribute[index]),
    "conjugate": lambda d, node, _, grad: d.builder.conjugate(grad),
    "spread": lambda d, node, _, grad: d.group_sums(node, grad),
    "gather": _routed("combine"),
    "combine": _routed("gather"),
    "sort": _reordered("unsort"),
    "unsort": _reordered("sort"),
    "route": _unsorted,
    "ignoring": _ignored,
    **dict.fromkeys(("contiguous", "straight_through", "part"), lambda d, node, _, grad: grad),
}


def _wide(node: Node) -> torch.dtype:
    return torch.promote_types(node.dtype, torch.float32)


def _unless_reshaped(node: Node) -> Node:
    while node.operation in ("reshape", "contiguous"):
        node = node.arguments[0]
    return node


def _routes(nodes: Sequence[Node]) -> dict[Node, Node]:
    """Returns the "route" of each node that lies between one and its "combine"."""
    routes: dict[Node, Node] = {}
    for node in nodes:
        if node.operation == "route":
            routes[node] = node
        elif node.operation != "combine" and (found := [routes[read] for read in node.arguments if read in routes]):
            routes[node] = found[0]
    return routes


def _preactivations(nodes: Sequence[Node]) -> tuple[set[Node], set[Node]]:
    """Returns the nodes that are pointwise on a product, and those of them that only scale and shift it."""
    after, linear = set[Node](), set[Node]()
    for node in nodes:
        followed = [argument for argument in node.arguments if argument in after]
        if node.operation == "product":
            after.add(node)
            linear.add(node)
        elif followed and (node.is_pointwise or node.operation in (*VIEWS, "ignoring")):
            after.add(node)
            scales = node.operation == "mul" and any(argument.operation == "number" for argument in node.arguments)
            if (scales or node.operation in _LINEAR + VIEWS) and linear.issuperset(followed):
                linear.add(node)
    return after, linear

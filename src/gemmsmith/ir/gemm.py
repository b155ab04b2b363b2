"""`Gemm`, the node that a back end sees: products of named tensors, and an epilogue.

It is frozen, hashable and free of pointers. `ROLES` gives the one order of its tensors. A launch takes them in that
order, and `Gemm.in_launch_order` puts them in it by name.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import torch

from gemmsmith.formats.table import Format
from gemmsmith.ir.epilogue import Graph
from gemmsmith.ir.exchange import Exchange
from gemmsmith.ir.kernels import Rotary
from gemmsmith.ir.layout import Layout, dtype_name

# Operands come in the order in which the products first use them, and scales in the order of what they scale.
# After these tensors, a ragged product takes OFFSETS, and then INDEX if it gathers. A rotary one takes Rotary.INPUTS,
# and one with an exchange takes that one's `names`.
ROLES = ("operand", "input", "output", "operand scales", "output scales")
OFFSETS, INDEX = "offsets", "index"
MOST_SEGMENTS = 4

_OTHER_SIDE = {"a": "b", "b": "a", "": ""}

Item = TypeVar("Item")


def scales_name(name: str) -> str:
    return f"{name}.scales"


class GemmTensor(NamedTuple):
    """One tensor of a Gemm.

    An operand's scales are oriented as it is. Those that do not vary along K are inputs of the epilogue instead.
    A quantised output's lines run along its blocks, and its scales have a row for each block of lines.
    """

    name: str
    role: str
    layout: Layout
    side: str = ""  # For an operand and its scales: "a" on the left of its products, or "b" on the right.
    format: Format | None = None  # For codes and their scales.
    block: tuple[int, int] = (1, 1)  # For scales: the rows and columns that share one.
    rounded_to: torch.dtype | None = None  # For a quantised output: what its values are rounded to first.

    @property
    def transposed(self) -> "GemmTensor":
        name, role, layout, side, format, block, rounded_to = self
        if role == "output scales":
            return self
        return GemmTensor(name, role, layout.transposed, _OTHER_SIDE[side], format, (block[1], block[0]), rounded_to)


class Product(NamedTuple):
    """`accumulators[accumulator] += a @ b`. The epilogue's n-th "product" leaf is the n-th accumulator."""

    a: str
    b: str
    accumulator: int = 0


class Ragged(NamedTuple):
    """Offsets in device memory cut one dimension into a range for each index of the batch.

    Where that is M or N, what lies past the last offset has a product of zero.
    """

    axis: str  # "m", "n" or "k".
    offsets_dtype: torch.dtype
    offsets_stride: int
    # If not None, an int32 index picks one operand's line for each place on the axis, from this many aligned ones.
    gathered_from: int | None = None
    gathered_side: str = ""
    multiple: int = 1  # Of every offset.

    @property
    def transposed(self) -> "Ragged":
        axis = {"m": "n", "n": "m", "k": "k"}[self.axis]
        return self._replace(axis=axis, gathered_side=_OTHER_SIDE[self.gathered_side])


def likely_groups(groups: int, size: Any) -> Any:
    """Estimates how many groups are not empty when `size` rows fall on them at random."""
    return groups * (1 - (1 - 1 / groups) ** size)


def _derived() -> Any:
    return field(init=False, compare=False, repr=False)


@dataclass(frozen=True)
class Gemm:
    """`outputs = epilogue(accumulators, inputs)`, for each index of `batch`. Inputs are broadcast to [M, N]."""

    batch: tuple[int, ...]  # At least one dimension.
    tensors: tuple[GemmTensor, ...]  # Given in any order but for that of the inputs and of the outputs.
    products: tuple[Product, ...]
    epilogue: Graph
    ragged: Ragged | None = None
    members: tuple["Gemm", ...] = ()  # Those of a list. The other fields are then the largest member's.
    dequantized: str = ""  # The sides whose quantised operands a kernel turns into values as it loads them.
    joined_along: str = ""  # "m" or "n" if the members are no list, but segments of that axis that share an operand.
    rotary: Rotary | None = None  # What the last output passes through on its way. Its scalar follows the epilogue's.
    precision: str | None = None  # How fp32 operands are multiplied, once a back end has planned that.
    exchange: Exchange | None = None  # Then each index of the batch is one of its pieces.

    named: dict[str, GemmTensor] = _derived()  # noqa: RUF009
    operands: tuple[GemmTensor, ...] = _derived()
    inputs: tuple[GemmTensor, ...] = _derived()
    outputs: tuple[GemmTensor, ...] = _derived()
    a: Layout = _derived()  # noqa: RUF009  # These two and `k` are the first product's.
    b: Layout = _derived()  # noqa: RUF009
    m: int = _derived()
    n: int = _derived()
    k: int = _derived()

    def __post_init__(self) -> None:
        named = {tensor.name: tensor for tensor in self.tensors}
        operands = tuple({name: named[name] for product in self.products for name in product[:2]}.values())
        roles: dict[str, list[GemmTensor]] = {role: [] for role in ROLES}
        for tensor in (*operands, *[tensor for tensor in self.tensors if tensor.role in ("input", "output")]):
            roles[tensor.role].append(tensor)
            if tensor.format and (scales := named.get(scales_name(tensor.name))):
                roles[scales.role].append(scales)
        tensors, inputs, outputs = tuple(chain(*roles.values())), tuple(roles["input"]), tuple(roles["output"])
        assert len(tensors) == len(self.tensors), "each tensor needs a name of its own, and a use"
        a, b = operands[0].layout, operands[1].layout
        vars(self).update(
            tensors=tensors, named=named, operands=operands, inputs=inputs, outputs=outputs,
            a=a, b=b, m=a.rows, n=b.columns, k=a.columns,
        )  # fmt: skip

    @staticmethod
    def listing(members: Sequence["Gemm"]) -> "Gemm":
        """Joins Gemms that have one `list_kind` into one launch."""
        largest = max(members, key=lambda member: (member.flops, member.m * member.n))
        return replace(largest, batch=(len(members),), members=tuple(members))

    @staticmethod
    def side_by_side(members: Sequence["Gemm"]) -> "Gemm":
        """Joins Gemms that have one `list_kind` and one `a` into one launch."""
        return replace(members[0], members=tuple(members), joined_along="n")

    @property
    def is_sum(self) -> bool:
        """Whether it has several products and one accumulator."""
        return len(self.products) > 1 and not any(product.accumulator for product in self.products)

    @property
    def _summed(self) -> list[Product]:
        """The products of a sum but for its adapters, which come last."""
        quantized = [product for product in self.products if any(self.named[name].format for name in product[:2])]
        return quantized or list(self.products)

    @property
    def segment_axis(self) -> str:
        """The axis that is cut into segments with tensors of their own, or ""."""
        return self.joined_along or "k" * (self.is_sum and len(self._summed) > 1)

    @property
    def segments(self) -> tuple["Gemm", ...]:
        """The Gemm of each segment alone. Those along K have one epilogue, which runs once on their sum."""
        if not self.is_sum:
            return self.members if self.joined_along else (self,)
        return tuple(map(self._with_only, self._summed))

    @property
    def adapters(self) -> tuple["Gemm", ...]:
        """The Gemm of each plain product that is added to quantised ones, as LoRA's is."""
        return tuple(map(self._with_only, self.products[len(self._summed) :])) if self.is_sum else ()

    def _with_only(self, product: Product) -> "Gemm":
        tensors = [tensor for tensor in self.tensors if not tensor.side or tensor.name.partition(".")[0] in product]
        return replace(self, tensors=tuple(tensors), products=(product,))

    @property
    def partial_input(self) -> GemmTensor | None:
        """The one input, if any, whose sums the epilogue finishes."""
        return next((tensor for tensor in self.inputs if tensor.layout.partial), None)

    @property
    def has_row_sums(self) -> bool:
        """Whether its epilogue finishes sums, or leaves some for another to finish."""
        partials = (tensor.layout.partial for tensor in self.inputs + self.outputs)
        return any(partial and partial.operation == "row_sum" for partial in partials)

    @property
    def is_joined(self) -> bool:
        """Whether it does the work of several launches in a way that only some back ends can."""
        return bool(self.joined_along or self.is_sum or self.rotary or self.has_row_sums)

    @property
    def scalar_count(self) -> int:
        """The count of one member's scalars. Members side by side each have their own, one after another."""
        return self.epilogue.count("scalar") + bool(self.rotary)

    @property
    def list_kind(self) -> tuple[Any, ...]:
        """What the members of one list must have in common."""
        tensors = (
            (role, side, layout.dtype, layout.partial, block, rounded_to)
            + ((layout.row_major,) if rounded_to or (role == "operand" and self.is_quantized) else ())
            for _, role, layout, side, _, block, rounded_to in self.tensors
        )
        return self.epilogue, self.wiring, *tensors

    @property
    def names(self) -> tuple[str, ...]:
        """The names of all that a launch takes, in its order."""
        indices = () if not self.ragged else (OFFSETS,) if self.ragged.gathered_from is None else (OFFSETS, INDEX)
        buffers = self.exchange.names if self.exchange else ()
        return *[tensor.name for tensor in self.tensors], *indices, *Rotary.INPUTS * bool(self.rotary), *buffers

    def in_launch_order(self, *named: Mapping[str, Item]) -> list[Item]:
        """Lists the values of one mapping by name, or of one for each member of a list, as a launch takes them.

        A list takes the first tensor of every member, then the second of every member, and so on.
        """
        if not self.members:
            return [named[0][name] for name in self.names]
        members = zip(self.members, named, strict=True)
        rows = [[values[name] for name in member.names] for member, values in members]
        return [value for column in zip(*rows, strict=True) for value in column]

    def gathered_dimension(self, tensor: GemmTensor) -> str | None:
        """Says whether the index picks the "rows" or the "columns" of this tensor, if either."""
        if not self.ragged or (tensor.role, tensor.side) != ("operand", self.ragged.gathered_side):
            return None
        return "rows" if self.ragged.axis == {"a": "m", "b": "k"}[tensor.side] else "columns"

    def layout_in_memory(self, tensor: GemmTensor) -> Layout:
        """Returns a tensor's layout, or that of the matrix from which it is gathered."""
        dimension, count = self.gathered_dimension(tensor), (self.ragged and self.ragged.gathered_from) or 0
        if dimension is None:
            return tensor.layout
        return tensor.layout._replace(rows=count) if dimension == "rows" else tensor.layout._replace(columns=count)

    def scales_of(self, tensor: GemmTensor) -> GemmTensor | None:
        return self.named.get(scales_name(tensor.name)) if tensor.format else None

    def scales_on(self, side: str) -> GemmTensor | None:
        """Returns the scales of the first product's "a" or "b"."""
        return self.scales_of(self.operands[side == "b"])

    @property
    def wiring(self) -> tuple[tuple[int, int, int], ...]:
        """The products, with each operand's place among `operands` for its name."""
        names = [operand.name for operand in self.operands]
        return tuple([(names.index(a), names.index(b), accumulator) for a, b, accumulator in self.products])

    @property
    def dual_side(self) -> str | None:
        """The side that has two operands, if this is a dual GEMM.

        That is two products with an accumulator each, which share one operand and whose other two lie alike.
        """
        if len(self.products) != 2 or self.wiring not in (((0, 1, 0), (2, 1, 1)), ((0, 1, 0), (0, 2, 1))):
            return None
        second = self.operands[2]
        pair = self.operands[second.side == "b"], second
        scales = {part and (part.layout._replace(alignment=0), part.block) for part in map(self.scales_of, pair)}
        return second.side if pair[0].layout == second.layout and len(scales) == 1 else None

    @property
    def grouping(self) -> str | None:
        """None, "list", or the ragged axis."""
        return "list" if self.members and not self.joined_along else self.ragged.axis if self.ragged else None

    @property
    def token_axis(self) -> str:
        """The size that follows a model's token count, "m", "n" or "k", as far as the operands show it.

        A weight's gradient sums over tokens: its K is the outer axis of both operands, or FP8 operands were turned
        for it and both have a scale for each row. A weight on the left shows only if it alone is quantised.
        """
        if self.ragged:
            return self.ragged.axis
        a, b = self.operands[:2]
        if not (a.format or b.format):
            return "k" if b.layout.row_major and not a.layout.row_major and self.m > 1 and self.k else "m"
        if not b.format:
            return "n"
        scales = self.scales_on("b")
        return "k" if a.format and scales and scales.format.is_fp8 and scales.block[1] == 1 else "m"  # type: ignore[union-attr]

    @property
    def batches(self) -> int:
        return math.prod(self.batch)

    @property
    def oriented_layouts(self) -> list[Layout]:
        """The tensors' layouts as kernels read them, with K along the columns of every operand and its scales."""
        return [tensor.layout.transposed if tensor.side == "b" else tensor.layout for tensor in self.tensors]

    @property
    def quantized_outputs(self) -> list[GemmTensor]:
        return [output for output in self.outputs if output.format]

    coded = quantized_outputs  # Code that was written for version 0.1.0 uses this name.

    @property
    def output_blocks(self) -> list[tuple[int, int]]:
        """For each quantised output, the rows and columns of the result that share a scale."""
        return [output.format.block_of(output.layout.row_major) for output in self.outputs if output.format]

    @property
    def is_quantized(self) -> bool:
        return any(operand.format for operand in self.operands)

    @property
    def plain_dtype(self) -> torch.dtype:
        """The dtype of an operand that is not quantised, or bf16 if all are."""
        return next((operand.layout.dtype for operand in self.operands if not operand.format), torch.bfloat16)

    def dequantizing(self, sides: str) -> "Gemm":
        """Returns the Gemm with the operands of these sides dequantised as they are loaded."""
        return replace(self, dequantized=sides, members=tuple(member.dequantizing(sides) for member in self.members))

    def in_precision(self, precision: str | None) -> "Gemm":
        if precision == self.precision:
            return self
        members = tuple(member.in_precision(precision) for member in self.members)
        return replace(self, precision=precision, members=members)

    def with_operands(self, operands: Iterable[GemmTensor]) -> "Gemm":
        """Replaces the operands that have these names. One that no longer has a format loses its scales."""
        named = dict(self.named)
        for operand in operands:
            named[operand.name] = operand
            if not operand.format:
                named.pop(scales_name(operand.name), None)
        return replace(self, tensors=tuple(named.values()))

    def with_dequantized(self, sides: str) -> "Gemm":
        """Returns the Gemm of plain copies of these sides' operands, whose lines run the same way."""
        return self.with_operands(
            operand._replace(layout=operand.layout._replace(dtype=self.plain_dtype).padded(self.batch), format=None)
            for operand in self.operands
            if operand.side in sides
        )

    @property
    def is_empty(self) -> bool:
        return self.batches * self.m * self.n == 0

    @property
    def flops(self) -> int:
        if self.members:
            return sum(member.flops for member in self.members)
        depth = sum(self.named[product.a].layout.columns for product in self.products)
        return 2 * (1 if self.ragged else self.batches) * self.m * self.n * depth

    @property
    def bytes(self) -> int:
        return sum(self.tensor_bytes)

    @property
    def tensor_bytes(self) -> tuple[int, ...]:
        """The bytes that each tensor is likely to move. Those of empty groups are never read."""
        if self.members:
            return tuple(map(sum, zip(*(member.tensor_bytes for member in self.members), strict=True)))
        batch = self.batch
        if self.ragged and self.ragged.axis != "k":
            batch = (round(likely_groups(self.batches, getattr(self, self.ragged.axis))),)
        return tuple([tensor.layout.bytes(batch) for tensor in self.tensors])

    @property
    def transposed(self) -> "Gemm":
        """The Gemm of `b.T @ a.T`, into the same memory. Tensors keep their names, and so may change places."""
        return Gemm(
            self.batch,
            tuple([tensor.transposed for tensor in self.tensors]),
            tuple([Product(b, a, accumulator) for a, b, accumulator in self.products]),
            self.epilogue,
            self.ragged and self.ragged.transposed,
            tuple([member.transposed for member in self.members]),
            "".join([_OTHER_SIDE[side] for side in self.dequantized]),
            {"m": "n", "n": "m"}.get(self.joined_along, ""),
            self.rotary,
            self.precision,
            self.exchange,
        )

    def __str__(self) -> str:
        batch = f"{self.batches} batches of " if self.batches != 1 else ""
        if self.grouping:
            cut = f"along {self.ragged.axis.upper()} of" if self.ragged else "of up to"
            batch = f"{self.batches} groups {cut} "
        if self.exchange:
            batch = f"a {self.exchange.kind} of {self.batches} pieces of "
        layout = "".join("T" if operand.row_major else "N" for operand in (self.a, self.b))
        operands = " by ".join(dict.fromkeys(dtype_name(operand.dtype) for operand in (self.a, self.b)))
        operands += f" ({self.precision})" * bool(self.precision)
        results = ", ".join(out.format.name if out.format else dtype_name(out.layout.dtype) for out in self.outputs)
        count, sizes = len(self.products), {axis: str(getattr(self, axis)) for axis in "mnk"}
        if axis := self.joined_along or "k" * self.is_sum:
            sizes[axis] = f"({'+'.join(str(getattr(part, axis)) for part in self.segments + self.adapters)})"
        products = f"{'two' if count == 2 else count} products of " * (count > 1 and axis != "k")
        return f"{products}{batch}{'x'.join(sizes.values())} {layout}, {operands} -> {results}"

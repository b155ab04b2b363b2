"""Finds RoPE by its dataflow, with any norm of each head before it.

Every spelling is linear in the heads. So this follows each column of the result back through slices, joins, signs and
products with tables, and then asks whether the terms that it found are those of a rotation.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from gemmsmith.ir.builder import Builder
from gemmsmith.ir.kernels import HEAD_MULTIPLE, LARGEST_HEAD, HeadForm, HeadNorm, Rotation
from gemmsmith.ir.layout import FLOAT_DTYPES
from gemmsmith.ir.program import Cut, Node
from gemmsmith.ir.sizes import Shape, Symbolic
from gemmsmith.passes.layouts import CASTS
from gemmsmith.passes.norms import Normed, in_dtype, normed, without_casts

_LAST_STEPS = ("add", "sub", "assemble", "reshape", "copy", "to_bfloat16", "to_float16")
_MOST_STEPS = 64  # Of one search. A rotation takes about a dozen.

Columns = Any  # For each column of the result, an index into a node's flattened last dimensions, or -1 for none.
Latest = Callable[[Node], int]  # The position of the last product that a node depends on, or -1.


class Rotated(NamedTuple):
    source: Node  # [..., heads, size], before any norm.
    order: tuple[int, ...]  # The permutation that gives the source the result's shape.
    form: HeadForm
    tables: list[Node]  # Cos and sin. They broadcast to the result, but for their last dimension.
    norm: Normed | None

    @property
    def leaves(self) -> list[Node]:
        return [self.source, *self.tables, *filter(None, [self.norm and self.norm.gain])]


class _Term(NamedTuple):
    source: Node
    columns: Columns
    sign: int = 1
    table: Node | None = None
    table_columns: Columns = None


class _Unlike(Exception):
    """The value is no rotation."""


def rotated(value: Node, latest: Latest) -> Rotated | None:
    """Says how a value is a rotation of what a product has made, if it is one that a `Rotary` kernel computes."""
    if (
        value.operation not in _LAST_STEPS
        or not 2 <= value.ndim <= 4
        or value.dtype not in FLOAT_DTYPES
        or latest(value) < 0
    ):
        return None
    if type(size := value.shape[-1]) is Symbolic or not 0 < size <= LARGEST_HEAD or size % HEAD_MULTIPLE:
        return None
    try:
        terms = list(_Search(value.shape[:-1], latest).terms(_Term(value, np.arange(int(size)))))
        rotation, tables = _rotation_of(terms, int(size))
        source, *others = {without_casts(term.source) for term in terms}
        if others or source.shape != value.shape:
            return None
        return _with_source(terms[0].source, value.dtype, rotation, tables)
    except _Unlike:
        return None


class _Search:
    def __init__(self, lead: Shape, latest: Latest) -> None:
        self._lead, self._latest, self._steps = lead, latest, 0

    def _places(self, shape: Shape) -> Columns:
        """Numbers the elements of the dimensions after the lead."""
        last = shape[len(self._lead) :]
        if Symbolic in map(type, last) or math.prod(last) > 2 * LARGEST_HEAD:
            raise _Unlike
        return np.arange(int(math.prod(last))).reshape([int(size) for size in last])

    def _within(self, shape: Shape, cut: Cut) -> Columns:
        if Symbolic in map(type, cut):
            raise _Unlike
        return self._places(shape)[(*[slice(None)] * (cut.dimension - len(self._lead)), slice(*map(int, cut[1:])))]

    def terms(self, term: _Term) -> Iterator[_Term]:
        """Yields the terms that add up to this one, each as far back as it can be followed."""
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise _Unlike
        earlier = self._earlier(term, without_casts(term.source))
        for part in earlier or ():
            if (part.columns >= 0).any():
                yield from self.terms(part)
        if earlier is None:
            yield term

    def _earlier(self, term: _Term, node: Node) -> list[_Term] | None:
        operation, arguments, rank = node.operation, node.arguments, len(self._lead)
        if operation == "reshape" and arguments[0].shape[:rank] == self._lead and arguments[0].ndim > rank:
            return [term._replace(source=arguments[0])]
        if operation == "slice" and node.attribute.dimension >= rank:
            places = self._within(arguments[0].shape, node.attribute).ravel()
            return [term._replace(source=arguments[0], columns=_through(places, term.columns))]
        if operation == "assemble" and all(cut.dimension >= rank for cut in node.attribute):
            parts = zip(arguments, node.attribute, strict=True)
            return [term._replace(source=part, columns=self._in_part(node, cut, term.columns)) for part, cut in parts]
        if operation == "neg":
            return [term._replace(source=arguments[0], sign=-term.sign)]
        if term.table is not None or not any(argument.shape == node.shape for argument in arguments):
            return None
        if operation in ("add", "sub") and arguments[0].shape == arguments[1].shape:
            sign = term.sign * (1 if operation == "add" else -1)
            return [term._replace(source=arguments[0]), term._replace(source=arguments[1], sign=sign)]
        return self._with_table(term, node) if operation == "mul" and not normed(node) else None

    def _in_part(self, whole: Node, cut: Cut, columns: Columns) -> Columns:
        covered, places = self._within(whole.shape, cut).ravel(), np.full(self._places(whole.shape).size, -1)
        places[covered] = np.arange(len(covered))
        return _through(places, columns)

    def _with_table(self, term: _Term, node: Node) -> list[_Term] | None:
        table, heads = sorted(node.arguments, key=self._latest)
        if self._latest(table) == self._latest(heads) or heads.shape != node.shape or not table.ndim:
            return None
        if node.ndim > len(self._lead) + 1:  # The pairs have a dimension of their own.
            raise _Unlike
        sign, columns = term.sign, term.columns if table.shape[-1] != 1 else np.minimum(term.columns, 0)
        while True:
            if table.operation == "neg":
                sign = -sign
            elif table.operation == "slice" and table.attribute.dimension == table.ndim - 1:
                if Symbolic in map(type, table.attribute):
                    raise _Unlike
                columns = np.where(columns < 0, -1, int(table.attribute.start) + int(table.attribute.step) * columns)
            elif not _is_widening(table):
                return [_Term(heads, term.columns, sign, table, columns)]
            (table,) = table.arguments


def _through(places: Columns, columns: Columns) -> Columns:
    return np.where(columns >= 0, places[columns], -1)


def _rotation_of(terms: list[_Term], size: int) -> tuple[Rotation, list[Node]]:
    """Returns the rotation that these terms make, with its cos and sin."""
    by_column: list[dict[int, tuple[int, Node | None, int]]] = [{} for _ in range(size)]  # By the source's column.
    for term in terms:
        for column in np.flatnonzero(term.columns >= 0).tolist():
            if (taken := int(term.columns[column])) in by_column[column]:
                raise _Unlike
            by_column[column][taken] = (
                term.sign,
                term.table,
                -1 if term.table is None else int(term.table_columns[column]),
            )
    width = sum(len(found) == 2 for found in by_column)
    if not width or width % HEAD_MULTIPLE or by_column[width:] != [{at: (1, None, -1)} for at in range(width, size)]:
        raise _Unlike
    interleaved, half = 1 in by_column[0], width // 2
    partners = [column ^ 1 if interleaved else (column + half) % width for column in range(width)]
    if any(by_column[column].keys() != {column, partner} for column, partner in enumerate(partners)):
        raise _Unlike
    (_, cos, _), (first_sign, sin, _) = by_column[0][0], by_column[0][partners[0]]
    signs = first_sign, by_column[partners[0]][0][0]
    half_tables = by_column[partners[0]][0][2] == 0
    for column, partner in enumerate(partners):
        place = (column // 2 if interleaved else column % half) if half_tables else column
        if by_column[column] != {column: (1, cos, place), partner: (signs[column > partner], sin, place)}:
            raise _Unlike
    if cos is None or sin is None or cos.dtype != sin.dtype or cos.dtype not in FLOAT_DTYPES:
        raise _Unlike
    return Rotation(width, interleaved, signs, half_tables, cos.dtype), [cos, sin]


def _with_source(source: Node, dtype: torch.dtype, rotation: Rotation, tables: list[Node]) -> Rotated:
    """Looks behind permutations of the heads, and behind a norm of each."""
    order, norm = tuple(range(source.ndim)), None
    while True:
        bare = without_casts(source)
        if bare.operation == "permute" and bare.attribute[-1] == bare.ndim - 1:
            source, order = bare.arguments[0], tuple(bare.attribute[index] for index in order)
        elif norm is None and (norm := normed(bare)) and in_dtype(norm.source, dtype):
            source = norm.source
        else:
            break
    norm = norm if norm and in_dtype(norm.source, dtype) else None
    gain = _before_widening(norm.gain) if norm and norm.gain else None
    if (stored := in_dtype(source, dtype)) is None or (gain and gain.dtype not in FLOAT_DTYPES):
        raise _Unlike
    form = HeadForm(int(source.shape[-1]), HeadNorm(gain.dtype if gain else None) if norm else None, rotation)
    return Rotated(stored, order, form, tables, norm and norm._replace(gain=gain))


def _is_widening(node: Node) -> bool:
    return node.operation in CASTS and node.dtype == torch.float32 and node.arguments[0].dtype in FLOAT_DTYPES


def _before_widening(node: Node) -> Node:
    return node.arguments[0] if _is_widening(node) else node


def sliced_for(heads: Node) -> Node | None:
    """Returns the value that these heads are a run of the columns of, as they are of a joined QKV product."""
    part = heads.before_reshape
    return part.arguments[0] if is_run_of_columns(part) else None


def is_run_of_columns(node: Node) -> bool:
    return bool(node.operation == "slice" and (node.attribute.dimension, node.attribute.step) == (node.ndim - 1, 1))


def as_rotary(builder: Builder, found: Rotated, copies: Mapping[Node, Node]) -> Node:
    """Returns the rotation as views of a "rotary" node, whose tensors are [sequences, tokens, heads, size]."""
    source, rotation, rank = copies[found.source], found.form.rotation, found.source.ndim
    assert rotation
    has_heads = source.operation == "reshape" and not source.regroups_rows

    def in_four(node: Node) -> Node:
        shape = node.shape if has_heads or rank == 4 else (*node.shape[:-1], 1, node.shape[-1])
        return builder.reshape(node, (*[1] * (4 - len(shape)), *shape))

    arguments = [in_four(source)]
    for table in found.tables:
        table = builder.slice(copies[table], Cut(table.ndim - 1, 0, rotation.width // (1 + rotation.half_tables)))
        padded = builder.reshape(table, (*[1] * (rank - table.ndim), *table.shape))
        arguments.append(in_four(builder.unpermute(padded, found.order)))
    if found.norm and found.norm.gain:
        arguments.append(builder.reshape(copies[found.norm.gain], source.shape[-1:]))
    attribute = found.form, found.norm.epsilon if found.norm else 0.0
    heads = builder.node("rotary", arguments, arguments[0].shape, source.dtype, attribute)
    return builder.permute(builder.reshape(heads, source.shape), found.order)

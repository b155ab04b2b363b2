"""Reads a program back from its text, and verifies it.

The text has Python's syntax, and is parsed but never executed. A program that passes `verify` is well formed
whatever its sizes; the demands on sizes are made again each time that it is bound to some.
"""

import ast
import re
import string
from typing import Any

import torch

from gemmsmith.ir.builder import Builder
from gemmsmith.ir.pointwise import OPERATIONS
from gemmsmith.ir.program import RECORDS, VERSION, Check, Node, Program
from gemmsmith.ir.sizes import ARITHMETIC, Symbolic, symbol

_INFIX = {
    type(tree.op if isinstance(tree, ast.BinOp) else tree.ops[0]): name  # type: ignore[attr-defined]
    for name, row in ARITHMETIC.items()
    if row.infix and (tree := ast.parse(f"a {row.infix} b", mode="eval").body)
}
_DAMAGE = (SyntaxError, ValueError, TypeError, LookupError, AttributeError)


def parse(text: str) -> Program:
    """Returns the program that `text` describes. Raises a ValueError if it is damaged or from a newer gemmsmith."""
    if (header := re.match(r"program\(version=(\d+)", text)) and int(header[1]) != VERSION:
        raise ValueError(f"this program has version {header[1]}, and this gemmsmith reads {VERSION}; upgrade it")
    try:
        program = _program(ast.parse(text).body)
        verify(program)
    except _DAMAGE as error:
        raise ValueError(f"this is not a program of gemmsmith's ({type(error).__name__}: {error})") from None
    return program


def verify(program: Program) -> None:
    """Builds every node again, and raises a ValueError unless it has the dtype and the rank that it claims."""
    builder, rebuilt = Builder(), dict[Node, Any]()
    builder.checks |= {check.condition: check for check in program.checks}
    for node in program.nodes:
        if node.operation in OPERATIONS and len(node.arguments) != _argument_count(node.operation):
            raise ValueError(f"{node.operation} takes {_argument_count(node.operation)} arguments")
        arguments = [rebuilt[argument] for argument in node.arguments]
        again = rebuilt[node] = builder.rebuild(node, arguments, node.shape, node.attribute)
        if isinstance(again, Node) and (again.dtype, again.ndim) != (node.dtype, node.ndim):
            raise ValueError(f"{node.operation} gives {again.dtype}{list(again.shape)}")
    if missing := set(builder.program([rebuilt[output] for output in program.outputs]).sizes) - set(program.sizes):
        raise ValueError(f"nothing gives the sizes {sorted(missing)}")


def _argument_count(operation: str) -> int:
    fields = [field for _, field, _, _ in string.Formatter().parse(OPERATIONS[operation].cuda) if field is not None]
    return fields.count("") or len(set(fields))


def _program(statements: list[Any]) -> Program:
    header, *body, last = statements
    fields = {field.arg: _value(field.value) for field in header.value.keywords}
    del fields["version"]
    nodes: dict[str, Node] = {}
    checks = []
    for statement in body:
        if isinstance(statement, ast.Assert):
            checks.append(Check(_value(statement.test)))
            continue
        call, kind = statement.value, statement.annotation
        shape = _value(kind.slice)
        nodes[statement.target.id] = Node(
            call.func.id,
            tuple(nodes[argument.id] for argument in call.args),
            shape if type(shape) is tuple else (shape,),
            _value(kind.value),
            _value(call.keywords[0].value) if call.keywords else None,
            len(nodes),
            call.func.id,
        )
    inputs = tuple(node for node in nodes.values() if node.operation == "input")
    return Program(inputs, tuple(nodes[output.id] for output in last.value.elts), tuple(checks), **fields)


def _value(tree: ast.expr) -> Any:
    match tree:
        case ast.Constant(value):
            return value
        case ast.Tuple(items):
            return tuple(map(_value, items))
        case ast.Name("inf" | "nan" as name):
            return float(name)
        case ast.Name(name) if re.fullmatch(r"[sn]\d+", name):
            return symbol(name)
        case ast.UnaryOp(ast.USub(), number):
            return -_value(number)
        case ast.Attribute(ast.Name("torch"), name) if isinstance(vars(torch).get(name), torch.dtype):
            return getattr(torch, name)
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return Symbolic(_INFIX[type(sign)], (_value(left), _value(right)))
        case ast.Call(ast.Name(name), arguments, []) if name in ARITHMETIC:
            return Symbolic(name, tuple(map(_value, arguments)))
        case ast.Call(ast.Name(name), [], fields) if name in RECORDS:
            return RECORDS[name](**{str(field.arg): _value(field.value) for field in fields})
    raise ValueError(f"{ast.unparse(tree)} is no value")

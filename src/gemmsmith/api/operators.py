"""The operators that programs exported with gemmsmith 0.1.0 name. Each runs what the public function now would."""

from typing import Any

from torch import Tensor

from gemmsmith.api.dense import OUT, other_terms, product
from gemmsmith.api.quantize import quantize
from gemmsmith.frontend.calls import call_with
from gemmsmith.frontend.operator import library
from gemmsmith.frontend.products import Terms
from gemmsmith.frontend.quantized import parts_of
from gemmsmith.frontend.recording import Recording
from gemmsmith.ir.program import Node
from gemmsmith.planning.schedule import from_text

_TERMS = "Tensor a, Tensor b, Tensor? bias, Tensor? c, Tensor? offsets, Scalar alpha, Scalar beta"
_LISTS = "Tensor[] a, Tensor[] b, Tensor[] bias, Tensor[] c, Scalar alpha, Scalar beta"
_OPTIONS = (
    "bool linear, str? activation, ScalarType? out_dtype, str schedule, bool batch_invariant, bool keep_preactivation"
)


def _matmul(
    recording: Recording, a: Any, b: Any, bias: Any, offsets: Any, is_linear: bool, activation: Any, out_dtype: Any,
    schedule: str, alpha: Any, beta: Any, c: Any, out: Any,
) -> Node:  # fmt: skip
    recording.use_schedule(from_text(schedule))
    return product(recording, Terms(a, b, bias, c, offsets, alpha, beta, is_linear), activation, out_dtype, out)


def _product(out: Any, a: Any, b: Any, bias: Any, c: Any, offsets: Any, alpha: Any, beta: Any, *options: Any) -> Any:
    *fields, batch_invariant, _ = options
    terms = other_terms(a, alpha, None if c is None else beta, c, out)
    return call_with(batch_invariant, _matmul, (a, b, bias, offsets, *fields, *terms))


def _dense(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The second result was the pre-activation, which only the operator's own gradient read."""
    result = _product(None, *arguments)
    return result, result.new_zeros(result.shape if arguments[-1] else 0)


def _dense_into(out: Tensor, c_is_out: bool, a: Tensor, b: Tensor, bias: Any, c: Any, *rest: Any) -> None:
    _product(out, a, b, bias, OUT if c_is_out else c, *rest)


def _members(a: Any, b: Any, bias: Any, c: Any) -> Any:
    return zip(a, b, bias or [None] * len(a), c or [None] * len(a), [None] * len(a), strict=True)


def _listed(*arguments: Any) -> list[Tensor]:
    results, kept = zip(*(_dense(*member, *arguments[4:]) for member in _members(*arguments[:4])), strict=True)
    return [*results, *kept * arguments[-1]]


def _listed_into(outs: list[Tensor], c_is_out: bool, *arguments: Any) -> None:
    for out, member in zip(outs, _members(*arguments[:4]), strict=True):
        _dense_into(out, c_is_out, *member, *arguments[4:])


for _name, _schema, _function in (
    ("matmul", f"({_TERMS}, {_OPTIONS}) -> (Tensor, Tensor)", _dense),
    ("matmul_into", f"(Tensor(a!) out, bool c_is_out, {_TERMS}, {_OPTIONS}) -> ()", _dense_into),
    ("list_matmul", f"({_LISTS}, {_OPTIONS}) -> Tensor[]", _listed),
    ("list_matmul_into", f"(Tensor(a!)[] out, bool c_is_out, {_LISTS}, {_OPTIONS}) -> ()", _listed_into),
    (
        "quantize",
        "(Tensor tensor, str format, ScalarType dtype) -> (Tensor, Tensor)",
        lambda tensor, format, dtype: parts_of(quantize(tensor, format, dtype=dtype))[:2],
    ),
):
    library.define(_name + _schema)
    library.impl(_name, _function, "CompositeImplicitAutograd")

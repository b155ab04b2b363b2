"""The two overlapped products and their gradients as operators, which compiled graphs and CUDA graphs can hold.

An operator takes the plain parts of its operands, and a `Call` as text for all that is not a tensor or a size.
"""

import json
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith import QuantizedTensor, internals
from gemmsmith.distributed import pipelines
from gemmsmith.distributed.epilogue import Epilogue, widened
from gemmsmith.distributed.gradients import Backward, Overlapped
from gemmsmith.distributed.link import Options
from gemmsmith.distributed.rows import Operand, Rows
from gemmsmith.frontend.quantized import Form, parts_of, wrap_parts
from gemmsmith.planning.schedule import from_text, to_text

VERSION = 1  # Of a call's text, which exported graphs hold.

_PRODUCT = "Tensor a, Tensor? a_scales, Tensor b, Tensor? b_scales, Tensor? b_global_scale"
_REST = "SymInt depth, SymInt columns, float alpha, str call"
_SAVED = _PRODUCT.replace("Tensor ", "Tensor? ")


class Call(NamedTuple):
    group: str
    ranks: int
    options: Options
    dtype: torch.dtype  # The operands'.
    out_dtype: torch.dtype
    keep: bool = False  # Whether the gathered operand is returned.
    activation: str | None = None
    schedule: str = ""
    a_format: str | None = None
    b_form: tuple[Any, ...] = ()

    @property
    def text(self) -> str:
        return json.dumps([VERSION, *self], default=str)

    @staticmethod
    def parsed(text: str) -> "Call":
        version, *fields = json.loads(text)
        if version != VERSION:
            raise ValueError(f"this call has version {version}, and this gemmsmith reads {VERSION}; upgrade it")
        call = Call(*fields)
        options, b_form = Options(*map(_as_dtype, call.options)), tuple(map(_as_dtype, call.b_form))
        dtype, out_dtype = _as_dtype(call.dtype), _as_dtype(call.out_dtype)
        return call._replace(options=options, dtype=dtype, out_dtype=out_dtype, b_form=b_form)

    def epilogue(self, bias: Tensor | None, alpha: float) -> Epilogue:
        schedule = from_text(self.schedule) if self.schedule else None
        return Epilogue(self.dtype, self.out_dtype, bias, self.activation, alpha, schedule)

    def operands(self, a: Any, a_scales: Any, *b_parts: Any) -> tuple[Rows, Any]:
        rows = Rows(tuple(part for part in (a, a_scales) if part is not None), self.a_format)
        parts = [part for part in b_parts if part is not None]
        return rows, wrap_parts(parts, Form(*self.b_form)) if self.b_form and parts else b_parts[0]


def _as_dtype(item: Any) -> Any:
    return getattr(torch, item.removeprefix("torch.")) if isinstance(item, str) and item.startswith("torch.") else item


@internals.constant_result
def _text(group: str, ranks: int, options: tuple[Any, ...], *fields: Any) -> str:
    return Call(group, ranks, Options(*options), *fields).text


def in_graph(gathers: bool, group: Any, options: Options, keep: bool = False) -> Overlapped:
    """Returns what torch.compile traces in place of the eager product."""

    def run(a: Rows, b: Operand, epilogue: Epilogue) -> tuple[Any, Any]:
        b_parts, b_form = (parts_of(b), tuple(b._form)) if isinstance(b, QuantizedTensor) else ((b,), ())
        settled = tuple([internals.settled(one) if isinstance(one, int) else one for one in options])
        schedule = to_text(epilogue.schedule) if epilogue.schedule else ""
        fields = epilogue.dtype, epilogue.out_dtype, keep, epilogue.activation, schedule, a.format, b_form
        tensors = *(*a.parts, None)[:2], *(*b_parts, None, None)[:3], epilogue.bias
        rest = *b.shape, epilogue.alpha, _text(group.group_name, group.size(), settled, *fields)
        if not gathers:
            return torch.ops.gemmsmith.matmul_reduce_scatter.default(*tensors, *rest), None
        result, *gathered = torch.ops.gemmsmith.all_gather_matmul.default(*tensors, *rest)
        return result, a._replace(parts=tuple(gathered[: len(a.parts)])).operand() if keep else None

    return run


def _multiply(gathers: bool, *arguments: Any) -> Any:
    *parts, bias, _, columns, alpha, text = arguments
    call, name = Call.parsed(text), "all_gather_matmul" if gathers else "matmul_reduce_scatter"
    group, (a, b), epilogue = internals.group_named(call.group), call.operands(*parts), call.epilogue(bias, alpha)
    with call.options.agreement(group, f"a compiled {name}", parts[0]) as facts:
        link, shape = call.options.link(group, "a", b.device), parts[0].shape
        facts |= {"a's type": a, "schedule": call.schedule} | pipelines.way_of(gathers, link, a, b, epilogue)
        facts |= {"a's shape": tuple(shape)} if gathers else {"the sum's shape": (shape[0], columns), "alpha": alpha}
    with torch.autocast(b.device.type, enabled=False):
        if not gathers:
            return pipelines.multiply_and_scatter(link, a, b, epilogue)()
        result, whole = pipelines.gather_and_multiply(link, a, b, epilogue, call.keep)
    kept = (whole.codes, whole.scales) if isinstance(whole, QuantizedTensor) else (whole, None)
    return result, *[result.new_empty(0) if part is None else part.contiguous() for part in kept]


def _fake_multiply(gathers: bool, *arguments: Any) -> Any:
    a, a_scales, *_, columns, _, text = arguments
    call = Call.parsed(text)
    if not gathers:
        return a.new_empty((a.shape[0] // call.ranks, columns), dtype=call.out_dtype)
    result = a.new_empty((rows := a.shape[0] * call.ranks, columns), dtype=call.out_dtype)
    kept = [part if call.keep else None for part in (a, a_scales)]
    return result, *[result.new_empty(0) if part is None else part.new_empty((rows, part.shape[1])) for part in kept]


def _gradients(gathers: bool, grad: Tensor, grad_gathered: Tensor | None, *arguments: Any) -> Any:
    *parts, needs, is_column_major, _, _, alpha, text = arguments
    call = Call.parsed(text)
    link = call.options.link(internals.group_named(call.group), "the gradient", grad.device)
    backward = Backward(link, call.epilogue(None, alpha).for_gradients(), needs, is_column_major)
    with torch.autocast(grad.device.type, enabled=False):
        differentiate: Any = backward.of_gather if gathers else backward.of_scatter
        gradients = differentiate(*call.operands(*parts), grad, grad_gathered)
    return tuple(grad.new_empty(0) if one is None else one for one in gradients)


def _fake_gradients(gathers: bool, grad: Tensor, *arguments: Any) -> Any:
    *_, needs, is_column_major, depth, columns, _, text = arguments
    call = Call.parsed(text)
    rows = grad.shape[0] // call.ranks if gathers else grad.shape[0] * call.ranks
    of_b = grad.new_empty((columns, depth) if is_column_major else (depth, columns), dtype=call.dtype)
    of_a, of_bias = grad.new_empty((rows, depth), dtype=call.dtype), grad.new_empty(columns, dtype=widened(grad.dtype))
    gradients = of_a, of_b.T if is_column_major else of_b, of_bias
    return tuple(one if is_needed else grad.new_empty(0) for one, is_needed in zip(gradients, needs, strict=True))


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    a, a_scales, *b_parts, bias = inputs[:6]
    needs_a, needs_b, _ = ctx.needs = [one is not None and one.requires_grad for one in (a, b_parts[0], bias)]
    ctx.rest, ctx.keeps = (b_parts[0].stride(0) == 1, *inputs[6:]), needs_a and Call.parsed(inputs[-1]).keep
    saved = [part if needs_b else None for part in (a, a_scales)] + [part if needs_a else None for part in b_parts]
    ctx.save_for_backward(*saved)
    if isinstance(output, tuple):
        ctx.mark_non_differentiable(*output[1 + ctx.keeps :])


def _define(name: str, gathers: bool, results: str) -> None:
    def operator(suffix: str, schema: str, real: Any, fake: Any) -> Any:
        defined = torch.library.custom_op(
            f"gemmsmith::{name}{suffix}", lambda *arguments: real(gathers, *arguments), mutates_args=(), schema=schema
        )
        defined.register_fake(lambda *arguments: fake(gathers, *arguments))
        return defined

    given = f"Tensor grad, Tensor? grad_gathered, {_SAVED}, bool[] needs, bool is_column_major, {_REST}"
    gradients = operator("_backward", f"({given}) -> (Tensor, Tensor, Tensor)", _gradients, _fake_gradients)

    def backward(ctx: Any, grad: Tensor, *of_gathered: Tensor) -> Any:
        found = gradients(grad, of_gathered[0] if ctx.keeps else None, *ctx.saved_tensors, ctx.needs, *ctx.rest)
        of_a, of_b, of_bias = (one if is_needed else None for one, is_needed in zip(found, ctx.needs, strict=True))
        return of_a, None, of_b, None, None, of_bias, None, None, None, None

    forward = operator("", f"({_PRODUCT}, Tensor? bias, {_REST}) -> {results}", _multiply, _fake_multiply)
    forward.register_autograd(backward, setup_context=_save)


_define("all_gather_matmul", True, "(Tensor, Tensor, Tensor)")
_define("matmul_reduce_scatter", False, "Tensor")

"""A fused function as two opaque operators, for torch.compile, fake tensors and dispatch modes.

The operators name the function by a token, so a compiled graph is good only in the process that made it.
"""

import types
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.formats import codec
from gemmsmith.formats.table import Format
from gemmsmith.frontend.quantized import Form, QuantizedTensor
from gemmsmith.ops.fusion import calls, names
from gemmsmith.ops.fusion.fusion import Function, Fusion, Invocation, autocast_dtype
from gemmsmith.ops.fusion.lower import Manner
from gemmsmith.ops.fusion.values import Value
from gemmsmith.runtime.settings import settings

_CALL = "str token, Tensor[] tensors, Scalar[] numbers, bool[] needs, bool batch_invariant, ScalarType? autocast"


@dataclass
class _Site:
    """A call with its tensors and numbers taken out. The last three fields come from its latest trace."""

    fusion: Fusion
    function: Function
    arguments: Any
    named: tuple[Any, ...]
    objects: list[Any]  # What the function named then, where `named` has only an identity.
    result: Any = None
    returned: int = 0
    kept: Sequence[int] = ()  # The outputs that the backward pass needs.


_sites: dict[str, _Site] = {}
_tokens: dict[Any, str] = {}


def constant_result(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def token_of(fusion: Fusion, function: Function, arguments: Any, named: tuple[Any, ...]) -> str:
    token = _tokens.setdefault((fusion, arguments, named), uuid.uuid4().hex)
    if token not in _sites:
        objects = [
            None if isinstance(item, Tensor | QuantizedTensor) else item for item in names.read(function, fusion.names)
        ]
        _sites[token] = _Site(fusion, function, arguments, named, objects)
    return token


def _picture(item: Any, tensors: list[Tensor], numbers: list[Any], nested: bool = True) -> Any:
    """Made of constants alone, which is all that torch.compile can hand to `token_of`."""
    if isinstance(item, Tensor) and not isinstance(item, QuantizedTensor):
        tensors.append(item)
        return "tensor"
    if isinstance(item, QuantizedTensor):
        tensors += [item._codes, item._scales]
        return ("quantized", item._form.format, item._form.transposed, item._form.dtype)
    if isinstance(item, int | float) and not isinstance(item, bool):
        numbers.append(item)
        return "number"
    if not nested and not isinstance(item, bool | str | torch.dtype) and item is not None:
        if not isinstance(item, types.FunctionType | types.BuiltinFunctionType):
            return ("named", id(item) if callable(item) else None)
        if names.is_users(item):
            return ("named", id(item))
    if isinstance(item, tuple) and type(item) is not tuple and hasattr(item, "_fields"):
        return ("record", type(item), *[_picture(part, tensors, numbers) for part in item])
    if isinstance(item, tuple | list):
        return ("list" if isinstance(item, list) else "tuple", *[_picture(part, tensors, numbers) for part in item])
    if isinstance(item, dict):
        return ("dict", *[(key, _picture(part, tensors, numbers)) for key, part in item.items()])
    return ("constant", item)


def _filled(picture: Any, tensors: Iterator[Tensor], numbers: Iterator[Any]) -> Any:
    if isinstance(picture, str):
        return next(tensors) if picture == "tensor" else next(numbers)
    if picture[0] == "constant":
        return picture[1]
    if picture[0] == "quantized":
        return QuantizedTensor(next(tensors), next(tensors), Form(*picture[1:]))
    if picture[0] == "record":
        return picture[1](*[_filled(part, tensors, numbers) for part in picture[2:]])
    if picture[0] == "dict":
        return {key: _filled(part, tensors, numbers) for key, part in picture[1:]}
    parts = [_filled(part, tensors, numbers) for part in picture[1:]]
    return parts if picture[0] == "list" else tuple(parts)


@constant_result
def _result_picture(token: str) -> Any:
    return _sites[token].result


def run(token_for: Callable[[Any, Any], str], named_values: Sequence[Any], args: Any, kwargs: Any) -> Any:
    """torch.compile traces this, and so guards on all that it reads."""
    tensors: list[Tensor] = []
    numbers: list[Any] = []
    arguments = _picture((args, kwargs), tensors, numbers)
    token = token_for(arguments, tuple([_picture(item, tensors, numbers, nested=False) for item in named_values]))
    needs = [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]
    outputs = torch.ops.gemmsmith.fused.default(
        token, tensors, numbers, needs, settings.batch_invariant, autocast_dtype(tensors)
    )
    return _filled(_result_picture(token), iter(outputs), iter(()))


def _invocation(
    token: str, tensors: Any, numbers: Any, needs: Any, invariant: bool, autocast: Any
) -> tuple[Invocation, tuple[bool, ...]]:
    """With, for each of its values, whether it needs a gradient."""
    site = _sites[token]
    plain = (
        int(n) if isinstance(n, torch.SymInt) else float(n) if isinstance(n, torch.SymFloat) else n for n in numbers
    )
    sources = iter(tensors), plain
    args, kwargs = _filled(site.arguments, *sources)
    now = zip(site.named, site.objects, strict=True)
    named = [value if picture[0] == "named" else _filled(picture, *sources) for picture, value in now]
    call = site.fusion.invocation(site.function, args, kwargs, named)._replace(
        batch_invariant=invariant, autocast=autocast
    )
    wanted = iter(needs)
    return call, tuple(isinstance(value, Tensor) and next(wanted) for value in call.values)


class _Described(NamedTuple):
    training: calls.Training
    result: Any  # A picture.
    returned: int
    scale_formats: dict[int, Format]


def _described(traced: Any, manner: Manner, needs: tuple[bool, ...]) -> _Described:
    returned = len(traced.program.outputs)
    result = _picture(traced.rebuild([torch.empty(0, 0)] * returned), [], [])
    return _Described(calls.Training(traced.program, needs, manner), result, returned, traced.scale_formats)


def _note(token: str, described: _Described) -> None:
    site, sources = _sites[token], len(described.training.forward.sources)
    site.result, site.returned = described.result, described.returned
    site.kept = [index - sources for index in described.training.kept if index >= sources]


def _bound(token: str, *rest: Any) -> tuple[Invocation, _Described, calls.Run]:
    call, needs = _invocation(token, *rest)

    def make(traced: Any, manner: Manner) -> tuple[_Described, calls.Run]:
        described = _described(traced, manner, needs)
        return described, described.training.bind_forward(call.values)

    described, run_forward = _sites[token].fusion.remembered(call, needs, make)
    return call, described, run_forward


def _new_like(output: Tensor | Value, device: torch.device, scale_format: Format | None) -> Tensor:
    if scale_format:
        return codec.empty_scales(output.shape, scale_format, device)
    return torch.empty(output.shape, dtype=output.dtype, device=device)


def _apart(outputs: Sequence[Tensor], inputs: Sequence[Tensor | None], formats: dict[int, Format]) -> list[Tensor]:
    """As the fake results are: laid out by `_new_like`, and sharing no memory with the inputs or each other."""
    seen, results = {tensor.untyped_storage()._cdata for tensor in inputs if tensor is not None}, []
    for index, output in enumerate(outputs):
        format = formats.get(index)
        laid_out = output.stride() == codec.scale_strides(output.shape, format) if format else output.is_contiguous()
        own = output.untyped_storage()._cdata not in seen and laid_out and not output.storage_offset()
        seen.add(output.untyped_storage()._cdata)
        results.append(output if own else _new_like(output, output.device, format).copy_(output))
    return results


def _fused(token: str, tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    call, described, run_forward = _bound(token, tensors, *rest)
    _note(token, described)
    return _apart(run_forward(call.values), tensors, described.scale_formats)


def _fake_fused(token: str, *rest: Any) -> list[Tensor]:
    call, needs = _invocation(token, *rest)
    described = _described(*_sites[token].fusion.trace(call), needs)
    _note(token, described)
    device, outputs = calls.device_of(call.values), described.training.forward.outputs
    return [_new_like(output, device, described.scale_formats.get(index)) for index, output in enumerate(outputs)]


def _fused_backward(
    kept: list[Tensor], grads: list[Tensor | None], token: str, tensors: list[Tensor], *rest: Any
) -> list[Tensor]:
    call, (training, *_), _ = _bound(token, tensors, *rest)
    remaining, sources = iter(kept), len(call.values)
    values = [call.values[index] if index < sources else next(remaining) for index in training.kept]
    with torch.no_grad():
        results = training.gradients(values, [*grads, *[None] * (len(training.forward.outputs) - len(grads))])
    pairs = [
        pair for pair, needed in zip(zip(results, call.values, strict=True), training.needs, strict=True) if needed
    ]
    return _apart(
        [torch.zeros_like(value) if grad is None else grad for grad, value in pairs], [*kept, *grads, *tensors], {}
    )


def _fake_fused_backward(
    kept: Any, grads: Any, token: str, tensors: list[Tensor], numbers: Any, needs: Any, *_: Any
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, needed in zip(tensors, needs, strict=True) if needed]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    token, tensors, *ctx.rest = inputs
    site = _sites[token]
    ctx.token, ctx.count, ctx.returned = token, len(tensors), site.returned
    ctx.save_for_backward(*tensors, *(output[index] for index in site.kept))
    ctx.mark_non_differentiable(*output[site.returned :])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    saved, (numbers, needs, *_) = list(ctx.saved_tensors), ctx.rest
    tensors, kept = saved[: ctx.count], saved[ctx.count :]
    results = iter(
        torch.ops.gemmsmith.fused_backward.default(kept, grads[: ctx.returned], ctx.token, tensors, *ctx.rest)
    )
    return None, [next(results) if needed else None for needed in needs], None if numbers else [], None, None, None


_operator = torch.library.custom_op("gemmsmith::fused", _fused, mutates_args=(), schema=f"({_CALL}) -> Tensor[]")
_operator.register_fake(_fake_fused)
_operator.register_autograd(_backward, setup_context=_setup_context)

torch.library.custom_op(
    "gemmsmith::fused_backward",
    _fused_backward,
    mutates_args=(),
    schema=f"(Tensor[] kept, Tensor?[] grads, {_CALL}) -> Tensor[]",
).register_fake(_fake_fused_backward)

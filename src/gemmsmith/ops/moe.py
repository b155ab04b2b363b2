"""`moe`: routing, and then one fused function of the routed tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmsmith.formats.table import FORMATS, format_named
from gemmsmith.frontend.quantized import check_shape, is_plain
from gemmsmith.ops import routes
from gemmsmith.ops.admission import autocast
from gemmsmith.ops.checks import (
    FLOATS,
    INDEX_DTYPES,
    Options,
    Terms,
    check_blocks,
    check_dense,
    check_out_dtype,
    check_tensor,
    schedule_text,
)
from gemmsmith.ops.dense import Operand
from gemmsmith.ops.fuse import Fused, as_adapted, run_adapted
from gemmsmith.ops.quantize import dtype_and_format, is_quantized, quantize, traced
from gemmsmith.ops.routing import Routing, route, unfilled_routing
from gemmsmith.planning.schedule import Schedule

Gate = Callable[[Tensor, Tensor], Tensor]

_MOST_CHOICES = 2**31 - 1


class Layer(NamedTuple):
    """The checked arguments, apart from the router's."""

    x: Any  # These three may be quantised.
    gate_up: Any
    down: Any
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    interleaved: bool
    activation_format: str | None
    out_dtype: torch.dtype
    out_format: str | None
    schedule: str


def moe(
    x: Operand,
    gate_up: Operand,
    down: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    gate: Gate | None = None,
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation_format: str | None = None,
    out_dtype: torch.dtype | str | None = None,
    schedule: Schedule | None = None,
) -> Any:
    """A whole layer of experts: each token's weighted sum of `gate(g, u) @ down[e].T + down_bias[e]`.

    `x` is `[T, H]`, `gate_up` `[E, 2I, H]`, `down` `[E, H, I]`, and the ids and weights `[T, top_k]`. `g` and `u`
    are the halves of `x @ gate_up[e].T + gate_up_bias[e]`, or its even and odd columns if `interleaved`.
    `gate` is a pointwise PyTorch function, by default `silu(g) * u`. An id outside `0..E-1` contributes nothing.
    The weights may be quantised, and `activation_format` quantises the input of each product.

    >>> x, gate_up, down = torch.ones(5, 8), torch.ones(4, 32, 8), torch.ones(4, 8, 16)
    >>> weights, ids = torch.rand(5, 4).softmax(-1).topk(2)
    >>> moe(x, gate_up, down, ids, weights).shape
    torch.Size([5, 8])
    """
    if routes.route_of(())[0] == "transform":
        raise ValueError("moe has no rule for torch.func or forward mode; use torch.autograd")
    given = x, gate_up, down, expert_ids, expert_weights, gate, interleaved, gate_up_bias, down_bias
    layer = _admit(*given, activation_format, out_dtype, schedule)
    routing = route(expert_ids, expert_weights, gate_up.shape[0], schedule.backend if schedule else None)
    return run_adapted(_experts, _swiglu if gate is None else gate, (*routing, *layer))


def as_experts(**given: Any) -> Fused:
    """What follows the routing, for all of `moe`'s arguments by name."""
    layer = _admit(**given)
    routing = unfilled_routing(given["expert_ids"], given["expert_weights"], layer.gate_up.shape[0])
    routing[-1].requires_grad_(given["expert_weights"].requires_grad)
    return as_adapted(_experts, _swiglu if given["gate"] is None else given["gate"], (*routing, *layer))


def _swiglu(g: Tensor, u: Tensor) -> Tensor:
    return F.silu(g) * u


def _experts(gate: Gate, args: Any, kwargs: Any) -> Any:
    routing, layer = Routing(*args[:4]), Layer(*args[4:])

    def as_input(tensor: Tensor) -> Any:
        if layer.activation_format is None:
            return tensor
        check_shape(
            f"with activation_format={layer.activation_format!r}, an input",
            tensor.shape,
            FORMATS[layer.activation_format],
        )
        return torch.ops.gemmsmith.requantized.default(tensor, layer.activation_format)

    x = as_input(layer.x) if is_plain(layer.x) else traced(layer.x, layer.gate_up)
    gathered = torch.ops.gemmsmith.gather.default(x, routing.tokens, routing.rows)
    terms = Terms(gathered, traced(layer.gate_up, x).mT, layer.gate_up_bias, offsets=routing.offsets)
    both, half = routes.product(terms, None, Options(False, None, None, layer.schedule, False)), layer.down.shape[2]
    g, u = (both[:, ::2], both[:, 1::2]) if layer.interleaved else (both[:, :half], both[:, half:])
    hidden = gate(g, u)
    if not isinstance(hidden, Tensor) or hidden.shape != g.shape:
        raise ValueError("gate must be pointwise: it must return one tensor of its arguments' shape")
    result: Tensor = torch.ops.gemmsmith.weighted_sum.default(
        as_input(hidden.to(g.dtype)), traced(layer.down, x).mT, layer.down_bias, *routing, layer.out_dtype
    )
    return quantize(result, layer.out_format) if layer.out_format else result


def _admit(
    x: Any, gate_up: Any, down: Any, expert_ids: Any, expert_weights: Any, gate: Any, interleaved: Any,
    gate_up_bias: Any, down_bias: Any, activation_format: Any, out_dtype: Any, schedule: Any,
) -> Layer:  # fmt: skip
    tensors = {"x": x, "gate_up": gate_up, "down": down, "expert_ids": expert_ids, "expert_weights": expert_weights}
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    tensors.update({name: bias for name, bias in biases.items() if bias is not None})
    for name, tensor in tensors.items():
        if name not in ("x", "gate_up", "down") or not is_quantized(tensor) or isinstance(tensor, list | tuple):
            check_tensor(name, tensor)
            check_dense(name, tensor)
        else:
            check_blocks(name, FORMATS[tensor.format].block, not tensor._form.transposed)
        if tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device} and x on {x.device}; all must be on one device")
    if not (gate is None or callable(gate)):
        raise TypeError(f"gate must be a function of two tensors, not {gate!r}")
    if not isinstance(interleaved, bool):
        raise TypeError(f"interleaved must be True or False, not {interleaved!r}")
    if activation_format is not None:
        format_named(activation_format, "activation_format")
    out_dtype, out_format = dtype_and_format(out_dtype, None)
    check_out_dtype(out_dtype)
    _check_shapes(tensors)
    if torch._C._is_any_autocast_enabled():
        x, gate_up, gate_up_bias, _ = autocast(x, gate_up, gate_up_bias, None)
        _, down, down_bias, _ = autocast(x, down, down_bias, None)
    text = "" if schedule is None else schedule_text(schedule)
    dtype = x.dtype if is_plain(x) else gate_up.dtype if is_plain(gate_up) else torch.bfloat16
    formats = activation_format, out_dtype or dtype, out_format
    layer = Layer(x, gate_up, down, gate_up_bias, down_bias, interleaved, *formats, text)
    _check_dtypes(layer, dtype, expert_ids, expert_weights)
    return layer


def _check_shapes(tensors: dict[str, Tensor]) -> None:
    for name, form, rank in (("x", "[T, H]", 2), ("down", "[E, H, I]", 3), ("expert_ids", "[T, top_k]", 2)):
        if tensors[name].ndim != rank:
            raise ValueError(f"{name} has shape {tuple(tensors[name].shape)} and must be {form}")
    (tokens, width), (experts, _, inner), top_k = (
        tensors["x"].shape,
        tensors["down"].shape,
        tensors["expert_ids"].shape[1],
    )
    if experts == 0:
        raise ValueError("down has no experts, and must have at least one")
    if isinstance(tokens * top_k, int) and tokens * top_k > _MOST_CHOICES:
        raise ValueError(f"expert_ids has {tokens * top_k} choices, and may have at most 2^31 - 1")
    forms = (
        ("down", "[E, H, I]", (experts, width, inner)),
        ("gate_up", "[E, 2I, H]", (experts, 2 * inner, width)),
        ("expert_ids", "[T, top_k]", (tokens, top_k)),
        ("expert_weights", "[T, top_k]", (tokens, top_k)),
        ("gate_up_bias", "[E, 2I]", (experts, 2 * inner)),
        ("down_bias", "[E, H]", (experts, width)),
    )
    for name, form, shape in forms:
        if name in tensors and tensors[name].shape != shape:
            raise ValueError(f"{name} has shape {tuple(tensors[name].shape)} and must be {form}, here {shape}")


def _check_dtypes(layer: Layer, dtype: torch.dtype, ids: Tensor, weights: Tensor) -> None:
    for name, own, allowed in (
        ("x", dtype, FLOATS),
        ("gate_up", layer.gate_up.dtype if is_plain(layer.gate_up) else dtype, (dtype,)),
        ("down", layer.down.dtype if is_plain(layer.down) else dtype, (dtype,)),
        ("expert_ids", ids.dtype, INDEX_DTYPES),
        ("expert_weights", weights.dtype, FLOATS),
        ("gate_up_bias", dtype if layer.gate_up_bias is None else layer.gate_up_bias.dtype, (dtype, torch.float32)),
        ("down_bias", dtype if layer.down_bias is None else layer.down_bias.dtype, (dtype, torch.float32)),
        ("out_dtype", layer.out_dtype, FLOATS),
    ):
        if own not in allowed:
            raise TypeError(f"{name} is {own} and must be {' or '.join(map(str, dict.fromkeys(allowed)))}")


# These two are only ever traced. `fusion/aten.py` gives them their meaning.
torch.library.define("gemmsmith::gather", "(Tensor x, Tensor tokens, Tensor rows) -> Tensor")
torch.library.define(
    "gemmsmith::weighted_sum",
    "(Tensor a, Tensor b, Tensor? bias, Tensor offsets, Tensor tokens, Tensor rows, Tensor weights, ScalarType dtype) "
    "-> Tensor",
)


def _fake_gather(x: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
    return x.new_empty((tokens.shape[0], x.shape[1]))


def _fake_weighted_sum(a: Tensor, b: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    return a.new_empty((Routing(*rest[:4]).rows.shape[0], b.shape[2]), dtype=rest[4])


torch.library.register_fake("gemmsmith::gather", _fake_gather)
torch.library.register_fake("gemmsmith::weighted_sum", _fake_weighted_sum)

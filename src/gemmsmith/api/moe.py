"""`moe`: route the tokens, two ragged products with a gate between them, and sum each token's rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmsmith.api.epilogues import dtype_and_format, pointwise, quantized, rounded
from gemmsmith.formats.table import ROWS, format_named
from gemmsmith.frontend.calls import call
from gemmsmith.frontend.products import (
    FLOATS,
    INDEX_DTYPES,
    as_operand,
    autocast,
    check_dtype,
    check_tensors,
    group_bias,
    operand_dtype,
)
from gemmsmith.frontend.recording import Recording
from gemmsmith.frontend.signature import expects_gradients
from gemmsmith.internals import is_any_autocast_enabled
from gemmsmith.ir.builder import ROW_WEIGHTS
from gemmsmith.ir.program import Cut, Node, ProductOptions, Routing, ancestors
from gemmsmith.ir.sizes import compute
from gemmsmith.planning.schedule import Schedule

Gate = Callable[[Tensor, Tensor], Tensor]

_BLOCK = ROWS["fp8_group"].block[1]


def moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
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
    tensors = x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias
    return run_experts(tensors, gate, interleaved, activation_format, None, out_dtype, schedule)


def run_experts(
    tensors: tuple[Any, ...], gate: Gate | None, interleaved: bool, activation_format: str | None, recipe: str | None,
    out_dtype: Any = None, schedule: Schedule | None = None,
) -> Any:  # fmt: skip
    """Does what `moe` does, with a module's `recipe` too. `tensors` are those of `moe`, with the two biases last."""
    if is_any_autocast_enabled():
        x, gate_up, down, *biases = autocast(tensors[:3], tensors[5:])
        tensors = x, gate_up, down, *tensors[3:5], *biases
    pads = recipe is not None and expects_gradients()
    return call(_moe, (*tensors, gate, interleaved, activation_format, recipe, pads, out_dtype, schedule))


def _moe(
    recording: Recording, x: Any, gate_up: Any, down: Any, expert_ids: Any, expert_weights: Any, gate_up_bias: Any,
    down_bias: Any, gate: Any, interleaved: Any, activation_format: Any, recipe: str | None, pads: bool,
    out_dtype: Any, schedule: Any,
) -> Node:  # fmt: skip
    operands = {"x": x, "gate_up": gate_up, "down": down}
    others = {"expert_ids": expert_ids, "expert_weights": expert_weights}
    biases = {
        name: bias for name, bias in (("gate_up_bias", gate_up_bias), ("down_bias", down_bias)) if bias is not None
    }
    check_tensors(recording, operands | others, biases)
    _check_options(gate, interleaved, activation_format)
    recording.use_schedule(schedule)
    dtype, (out_dtype, out_format) = operand_dtype(x, gate_up), dtype_and_format(out_dtype)
    _check_shapes(recording, operands | others | biases)
    _check_dtypes(operands | others | biases, dtype, out_dtype := out_dtype or dtype)
    x, gate_up, down = (as_operand(recording, name, node, dtype, True) for name, node in operands.items())

    # A weight's gradient sums over a group's rows, in blocks of FP8 that must not reach into the next group.
    options = ProductOptions(recipe=recipe, group_multiple=_BLOCK if pads else 1)
    if recipe:
        activation_format = "fp8_group"
        gate_up, down = (recording.rounded(weight, recipe, dtype) for weight in (gate_up, down))
    routing = Routing(down.shape[0], options.group_multiple)
    offsets, tokens, rows, weights = recording.route(expert_ids, expert_weights, routing)
    gathered = recording.routed("gather", rounded(recording, "an input", x, activation_format), tokens, rows)
    both = recording.product(gathered, recording.transpose(gate_up), dtype, offsets, options=options)
    if gate_up_bias:
        both = recording.apply("add", both, group_bias(recording, gate_up_bias, both), dtype=dtype)
    hidden = rounded(
        recording, "an input", _gated(recording, both, down.shape[2], gate, interleaved), activation_format
    )
    product = recording.product(hidden, recording.transpose(down), out_dtype, offsets, options=options)
    value = recording.apply("mul", product, weights, dtype=out_dtype, attribute=ROW_WEIGHTS)
    if down_bias:
        # ROW_WEIGHTS makes the bias's gradient by a product, whose operands must have one dtype.
        mark = ROW_WEIGHTS if down_bias.dtype == out_dtype == dtype else None
        bias = recording.apply(
            "mul", group_bias(recording, down_bias, product), weights, dtype=out_dtype, attribute=mark
        )
        value = recording.apply("add", value, bias, dtype=out_dtype)
    result = recording.routed("combine", value, tokens, rows)
    return (
        quantized(recording, f"with out_dtype={out_format!r}, the result", result, out_format) if out_format else result
    )


def _gated(recording: Recording, both: Node, half: Any, gate: Gate | None, interleaved: bool) -> Node:
    width = both.shape[1]
    cuts = (
        (Cut(1, 0, width, 2), Cut(1, compute("clamp_index", 1, width), width, 2))
        if interleaved
        else (Cut(1, 0, half), Cut(1, half, width))
    )
    g, u = (recording.slice(both, cut) for cut in cuts)
    recording.require_shape(u.shape, g.shape, "gate_up has an odd count of rows")
    if gate is None:
        return recording.apply("mul", recording.apply("silu", g), u)
    hidden = pointwise(recording, "gate", gate, g, u)
    for node in ancestors([hidden]):
        if node.operation == "reduce" and both in ancestors([node]):
            raise ValueError(f"gate must be pointwise, and has {node.origin}")
    return hidden


def check_gate(gate: Any) -> None:
    if not (gate is None or callable(gate)):
        raise TypeError(f"gate must be a function of two tensors, not {gate!r}")


def _check_options(gate: Any, interleaved: Any, activation_format: Any) -> None:
    check_gate(gate)
    if not isinstance(interleaved, bool):
        raise TypeError(f"interleaved must be True or False, not {interleaved!r}")
    if activation_format is not None:
        format_named(activation_format, "activation_format")


def _check_shapes(recording: Recording, tensors: dict[str, Node]) -> None:
    for name, form, rank in (("x", "[T, H]", 2), ("down", "[E, H, I]", 3), ("expert_ids", "[T, top_k]", 2)):
        recording.require(tensors[name].ndim == rank, f"{name} has shape {{}} and must be {form}", tensors[name].shape)
    (tokens, width), (experts, _, inner), (_, top_k) = (tensors[name].shape for name in ("x", "down", "expert_ids"))
    recording.require(compute("gt", experts, 0), "down has no experts, and must have at least one")
    for name, form, shape in (
        ("down", "[E, H, I]", (experts, width, inner)),
        ("gate_up", "[E, 2I, H]", (experts, 2 * inner, width)),
        ("expert_ids", "[T, top_k]", (tokens, top_k)),
        ("expert_weights", "[T, top_k]", (tokens, top_k)),
        ("gate_up_bias", "[E, 2I]", (experts, 2 * inner)),
        ("down_bias", "[E, H]", (experts, width)),
    ):
        if name in tensors:
            message = f"{name} has shape {{}} and must be {form}, here {{}}"
            recording.require_shape(tensors[name].shape, shape, message, tensors[name].shape, shape)


def _check_dtypes(tensors: dict[str, Node], dtype: torch.dtype, out_dtype: torch.dtype) -> None:
    allowed = {"x": FLOATS, "expert_ids": INDEX_DTYPES, "expert_weights": FLOATS}
    for name, node in tensors.items():
        if node.is_quantized and name.startswith("expert"):
            raise TypeError(f"{name} must be a tensor, not QuantizedTensor")
        if not node.is_quantized:
            check_dtype(name, node.dtype, allowed.get(name, (dtype, torch.float32) if "bias" in name else (dtype,)))
    check_dtype("gate_up", dtype, FLOATS)
    check_dtype("out_dtype", out_dtype, FLOATS)

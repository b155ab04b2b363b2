"""A head and its cross-entropy, one chunk of tokens at a time.

The product's epilogue stores a chunk's logits and their log-sum-exp. One pass then turns them, in place, into their
gradient, which is the operand of two more products. What the forward pass leaves for the backward one depends on the
call:

- For a total of one chunk, that operand. The products then apply the total's gradient in their epilogues.
- For a total of several, the gradients themselves in fp32, which are only scaled and rounded later.
- For each token's loss, nothing: its gradient weighs each row, so the logits are computed again.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.frontend.calls import call
from gemmsmith.frontend.products import Terms, affine, autocast, operand_dtype
from gemmsmith.frontend.recording import Recording
from gemmsmith.ir.layout import SECTOR_BYTES
from gemmsmith.ir.program import Node

MOST_CLASSES = 2**24  # An epilogue compares them in fp32.

_CHUNK_LOGITS = 2**30
_FP16_LARGEST = torch.finfo(torch.float16).max
_FP16_HEADROOM = 4096.0  # Lifts small probabilities out of the subnormals, and leaves room for any z-loss.
_ROUNDINGS = {torch.bfloat16: "to_bfloat16", torch.float16: "to_float16"}


class Options(NamedTuple):
    reduction: str = "mean"
    ignore_index: int = -100
    label_smoothing: float = 0.0
    softcap: float | None = None
    z_loss: float = 0.0
    chunk_tokens: int | None = None
    logit_scale: float | None = None  # It comes before the cap.
    is_one_chunk: bool = False


class _Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    class_weights: Tensor | None
    options: Options


class _Chunk(NamedTuple):
    """`logits` are as they were before any scale or cap. The tensors after them are columns."""

    x: Tensor
    logits: Tensor
    log_sums: Tensor
    targets: Tensor  # Zero in place of any that is no class.
    counts: Tensor  # One for a token that counts, zero for one that is ignored, and NaN for one out of range.
    weights: Tensor  # The same, times its class's weight.
    losses: Tensor


def head_loss(
    x: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, class_weights: Tensor | None, options: Options
) -> Tensor:
    """Returns the loss of `linear_cross_entropy`. It takes checked arguments, with any leading dimensions."""
    x, weight, bias = autocast((x, weight), (bias,))
    rows, flat = x.reshape(targets.numel(), x.shape[-1]), targets.reshape(-1, 1).long()
    needs = [one is not None and one.requires_grad and torch.is_grad_enabled() for one in (x, weight, bias)]
    if any(needs):
        loss: Tensor = _HeadLoss.apply(rows, weight, bias, flat, class_weights, options, tuple(needs))
    else:
        loss, _, _ = _forward(rows, flat, _Head(weight, bias, class_weights, options), needs)
    return loss.view(targets.shape) if options.reduction == "none" else loss


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, targets: Tensor, class_weights: Any, options: Options,
        needs: tuple[bool, ...],
    ) -> Tensor:  # fmt: skip
        loss, factor, kept = _forward(x, targets, _Head(weight, bias, class_weights, options), needs)
        ctx.options, ctx.needs = options, needs
        ctx.save_for_backward(x, weight, bias, targets, class_weights, factor, *kept)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError("linear_cross_entropy has no second derivative; leave out create_graph=True")
        x, weight, bias, targets, class_weights, factor, *kept = ctx.saved_tensors
        head, needs = _Head(weight, bias, class_weights, ctx.options), ctx.needs
        if head.options.reduction == "none":
            sums = _Sums(needs)
            for rows in _chunks_of(x, head):
                sums.add(_evaluated(x[rows], targets[rows], head), head, grad[rows, None])
            kept, factor = sums.totals(), grad.new_ones(())
        else:
            factor = factor * grad
        if len(kept) == 1:
            x_grad = call(_scaled_product, (kept[0], weight, factor, x.dtype)) if needs[0] else None
            weight_grad = call(_scaled_product, (kept[0].T, x, factor, x.dtype)) if needs[1] else None
            bias_grad = kept[0].sum(0, dtype=factor.dtype) if needs[2] else None
        else:
            x_grad, weight_grad = (None if one is None else call(_scaled, (one, factor, x.dtype)) for one in kept[:2])
            bias_grad = kept[2]
        return x_grad, weight_grad, (bias_grad * factor).to(bias.dtype) if needs[2] else None, None, None, None, None  # type: ignore[operator]


def _forward(x: Tensor, targets: Tensor, head: _Head, needs: Any) -> tuple[Tensor, Any, list[Any]]:
    """Returns the loss, the factor that the gradients still lack, and what is kept for them."""
    reduction, chunks, sums = head.options.reduction, list(_chunks_of(x, head)), _Sums(needs)
    unit, losses, weights, kept = _unit(x, head), [], [], []
    for rows in chunks:
        chunk = _evaluated(x[rows], targets[rows], head)
        losses.append(chunk.losses)
        weights.append(chunk.weights)
        if any(needs) and reduction != "none" and len(chunks) == 1:
            kept = [_differentiated(chunk, head, 1 / unit)]
        elif any(needs) and reduction != "none":
            sums.add(chunk, head, 1 / unit)
        del chunk  # Before the next one's logits are allocated.
    if reduction == "none":
        return torch.cat([one.squeeze(1) for one in losses]), None, []  # A view could not be changed in place.
    total, count = torch.cat(losses).sum(), torch.cat(weights).sum() if reduction == "mean" else torch.ones_like(unit)
    return total / count, torch.where(count == 0, 0, unit / count), kept or sums.totals()


def _chunks_of(x: Tensor, head: _Head) -> Iterator[slice]:
    if head.options.is_one_chunk:
        yield slice(None)
        return
    size = head.options.chunk_tokens or 8192
    while not head.options.chunk_tokens and size > 1 and size * head.weight.shape[0] > _CHUNK_LOGITS:
        size //= 2
    for number in range(max(1, (x.shape[0] + size - 1) // size)):
        yield slice(number * size, (number + 1) * size)


def _unit(x: Tensor, head: _Head) -> Tensor:
    """Returns what 1 stands for in the logits' gradient, while the total's own gradient is not known."""
    unit = torch.ones((), dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
    if x.dtype != torch.float16:
        return unit
    largest = unit if head.class_weights is None else torch.maximum(unit, head.class_weights.abs().max())
    scale = max(1.0, abs(head.options.logit_scale or 1.0))
    return largest * (scale * (1 + head.options.z_loss * scale * _FP16_LARGEST / 4) / _FP16_HEADROOM)


def _evaluated(x: Tensor, targets: Tensor, head: _Head) -> _Chunk:
    (weight, bias, class_weights, options), tokens = head, x.shape[0]
    classes, wide, multiple = weight.shape[0], torch.promote_types(x.dtype, torch.float32), SECTOR_BYTES // x.itemsize
    # With padded rows, any vocabulary is an operand that needs no copy.
    logits = x.new_empty((tokens, (classes + multiple - 1) // multiple * multiple))[:, :classes]
    log_sums = x.new_empty((tokens, 1), dtype=wide)
    sums = torch.empty_like(log_sums) if options.label_smoothing else None
    scales = options.logit_scale, options.softcap
    call(_logits, (x, weight, bias, None if sums is None else class_weights, *scales, logits, log_sums, sums))

    is_ignored, is_a_class = targets == options.ignore_index, (targets >= 0) & (targets < classes)
    targets = torch.where(is_a_class, targets, 0)
    counts = torch.where(is_ignored, 0.0, torch.where(is_a_class, 1.0, torch.nan)).to(wide)
    weights = counts if class_weights is None else counts * class_weights[targets]
    picked = logits.gather(1, targets).to(wide) * (options.logit_scale or 1.0)
    picked = (picked / options.softcap).tanh() * options.softcap if options.softcap else picked
    losses = (1 - options.label_smoothing) * weights * (log_sums - picked)
    if sums is not None:
        losses = losses + options.label_smoothing * (_mean_weight(head) * log_sums - sums / classes)
    if options.z_loss:
        losses = losses + options.z_loss * log_sums.square()
    return _Chunk(x, logits, log_sums, targets, counts, weights, torch.where(is_ignored, 0, losses))


def _mean_weight(head: _Head) -> Any:
    weights = head.class_weights
    return 1.0 if weights is None else weights.mean(dtype=torch.promote_types(weights.dtype, torch.float32))


def _differentiated(chunk: _Chunk, head: _Head, grad: Tensor) -> Tensor:
    """Overwrites a chunk's logits with their gradient, given that of each token's loss."""
    options, classes, wide = head.options, head.weight.shape[0], chunk.log_sums.dtype
    smoothing, counted = options.label_smoothing, chunk.counts * grad
    of_target = (1 - smoothing) * chunk.weights * grad
    of_softmax = of_target + counted * (smoothing * _mean_weight(head))
    if options.z_loss:
        of_softmax = of_softmax + counted * (2 * options.z_loss) * chunk.log_sums
    smoothed = (counted * (smoothing / classes), head.class_weights) if smoothing else (None, None)
    numbers = torch.arange(classes, dtype=wide, device=grad.device)
    rows = chunk.log_sums, chunk.targets.to(wide), of_softmax, of_target
    scales = options.logit_scale, options.softcap
    call(_logits_gradient, (chunk.logits, numbers, *rows, *smoothed, *scales))
    return chunk.logits


class _Sums:
    """The gradients of several chunks, in fp32 or wider."""

    def __init__(self, needs: Any) -> None:
        self._needs = needs
        self._rows: list[Tensor] = []
        self._weight: Any = None
        self._bias: Any = None

    def add(self, chunk: _Chunk, head: _Head, grad: Tensor) -> None:
        logits, wide = _differentiated(chunk, head, grad), chunk.log_sums.dtype
        if self._needs[0]:
            self._rows.append(call(_scaled_product, (logits, head.weight, None, wide)))
        if self._needs[1] and self._weight is None:
            self._weight = call(_scaled_product, (logits.T, chunk.x, None, wide))
        elif self._needs[1]:
            call(_added_product, (logits.T, chunk.x, self._weight))
        if self._needs[2]:
            self._bias = logits.sum(0, dtype=wide) + (0 if self._bias is None else self._bias)

    def totals(self) -> list[Any]:
        return [torch.cat(self._rows) if self._rows else None, self._weight, self._bias]


# The programs.


def _capped(recording: Recording, logits: Node, scale: Any, cap: Any) -> Node:
    logits = recording.cast(logits, torch.promote_types(logits.dtype, torch.float32))
    logits = logits if scale is None else recording.apply("mul", logits, scale)
    if cap is None:
        return logits
    return recording.apply("mul", recording.apply("tanh", recording.apply("div", logits, cap)), cap)


def _logits(
    recording: Recording, input: Node, linear_weight: Node, linear_bias: Any, weight: Any, scale: Any, cap: Any,
    logits: Node, log_sums: Node, sums: Any,
) -> list[Node]:  # fmt: skip
    """Stores the logits and their statistics. Those are of the rounded logits, so a row's probabilities sum to 1."""
    stored = affine(recording, Terms(input, linear_weight, linear_bias, is_linear=True))
    rounded = recording.apply(_ROUNDINGS[stored.dtype], stored) if stored.dtype in _ROUNDINGS else stored
    values = _capped(recording, rounded, scale, cap)
    results = [(stored, logits), (recording.reduce("logsumexp", values, [1], log_sums.dtype), log_sums)]
    if sums:
        weighted = recording.apply("mul", values, weight, dtype=values.dtype) if weight else values
        results.append((recording.reduce("sum", weighted, [1], sums.dtype), sums))
    return [recording.store(*pair) for pair in results]


def _logits_gradient(
    recording: Recording, logits: Node, classes: Node, log_sums: Node, targets: Node, of_softmax: Node, of_target: Node,
    of_each: Any, weight: Any, scale: Any, cap: Any,
) -> Node:  # fmt: skip
    apply, values = recording.apply, _capped(recording, logits, scale, cap)
    grad = apply("mul", apply("exp", apply("sub", values, log_sums)), of_softmax)
    grad = apply("sub", grad, apply("where", apply("eq", classes, targets), of_target, 0.0))
    if of_each:
        grad = apply("sub", grad, apply("mul", of_each, weight) if weight else of_each)
    if cap is not None:
        grad = apply("mul", grad, apply("sub", 1.0, apply("mul", *[apply("div", values, cap)] * 2)))
    grad = grad if scale is None else apply("mul", grad, scale)
    return recording.store(recording.cast(grad, logits.dtype), logits)


def _product(recording: Recording, a: Node, b: Node, dtype: torch.dtype) -> Node:
    """Multiplies without the checks of `affine`, since a quantised `b` has its blocks across K in a gradient."""
    b = recording.dequantize(b.arguments, b.attribute, operand_dtype(a, b)) if b.is_quantized else b
    return recording.product(a, b, dtype)


def _scaled_product(recording: Recording, a: Node, b: Node, factor: Any, dtype: torch.dtype) -> Node:
    product = _product(recording, a, b, dtype)
    return _scaled(recording, product, factor, dtype) if factor else product


def _added_product(recording: Recording, a: Node, b: Node, out: Node) -> Node:
    return recording.store(recording.apply("add", _product(recording, a, b, out.dtype), out), out)


def _scaled(recording: Recording, values: Node, factor: Node, dtype: torch.dtype) -> Node:
    return recording.apply("mul", values, factor, dtype=dtype)

"""`linear_cross_entropy` and the checks on its arguments. `frontend/loss.py` computes it."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from gemmsmith.frontend.loss import MOST_CLASSES, Options, head_loss
from gemmsmith.frontend.products import FLOATS, INDEX_DTYPES, autocast, check_dtype
from gemmsmith.frontend.quantized import is_plain
from gemmsmith.frontend.sharded import is_dtensor

_REDUCTIONS = ("mean", "sum", "none")


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    chunk_tokens: int | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias).float(), target)`, a chunk of tokens at a time.

    `input` is `[..., H]`, `linear_weight` `[V, H]` and perhaps quantised, and `target` `[...]`, of class indices.
    `weight`, `reduction`, `ignore_index` and `label_smoothing` are PyTorch's. With `softcap`, the logits are
    `softcap * tanh(logits / softcap)`. `z_loss` adds that much of the square of their log-sum-exp to each token's loss.
    A target out of range raises on a CPU, and gives NaN on a GPU.

    >>> linear_cross_entropy(torch.ones(3, 8), torch.ones(4, 8), torch.tensor([0, 3, -100]), reduction="none")
    tensor([1.3863, 1.3863, 0.0000])
    """
    options = checked_options(reduction, ignore_index, label_smoothing, softcap, z_loss, chunk_tokens)
    return checked_loss(input, linear_weight, target, linear_bias, weight, options)


def checked_options(
    reduction: Any = "mean", ignore_index: Any = -100, label_smoothing: Any = 0.0, softcap: Any = None,
    z_loss: Any = 0.0, chunk_tokens: Any = None,
) -> Options:  # fmt: skip
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction={reduction!r} is unknown; use one of {', '.join(map(repr, _REDUCTIONS))}")
    ignore_index = _number("ignore_index", -100 if ignore_index is None else ignore_index, int, -(2**63), 2**63 - 1)
    return Options(
        reduction,
        ignore_index,
        _number("label_smoothing", label_smoothing, float, 0, 1),
        None if softcap is None else _number("softcap", softcap, float, 1e-30, 1e30),
        _number("z_loss", z_loss, float, 0, 1e30),
        None if chunk_tokens is None else _number("chunk_tokens", chunk_tokens, int, 1, math.inf),
    )


def _number(name: str, value: Any, kind: Any, least: float, most: float) -> Any:
    if isinstance(value, bool) or not isinstance(
        value, (int, numbers.Integral) if kind is int else (float, numbers.Real)
    ):
        raise TypeError(f"{name} must be {'an integer' if kind is int else 'a number'}, not {type(value).__name__}")
    if not least <= kind(value) <= most:
        raise ValueError(f"{name}={value} must be from {least:g} to {most:g}")
    return kind(value)


def checked_loss(input: Any, linear_weight: Any, target: Any, bias: Any, weight: Any, options: Options) -> Tensor:
    given = {"input": input, "linear_weight": linear_weight, "target": target}
    given |= {name: one for name, one in (("linear_bias", bias), ("weight", weight)) if one is not None}
    for name, tensor in given.items():
        _check_tensor(name, tensor, input)
    input, linear_weight, bias = autocast((input, linear_weight), (bias,))
    check_dtype("input", input.dtype, FLOATS)
    check_dtype("target", target.dtype, (*INDEX_DTYPES, torch.uint8), "but holds class indices, and so")
    if is_plain(linear_weight):
        check_dtype("linear_weight", linear_weight.dtype, (input.dtype,))
    for name, vector in (("linear_bias", bias), ("weight", weight)):
        if vector is not None:
            check_dtype(name, vector.dtype, (input.dtype, torch.float32))
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("weight, of the classes, has no gradient; detach it")
    _check_shapes(given)
    if type(target) is Tensor and target.is_cpu and not torch.compiler.is_compiling():
        _check_range(target.long(), len(linear_weight), options.ignore_index)
    return head_loss(input, linear_weight, target, bias, weight, options)


def _check_tensor(name: str, tensor: Any, input: Tensor) -> None:
    if not isinstance(tensor, Tensor) or not (is_plain(tensor) or name == "linear_weight"):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if is_dtensor(tensor) or tensor.is_nested:
        way_out = ".values()" if tensor.is_nested else ".full_tensor()"
        raise TypeError(f"{name} is a {type(tensor).__name__}, and must be a dense tensor; pass its {way_out}")
    if tensor.device != input.device:
        raise ValueError(f"{name} is on {tensor.device} and input on {input.device}; all must be on one device")


def _check_shapes(tensors: dict[str, Tensor]) -> None:
    input, weight = tensors["input"], tensors["linear_weight"]
    if input.ndim == 0:
        raise ValueError("input must have at least one dimension")
    if weight.ndim != 2 or not 0 < weight.shape[0] <= MOST_CLASSES:
        raise ValueError(f"linear_weight has shape {tuple(weight.shape)} and must be [V, H], with V from 1 to 2^24")
    classes = weight.shape[0]
    shapes = {"linear_weight": (classes, input.shape[-1]), "target": input.shape[:-1]}
    for name, shape in (shapes | {"linear_bias": (classes,), "weight": (classes,)}).items():
        if name in tensors and tuple(tensors[name].shape) != tuple(shape):
            raise ValueError(f"{name} has shape {tuple(tensors[name].shape)} and must have {tuple(shape)}")


def _check_range(target: Tensor, classes: int, ignore_index: int) -> None:
    if len(stray := target[((target < 0) | (target >= classes)) & (target != ignore_index)]):
        raise IndexError(f"target has {int(stray[0])}, which is no class from 0 to {classes - 1} and not ignore_index")

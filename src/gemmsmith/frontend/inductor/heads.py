"""The pass on Dynamo's graph, which fuses a head with the `cross_entropy` that alone reads its logits.

It comes before the gradients are taken, since the fused loss has its own.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from gemmsmith import internals
from gemmsmith.frontend.loss import MOST_CLASSES, Options, head_loss
from gemmsmith.frontend.quantized import is_plain
from gemmsmith.frontend.sharded import is_dtensor

_SAME_VALUES = ("float", "to", "contiguous", "view", "reshape", "flatten")


class _Path(NamedTuple):
    """The way from a head to its loss."""

    nodes: list[Any]  # From the last to the `F.linear`.
    cuts: list[Any]  # The subscripts that pick rows, in their order.


def fuse_heads(module: fx.GraphModule, is_ours: Callable[[torch.device], bool]) -> None:
    if internals.has_transforms(module.graph):
        return
    for loss in module.graph.find_nodes(op="call_function", target=F.cross_entropy):
        given = inspect.signature(F.cross_entropy).bind(*loss.args, **loss.kwargs)
        given.apply_defaults()
        logits, target, weight, size_average, ignore_index, reduce, reduction, smoothing = given.args
        is_usual = (size_average, reduce) == (None, None) and _is_constant((ignore_index, smoothing))
        is_usual &= reduction in ("mean", "sum", "none")
        is_usual &= _value(logits).ndim == 2 and _value(target).dtype == torch.int64
        if not is_usual or (weight and _value(weight).requires_grad) or not is_ours(_value(loss).device):
            continue
        if (path := _path_to(logits)) and _is_a_head(head := path.nodes[-1]) and _can_move(head, loss):
            options = reduction, ignore_index, float(smoothing)
            with module.graph.inserting_before(loss):
                arguments = *(*head.args, None)[:3], target, weight, path.cuts, options, _value(loss).dtype
                fused = module.graph.call_function(_fused_loss, arguments)
            fused.meta = loss.meta
            loss.replace_all_uses_with(fused)
            for node in (loss, *path.nodes):
                module.graph.erase_node(node)
            module.recompile()


def _fused_loss(
    x: Tensor, weight: Tensor, bias: Any, target: Tensor, class_weights: Any, cuts: Any, options: Any, dtype: Any
) -> Tensor:
    for cut in cuts:
        x = x[cut]
    # Counting the chunks of a dynamic size would need a guard, which the model's own code does not have.
    options = Options(*options)._replace(is_one_chunk=not isinstance(target.numel(), int))
    return head_loss(x, weight, target, bias, class_weights, options).to(dtype)


def _value(node: Any) -> Any:
    return node.meta.get("example_value")


def _is_constant(arguments: Any) -> bool:
    nodes: list[fx.Node] = []
    fx.map_arg(arguments, nodes.append)
    return not nodes


def _is_a_view(node: fx.Node) -> bool:
    return node.target is operator.getitem or (node.op == "call_method" and node.target in _SAME_VALUES)


def _path_to(node: Any) -> _Path | None:
    """Follows logits back through what picks some rows, and then only regroups or widens them."""
    path = _Path([node], [])
    while node.target is not F.linear and len(node.users) == 1 and _is_a_view(node):
        before, after = _value(node.args[0]), _value(node)
        if not isinstance(before, Tensor) or after.dtype not in (before.dtype, torch.float32):
            return None
        if after.device != before.device or repr(after.shape[-1:]) != repr(before.shape[-1:]):
            return None
        if node.target is operator.getitem:
            if not _picks_rows(node.args[1], before.ndim):
                return None
            path.cuts.insert(0, node.args[1])
        elif path.cuts and repr(after.shape) != repr(before.shape):
            return None
        path.nodes.append(node := node.args[0])
    return path if node.target is F.linear and len(node.users) == 1 else None


def _picks_rows(subscript: Any, rank: int) -> bool:
    items = subscript if isinstance(subscript, tuple) else (subscript,)
    if not (items and _is_constant(items) and all(item is ... or isinstance(item, slice) for item in items)):
        return False
    slices = [item for item in items if item is not ...]
    reaches_classes = len(slices) == rank or (... in items and items[-1] is not ...)
    return not reaches_classes or slices[-1] == slice(None)


def _is_a_head(linear: Any) -> bool:
    """Whether it is a 16-bit product of dense tensors, with a fixed count of classes."""
    if linear.kwargs or _value(linear).dtype not in (torch.bfloat16, torch.float16):
        return False
    x, weight, *bias = tensors = [_value(argument) for argument in linear.args if argument is not None]
    if any(is_dtensor(tensor) or tensor.is_nested for tensor in tensors) or not is_plain(x):
        return False
    classes = weight.shape[0]
    is_a_layer = weight.ndim == 2 and all(vector.ndim == 1 for vector in bias)
    return is_a_layer and isinstance(classes, int) and 0 < classes <= MOST_CLASSES


def _can_move(head: fx.Node, loss: fx.Node) -> bool:
    """Says whether the head can move to its loss: nothing between may change its operands, autocast or grad mode."""
    node = head.next
    while node is not loss and (_is_a_view(node) or node.target in ("size", F.pad)):
        node = node.next
    return node is loss

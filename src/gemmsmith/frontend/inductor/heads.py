"""The pass on Dynamo's graph, which fuses a head with the `cross_entropy` that alone reads its logits.

It comes before the gradients are taken, since the fused loss has its own.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from gemmsmith.frontend.loss import MOST_CLASSES, Options, head_loss
from gemmsmith.frontend.quantized import is_plain

_HALVES = (torch.bfloat16, torch.float16)
_SAME_VALUES = ("float", "to", "contiguous", "view", "reshape", "flatten")


def fuse_heads(module: fx.GraphModule, is_ours: Callable[[torch.device], bool]) -> None:
    graph = module.graph
    for loss in graph.find_nodes(op="call_function", target=F.cross_entropy):
        given = inspect.signature(F.cross_entropy).bind(*loss.args, **loss.kwargs)
        given.apply_defaults()
        logits, target, weight, size_average, ignore_index, reduce, reduction, smoothing = given.args
        is_usual = size_average is None and reduce is None and not _nodes_in((ignore_index, smoothing))
        if not (is_usual and _value(logits).ndim == 2 and _value(target).dtype == torch.int64):
            continue
        head, *path = _path_from_a_head(logits) or [None]
        if not head or not is_ours(_value(head).device) or (weight and _value(weight).requires_grad):
            continue
        cuts = [node.args[1] for node in path if node.target is operator.getitem]
        options = reduction, ignore_index, float(smoothing)
        with graph.inserting_before(loss):
            arguments = *(*head.args, None)[:3], target, weight, cuts, options, _value(loss).dtype
            fused = graph.call_function(_fused_loss, arguments)
        fused.meta = loss.meta
        loss.replace_all_uses_with(fused)
        for node in (loss, *reversed(path), head):
            graph.erase_node(node)
        module.recompile()


def _nodes_in(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(arguments, found.append)
    return found


def _fused_loss(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    target: Tensor,
    class_weights: Any,
    cuts: Any,
    options: Any,
    dtype: torch.dtype,
) -> Tensor:
    for cut in cuts:
        x = x[cut]
    return head_loss(x, weight, target, bias, class_weights, Options(*options)).to(dtype)


def _value(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _path_from_a_head(logits: fx.Node) -> list[fx.Node] | None:
    """Lists a 16-bit `F.linear` and the nodes from it to its logits, if nothing else uses any or comes between."""
    path = [logits]
    while path[0].target is not F.linear:
        if len(path[0].users) != 1 or not _keeps_the_logits(path[0]):
            return None
        path.insert(0, path[0].args[0])  # type: ignore[arg-type]
    head, (loss,) = path[0], logits.users if len(logits.users) == 1 else (None,)
    if not loss or len(head.users) != 1 or head.kwargs or _value(head).dtype not in _HALVES:
        return None
    x, weight, *bias = (one and _value(one) for one in head.args)  # type: ignore[arg-type]
    tensors = [tensor for tensor in (x, weight, *bias) if tensor is not None]
    if any(hasattr(tensor, "to_local") or tensor.is_nested for tensor in tensors) or not is_plain(x):
        return None
    if weight.ndim != 2 or not isinstance(classes := weight.shape[0], int) or not 0 < classes <= MOST_CLASSES:
        return None
    if any(one is not None and one.ndim != 1 for one in bias):
        return None
    ranks = [_value(node).ndim for node in path if node.target is operator.getitem]
    return path if set(ranks) <= {x.ndim} and _cuts_come_first(path) and _only_views_between(head, loss) else None


def _keeps_the_logits(node: fx.Node) -> bool:
    """Whether a node only widens them, groups their rows differently or picks some rows."""
    is_cut = node.target is operator.getitem
    if not (is_cut or (node.op == "call_method" and node.target in _SAME_VALUES)):
        return False
    before, after = _value(node.args[0]), _value(node)  # type: ignore[arg-type]
    if not isinstance(before, Tensor) or after.dtype not in (before.dtype, torch.float32) or not after.ndim:
        return False
    if is_cut:
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        spares_columns = index[-1] == slice(None) or (len(index) < before.ndim and ... not in index)
        return spares_columns and all(item is ... or isinstance(item, slice) for item in index) and not _nodes_in(index)
    return after.device == before.device and repr(after.shape[-1]) == repr(before.shape[-1])


def _cuts_come_first(path: list[fx.Node]) -> bool:
    shapes = [repr(_value(node).shape) for node in path]
    regrouped = [at for at in range(1, len(path)) if path[at].op == "call_method" and shapes[at] != shapes[at - 1]]
    return not any(node.target is operator.getitem for node in path[min(regrouped, default=len(path)) :])


def _only_views_between(head: fx.Node, loss: fx.Node) -> bool:
    """The product moves to the loss, so nothing may change its operands or the autocast and grad modes meanwhile."""
    node = head.next
    while node is not loss:
        is_view = node.target is operator.getitem or (
            node.op == "call_method" and node.target in (*_SAME_VALUES, "size")
        )
        if not (is_view or node.target is F.pad):
            return False
        node = node.next
    return True

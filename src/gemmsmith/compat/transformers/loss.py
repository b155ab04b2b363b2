"""`fused_loss=True`: a causal model's own `forward`, run with its head and its loss as one operation.

That `forward` is given a stand-in for the model, whose head only notes its input and whose loss function then uses
that. So all else that it does, such as adding a router's loss, stays its own.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from gemmsmith.api.loss import checked_loss, checked_options
from gemmsmith.nn.conversion import places_in
from gemmsmith.nn.linear import is_only_its_tensors


class _StandIn:
    def __init__(self, model: Any, replaced: dict[str, Any]) -> None:
        self.model_itself, self.replaced = model, replaced

    def __getattr__(self, name: str) -> Any:
        return self.replaced[name] if name in self.replaced else getattr(self.model_itself, name)


class _Head:
    """Stands for the head in one call, and gives logits with no columns."""

    def __init__(self, weight: Tensor, bias: Tensor | None, scale: float | None, cap: float | None) -> None:
        self.weight, self.bias, self.scale, self.cap = weight, bias, scale, cap
        self.hidden: Any = None

    def __call__(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        return hidden.detach()[..., :0]

    def loss(
        self, logits: Any, labels: Tensor, vocab_size: Any = None, num_items_in_batch: Any = None,
        ignore_index: int = -100, shift_labels: Tensor | None = None, **_: Any,
    ) -> Tensor:  # fmt: skip
        """Takes the arguments of `ForCausalLMLoss`."""
        targets = F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels
        options = checked_options("mean" if num_items_in_batch is None else "sum", ignore_index, softcap=self.cap)
        rows, device = self.hidden.flatten(0, -2), self.hidden.device
        options = options._replace(logit_scale=self.scale)
        loss = checked_loss(rows, self.weight, targets.flatten().to(device), self.bias, None, options)
        if num_items_in_batch is None:
            return loss
        return loss / (num_items_in_batch.to(device) if torch.is_tensor(num_items_in_batch) else num_items_in_batch)


def _fused_forward(model: Any, name: str, scale: float | None, cap: float | None, /, *args: Any, **kwargs: Any) -> Any:
    if not model.training or kwargs.get("labels") is None:
        return type(model).forward(model, *args, **kwargs)
    layer = _checked_head(model, name)
    head = _Head(layer.weight, layer.bias, scale, cap)
    output = type(model).forward(_StandIn(model, {name: head, "loss_function": head.loss}), *args, **kwargs)
    if type(output) is tuple:  # A router's loss may come before the logits, which have no columns.
        return tuple(None if torch.is_tensor(one) and one.shape[-1:] == (0,) else one for one in output)
    return type(output)(**{key: value for key, value in output.items() if key != "logits"})


def _checked_head(model: Any, name: str) -> Any:
    if model.loss_function is not ForCausalLMLoss:
        raise ValueError(f"fused_loss=True needs Transformers' causal loss, and {type(model).__name__} has another")
    if not is_only_its_tensors(head := getattr(model, name)):
        raise ValueError(
            f"fused_loss=True would skip what {name} has besides its weights: an adapter, a hook or a format"
        )
    return head


def fused_forward_of(whole: Any, activation_format: str | None, ignore: Sequence[str]) -> tuple[Any, Any]:
    """Returns the causal model inside any wrapper, and its new `forward`. It raises if that would give another loss."""
    model = whole.get_base_model() if hasattr(whole, "get_base_model") else whole
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    names = [name for name, child in model.named_children() if child is head]
    if not names:
        raise ValueError(f"fused_loss=True needs a causal model with a head, and {type(model).__name__} is none")
    own = vars(model).get("forward")
    if own is not None and getattr(own, "func", None) is not _fused_forward:
        raise ValueError("fused_loss=True would skip the forward that this model was given; convert it before that")
    _checked_head(model, names[0])
    (place,) = (place for place in places_in(whole, ignore) if place.module is head)
    if activation_format and not place.left:
        raise ValueError(f"fused_loss=True cannot quantise the head's input; add ignore=[{place.name!r}]")
    cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    scale = _scale_of(model, names[0], cap)
    forward = functools.partial(_fused_forward, model, names[0], scale, cap)
    functools.update_wrapper(forward, type(model).forward.__get__(model))  # The Trainer reads its signature.
    return model, forward


class _Body:
    """Stands for the layers under the head, and for what they return."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state, self.decoder = hidden, self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Body":
        return self

    def __getitem__(self, index: Any) -> Any:
        return self.last_hidden_state if index == 0 else ()

    def __getattr__(self, name: str) -> None:
        return None


def _scale_of(model: Any, name: str, cap: float | None) -> float | None:
    """Runs `forward` on a few known logits, to find what it multiplies them by and that it does nothing else."""
    logits, seen = torch.tensor([[[2.0**-20, -300.0, -7.0, 1.0, 40.0]]], dtype=torch.float64, device="cpu"), []
    head, loss = nn.Linear(1, 5, False, "meta", torch.float64), logits.new_tensor(0.0)
    head.forward = lambda input: logits  # type: ignore[method-assign]
    replaced = {name: head, "loss_function": lambda logits, *_, **__: seen.append(logits) or loss.clone()}  # type: ignore[func-returns-value]
    replaced[model.base_model_prefix] = _Body(logits[..., :1])
    labels, why = torch.zeros(1, 1, dtype=torch.long, device="cpu"), ""
    options = {"output_router_logits": False} if hasattr(model.config, "output_router_logits") else {}
    try:
        output = type(model).forward(_StandIn(model, replaced), input_ids=labels, labels=labels, **options)
        scale = float(seen[0].flatten()[0] / logits.flatten()[0])
        expected = (logits * scale / cap).tanh() * cap if cap else logits * scale
        if len(seen) == 1 and output[0] == loss and torch.allclose(seen[0].double(), expected, 1e-6, 0):
            return None if abs(scale - 1) < 1e-9 else scale
    except Exception as error:  # It is someone else's code, on stand-ins.
        why = f" ({error!r})"
    raise ValueError(
        f"fused_loss=True cannot serve {type(model).__name__}, whose forward does more than scale and cap its logits "
        f"and pass them to its loss_function{why}"
    )

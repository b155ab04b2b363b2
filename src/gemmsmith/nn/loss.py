"""`LinearCrossEntropy`, the module that holds an output head and computes its loss without keeping the logits."""

from typing import Any

import torch
from torch import Tensor, nn

from gemmsmith.api.loss import checked_options, linear_cross_entropy
from gemmsmith.nn.linear import Linear, is_only_its_tensors

_OPTIONS = ("reduction", "ignore_index", "label_smoothing", "softcap", "z_loss", "chunk_tokens")


class LinearCrossEntropy(nn.Module):
    """A head with its loss, as in `gs.linear_cross_entropy`, and with the state dict of PyTorch's module.

    The head is `linear`, which also gives the logits for inference. With `format` it is quantised and frozen.

    >>> LinearCrossEntropy(8, 100)(torch.ones(2, 5, 8), torch.zeros(2, 5, dtype=torch.long)).shape
    torch.Size([])
    """

    __module__ = "gemmsmith.nn"

    weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        format: str | None = None,
        weight: Tensor | None = None,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        chunk_tokens: int | None = None,
    ) -> None:
        super().__init__()
        options = checked_options(reduction, ignore_index, label_smoothing, softcap, z_loss, chunk_tokens)
        if weight is not None and not (isinstance(weight, Tensor) and weight.shape == (num_classes,)):
            raise ValueError(f"weight must be a tensor of shape ({num_classes},), with a value for each class")
        for name in _OPTIONS:
            setattr(self, name, getattr(options, name))
        self.register_buffer("weight", weight)
        self.linear = Linear(in_features, num_classes, bias, device, dtype, format=format)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if not is_only_its_tensors(head := self.linear):
            raise TypeError("linear has an adapter, a hook or settings of its own, which a fused loss would skip")
        options = {name: getattr(self, name) for name in _OPTIONS}
        return linear_cross_entropy(input, head.weight, target, linear_bias=head.bias, weight=self.weight, **options)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name in _OPTIONS if (value := getattr(self, name)))

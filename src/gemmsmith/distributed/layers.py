"""Linear layers whose weight is divided among the ranks, between activations that are divided by rows."""

import math
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gemmsmith.api.epilogues import Activation
from gemmsmith.distributed.checks import check_count, check_flag
from gemmsmith.distributed.communicator import Communicator
from gemmsmith.distributed.rows import Operand
from gemmsmith.nn.converters import computes_linear
from gemmsmith.nn.linear import Linear

Group = dist.ProcessGroup | Communicator | None


class _ParallelLinear(nn.Module):
    _divided: ClassVar[int]  # The weight's dimension.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group: Group = None,
        activation: Activation | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.communicator = group if isinstance(group, Communicator) else Communicator(group)
        self.in_features, self.out_features, self.activation = in_features, out_features, activation
        shape, names, size = [out_features, in_features], ("out_features", "in_features"), self.communicator.size
        for name, count in zip(names, shape, strict=True):
            check_count(name, count, 1)
        check_flag("bias", bias)
        if shape[self._divided] % size:
            raise ValueError(f"{names[self._divided]}={shape[self._divided]} must be a multiple of the {size} ranks")
        shape[self._divided] //= size
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(shape[0], device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weight as `nn.Linear` does, differently even on ranks that share a seed, and zeroes the bias."""
        if self.weight.is_meta:
            return
        seed, bound = int(torch.randint(2**62, (), device="cpu")), 1 / math.sqrt(self.in_features)
        generator = torch.Generator(self.weight.device).manual_seed(seed + self.communicator.rank)
        nn.init.uniform_(self.weight, -bound, bound, generator)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, group: Group = None, activation: Activation | None = None) -> Self:
        """Returns a layer with a copy of this rank's share of `linear`, which every rank holds."""
        _check_whole_layer(linear, activation)
        has_bias = linear.bias is not None
        layer = cls(
            linear.in_features, linear.out_features, has_bias, group=group, activation=activation, device="meta"
        )

        def share(whole: Tensor) -> nn.Parameter:
            shard = whole.detach()
            if cls._divided < whole.ndim:
                length = whole.shape[cls._divided] // layer.communicator.size
                shard = shard.narrow(cls._divided, layer.communicator.rank * length, length)
            return nn.Parameter(shard.clone(memory_format=torch.contiguous_format), whole.requires_grad)

        layer.weight, layer.bias = share(linear.weight), share(linear.bias) if has_bias else None
        return layer

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"rank={self.communicator.rank} of {self.communicator.size}"
        )


def _check_whole_layer(linear: Any, activation: Activation | None) -> None:
    """Refuses a layer that does more than its weight, its bias and `activation` say, since only those are copied."""
    if not isinstance(linear, nn.Linear):
        raise TypeError(f"linear must be a torch.nn.Linear, not {type(linear).__name__}")
    if type(linear).forward not in (Linear.forward, nn.Linear.forward) and not computes_linear(linear):
        raise TypeError(
            f"linear is a {type(linear).__name__}, whose own forward a parallel layer would not run; "
            "give its weight and bias to a torch.nn.Linear"
        )
    if (own := getattr(linear, "activation", None)) not in (None, activation):
        raise ValueError(f"linear has activation={own!r}, which is not copied; pass the same as activation")
    for name in ("activation_format", "recipe"):
        if setting := getattr(linear, name, None):
            raise ValueError(f"linear has {name}={setting!r}, which a parallel layer lacks; set linear.{name} = None")


class ColumnParallelLinear(_ParallelLinear):
    """A linear layer whose outputs are divided among the ranks.

    It maps this rank's rows, `[M / W, ..., in_features]`, to its columns of all rows, `[M, ..., out_features / W]`.
    `weight` is `[out_features / W, in_features]`. `group` may be a `Communicator`, for its settings.
    """

    _divided = 0

    def forward(self, x: Operand) -> Any:
        return self.communicator.all_gather_matmul(x, self.weight.T, bias=self.bias, activation=self.activation)


class RowParallelLinear(_ParallelLinear):
    """A linear layer whose inputs are divided among the ranks.

    It maps this rank's columns of all rows, `[M, ..., in_features / W]`, to its rows, `[M / W, ..., out_features]`.
    `weight` is `[out_features, in_features / W]`, and every rank holds the whole bias and gets its whole gradient.
    `group` may be a `Communicator`, for its settings.
    """

    _divided = 1

    def forward(self, x: Operand) -> Any:
        return self.communicator.matmul_reduce_scatter(x, self.weight.T, bias=self.bias, activation=self.activation)

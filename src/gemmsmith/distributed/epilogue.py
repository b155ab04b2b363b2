"""The epilogue of a distributed product, and how to apply it to sums that are already made."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith import Schedule, matmul
from gemmsmith.planning.schedule import for_gradients


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Epilogue(NamedTuple):
    dtype: torch.dtype  # The operands'.
    out_dtype: Any  # A dtype, or a format's name.
    bias: Tensor | None = None
    activation: Any = None
    alpha: float = 1.0
    schedule: Schedule | None = None

    def keywords(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._fields[1:]}

    def before_activation(self) -> "Epilogue":
        """Returns the linear part of this epilogue, with a result wide enough not to be rounded."""
        wide = widened(self.dtype)
        return self._replace(out_dtype=wide, bias=None if self.bias is None else self.bias.to(wide), activation=None)

    def for_gradients(self) -> "Epilogue":
        """Returns the epilogue of the gradients' products. They keep what `matmul`'s keep of a schedule."""
        kept = for_gradients(self.schedule or Schedule())
        return Epilogue(self.dtype, self.dtype, alpha=self.alpha, schedule=None if kept == Schedule() else kept)

    def finish(self, sums: Tensor, out: Tensor | None = None) -> Any:
        """Applies all but `alpha` to `sums`, as a product with no K: one pass, with the usual rules and gradients."""
        if self.bias is None and self.activation is None and not isinstance(self.out_dtype, str):
            return sums.to(self.out_dtype) if out is None else out.copy_(sums)
        a, b = (sums.new_empty(shape, dtype=self.dtype) for shape in ((len(sums), 0), (0, sums.shape[1])))
        terms = self._replace(alpha=1.0, schedule=self.for_gradients().schedule)
        return matmul(a, b, c=sums, out=out, **terms.keywords())

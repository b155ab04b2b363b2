"""Two ways to bring tokens to their experts' ranks. `collect` sums the answers, and is the adjoint of `spread`."""

import torch
import torch.distributed as dist
from torch import Tensor

from gemmsmith.distributed.epilogue import widened
from gemmsmith.distributed.transfers import Collectives

_LEAST_STEP = 16


class Padded:
    """This dispatch sends every token to every rank, so that no size depends on the routing."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._transfers, self._size = Collectives(group), group.size()

    def spread(self, rows: Tensor, fill: int = 0) -> Tensor:
        return self._transfers.all_gather(rows)().flatten(0, 1)

    def collect(self, rows: Tensor) -> Tensor:
        by_rank = rows.unflatten(0, (self._size, len(rows) // self._size))
        return self._transfers.all_to_all(by_rank)().sum(0, dtype=widened(rows.dtype))


class Routed:
    """This dispatch sends a token once to each rank that has any of its experts. The host must learn the counts."""

    def __init__(self, group: dist.ProcessGroup, expert_ids: Tensor, experts_per_rank: int) -> None:
        self._transfers, self._count = Collectives(group), len(expert_ids)
        owners = expert_ids.div(experts_per_rank, rounding_mode="floor")
        wanted = (owners == torch.arange(group.size(), device=owners.device)[:, None, None]).any(-1)
        leaving = wanted.sum(1)
        self._leaving, self._arriving = torch.stack([leaving, self._transfers.all_to_all(leaving)()]).tolist()
        self._tokens = wanted.nonzero()[:, 1].contiguous()

    def spread(self, rows: Tensor, fill: int = 0) -> Tensor:
        """Returns the rows for this rank's experts, padded with rows of `fill` so that few different sizes occur."""
        count = sum(self._arriving)
        step = max(_LEAST_STEP, (1 << count.bit_length()) // 8)
        out = rows.new_empty(((count // step + 1) * step, rows.shape[1]))
        out[count:].fill_(fill)
        self._transfers.exchange_rows(out[:count], rows[self._tokens], self._arriving, self._leaving)
        return out

    def collect(self, rows: Tensor) -> Tensor:
        answers = rows.new_empty((len(self._tokens), rows.shape[1]))
        self._transfers.exchange_rows(answers, rows[: sum(self._arriving)], self._leaving, self._arriving)
        total = rows.new_zeros((self._count, rows.shape[1]), dtype=widened(rows.dtype))
        # A rank answers a token once, so rank by rank the order of every sum is fixed.
        for tokens, answer in zip(self._tokens.split(self._leaving), answers.split(self._leaving), strict=True):
            total.index_add_(0, tokens, answer.to(total.dtype))
        return total

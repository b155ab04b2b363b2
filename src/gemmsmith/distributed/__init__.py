"""Products that overlap with their transfers, on `torch.distributed`. docs/distributed.md is the manual."""

from gemmsmith.distributed.communicator import CommOverlapType, Communicator
from gemmsmith.distributed.experts import moe
from gemmsmith.distributed.layers import ColumnParallelLinear, RowParallelLinear
from gemmsmith.distributed.products import all_gather_matmul, matmul_reduce_scatter

__all__ = [
    "ColumnParallelLinear",
    "CommOverlapType",
    "Communicator",
    "RowParallelLinear",
    "all_gather_matmul",
    "matmul_reduce_scatter",
    "moe",
]

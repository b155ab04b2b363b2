"""Products that overlap with their transfers, on `torch.distributed`. docs/distributed.md is the manual."""

from gemmsmith.distributed.communicator import CommOverlapType, Communicator
from gemmsmith.distributed.products import all_gather_matmul, matmul_reduce_scatter

__all__ = ["CommOverlapType", "Communicator", "all_gather_matmul", "matmul_reduce_scatter"]

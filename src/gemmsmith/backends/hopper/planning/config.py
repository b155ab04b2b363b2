"""`KernelConfig`: all that a Hopper kernel is compiled for but its epilogue, and what a block of it needs of an SM.

A config is in the kernel's coordinates. Under `swap`, its m is the caller's N.
"""

import math
from typing import NamedTuple

from gemmsmith.backends.hopper.planning.geometry import WGMMA_M
from gemmsmith.backends.hopper.planning.quantized import ADAPTER_K
from gemmsmith.backends.hopper.planning.registers import Threads
from gemmsmith.backends.hopper.planning.shared_memory import MAP_BYTES, SharedMemory
from gemmsmith.backends.hopper.planning.traits import ExchangeTraits, TensorTraits
from gemmsmith.formats.table import UINT4
from gemmsmith.ir.gemm import Gemm, GemmTensor
from gemmsmith.ir.kernels import HeadForm


class KernelConfig(NamedTuple):
    swap: bool
    tile: tuple[int, int, int]
    warp_tile: tuple[int, int]
    pipeline: str
    prefetch_gap: int
    cluster: tuple[int, int]
    reduction: str | None
    memory_order: str | None
    on_chip_splits: int
    padded: tuple[bool, bool]  # Which operands are copied first, so that TMA can address them.
    batch_rank: int
    dual_side: int | None
    grouping: str | None
    tensormap_update: str | None
    main_loop: str
    scales: tuple[TensorTraits | None, TensorTraits | None]
    output_scales: tuple[TensorTraits, ...]
    consumers: int
    threads: Threads
    shared: SharedMemory
    segment_axis: str
    segments: int
    heads: HeadForm | None
    adapters: int
    adapter_operands: tuple[TensorTraits, ...]
    exchange: ExchangeTraits | None

    @property
    def tensors(self) -> tuple[TensorTraits, ...]:
        return self.shared.tensors

    @property
    def of_adapters(self) -> "KernelConfig":
        """The config with an adapter's operands and step in place of the main loop's."""
        shared = self.shared._replace(tensors=self.adapter_operands)
        return self._replace(tile=(*self.tile[:2], ADAPTER_K), shared=shared)

    @property
    def scale_tensors(self) -> tuple[TensorTraits, ...]:
        sides = (0, 1) if self.dual_side is None else (0, 1, self.dual_side)
        return (*filter(None, (self.scales[side] for side in sides)), *self.output_scales)

    @property
    def products(self) -> int:
        return 1 if self.dual_side is None else 2

    @property
    def loaded_tile(self) -> tuple[int, int, int]:
        """The rows of A, the rows of B and the depth of one stage, counting both operands of a dual GEMM's side."""
        m, n, k = self.tile
        return m * (2 if self.dual_side == 0 else 1), n * (2 if self.dual_side == 1 else 1), k

    @property
    def cluster_tile(self) -> tuple[int, int, int]:
        return self.tile[0] * self.cluster[0], self.tile[1] * self.cluster[1], self.tile[2]

    @property
    def multicast_blocks(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def cluster_blocks(self) -> int:
        return self.multicast_blocks * (self.on_chip_splits if self.reduction == "cluster" else 1)

    @property
    def slices(self) -> int:
        """How many warpgroups' accumulators make up a cluster's tile."""
        return self.multicast_blocks * self.tile[0] * self.tile[1] // (self.warp_tile[0] * self.warp_tile[1])

    @property
    def chunks(self) -> int:
        return self.warp_tile[0] // WGMMA_M * self.warp_tile[1] // self.shared.chunk_n

    @property
    def bundles(self) -> int:
        return math.prod(self.warp_tile) // math.prod(self.shared.bundle)

    @property
    def map_slot_bytes(self) -> int:
        """The bytes of the tensor maps that a worker of a list rewrites. maps.cuh lays them out."""
        slots = (self.shared.stages + 1 + self.consumers) * (self.grouping == "list")
        return self.cluster_blocks * slots * len(self.tensors) * MAP_BYTES

    @property
    def load(self) -> str:
        return "threads" if any(operand.access == "threads" for operand in self.tensors[:2]) else "tma"

    @property
    def store(self) -> str:
        return self.shared.store

    def side_of(self, name: str) -> int:
        """Says which of the kernel's operands the caller's "a" or "b" is."""
        return (name == "b") ^ self.swap

    def widens(self, gemm: Gemm) -> bool:
        """Says whether the kernel takes the Gemm's weights as the copies that `widening.py` describes."""
        return self.main_loop == "fp8" and gemm.b.dtype == UINT4

    def copied_operands(self, gemm: Gemm) -> list[GemmTensor]:
        """Lists the operands that get a padded copy, each with its lines the way that its copy has them."""
        copied = []
        for operand in gemm.operands:
            if self.padded[side := self.side_of(operand.side)]:
                keeps_lines = (operand.layout.row_major == (operand.side == "a")) == self.tensors[side].row_major
                copied.append(operand if keeps_lines else operand._replace(layout=operand.layout.turned))
        return copied

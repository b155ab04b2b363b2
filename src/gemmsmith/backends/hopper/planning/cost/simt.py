"""A config of `simt.cu`, and an estimate of its time: the slowest of issue, L1, L2, device memory and latency."""

from functools import lru_cache
from typing import NamedTuple

from gemmsmith.backends.hopper.planning.cost.traffic import LINE_BYTES
from gemmsmith.ir.gemm import Gemm
from gemmsmith.ir.layout import SECTOR_BYTES, Layout
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.grid import Grid

THREAD_BITS = 8
THREADS = 1 << THREAD_BITS

WARP_BITS = 5


class SimtConfig(NamedTuple):
    """How threads are dealt, in the caller's coordinates. Only a thread's tile, run and sums are compiled in."""

    swap: bool  # Whether the kernel's m, whose tiles follow each other, is the caller's N.
    thread_tile: tuple[int, int]
    run: int  # The places along K that a thread loads at once.
    bits: tuple[int, int, int]  # Of a thread's index, for M, N and K. The rest are for the batch.
    order: str  # Of those three, from the lowest bits up.
    sum_bytes: int  # 8 where fp32 operands are summed in fp64.

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.thread_tile[0] << self.bits[0], self.thread_tile[1] << self.bits[1], 1 << self.bits[2]

    @property
    def sums(self) -> int:
        return self.thread_tile[0] * self.thread_tile[1]

    @property
    def step(self) -> int:
        return self.run << self.bits[2]

    @property
    def fields(self) -> dict[str, tuple[int, int]]:
        """The first bit and the count of bits for "m", "n", "k" and "batch"."""
        fields, first = {}, 0
        for axis in self.order:
            fields[axis] = first, self.bits["mnk".index(axis)]
            first += fields[axis][1]
        return fields | {"batch": (first, THREAD_BITS - first)}

    @property
    def shared_bytes(self) -> int:
        """The shared memory in which warps exchange their sums."""
        return self.sum_bytes * self.sums * THREADS


class Rates(NamedTuple):
    """Times are microseconds. Those of work are for one warp on one SM. tools/fit_costs.py fits them."""

    launch: float = 1.08
    thread: float = 0.0182  # Finding its share,
    stored: float = 0.000435  # each value that it stores,
    loaded: float = 0.0011  # each that it loads,
    multiplied: float = 0.000149  # each product,
    shuffled: float = 0.00222  # each word of a sum that it exchanges,
    converted: float = 0.00105  # and each value that it takes to fp64 or back.
    line: float = 0.000322  # In L1, for each that a load touches,
    stored_sector: float = 0.000659  # and for each that a store does.
    l2_bytes: float = 7.74e6
    memory_use: float = 0.978
    latency: float = 0.4  # Of a run's loads,
    block: float = 0.00375  # of a block's start and end,
    exchange: float = 0.0744  # and of an exchange among warps.
    counter: float = 1.24
    summed_split: float = 0.321


RATES = Rates()


def estimate_us(config: SimtConfig, grid: Grid, gemm: Gemm, gpu: Gpu, rates: Rates) -> float:
    (rows, columns), sums, k_bits = config.thread_tile, config.sums, config.bits[2]
    steps = -(-grid.k_steps // grid.splits)
    places = min(steps * config.run, -(-gemm.k // grid.splits >> k_bits) or 1)  # Along K, that a thread loads.
    a_lines, b_lines, a_bytes, b_bytes, sectors = _accesses(config, gemm.a, gemm.b, gemm.outputs[0].layout)
    blocks = -(-grid.workers // gpu.sm_count)  # Of the busiest SM.
    warps = blocks * THREADS >> WARP_BITS

    words = config.sum_bytes // 4
    finishing = rates.stored * (1 + gemm.epilogue.instructions / 8) + rates.shuffled * k_bits * words
    issue = rates.thread + sums * finishing
    issue += steps * config.run * ((rows + columns) * rates.loaded + sums * words * rates.multiplied)
    issue += (words - 1) * (steps * config.run * (rows + columns) + sums) * rates.converted
    matrices = len(gemm.inputs) + len(gemm.outputs)
    l1 = places * (rows * a_lines + columns * b_lines) * rates.line + sums * matrices * sectors * rates.stored_sector
    l2 = grid.workers * places * (a_bytes + b_bytes) / rates.l2_bytes
    memory = gemm.bytes / (gpu.bytes_per_us * rates.memory_use)
    exchanges = max(0, min(k_bits, sum(config.fields["k"]) - WARP_BITS)) * rates.exchange
    waves = -(-blocks // (2 if sums * words > 16 else 3 if sums * words > 4 else 5))
    latency = waves * (steps * rates.latency + rates.block + exchanges)
    total = rates.launch + sum(time**3 for time in (warps * issue, warps * l1, l2, memory, latency)) ** (1 / 3)
    if grid.splits > 1:
        total += rates.counter + exchanges + rates.summed_split * -(-grid.splits >> k_bits)
    return float(total)


@lru_cache(maxsize=1024)
def _accesses(config: SimtConfig, a: Layout, b: Layout, result: Layout) -> tuple[float, float, float, float, float]:
    """Returns the lines of a warp's load of a and of b, a block's bytes of each at one place, and a store's sectors."""
    in_warp = {axis: 1 << max(0, min(bits, WARP_BITS - first)) for axis, (first, bits) in config.fields.items()}
    in_block = dict(zip("mnk", config.tile, strict=True)) | {"batch": 1 << config.fields["batch"][1]}
    operands = (a, "mk"), (b, "kn")
    a_lines, b_lines = (_touched(layout, axes, in_warp, LINE_BYTES) for layout, axes in operands)
    whole_run = in_block | {"k": config.step}
    a_bytes, b_bytes = (_touched(*operand, whole_run, SECTOR_BYTES) * SECTOR_BYTES / config.run for operand in operands)
    return a_lines, b_lines, a_bytes, b_bytes, _touched(result, "mn", in_warp, SECTOR_BYTES)


def _touched(layout: Layout, axes: str, counts: dict[str, int], unit: int) -> float:
    """Estimates how many aligned pieces of `unit` bytes hold a box of elements."""
    size, pieces = layout.dtype.itemsize, 1
    sides = (
        (layout.row_stride, min(layout.rows, counts[axes[0]])),
        (layout.column_stride, min(layout.columns, counts[axes[1]])),
        (layout.batch_strides[-1], counts["batch"]),
    )
    length = size
    for stride, count in sorted(sides):
        if stride * size < length + unit:
            length += (count - 1) * stride * size
        else:
            pieces *= count
    return pieces * (1 + (length - size) / unit)

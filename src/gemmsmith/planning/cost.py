"""Estimates how long a block design and a grid take."""

from gemmsmith.planning.block import Block
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.grid import Grid, resident_workers


def estimate_us(nbytes: int, block: Block, grid: Grid, gpu: Gpu, reserved_sms: int) -> float:
    m, n, k = block.tile
    step = max(m * n * k / 2048, (m + n) * k * 2 / 40) / 1600
    waves = -(-grid.tiles * grid.parties // min(max(1, grid.workers), resident_workers(block, gpu, reserved_sms)))
    return (
        2 + max(waves * (grid.k_steps / grid.splits * step + 1), nbytes / gpu.bytes_per_us) + bool(block.reduction) * 2
    )

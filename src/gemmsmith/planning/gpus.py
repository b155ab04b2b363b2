"""Descriptions of GPUs. Rates are what a large product sustains, not the data sheet's."""

from dataclasses import dataclass, replace

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    architecture: str
    sm_count: int
    shared_bytes: int  # The most that one block may have.
    l2_bytes: int
    bytes_per_us: float
    flops_per_us: float  # Dense, with 16-bit operands.
    # How many clusters of 1, 2, ... blocks run at once, a block to an SM. SMs come in uneven groups.
    resident_clusters: tuple[int, ...] = ()

    @property
    def is_hopper(self) -> bool:
        return self.architecture == "sm_90"

    def floor_us(self, flops: int, nbytes: int) -> float:
        return max(flops / self.flops_per_us, nbytes / self.bytes_per_us)


_H100 = Gpu("H100", "sm_90", 132, 227 * KIB, 50 * MIB, 3.07e6, 8.0e8, (132, 66, 39, 30, 22, 17, 15, 15))

# Only the H100's rates are measured. The others are about nine tenths of the data sheet's.
GPUS = {
    "h100": _H100,
    "h200": replace(_H100, name="H200", l2_bytes=60 * MIB, bytes_per_us=4.3e6),
    "a100": Gpu("A100", "sm_80", 108, 163 * KIB, 40 * MIB, 1.8e6, 2.8e8),
    "l40s": Gpu("L40S", "sm_89", 142, 99 * KIB, 96 * MIB, 0.78e6, 3.2e8),
    "b200": Gpu("B200", "sm_100", 148, 227 * KIB, 126 * MIB, 7.0e6, 2.0e9),
    "mi300": Gpu("MI300X", "gfx942", 304, 64 * KIB, 32 * MIB, 4.8e6, 1.2e9),
    "mi355": Gpu("MI355X", "gfx950", 256, 160 * KIB, 32 * MIB, 7.2e6, 2.2e9),
}

# Stands for any device that is not a GPU, so that a plan always has an order of magnitude.
HOST = Gpu("CPU", "host", 1, 0, 0, 2e4, 1e5)


def gpu_named(name: str) -> Gpu:
    if not isinstance(name, str) or name.lower() not in GPUS:
        raise ValueError(f"gpu={name!r} is unknown; use one of {', '.join(GPUS)}")
    return GPUS[name.lower()]

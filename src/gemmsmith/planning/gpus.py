"""Descriptions of GPUs. Rates are what a large product sustains, not the data sheet's."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

KIB, MIB = 1 << 10, 1 << 20

_TIMED = re.compile(r"\bH[12]00\b")
_SLOW_FP64 = re.compile(r"\bH(800|20)\b")  # Their data sheets give about 1 TFLOPS.


class Features(NamedTuple):
    """What a chip offers a Triton kernel."""

    fp8: str | None = None  # The encoding that its matrix instruction takes: "ocp" or "fnuz".
    tf32: bool = False
    descriptors: bool = False  # TMA, with descriptors made on the device.
    dependent_launch: bool = False
    specializes_warps: bool = False
    block_scaled_rows: int = 0  # The least tile for which it multiplies MX operands as they are, or 0 if it never does.
    warp_size: int = 32


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    architecture: str
    sm_count: int
    shared_bytes: int  # The most that one block may have.
    l2_bytes: int
    bytes_per_us: float
    flops_per_us: float  # Dense, with 16-bit operands.
    features: Features = Features()  # noqa: RUF009
    backends: tuple[str, ...] = ("triton",)  # Those with kernels for it, in the order of preference.
    # How many clusters of 1, 2, ... blocks run at once, a block to an SM. SMs come in uneven groups.
    resident_clusters: tuple[int, ...] = ()
    missing: tuple[tuple[str, str], ...] = ()  # Each back end that this machine cannot run, with what to install.
    is_green: bool = False  # Whether it is the part of a GPU that a green context has.

    @property
    def usable_backends(self) -> list[str]:
        """The back ends that have kernels for it, and that this machine can run."""
        return [name for name in self.backends if name not in dict(self.missing)]

    @property
    def runs_hopper(self) -> bool:
        return "hopper" in self.usable_backends

    @property
    def has_quick_fp64(self) -> bool:
        """Whether it is a Hopper that multiplies fp64 about as quickly as fp32."""
        return self.architecture == "sm_90" and not _SLOW_FP64.search(self.name)

    @property
    def is_timed(self) -> bool:
        """Whether our kernels have been raced against PyTorch's on such a chip."""
        return self.runs_hopper and bool(_TIMED.search(self.name))

    def floor_us(self, flops: int, nbytes: int) -> float:
        return max(flops / self.flops_per_us, nbytes / self.bytes_per_us)


_AMPERE = Features(tf32=True)
_ADA = _AMPERE._replace(fp8="ocp")
_HOPPER = _ADA._replace(descriptors=True, dependent_launch=True)
_BLACKWELL = _HOPPER._replace(specializes_warps=True, block_scaled_rows=128)
_CDNA3 = Features(fp8="fnuz", tf32=True, warp_size=64)
_CDNA4 = Features(fp8="ocp", block_scaled_rows=32, warp_size=64)

_H100 = Gpu("H100", "sm_90", 132, 227 * KIB, 50 * MIB, 3.07e6, 8.0e8, _HOPPER, ("hopper", "triton"))
_H100 = replace(_H100, resident_clusters=(132, 66, 39, 30, 22, 17, 15, 15))

# Only the H100's rates are measured. The others are about nine tenths of the data sheet's.
GPUS = {
    "h100": _H100,
    "h200": replace(_H100, name="H200", l2_bytes=60 * MIB, bytes_per_us=4.3e6),
    "a100": Gpu("A100", "sm_80", 108, 163 * KIB, 40 * MIB, 1.8e6, 2.8e8, _AMPERE),
    "l40s": Gpu("L40S", "sm_89", 142, 99 * KIB, 96 * MIB, 0.78e6, 3.2e8, _ADA),
    "b200": Gpu("B200", "sm_100", 148, 227 * KIB, 126 * MIB, 7.0e6, 2.0e9, _BLACKWELL),
    "mi300": Gpu("MI300X", "gfx942", 304, 64 * KIB, 32 * MIB, 4.8e6, 1.2e9, _CDNA3),
    "mi355": Gpu("MI355X", "gfx950", 256, 160 * KIB, 32 * MIB, 7.2e6, 2.2e9, _CDNA4),
}

# Architectures that take the kernels of one above.
_RELATIVES = {"sm_86": "sm_80", "sm_87": "sm_80", "sm_103": "sm_100", "sm_120": "sm_89", "sm_121": "sm_89"}

# The data sheet's rate of one SM's tensor cores, over the SXM's. No property of the device gives it.
_SXM_TFLOPS = 989 / 132
_HOPPER_SM_SPEEDS = {
    r"\bH20\b": 148 / 78 / _SXM_TFLOPS,
    r"\bH[18]00 PCIe": 756 / 114 / _SXM_TFLOPS,
    r"\bH[18]00 NVL": 835 / 132 / _SXM_TFLOPS,
}
_SUSTAINED_SHARE = 0.9  # Of the memory's peak.

# Stands for any device that is not a GPU, so that a plan always has an order of magnitude.
HOST = Gpu("CPU", "host", 1, 0, 0, 2e4, 1e5, backends=())
INTERPRETER = replace(GPUS["a100"], name="Triton's interpreter", architecture="host", sm_count=4)


def model_for(architecture: str, name: str) -> Gpu:
    """Returns the nearest description. An architecture that we do not know has no kernels."""
    known = _RELATIVES.get(architecture, architecture)
    models = [gpu for gpu in GPUS.values() if gpu.architecture == known] or [replace(GPUS["a100"], backends=())]
    return next((gpu for gpu in models if gpu.name in name), models[0])


def described(architecture: str, properties: Any) -> Gpu:
    """Fits the nearest description to a device's properties, which for a MIG slice are the slice's own."""
    name, sm_count = properties.name, properties.multi_processor_count
    model = model_for(architecture, name)
    speed = next((speed for pattern, speed in _HOPPER_SM_SPEEDS.items() if re.search(pattern, name)), 1)
    # Two transfers to a cycle, with the clock in kHz and the width in bits. AMD's clocks count otherwise.
    peak = properties.memory_clock_rate * properties.memory_bus_width / 4e3 if architecture.startswith("sm_") else 0
    rate = _SUSTAINED_SHARE * peak
    return replace(
        model,
        name=model.name if model.name in name else name,
        architecture=architecture,
        sm_count=sm_count,
        shared_bytes=min(model.shared_bytes, getattr(properties, "shared_memory_per_block_optin", model.shared_bytes)),
        l2_bytes=properties.L2_cache_size,
        bytes_per_us=rate if rate and abs(rate / model.bytes_per_us - 1) > 0.1 else model.bytes_per_us,
        flops_per_us=model.flops_per_us * speed * sm_count / model.sm_count,
    )


def in_green_context(gpu: Gpu, sm_count: int) -> Gpu:
    """A green context has only some of the SMs, and all of L2 and the memory."""
    name, flops = f"{gpu.name} (green context of {sm_count} SMs)", gpu.flops_per_us * sm_count / gpu.sm_count
    return replace(gpu, name=name, sm_count=sm_count, flops_per_us=flops, is_green=True)


def gpu_named(name: str) -> Gpu:
    if not isinstance(name, str) or name.lower() not in GPUS:
        raise ValueError(f"gpu={name!r} is unknown; use one of {', '.join(GPUS)}")
    return GPUS[name.lower()]

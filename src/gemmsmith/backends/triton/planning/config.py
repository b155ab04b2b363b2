"""All that a Triton kernel is compiled for, and the limits that it must keep."""

from dataclasses import dataclass, replace
from functools import cached_property

from gemmsmith.backends.triton.planning.traits import MX_BLOCK, PACKED, GemmTraits
from gemmsmith.ir.layout import PARTIAL_SIZE
from gemmsmith.planning.gpus import KIB, Gpu
from gemmsmith.planning.schedule import STREAM_REDUCTIONS, ScheduleError

_ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "e2m1": 0.5, "uint4": 0.5, "int32": 4, "int64": 8}
_MOST_ACCUMULATORS = 256 * 256
_MOST_THREADS = 1024
_REGISTERS = 65536  # Of an SM.
_BARRIER_BYTES = 2 * KIB  # With reductions' scratch, and descriptors as they are made.


@dataclass(frozen=True)
class KernelConfig:
    traits: GemmTraits
    tile: tuple[int, int, int]  # In the caller's M and N.
    warps: int
    stages: int
    swap: bool = False  # The main loop multiplies the transposes, and turns the result back.
    descriptors: bool = False  # For the operands that TMA can address.
    specialized: bool = False
    loops: bool = False  # Whether a worker may have more than one unit.
    reduction: str | None = None
    memory_order: str | None = None
    dependent_launch: bool = False
    has_fp8: bool = False  # Whether the chip converts FP8 codes itself.
    has_tensor_memory: bool = False
    has_wgmma: bool = False
    awaits_stores: bool = False  # Whether a barrier alone leaves a warp's stores in flight, as on AMD.
    tf32: bool = False

    @property
    def products(self) -> int:
        return len(self.traits.step_operands) - 1

    @property
    def is_wide(self) -> bool:
        """Triton's shapes are powers of two, so a width such as 192 is multiplied as two panels, of 128 and 64."""
        return self.tile[1].bit_count() > 1

    @property
    def left(self) -> "KernelConfig":
        """The config of the first panel, or of the only one."""
        return replace(self, tile=(self.tile[0], 1 << self.tile[1].bit_length() - 1, self.tile[2]))

    @property
    def right(self) -> "KernelConfig":
        return replace(self, tile=(self.tile[0], self.tile[1] - self.left.tile[1], self.tile[2]))

    @property
    def streams(self) -> bool:
        return self.reduction in STREAM_REDUCTIONS

    @cached_property
    def flattens(self) -> bool:
        """Whether the next tile's loads run beside this one's epilogue."""
        # With two sets of accumulators, the flattened loop makes the assembler wait for each wgmma.
        one_set = self.products == 1 and not (self.is_wide or self.traits.step_depth)
        plain = one_set and not (self.reduction or self.traits.grouping or self.traits.segment_axis)
        return self.loops and self.descriptors and plain

    @property
    def always_steps(self) -> bool:
        return self.traits.has_depth and not self.reduction

    @property
    def finish_rows(self) -> int:
        """What one block of the second kernel takes of a tile."""
        return min(self.tile[0], max(PARTIAL_SIZE, 512 // self.tile[1], self.traits.output_block[0]))

    @property
    def cache_key(self) -> str:
        """The key for Triton's cache, which sees the kernel's source and not that of these properties."""
        return f"{self!r} {self.flattens} {self.finish_rows} {self.left.tile}"

    @cached_property
    def operand_bytes(self) -> int:
        """The bytes that one K step loads."""
        traits = self.traits
        sizes = (
            element_bytes(traits.tensors[operand.index].dtype) * self.tile[operand.side]
            for operand in traits.step_operands
        )
        return int(sum(sizes) * self.tile[2])

    @cached_property
    def shared_bytes(self) -> int:
        """An estimate of what Triton allocates, which is seldom too low."""
        (m, n, k), traits = self.tile, self.traits
        stage, staged, quantized = self.operand_bytes, 0.0, traits.has_quantized_output
        for operand in traits.step_operands:
            rows, dtype = self.tile[operand.side], traits.tensors[operand.index].dtype
            if operand.scaling:
                scales = traits.tensors[operand.scales]
                count = k if operand.scaling == "loaded" else -(-k // scales.block[1])
                stage += rows * count * int(element_bytes(scales.dtype))
            as_it_is = dtype == traits.dtype != "float32" or (
                traits.dtype == "ocp" and traits.tensors[operand.index].row_major
            )
            from_registers = operand.side == self.swap and traits.tensors[operand.index].row_major and not quantized
            staged += 0 if as_it_is or from_registers else rows * k * element_bytes(traits.dtype)
        widest = max(element_bytes(tensor.dtype) for tensor in traits.tensors[len(traits.operands) :])
        turning = min(m * n * (4 if self.reduction or quantized else widest), 64 * KIB)
        ring = self.stages * stage + staged + _BARRIER_BYTES
        return int(ring + turning if self.flattens else max(ring, turning))

    def blocks_per_sm(self, gpu: Gpu) -> int:
        threads, others = (
            self.warps * gpu.features.warp_size,
            64 if self.traits.dtype in ("bfloat16", "float16") else 96,
        )
        registers = min(255, self.products * self.tile[0] * self.tile[1] // threads + others) * threads
        return max(1, min(gpu.shared_bytes // self.shared_bytes, _REGISTERS // registers, 5))


def element_bytes(dtype: str) -> float:
    return _ELEMENT_BYTES.get(dtype, 1)


def least_tile(traits: GemmTraits, gpu: Gpu, swap: bool) -> tuple[int, int, int]:
    sides = [max(16, side) for side in (*traits.output_block, 16 if traits.dtype in _ELEMENT_BYTES else 32)]
    for operand in traits.operands:
        if (access := traits.tensors[operand.index]).dtype in PACKED:
            axis = 2 if access.row_major else operand.side
            sides[axis] = max(sides[axis], MX_BLOCK)
    if traits.dtype == "mx":
        sides[swap], sides[1 - swap] = max(sides[swap], gpu.features.block_scaled_rows), max(sides[1 - swap], 32)
        sides[2] = 128
    return sides[0], sides[1], sides[2]


def can_be_wide(config: KernelConfig) -> bool:
    plain = all(tensor.dtype in ("bfloat16", "float16") for tensor in config.traits.tensors[:2])
    return plain and config.products == 1 and not (config.swap or config.reduction or config.specialized)


def check_tile(config: KernelConfig, gpu: Gpu) -> None:
    tile, least, deepest = config.tile, least_tile(config.traits, gpu, config.swap), config.traits.step_depth or 512
    most = 256, 256, min(deepest, 256) if config.descriptors else deepest
    panels = (config.left, config.right) if config.is_wide and can_be_wide(config) else (config,)
    for panel in panels:
        if any(
            side & (side - 1) or not low <= side <= high
            for side, low, high in zip(panel.tile, least, most, strict=True)
        ):
            raise ScheduleError(
                f"tile={tile} must be powers of two from {least} to {most} on the Triton back end; "
                "for one 16-bit product with no swap or reduction, n may be a sum of two"
            )
    most_warps = _MOST_THREADS // gpu.features.warp_size
    if config.warps & (config.warps - 1) or config.warps > most_warps:
        raise ScheduleError(f"warps={config.warps} must be a power of two up to {most_warps}")
    # Blackwell's tensor memory also holds MX scales, or a second set of accumulators for the next segment of K.
    is_shared = config.has_tensor_memory and (config.traits.dtype == "mx" or config.traits.segment_axis == "k")
    most_accumulators = _MOST_ACCUMULATORS // 2 if is_shared else _MOST_ACCUMULATORS
    if (accumulators := config.products * tile[0] * tile[1]) > most_accumulators:
        raise ScheduleError(
            f"tile={tile} needs {accumulators} accumulators, and the Triton back end holds {most_accumulators}"
        )
    if config.shared_bytes > gpu.shared_bytes:
        raise ScheduleError(
            f"tile={tile} with stages={config.stages} needs {config.shared_bytes // KIB} KiB of shared memory on the "
            f"Triton back end and the {gpu.name} has {gpu.shared_bytes // KIB}; use fewer stages or a smaller tile"
        )

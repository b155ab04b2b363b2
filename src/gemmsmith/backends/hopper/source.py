"""Prints the two generated headers of a kernel: its constants, and its epilogue's expression."""

import ctypes
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from gemmsmith.backends.hopper.arguments import FAR_LINE, arguments_type
from gemmsmith.formats.table import E2M1
from gemmsmith.ir.epilogue import Graph
from gemmsmith.ir.pointwise import OPERATIONS
from gemmsmith.planning.hopper.block import Block
from gemmsmith.planning.hopper.quantized import SCALED_K
from gemmsmith.planning.hopper.shared_memory import MARKS
from gemmsmith.planning.hopper.traffic import Traits
from gemmsmith.planning.schedule import SECOND_KERNEL_REDUCTIONS

KERNEL_FOLDER = Path(__file__).with_name("kernel")

_CACHED_INSTRUCTIONS = 6000  # Three quarters of an SM's cache. Past it, an epilogue was ten times slower.
_INSTRUCTIONS_TO_MOVE = 70  # One chunk of one matrix.
_INSTRUCTIONS_TO_CODE = 450  # One bundle of one output.

_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.bool: "boolean",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    E2M1: "e2m1",
    torch.uint8: "e8m0",
}
_GROUPINGS = {None: "none", "m": "rows", "n": "columns", "k": "depth", "list": "list"}
_PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_LEAVES = {
    "product": "sums.values[{} * CHUNK_VALUES + value]",
    "input": "inputs[{}].values[value]",
    "scalar": "scalars[{}]",
}


class Source(NamedTuple):
    """A file of KERNEL_FOLDER, and the (name, text) of the generated headers that it includes."""

    main: str
    generated: tuple[tuple[str, str], ...] = ()


@cache
def kernel_files() -> dict[str, str]:
    paths = sorted(KERNEL_FOLDER.rglob("*.cu*"))
    return {path.relative_to(KERNEL_FOLDER).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def gemm_source(block: Block, epilogue: Graph, debug: bool = False) -> Source:
    return Source(
        "gemm.cu", (("config.cuh", _config(block, epilogue, debug)), ("expression.cuh", _expression(epilogue)))
    )


def small_source(main: str, types: dict[str, torch.dtype], **integers: int) -> Source:
    """For a kernel that is no product, whose configuration is a few types and numbers."""
    lines = [
        *_constants(integers),
        *(f"constexpr Type {name} = Type::{_TYPES[own]};" for name, own in types.items()),
        "",
    ]
    return Source(main, (("config.cuh", "\n".join(lines)),))


def _constants(integers: dict[str, int]) -> list[str]:
    return ["#pragma once", '#include "types.cuh"', *(f"constexpr int {name} = {n};" for name, n in integers.items())]


def _config(block: Block, epilogue: Graph, debug: bool) -> str:
    shared, threads = block.shared, block.threads
    arguments = arguments_type(
        1 + block.products, len(block.tensors), len(block.scale_tensors), block.batch_rank, epilogue.count("scalar")
    )
    loading_registers = threads.producer_registers or threads.consumer_registers
    integers = {
        **dict(zip(("TILE_M", "TILE_N", "TILE_K"), block.tile, strict=True)),
        **dict(zip(("WARP_M", "WARP_N"), block.warp_tile, strict=True)),
        **dict(zip(("CLUSTER_M", "CLUSTER_N"), block.cluster, strict=True)),
        "CLUSTER_SPLITS": block.on_chip_splits if block.reduction == "cluster" else 1,
        "BLOCK_SPLITS": block.on_chip_splits if block.reduction == "local" else 1,
        "STAGES": shared.stages,
        "PREFETCH_GAP": block.prefetch_gap,
        "CHUNK_N": shared.chunk_n,
        **dict(zip(("BUNDLE_M", "BUNDLE_N"), shared.bundle, strict=True)),
        "CREW": shared.crew,
        "STAGING_BUFFERS": shared.staging_buffers,
        "THREADS": threads.count,
        "BLOCKS_PER_SM": threads.blocks_per_sm,
        "CONSUMER_REGISTERS": threads.consumer_registers,
        "PRODUCER_REGISTERS": threads.producer_registers,
        "PIECES_IN_FLIGHT": 1 if block.pipeline == "unspecialized" else max(1, min(16, (loading_registers - 56) // 5)),
        "MARKS": MARKS,
        "FAR_LINE": FAR_LINE,
        "BATCH_RANK": block.batch_rank,
        "TWIN_OF": -1 if block.twin is None else block.twin,
        "SCALED_K": SCALED_K,
        "INPUTS": epilogue.count("input"),
        "OUTPUTS": len(epilogue.outputs),
        "SCALARS": epilogue.count("scalar"),
        "SHARED_BYTES": shared.bytes,
        "EPILOGUE_SHARED_BYTES": shared.epilogue_bytes,
        "ARGUMENT_BYTES": ctypes.sizeof(arguments),
    }
    lines = [
        *_constants(integers),
        f"constexpr bool DEBUG = {str(debug).lower()};",
        f"constexpr bool LONG_EPILOGUE = {str(_is_long(block, epilogue)).lower()};",
        f"constexpr Access STORE = Access::{block.store};",
        f"constexpr Pipeline PIPELINE = Pipeline::{block.pipeline};",
        f"constexpr ReductionKind REDUCTION = ReductionKind::{block.reduction or 'none'};",
        f"constexpr MemoryOrder MEMORY_ORDER = MemoryOrder::{block.memory_order or 'relaxed'};",
        f"constexpr Grouping GROUPING = Grouping::{_GROUPINGS[block.grouping]};",
        f"constexpr MapUpdate MAP_UPDATE = MapUpdate::{block.tensormap_update or 'shared'};",
        f"constexpr StepKind STEP = StepKind::{block.step};",
        f"constexpr bool HAS_SCALES[] = {{{', '.join(str(bool(own)).lower() for own in block.scales)}}};",
        "constexpr TensorTraits TRAITS[] = {",
        *map(_traits, block.tensors + block.scale_tensors),
        "};",
        f"#define RAGGED {int(block.grouping not in (None, 'list'))}",
        f"#define SECOND_KERNEL {int(block.reduction in SECOND_KERNEL_REDUCTIONS)}",
        *_wgmma_macros(block),
    ]
    return "\n".join(lines) + "\n"


def _is_long(block: Block, epilogue: Graph) -> bool:
    matrices = sum(tensor.access not in ("per_row", "per_column") for tensor in block.tensors[1 + block.products :])
    per_chunk = matrices * _INSTRUCTIONS_TO_MOVE + block.shared.chunk_n // 2 * epilogue.instructions
    return (
        block.chunks * per_chunk + block.bundles * _INSTRUCTIONS_TO_CODE * len(block.output_scales)
        > _CACHED_INSTRUCTIONS
    )


def _traits(tensor: Traits) -> str:
    kind, row_major = _TYPES[tensor.dtype], str(tensor.row_major).lower()
    fold = tensor.fold or "none"
    sizes = f"{tensor.vector_bytes}, {tensor.span}"
    coded = f"Type::{_TYPES[tensor.code or tensor.dtype]}, {tensor.block_depth}"
    grouped = f"{tensor.clipped}, {tensor.per_group}".lower()
    return f"    {{Type::{kind}, {row_major}, Access::{tensor.access}, {sizes}, Fold::{fold}, {grouped}, {coded}}},"


def _wgmma_macros(block: Block) -> list[str]:
    """Inline PTX takes only literal text, and numbers its operands from the first sum."""
    n, (a, b) = block.warp_tile[1], (_PTX_TYPES.get(own.dtype, _TYPES[own.dtype]) for own in block.tensors[:2])
    sums = range(n // 2)
    types = f"k32.f32.{a}.{b}" if block.step == "fp8" else f"k16.f32.{b}.{b}"
    names = ", ".join(f"%{index}" for index in sums)
    operands = ", ".join(f'"+f"(sum({index}))' for index in sums)
    return [
        f'#define WGMMA_SHAPE "m64n{n}"',
        f'#define WGMMA_DEPTH_AND_TYPES "{types}"',
        f'#define WGMMA_SUM_NAMES "{names}"',
        f"#define WGMMA_SUM_OPERANDS(sum) {operands}",
        *(f'#define WGMMA_INPUT_{index} "%{len(sums) + index}"' for index in range(6)),
    ]


def _expression(epilogue: Graph) -> str:
    lines = [
        "#pragma once",
        "DEVICE void evaluate(const Sums& sums, const Chunk* inputs, const float* scalars, Chunk* outputs, "
        "int value) {",
    ]
    for index, node in enumerate(epilogue.nodes):
        if node.operation in _LEAVES:
            text = _LEAVES[node.operation].format(*node.arguments)
        else:
            text = OPERATIONS[node.operation].cuda.format(*(f"node{argument}" for argument in node.arguments))
        lines.append(f"  const float node{index} = {text};")
    lines += [f"  outputs[{number}].values[value] = node{index};" for number, index in enumerate(epilogue.outputs)]
    return "\n".join([*lines, "}", ""])

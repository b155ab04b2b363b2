"""Prints the two generated headers of a kernel: its constants, and its epilogue's expression."""

import ctypes
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import torch

from gemmsmith.backends.hopper.arguments import FAR_LINE, arguments_type_of
from gemmsmith.backends.hopper.planning.config import KernelConfig
from gemmsmith.backends.hopper.planning.geometry import oriented
from gemmsmith.backends.hopper.planning.quantized import ADAPTER_K, SCALED_K
from gemmsmith.backends.hopper.planning.shared_memory import MARKS
from gemmsmith.backends.hopper.planning.traits import TensorTraits
from gemmsmith.backends.naming import gemm_name
from gemmsmith.formats.table import E2M1, E8M0, SCALE_AND_ZERO, UINT4, WIDE_SCALE_AND_ZERO
from gemmsmith.ir.epilogue import Graph, Node
from gemmsmith.ir.exchange import SQUARE, SUM_RANKS
from gemmsmith.ir.kernels import HEAD_MULTIPLE, HeadForm, Rotation
from gemmsmith.ir.layout import ROW_SUM_SIZE
from gemmsmith.ir.pointwise import OPERATIONS
from gemmsmith.planning.schedule import PRECISIONS, SECOND_KERNEL_REDUCTIONS

KERNEL_FOLDER = Path(__file__).with_name("kernel")

_CACHED_INSTRUCTIONS = 6000  # Three quarters of an SM's cache. Past it, an epilogue was ten times slower.
_INSTRUCTIONS_TO_MOVE = 70  # One chunk of one matrix.
_INSTRUCTIONS_TO_QUANTIZE = 450  # One bundle of one output.

_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.bool: "boolean",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    E2M1: "e2m1",
    E8M0: "e8m0",
    UINT4: "uint4",
    torch.int8: "int8",
    SCALE_AND_ZERO: "scale_and_zero",
    WIDE_SCALE_AND_ZERO: "wide_scale_and_zero",
}
_GROUPINGS = {None: "none", "m": "rows", "n": "columns", "k": "depth", "list": "list"}
_PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.int8: "s8"}
_LEAVES = {
    "product": "accum.values[{} * CHUNK_VALUES + value] * GAIN",
    "input": "inputs[{}].values[value]",
    "scalar": "scalars[{}]",
    SUM_RANKS: "accum.values[value]",
}


class Source(NamedTuple):
    """A file of KERNEL_FOLDER, and the (name, text) of the generated headers that it includes."""

    main: str
    generated: tuple[tuple[str, str], ...] = ()
    name: str = "probe"  # Of its kernel.

    def symbol(self, launch: str) -> str:
        return f"{self.name}_finish" if launch == "finish" else self.name


@cache
def kernel_files() -> dict[str, str]:
    paths = sorted(KERNEL_FOLDER.rglob("*.cu*"))
    return {path.relative_to(KERNEL_FOLDER).as_posix(): path.read_text(encoding="utf-8") for path in paths}


@lru_cache(maxsize=1024)
def gemm_source(config: KernelConfig, epilogue: Graph, debug: bool = False) -> Source:
    operands = config.tensors[1::-1] if config.swap else config.tensors[:2]
    is_sum = config.segment_axis == "k" or config.adapters
    joining = "summed" if is_sum else "segments" if config.segment_axis else None
    types = [operand.code or operand.dtype for operand in operands]
    name = gemm_name(
        [config.main_loop] if config.main_loop in PRECISIONS else types,
        (*oriented(config.tile, config.swap), config.tile[2]),
        [operand.row_major for operand in operands],
        config.exchange.kind if config.exchange else config.grouping or joining,
        config.reduction,
        epilogue,
        [*(tensor.code for tensor in config.tensors if tensor.access == "quantized"), *["heads"] * bool(config.heads)],
    )
    headers = ("config.cuh", _config(config, epilogue, name, debug)), ("expression.cuh", _expression(epilogue))
    return Source("gemm.cu", headers, name)


def small_source(main: str, name: str, types: dict[str, torch.dtype], *lines: str, **integers: int) -> Source:
    """Configures a kernel that is no product, with a few types and numbers, and any further lines."""
    named_types = (f"constexpr Type {key} = Type::{_TYPES[dtype]};" for key, dtype in types.items())
    return Source(main, (("config.cuh", "\n".join([*_constants(name, integers), *named_types, *lines, ""])),), name)


def expression_source(main: str, name: str, dtypes: Sequence[torch.dtype], epilogue: Graph, **integers: int) -> Source:
    """As `small_source`, for a kernel that evaluates an epilogue on tensors of these types."""
    types = f"constexpr Type TYPES[] = {{{', '.join(f'Type::{_TYPES[dtype]}' for dtype in dtypes)}}};"
    generated = small_source(main, name, {}, types, **integers).generated
    return Source(main, (*generated, ("expression.cuh", _expression(epilogue))), name)


def head_form(form: HeadForm) -> str:
    """Prints the constant that finish/head.cuh is compiled for."""
    size, norm, rotation = form
    width, interleaved, signs, half_tables, tables = rotation or Rotation(0, False, (1, 1), False, torch.float32)
    gain = norm and norm.gain_dtype
    flags = ", ".join(str(bool(flag)).lower() for flag in (norm, gain, interleaved, half_tables))
    types = f"Type::{_TYPES[gain or torch.float32]}, Type::{_TYPES[tables]}"
    return f"constexpr HeadForm HEADS = {{{size}, {width}, {{{signs[0]}, {signs[1]}}}, {flags}, {types}}};"


def _constants(name: str, integers: dict[str, int]) -> list[str]:
    head = ["#pragma once", '#include "types.cuh"', f"#define KERNEL_NAME {name}"]
    return [*head, *(f"constexpr int {key} = {number};" for key, number in integers.items())]


def _config(config: KernelConfig, epilogue: Graph, name: str, debug: bool) -> str:
    shared, threads = config.shared, config.threads
    loading_registers = threads.producer_registers or threads.consumer_registers
    exchange, partial_dtype = config.exchange or ("none", torch.float32)
    minds_swap = config.main_loop == "split" or exchange == "scatter"  # Other kernels serve both ways round.
    integers = {
        **dict(zip(("TILE_M", "TILE_N", "TILE_K"), config.tile, strict=True)),
        **dict(zip(("WARP_M", "WARP_N"), config.warp_tile, strict=True)),
        **dict(zip(("CLUSTER_M", "CLUSTER_N"), config.cluster, strict=True)),
        "CLUSTER_SPLITS": config.on_chip_splits if config.reduction == "cluster" else 1,
        "BLOCK_SPLITS": config.on_chip_splits if config.reduction == "local" else 1,
        "STAGES": shared.stages,
        "PREFETCH_GAP": config.prefetch_gap,
        "CHUNK_N": shared.chunk_n,
        **dict(zip(("BUNDLE_M", "BUNDLE_N"), shared.bundle, strict=True)),
        "CREW": shared.crew,
        "STAGING_BUFFERS": shared.staging_buffers,
        "STAGING_RUN": shared.staging_run,
        "THREADS": threads.total,
        "BLOCKS_PER_SM": threads.blocks_per_sm,
        "CONSUMER_REGISTERS": threads.consumer_registers,
        "PRODUCER_REGISTERS": threads.producer_registers,
        "PIECES_IN_FLIGHT": 1 if config.pipeline == "unspecialized" else max(1, min(16, (loading_registers - 56) // 5)),
        "MARKS": MARKS,
        "ROW_SUM_SIZE": ROW_SUM_SIZE,
        "FAR_LINE": FAR_LINE,
        "SQUARE": SQUARE,
        "BATCH_RANK": config.batch_rank,
        "DUAL_SIDE": -1 if config.dual_side is None else config.dual_side,
        "SCALED_K": SCALED_K,
        "INPUTS": epilogue.count("input"),
        "OUTPUTS": len(epilogue.outputs),
        "SCALARS": epilogue.count("scalar") + bool(config.heads),
        "SEGMENTS": config.segments,
        "ADAPTERS": config.adapters,
        "ADAPTER_K": ADAPTER_K,
        "SHARED_BYTES": shared.bytes,
        "EPILOGUE_SHARED_BYTES": shared.epilogue_bytes,
        "ARGUMENT_BYTES": ctypes.sizeof(arguments_type_of(config, epilogue)),
    }
    lines = [
        *_constants(name, integers),
        f"#define SECOND_KERNEL_NAME {name}_finish",
        f"constexpr bool DEBUG = {str(debug).lower()};",
        f"constexpr bool SWAPPED = {str(config.swap and minds_swap).lower()};",
        f"constexpr ExchangeKind EXCHANGE = ExchangeKind::{exchange};",
        f"constexpr Type PARTIAL_TYPE = Type::{_TYPES[partial_dtype]};",
        f"constexpr bool LONG_EPILOGUE = {str(_is_long(config, epilogue)).lower()};",
        f"constexpr Access STORE = Access::{config.store};",
        f"constexpr Pipeline PIPELINE = Pipeline::{config.pipeline};",
        f"constexpr ReductionKind REDUCTION = ReductionKind::{config.reduction or 'none'};",
        f"constexpr MemoryOrder MEMORY_ORDER = MemoryOrder::{config.memory_order or 'relaxed'};",
        f"constexpr Grouping GROUPING = Grouping::{_GROUPINGS[config.grouping]};",
        f"constexpr Grouping SEGMENTED = Grouping::{_GROUPINGS[config.segment_axis or None]};",
        head_form(config.heads or HeadForm(HEAD_MULTIPLE)),
        f"constexpr MapUpdate MAP_UPDATE = MapUpdate::{config.tensormap_update or 'shared'};",
        f"constexpr MainLoopKind MAIN_LOOP = MainLoopKind::{config.main_loop};",
        f"constexpr bool HAS_SCALES[] = {{{', '.join(str(bool(scales)).lower() for scales in config.scales)}}};",
        "constexpr TensorTraits TRAITS[] = {",
        *map(_traits, config.tensors + config.scale_tensors + config.adapter_operands),
        "};",
        f"#define RAGGED {int(config.grouping not in (None, 'list'))}",
        f"#define SECOND_KERNEL {int(config.reduction in SECOND_KERNEL_REDUCTIONS)}",
        *_wgmma_macros(config),
    ]
    return "\n".join(lines) + "\n"


def _is_long(config: KernelConfig, epilogue: Graph) -> bool:
    matrices = sum(tensor.access not in ("per_row", "per_column") for tensor in config.tensors[1 + config.products :])
    per_chunk = matrices * _INSTRUCTIONS_TO_MOVE + config.shared.chunk_n // 2 * epilogue.instructions
    return (
        config.chunks * per_chunk
        + config.bundles * _INSTRUCTIONS_TO_QUANTIZE * (len(config.output_scales) + bool(config.heads))
        > _CACHED_INSTRUCTIONS
    )


def _traits(tensor: TensorTraits) -> str:
    kind, row_major = _TYPES[tensor.dtype], str(tensor.row_major).lower()
    partial = tensor.partial or "none"
    sizes = f"{tensor.vector_bytes}, {tensor.span}"
    quantized = f"Type::{_TYPES[tensor.code or tensor.dtype]}, {tensor.block_depth}"
    grouped = f"{tensor.clipped}, {tensor.per_group}".lower()
    access = f"Access::{tensor.access}"
    return f"    {{Type::{kind}, {row_major}, {access}, {sizes}, Partial::{partial}, {grouped}, {quantized}}},"


def _wgmma_macros(config: KernelConfig) -> list[str]:
    """Inline PTX takes only literal text, and numbers its operands from the first accumulator."""
    n, (a, b) = (
        config.warp_tile[1],
        (_PTX_TYPES.get(operand.dtype, _TYPES[operand.dtype]) for operand in config.tensors[:2]),
    )
    accumulators = range(n // 2)
    is_wide, (sums, register) = config.tensors[1].dtype.itemsize == 2, ("s32", "r") if b == "s8" else ("f32", "f")
    if config.main_loop == "mixed_input":
        a = b if is_wide else "e4m3"
    types = f"k{16 if is_wide else 32}.{sums}.{a}.{b}"
    if config.main_loop in PRECISIONS:
        is_wide = config.main_loop == "split"
        types = "k16.f32.bf16.bf16" if is_wide else "k8.f32.tf32.tf32"
    names = ", ".join(f"%{index}" for index in accumulators)
    operands = ", ".join(f'"+{register}"(at({index}))' for index in accumulators)
    return [
        f'#define WGMMA_SHAPE "m64n{n}"',
        f'#define WGMMA_DEPTH_AND_TYPES "{types}"',
        f'#define WGMMA_K_MAJOR_B "{", 0" * is_wide}"',  # Only 16-bit operands have a choice.
        f'#define WGMMA_ACCUM_NAMES "{names}"',
        f"#define WGMMA_ACCUM_OPERANDS(at) {operands}",
        *(f'#define WGMMA_INPUT_{index} "%{len(accumulators) + index}"' for index in range(6)),
    ]


def _expression(epilogue: Graph) -> str:
    """A scatter has two functions. `evaluate_part` gives this rank's addend, and `evaluate` takes the ranks' sum."""
    given, nodes = "const AccumChunk& accum, const Chunk* inputs, const float* scalars", epilogue.nodes
    lines = ["#pragma once", f"DEVICE void evaluate({given}, Chunk* outputs, int value) {{"]
    lines += _statements(nodes, epilogue.outputs)
    lines += [f"  outputs[{number}].values[value] = node{index};" for number, index in enumerate(epilogue.outputs)]
    for part in (node.arguments for node in nodes if node.operation == SUM_RANKS):
        lines += ["}", f"DEVICE float evaluate_part({given}, int value) {{", *_statements(nodes, part)]
        lines.append(f"  return node{part[0]};")
    return "\n".join([*lines, "}", ""])


def _statements(nodes: Sequence[Node], results: Sequence[int]) -> list[str]:
    """Prints the nodes that the results need."""
    needed, lines = set(results), []
    for index in reversed(range(len(nodes))):
        operation, arguments = nodes[index]
        if index in needed and operation in _LEAVES:
            lines.append(f"  const float node{index} = {_LEAVES[operation].format(*arguments)};")
        elif index in needed:
            needed.update(arguments)
            text = OPERATIONS[operation].cuda.format(*(f"node{argument}" for argument in arguments))
            lines.append(f"  const float node{index} = {text};")
    return lines[::-1]

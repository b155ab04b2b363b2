"""What a Gemm asks of memory and of the epilogue, in a form that holds at any count of tokens."""

from typing import NamedTuple

from gemmsmith.backends.hopper.planning.traits import GemmTraits
from gemmsmith.formats.table import FOUR_BIT_TYPES
from gemmsmith.ir.gemm import Gemm, GemmTensor, likely_groups
from gemmsmith.ir.layout import SECTOR_BYTES, Layout
from gemmsmith.planning.elementwise import Numbers
from gemmsmith.planning.extent import Extent

LINE_BYTES = 128  # Of L2, and of the widest panel.

_PARTIAL_INSTRUCTIONS = {None: 0, "sum": 5, "row_sum": 5, "amax": 5, "logsumexp": 15}  # The last is counted.
_QUANTIZING_INSTRUCTIONS = 12  # Counted, not timed.


class Lines(NamedTuple):
    """What slows TMA down about an operand's lines, whatever the tile."""

    straddling: bool = False
    skewed: bool = False
    short: bool = False

    @staticmethod
    def of(operand: Layout) -> "Lines":
        (length, _, stride), size = operand.stored.line, operand.dtype.itemsize
        stride = stride or length  # So that a single line is planned as several would be.
        return Lines(stride * size % LINE_BYTES > 0, stride * size % SECTOR_BYTES > 0, length * size < LINE_BYTES)


class Bytes(NamedTuple):
    a: Numbers
    b: Numbers
    total: Numbers


class Traffic(NamedTuple):
    main_loop: str
    grouping: str | None
    has_bundles: bool
    instructions: int  # For each element of the result.
    element_bytes: tuple[float, float, float]  # For each element of a, of b and of the result, in all their tensors.
    batched: tuple[bool, bool]
    lines: tuple[Lines, Lines]

    @staticmethod
    def of(gemm: Gemm, traits: GemmTraits, token_axis: str) -> "Traffic":
        gemm = gemm.segments[0]
        nbytes = {"a": 0.0, "b": 0.0}
        for tensor in gemm.tensors:
            if tensor.side:
                nbytes[tensor.side] += _element_bytes(tensor)
        matrices = [tensor for tensor in traits.inputs + traits.outputs if not tensor.access.startswith("per_")]
        result_bytes = sum([(tensor.code or tensor.dtype).itemsize for tensor in matrices])
        instructions = gemm.epilogue.instructions + _QUANTIZING_INSTRUCTIONS * bool(traits.bundled_outputs)
        instructions += sum([_PARTIAL_INSTRUCTIONS[output.partial] for output in traits.outputs])
        # Lines that run along the tokens change with each count, which must not change the shortlist.
        a = Lines() if "mk"[gemm.a.row_major] == token_axis else Lines.of(gemm.a)
        b = Lines() if "kn"[gemm.b.row_major] == token_axis else Lines.of(gemm.b)
        batched = any(gemm.a.batch_strides), any(gemm.b.batch_strides)
        return Traffic(
            traits.main_loop or "mixed_input", gemm.grouping, bool(traits.bundled_outputs), instructions,
            (nbytes["a"], nbytes["b"], result_bytes), batched, (a, b),
        )  # fmt: skip

    def bytes_at(self, extent: Extent) -> Bytes:
        """Counts the bytes that are likely to move. Those of empty groups are never read."""
        batches, m, n, k, grouping, members, *_ = extent
        if members:
            a, b, result = map(sum, zip(*[(m * k, k * n, m * n) for m, n, k in members], strict=True))
        elif grouping:
            groups = batches if grouping == "k" else likely_groups(batches, getattr(extent, grouping))
            a, b, result = (
                size * (groups if grouping == lacking else 1)
                for size, lacking in zip((m * k, k * n, m * n), "nmk", strict=True)
            )
        else:
            a, b, result = m * k * batches ** self.batched[0], k * n * batches ** self.batched[1], m * n * batches
        a_bytes, b_bytes = a * self.element_bytes[0], b * self.element_bytes[1]
        return Bytes(a_bytes, b_bytes, a_bytes + b_bytes + result * self.element_bytes[2])


def _element_bytes(tensor: GemmTensor) -> float:
    dtype = tensor.layout.dtype
    return (0.5 if dtype in FOUR_BIT_TYPES else dtype.itemsize) / (tensor.block[0] * tensor.block[1])

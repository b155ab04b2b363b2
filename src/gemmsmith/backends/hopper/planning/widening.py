"""When an int4 weight beside FP8 inputs is first widened into E4M3, which holds each code less its zero point exactly.

With many rows, every tile would decode the same codes again, and each decoding instruction delays the tensor cores.
MXFP4 has no such form: one scale for 128 codes cannot stand for any four of E8M0.
"""

import torch

from gemmsmith.backends.hopper.planning.quantized import SCALED_K
from gemmsmith.formats.packing import scale_strides
from gemmsmith.formats.table import ROWS, UINT4
from gemmsmith.ir.gemm import Gemm, GemmTensor
from gemmsmith.ir.layout import VECTOR_BYTES, Layout
from gemmsmith.planning.plan import Mode

MOST_DECODED_ROWS = 512  # With more, the pass costs less than the decoding that it saves.

_WIDE = ROWS["fp8_group"]


def weights_of(gemm: Gemm) -> list[GemmTensor]:
    return [operand for operand in gemm.operands if operand.side == "b"]


def can_widen(gemm: Gemm, mode: Mode) -> bool:
    """Says whether the weights could be widened, at any M. Those of groups and batches meet too few rows each."""
    a, b = gemm.operands[:2]
    if gemm.grouping or gemm.members or gemm.dequantized or mode.batch_invariant or not (a.format and a.format.is_fp8):
        return False
    if b.layout.dtype != UINT4 or not (scales := gemm.scales_on("b")) or scales.block[0] < SCALED_K:
        return False
    is_one_matrix = not any(b.layout.batch_strides + scales.layout.batch_strides)
    return is_one_matrix and b.layout.stored.vector_bytes == VECTOR_BYTES and gemm.n > 1 and gemm.k > 0


def widened(gemm: Gemm) -> Gemm:
    """Returns the Gemm of the weights' widened copies."""
    shape, unbatched = _WIDE.scales_shape((gemm.n, gemm.k)), (0,) * len(gemm.batch)
    codes = Layout(torch.float8_e4m3fn, gemm.n, gemm.k, gemm.k, 1, unbatched, VECTOR_BYTES, True)
    row_stride, column_stride = scale_strides(shape, _WIDE)
    scales = Layout(torch.float32, shape[0], shape[1], row_stride, column_stride, unbatched, VECTOR_BYTES, False)
    copies = []
    for weight in weights_of(gemm):
        held = gemm.scales_of(weight)
        assert held
        copies.append(weight._replace(layout=codes.transposed, format=_WIDE))
        copies.append(held._replace(layout=scales.transposed, format=_WIDE, block=_WIDE.block_of(False)))
    return gemm.with_operands(copies)

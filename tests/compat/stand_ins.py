"""Stand-ins for TransformerEngine's classes, with the names and the layouts of its version 2.22.

Codes are small integers and scales powers of two, so products are exact. Each orientation has scales of its own, so
reading the wrong one shows, and padding is NaN. `values[rowwise]` is what an orientation means, in float64.
"""

import enum
import math
from types import SimpleNamespace

import torch

DType = enum.Enum(
    "DType", {"kByte": 0, "kFloat32": 4, "kFloat16": 5, "kBFloat16": 6, "kFloat8E4M3": 7, "kFloat8E5M2": 8}
)
CommOverlapType = enum.Enum("CommOverlapType", {"RS": 0, "AG": 1})

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RECIPES = ("per_tensor", "1d", "2d", "mx", "swizzled")
_NAMES = {E4M3: DType.kFloat8E4M3, E5M2: DType.kFloat8E5M2}


class Storage(SimpleNamespace):
    def dequantize(self):
        raise AssertionError("the tensor was dequantised")

    def size(self):
        return self.values[True].shape

    def quantize_(self, tensor):
        return self._quantizer.quantize(tensor, out=self)


class Float8TensorStorage(Storage):
    pass


class Float8BlockwiseQTensorStorage(Storage):
    pass


class MXFP8TensorStorage(Storage):
    pass


class NVFP4TensorStorage(Storage):
    pass


class HybridQuantizedTensorStorage(Storage):
    pass


class DebugQuantizedTensor(Storage):
    def get_tensor(self, transpose):
        return self.columnwise_gemm_tensor if transpose else self.rowwise_gemm_tensor


def _up(count, multiple):
    return math.ceil(count / multiple) * multiple


def _padded(scales, rows, columns):
    whole = scales.new_full(
        (_up(len(scales), rows), _up(scales.shape[1], columns)), 255 if scales.itemsize == 1 else math.nan
    )
    whole[: len(scales), : scales.shape[1]] = scales
    return whole


def _swizzled(scales):
    """The place of row i and column j is that of `gemm_swizzled_scale_idx`, in common/cast/mxfp8/swizzle.cuh."""
    i, j = torch.meshgrid(*(torch.arange(size, device=scales.device) for size in scales.shape), indexing="ij")
    places = (i // 128 * (scales.shape[1] // 4) + j // 4) * 512 + i % 32 * 16 + i % 128 // 32 * 4 + j % 4
    return scales.new_empty(scales.numel()).index_put_((places,), scales)


def _orientation(matrix, recipe, rowwise):
    """Returns stored scales for these codes, and the values that they then stand for."""
    lines = matrix if rowwise else matrix.T
    down, across = {"1d": (1, 128), "2d": (128, 128)}.get(recipe, (1, 32))
    exponents = torch.randint(-1, 2, (math.ceil(len(lines) / down), math.ceil(lines.shape[1] / across))).to(
        lines.device
    )
    spread = exponents.repeat_interleave(down, 0).repeat_interleave(across, 1)[: len(lines), : lines.shape[1]]
    values = lines.double() * 2.0**spread
    if recipe in ("1d", "2d"):
        scales = _padded(2.0 ** (exponents.T if recipe == "1d" else exponents), 1, 4)
    else:
        scales = _padded((exponents + 127).to(torch.uint8), 128, 4)
        shape = scales.shape if rowwise else scales.T.shape
        scales = (
            (_swizzled(scales) if recipe == "swizzled" else scales if rowwise else scales.T).contiguous().view(shape)
        )
    return scales, values if rowwise else values.T


def stored(integers, recipe, dtype=E4M3, nominal=torch.bfloat16):
    """Returns a tensor with these codes, in both orientations."""
    codes, matrix = integers.to(dtype).view(torch.uint8), integers.flatten(0, -2)
    turned, common = codes.movedim(-1, 0).contiguous(), {"_fp8_dtype": _NAMES[dtype], "_dtype": nominal}
    if recipe == "per_tensor":
        scale = (2.0 ** torch.randint(-3, 0, (1,))).to(codes.device)
        values = dict.fromkeys((True, False), integers.double() * scale)
        parts = {"_data": codes, "_transpose": turned, "_transpose_invalid": False, "_scale_inv": scale}
        return Float8TensorStorage(values=values, **parts, **common)
    (row_scales, by_rows), (column_scales, by_columns) = (_orientation(matrix, recipe, way) for way in (True, False))
    common |= {"_rowwise_data": codes, "_rowwise_scale_inv": row_scales, "_columnwise_scale_inv": column_scales}
    common["values"] = {True: by_rows.reshape(codes.shape), False: by_columns.reshape(codes.shape)}
    if recipe in ("1d", "2d"):
        return Float8BlockwiseQTensorStorage(_columnwise_data=turned, _is_2D_scaled=recipe == "2d", **common)
    return MXFP8TensorStorage(_columnwise_data=codes.clone(), _with_gemm_swizzled_scales=recipe == "swizzled", **common)


def values_of(operand, rowwise):
    return operand.double() if isinstance(operand, torch.Tensor) else operand.values[rowwise]


def exact_product(a, b, layout="TN"):
    a, b = values_of(a, layout == "TN").flatten(0, -2), values_of(b, layout != "NT")
    return b.flatten(0, -2).T @ a if layout == "NT" else b @ (a.T if layout == "TN" else a)


class Quantizer(SimpleNamespace):
    """It rounds nothing, and keeps what it was given as the result's `source`."""

    def quantize(self, tensor, *, out=None):
        return self.update_quantized(tensor, Float8TensorStorage() if out is None else out)

    def update_quantized(self, src, dst):
        dst.source, dst.quantized_by = src, self
        return dst


class DebugQuantizer(Quantizer):
    parent_quantizer = None

    def process_gemm_output(self, tensor):
        self.seen = tensor
        return -tensor


_QUANTIZERS = {
    "per_tensor": "Float8CurrentScalingQuantizer",
    "1d": "Float8BlockQuantizer",
    "2d": "Float8BlockQuantizer",
}


def grouped(members, recipe=None, *, ragged, spare_rows=0):
    """Returns a `GroupedTensor` of plain matrices, or of those that `stored` has made with a recipe."""
    shapes = [values_of(member, True).shape for member in members]
    first, width = values_of(members[0], True), shapes[0][1]
    heights = torch.tensor([rows for rows, _ in shapes], device=first.device)
    tensor = SimpleNamespace(
        num_tensors=len(members),
        logical_shape=(sum(rows for rows, _ in shapes) + spare_rows, width),
        first_dims=heights if ragged else None,
        last_dims=None,
        tensor_offsets=torch.cat([heights.new_zeros(1), heights.cumsum(0) * width]) if ragged else None,
        quantizer=None,
        _with_gemm_swizzled_scales=recipe == "swizzled",
    )

    def joined(parts, spare=0):
        return torch.cat([*(part.flatten() for part in parts), parts[0].new_ones(spare)])

    if recipe is None:
        tensor.rowwise_data = joined(members, spare_rows * width)
        return tensor
    tensor.quantizer = type(_QUANTIZERS.get(recipe, "MXFP8Quantizer"), (Quantizer,), {})(dtype=members[0]._fp8_dtype)
    if recipe in ("1d", "2d"):
        tensor.quantizer.block_scaling_dim = int(recipe[0])
    names = "_rowwise_data", "_columnwise_data", "_rowwise_scale_inv", "_columnwise_scale_inv"
    names = ("_data", "_transpose", "_scale_inv", "_scale_inv") if recipe == "per_tensor" else names
    tensor.rowwise_data, tensor.columnwise_data, tensor.scale_inv, tensor.columnwise_scale_inv = (
        joined([getattr(member, name) for member in members], spare_rows * width * ("scale" not in name))
        for name in names
    )
    return tensor

"""Where a result goes if it is to be quantised: `quantization_params`, and a quantised tensor as `out`.

A format of ours is made by the product's epilogue. A `Quantizer` is given the rounded result, as in TransformerEngine,
since it owns its rule for scales, its layouts and its record of the largest value.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import gemmsmith as gs
from gemmsmith.compat.transformer_engine import checks, quantized, storage
from gemmsmith.compat.transformer_engine.enums import as_dtype
from gemmsmith.formats.table import FP8_DTYPES


class Quantization(NamedTuple):
    format: str | None = None
    quantizer: Any = None
    out: Any = None  # A quantised tensor, ours or TransformerEngine's.
    debugger: Any = None  # A DebugQuantizer, which sees the result and may replace it.

    @property
    def rounds(self) -> bool:
        return self.format is not None or self.quantizer is not None or self.out is not None

    def finished(self, result: Any) -> Any:
        """Takes the result at its own shape, and returns what the caller gets."""
        if isinstance(self.out, gs.QuantizedTensor):
            result = self.out.copy_(result)
        elif self.out is not None:
            if self.quantizer is None:
                self.out.quantize_(result)
            else:
                self.quantizer.quantize(result, out=self.out)
            result = self.out
        elif self.quantizer is not None:
            result = self.quantizer.quantize(result)
        return result if self.debugger is None else self.debugger.process_gemm_output(result)

    def dtype(self, name: str, given: Any) -> torch.dtype | None:
        """Returns the dtype in which the result is made, if the caller has chosen one."""
        if self.out is None or self.format:
            return checks.checked_dtype(name, given)
        is_its_own = as_dtype(given) in FP8_DTYPES and as_dtype(given) == as_dtype(
            getattr(self.out, "_fp8_dtype", None)
        )
        return checks.checked_dtype(name, storage.nominal_dtype(self.out) if given is None or is_its_own else given)


NO_QUANTIZATION = Quantization()


def is_quantizer(params: Any) -> bool:
    return hasattr(params, "update_quantized")


def is_quantized(out: Any) -> bool:
    return isinstance(out, gs.QuantizedTensor) or (checks.has_own_dequantize(out) and hasattr(out, "quantize_"))


def quantization_of(params: Any, name: str, out: Any, shape: Sequence[int], device: torch.device) -> Quantization:
    """Checks `quantization_params` and `out`, whose name is `name`, against a result's shape and device."""
    if params is None and (out is None or not is_quantized(out)):
        return NO_QUANTIZATION
    debugger = format = None
    if hasattr(params, "process_gemm_output"):
        debugger, params = params, params.parent_quantizer
    if params is not None and not is_quantizer(params):
        quantized.check_format("quantization_params", params, shape)
        format, params = params, None
    if out is None or not is_quantized(out):
        if out is not None and (format or params is not None):
            raise ValueError(f"{name} cannot take the result of quantization_params; leave it out, or quantise it")
        return Quantization(format, params, None, debugger)
    if tuple(out.size()) != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(out.size())} and must have {tuple(shape)}")
    if (out_device := getattr(out, "device", device)) != device:
        raise ValueError(f"{name} is on {out_device} and the operands on {device}; all must be on one device")
    if isinstance(out, gs.QuantizedTensor):
        _check_own(name, out, format, params)
        return Quantization(out.format, None, out, debugger)
    if format:
        raise TypeError(f"{name} is a {type(out).__name__}, so quantization_params must be its Quantizer or None")
    return Quantization(None, params, out, debugger)


def _check_own(name: str, out: gs.QuantizedTensor, format: str | None, quantizer: Any) -> None:
    if quantizer is not None or format not in (None, out.format):
        raise TypeError(f"{name} is in {out.format!r}, so quantization_params must be that or None")
    quantized.check_format(f"{name}'s format", out.format, out.shape)
    if out._form.transposed or out._shares_scales or out._codes.dtype != out._form.row.code_dtypes[0]:
        raise ValueError(f"{name} must be as gs.quantize makes it: not transposed, not in E5M2, with scales of its own")

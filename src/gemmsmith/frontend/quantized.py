"""`QuantizedTensor`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from gemmsmith.formats import codec
from gemmsmith.formats.table import FORMATS, WHOLE, Format, format_named
from gemmsmith.frontend.spellings import PRODUCTS, keep_order_when_compiled

STATE_VERSION = 1


class Form(NamedTuple):
    """What a product needs to know of a `QuantizedTensor`, besides its two tensors."""

    format: str
    transposed: bool = False


@dataclass
class Given:
    """How the scales were given, and so come back. Views share it, since a copy into one may change the dtype."""

    dtype: torch.dtype | None = None
    dropped_dimensions: int = 0


class QuantizedTensor:
    """Codes and their scales, which stand wherever an operand does. Make one with `quantize` or `from_parts`.

    >>> codes = torch.tensor([[1.0, 2.0], [3.0, 4.0]]).to(torch.float8_e4m3fn)
    >>> QuantizedTensor.from_parts(codes, torch.tensor([[10.0], [0.5]]), "fp8_row").dequantize()
    tensor([[10.0000, 20.0000],
            [ 1.5000,  2.0000]])
    """

    __module__ = "gemmsmith"  # Which saved files name.

    def __init__(self, held_codes: Tensor, held_scales: Tensor, form: Form, given: Given | None = None) -> None:
        """Not for users: the tensors are in the kernels' layout, and never transposed."""
        self._codes, self._scales, self._form = held_codes, held_scales, form
        self._given = Given() if given is None else given
        self._shares_scales = False  # With codes outside this view.
        keep_order_when_compiled()

    @staticmethod
    def from_parts(codes: Tensor, scales: Tensor, format: str) -> "QuantizedTensor":
        """From a checkpoint's tensors, which are not altered. docs/quantization.md gives their shapes."""
        own = format_named(format)
        for name, part, dtypes in (("codes", codes, own.code_dtypes), ("scales", scales, _scale_dtypes(own))):
            if not isinstance(part, Tensor) or part.dtype not in dtypes:
                given = part.dtype if isinstance(part, Tensor) else type(part).__name__
                raise TypeError(f"{name} is {given}, and for {format!r} must be {' or '.join(map(str, dtypes))}")
        if scales.device != codes.device:
            raise ValueError(f"scales is on {scales.device} and codes on {codes.device}; both must be on one device")
        if own.codes_per_byte == 2 and codes.ndim > 2 and codes.shape == (*scales.shape, 16):
            codes = codes.flatten(-2)
        shape = (*codes.shape[:-1], codes.shape[-1] * own.codes_per_byte) if codes.ndim else ()
        check_shape("codes stands for a tensor that", shape, own)
        wanted = own.scales_shape(shape)
        dropped = len(wanted) - scales.ndim
        if not 0 <= dropped <= own.block.count(WHOLE) or scales.shape != wanted[: scales.ndim]:
            raise ValueError(
                f"scales has shape {tuple(scales.shape)}, and {format!r} for a tensor of shape {shape} needs {wanted}"
            )
        raw = scales.detach().view(torch.uint8) if own.is_mx else scales.detach()
        held = codec.empty_scales(wanted, own, codes.device).copy_(raw.reshape(wanted))
        codes = codec.pack(codes) if own.codes_per_byte == 2 else codes.detach()
        return QuantizedTensor(codes, held, Form(format), Given(scales.dtype, dropped))

    @property
    def format(self) -> str:
        return self._form.format

    @property
    def shape(self) -> torch.Size:
        *batch, rows, width = self._codes.shape
        columns = width * FORMATS[self.format].codes_per_byte
        return torch.Size((*batch, columns, rows) if self._form.transposed else (*batch, rows, columns))

    @property
    def ndim(self) -> int:
        return self._codes.ndim

    @property
    def device(self) -> torch.device:
        return self._codes.device

    @property
    def codes(self) -> Tensor:
        """As a checkpoint stores them; transposed if this is."""
        return self._oriented(codec.unpack(self._codes) if self.format == "mxfp4" else self._codes)

    @property
    def scales(self) -> Tensor:
        """As a checkpoint stores them; transposed if this is."""
        scales, given = self._scales.clone(memory_format=torch.contiguous_format), self._given
        if given.dtype:
            scales = scales.view(given.dtype) if FORMATS[self.format].is_mx else scales.to(given.dtype)
        if given.dropped_dimensions:
            return scales.reshape(scales.shape[: -given.dropped_dimensions])
        return self._oriented(scales)

    @property
    def mT(self) -> "QuantizedTensor":
        """A view, whose blocks keep their axis."""
        view = self._view(self._codes, self._scales)
        view._form = Form(self.format, not self._form.transposed)
        return view

    @property
    def T(self) -> "QuantizedTensor":
        if self.ndim != 2:
            raise ValueError(f".T is for a matrix, and this has shape {tuple(self.shape)}; use .mT")
        return self.mT

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point or dtype.itemsize < 2:
            raise TypeError(f"dtype must be a float of 16 bits or more, not {dtype!r}")
        format = FORMATS[self.format]
        return self._oriented(codec.dequantized(self._codes, self._scales, format, format.block, dtype))

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        if isinstance(device, torch.dtype):
            raise TypeError(f"device is {device}; to change the dtype, use .dequantize({device})")
        codes = self._codes.to(torch.device(device))
        return self if codes is self._codes else self._with(codes, self._scales)

    def copy_(self, other: "QuantizedTensor") -> Self:
        """In place, so that views and captured graphs see it."""
        if self.format == "fp8_row" and isinstance(other, QuantizedTensor) and other.format == "fp8":
            other = other._by_rows()  # As `cat` made it.
        self._check_alike("other", other)
        if other.shape != self.shape:
            raise ValueError(f"other has shape {tuple(other.shape)} and must have {tuple(self.shape)}")
        if self._shares_scales and not (other._shares_scales or torch.equal(self._scales.cpu(), other._scales.cpu())):
            raise ValueError(
                f"other has new {self.format!r} scales, and this view shares its own with codes outside it; "
                "copy into the whole, or from the same slice of a new whole"
            )
        self._codes.copy_(other._codes)
        self._scales.copy_(other._scales)
        if not FORMATS[self.format].is_mx and self._given.dtype != other._given.dtype:
            whole = not self._shares_scales and self._scales.nbytes == self._scales.untyped_storage().nbytes()
            self._given.dtype = other._given.dtype if whole else None
        return self

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | Tensor | list[int]) -> "QuantizedTensor":
        """Picks experts, or a range of a matrix's rows."""
        if self.ndim == 2 and isinstance(index, slice) and index.step in (None, 1):
            start, stop, _ = index.indices(len(self))
            return self.narrow(0, start, max(0, stop - start))
        if self.ndim == 2 or not _picks_along_one_dimension(index):
            raise TypeError(f"index {index!r} must pick along a leading dimension; use .narrow inside a matrix")
        if isinstance(index, int | slice) or (isinstance(index, Tensor) and index.ndim == 0):  # PyTorch's views.
            return self._view(self._codes[index], self._scales[index])
        return self._with(self._codes.view(torch.uint8)[index].view(self._codes.dtype), self._scales[index])

    def narrow(self, dim: int, start: int, length: int) -> "QuantizedTensor":
        """A view. Both cuts must lie between blocks."""
        held, side, per_byte = self._axis(dim)
        size = self.shape[dim]
        start += size if start < 0 else 0
        if not 0 <= start <= start + length <= size:
            raise ValueError(f"start={start} and length={length} must lie within the size {size} of dim={dim}")
        if side != WHOLE and any(cut % side and cut != size for cut in (start, start + length)):
            raise ValueError(f"start={start} and length={length} cut a block of {self.format!r}, which is {side} long")
        scales = self._scales if side == WHOLE else self._scales.narrow(held, -(-start // side), -(-length // side))
        view = self._view(self._codes.narrow(held, start // per_byte, length // per_byte), scales)
        if side == WHOLE and length < size:
            view._shares_scales = True
        return view

    @staticmethod
    def cat(tensors: Sequence["QuantizedTensor"], dim: int = 0) -> "QuantizedTensor":
        """Every join must lie between blocks. Joining rows of "fp8" gives "fp8_row", so that each keeps its scale."""
        first = _first_of(tensors)
        held, side, _ = first._axis(dim)
        if first.format == "fp8" and held == first.ndim - 2:
            return QuantizedTensor.cat([tensor._by_rows() for tensor in tensors], dim)
        for index, tensor in enumerate(tensors):
            if any(
                a != b
                for axis, (a, b) in enumerate(zip(tensor.shape, first.shape, strict=True))
                if axis != dim % first.ndim
            ):
                raise ValueError(
                    f"tensors[{index}] has shape {tuple(tensor.shape)} and tensors[0] {tuple(first.shape)}"
                )
            if index < len(tensors) - 1 and (side == WHOLE or tensor.shape[dim] % side):
                raise ValueError(f"tensors[{index}] ends inside a block of {first.format!r} along dim={dim}")
        return first._joined(tensors, lambda parts: torch.cat(parts, held))

    @staticmethod
    def stack(tensors: Sequence["QuantizedTensor"], dim: int = 0) -> "QuantizedTensor":
        """Along a new leading dimension, as of experts."""
        first = _first_of(tensors)
        if not (0 <= dim <= first.ndim - 2 or -first.ndim - 1 <= dim <= -3):
            raise ValueError(f"dim={dim} must come before the last two dimensions")
        for index, tensor in enumerate(tensors):
            if tensor.shape != first.shape:
                raise ValueError(
                    f"tensors[{index}] has shape {tuple(tensor.shape)} and tensors[0] {tuple(first.shape)}"
                )
        return first._joined(tensors, lambda parts: torch.stack(parts, dim))

    def __matmul__(self, other: Any) -> Any:
        return PRODUCTS[torch.matmul](self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return PRODUCTS[torch.matmul](other, self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) == "__rmatmul__":
            return PRODUCTS[torch.matmul](args[1], args[0])
        return PRODUCTS[func](*args, **(kwargs or {})) if func in PRODUCTS else NotImplemented

    def __repr__(self) -> str:
        return f"QuantizedTensor(format={self.format!r}, shape={tuple(self.shape)}, device='{self.device}')"

    def __getstate__(self) -> dict[str, Any]:
        """As a checkpoint stores it, so that a file outlives any change of the kernels' layout."""
        plain = self.mT if self._form.transposed else self
        parts = {"codes": plain.codes, "scales": plain.scales, "format": self.format}
        return parts | {"transposed": self._form.transposed, "version": STATE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            raise ValueError(f"this QuantizedTensor was saved in version {state.get('version')}; upgrade gemmsmith")
        plain = QuantizedTensor.from_parts(state["codes"], state["scales"], state["format"])
        self.__dict__.update((plain.mT if state["transposed"] else plain).__dict__)

    def _oriented(self, tensor: Tensor) -> Tensor:
        return tensor.mT if self._form.transposed else tensor

    def _axis(self, dim: int) -> tuple[int, int, int]:
        """The dimension of the held tensors, a block's length along it, and the codes in a byte."""
        if not isinstance(dim, int) or not -self.ndim <= dim < self.ndim:
            raise ValueError(f"dim={dim!r} is not a dimension of shape {tuple(self.shape)}")
        first, format = self.ndim - 2, FORMATS[self.format]
        if dim % self.ndim < first:
            return dim % self.ndim, 1, 1
        along = (dim % self.ndim - first) ^ self._form.transposed
        return first + along, format.block[along], format.codes_per_byte if along else 1

    def _view(self, codes: Tensor, scales: Tensor) -> "QuantizedTensor":
        view = QuantizedTensor(codes, scales, self._form, self._given)
        view._shares_scales = self._shares_scales
        return view

    def _with(self, codes: Tensor, scales: Tensor) -> "QuantizedTensor":
        """With a copy of these scales."""
        held = codec.empty_scales(scales.shape, FORMATS[self.format], codes.device)
        given = Given(self._given.dtype, self._given.dropped_dimensions)
        return QuantizedTensor(codes, held if scales.is_meta else held.copy_(scales), self._form, given)

    def _by_rows(self) -> "QuantizedTensor":
        """Of "fp8", as "fp8_row"."""
        scales = self._scales.expand(*self._codes.shape[:-1], 1)
        return QuantizedTensor(self._codes, scales, Form("fp8_row", self._form.transposed), Given(self._given.dtype))

    def _joined(
        self, tensors: Sequence["QuantizedTensor"], join: Callable[[list[Tensor]], Tensor]
    ) -> "QuantizedTensor":
        codes = join([tensor._codes.view(torch.uint8) for tensor in tensors]).view(self._codes.dtype)
        result = self._with(codes, join([tensor._scales for tensor in tensors]))
        if any(tensor._given.dtype != self._given.dtype for tensor in tensors):
            result._given.dtype = None
        return result

    def _check_alike(self, name: str, other: Any) -> None:
        if not isinstance(other, QuantizedTensor):
            raise TypeError(f"{name} must be a QuantizedTensor, not {type(other).__name__}")
        for what, given, wanted in (
            ("format", other.format, self.format),
            ("codes' dtype", other._codes.dtype, self._codes.dtype),
            ("number of dimensions", other.ndim, self.ndim),
            ("blocks' dimension", -1 - other._form.transposed, -1 - self._form.transposed),
        ):
            if given != wanted:
                raise ValueError(f"{name} has {given} as its {what}, and must have {wanted}")


def _picks_along_one_dimension(index: Any) -> bool:
    if isinstance(index, Tensor):
        return index.ndim < 2 or index.dtype not in (torch.bool, torch.uint8)
    return all(isinstance(own, int) for own in index) if isinstance(index, list) else isinstance(index, int | slice)


def _first_of(tensors: Sequence[QuantizedTensor]) -> QuantizedTensor:
    if not isinstance(tensors, list | tuple) or not tensors or not isinstance(tensors[0], QuantizedTensor):
        raise TypeError("tensors must be a list of one QuantizedTensor or more")
    for index, tensor in enumerate(tensors):
        tensors[0]._check_alike(f"tensors[{index}]", tensor)
    return tensors[0]


def _scale_dtypes(format: Format) -> tuple[torch.dtype, ...]:
    return (torch.uint8, torch.float8_e8m0fnu) if format.is_mx else (torch.float32, torch.bfloat16, torch.float16)


def check_shape(name: str, shape: Sequence[int], format: Format) -> None:
    if len(shape) < 2:
        raise ValueError(f"{name} has shape {tuple(shape)}, and must have two dimensions or more")
    if format.codes_per_byte == 2 and shape[-1] % format.block[1]:
        raise ValueError(f"{name} has shape {tuple(shape)}, and {format.name!r} needs the last to be a multiple of 32")


torch.serialization.add_safe_globals([QuantizedTensor])

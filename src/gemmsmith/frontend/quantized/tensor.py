"""The class `QuantizedTensor`: its parts, and how it is traced.

A method that only looks itself up in `_FUNCTIONS` has its body in a file that imports this one, such as `joining.py`
or `pickling.py`, which registers it with `implements`.
"""

import hashlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gemmsmith import internals
from gemmsmith.formats import codec, packing
from gemmsmith.formats.table import BY_ROWS, ROWS, WHOLE, Format
from gemmsmith.frontend.quantized import stored
from gemmsmith.frontend.quantized.readonly import NO_MEMORY, ReadOnly, Rule, like_in_inference, refuse_write

NOMINAL_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

_FUNCTIONS: dict[Any, Rule] = {}
_AS_HELD = (None, 0)
_PART_NAMES = ["_codes", "_scales", "_global_scale"]
_NO_ADDRESS = 1 << 62  # No memory has an address with this bit.


class Form(NamedTuple):
    """What a product needs to know of a `QuantizedTensor`, besides its parts."""

    format: str  # The key of a row.
    transposed: bool = False
    dtype: torch.dtype = torch.bfloat16  # The nominal one.

    @property
    def row(self) -> Format:
        return ROWS[self.format]


class _TracedNames(list[str]):
    """Dynamo lets a tensor made inside its graph have only such tensors as attributes as are `in` this list."""

    def __init__(self, names: Sequence[str], row: Format) -> None:
        super().__init__(names)
        # A part that the format lacks is None, at which Dynamo would raise.
        self._public = [*(part.name for part in row.parts), *["zeros"] * row.has_zeros]

    def __contains__(self, name: object) -> bool:
        return name in self._public or super().__contains__(name)


class QuantizedTensor(ReadOnly):
    """A tensor held as codes and their scales. Make one with `quantize` or `from_parts`.

    Products run on the codes. Any other operation reads the dequantised values in the nominal `dtype`, and raises if it
    would write them. It never requires a gradient.

    >>> codes = torch.tensor([[1.0, 2.0], [3.0, 4.0]]).to(torch.float8_e4m3fn)
    >>> QuantizedTensor.from_parts(codes, torch.tensor([[10.0], [0.5]]), "fp8_row").dequantize()
    tensor([[10.0000, 20.0000],
            [ 1.5000,  2.0000]])
    """

    __module__ = "gemmsmith"  # Saved files name it so.

    T: "QuantizedTensor"
    mT: "QuantizedTensor"

    _codes: Tensor  # The parts are in the kernels' layout, and never transposed.
    _scales: Tensor
    _global_scale: Tensor | None
    _form: Form
    # The dtype in which the scales were given, and how many last dimensions the last part lacked. Views share the
    # list, since a copy into one may change the dtype.
    _given: list[Any]
    _shares_scales: bool  # Whether codes outside this view use its scales too.
    # The modules whose weight it is. Each has `_on_merge(weight)`, which is called when it becomes plain.
    _holders: "weakref.WeakSet[Any] | None" = None
    _data_of: "QuantizedTensor | None" = None  # The module's weight whose `.data` it is.

    @staticmethod
    def __new__(
        cls, parts: Any = None, form: Any = None, given: Sequence[Any] = _AS_HELD, requires_grad: bool = False
    ) -> "QuantizedTensor":
        """As `wrap_parts`. It is not for users."""
        if isinstance(parts, QuantizedTensor):  # Accelerate moves a parameter by calling its class as `nn.Parameter`.
            internals.mark_as_parameter(parameter := parts._view(parts._parts))
            return parameter
        if isinstance(parts, Tensor):
            raise TypeError(
                "a quantised weight cannot be made from one plain tensor; use load_state_dict or from_parts"
            )
        if parts is None:  # Unpickling calls `__setstate__` next.
            return _wrap([torch.empty(0, 0, device="cpu")] * 2, Form("fp8"), list(given))
        return wrap_parts(parts, form, given)

    @staticmethod
    def from_parts(
        codes: Tensor, scales: Tensor, format: str, *, zeros: Tensor | None = None, global_scale: Tensor | None = None
    ) -> "QuantizedTensor":
        """Wraps a checkpoint's tensors, with bf16 as the nominal dtype. docs/quantization.md gives their shapes."""
        row, parts, *given = stored.held_parts(codes, scales, format, zeros, global_scale)
        return wrap_parts(parts, Form(row.key), given)._laid_out()

    @staticmethod
    def implements(*functions: Any) -> Callable[[Rule], Rule]:
        """Returns a decorator that makes a handler take the calls of these PyTorch functions on a `QuantizedTensor`.

        The handler gets the call's own arguments, and may return NotImplemented to leave it to PyTorch.
        """

        def register(handler: Rule) -> Rule:
            _FUNCTIONS.update(dict.fromkeys(functions, handler))
            return handler

        return register

    @property
    def format(self) -> str:
        return self._form.row.name

    @property
    def codes(self) -> Tensor:
        """The codes as a checkpoint stores them, transposed if this tensor is."""
        return self._oriented(packing.unpack(parts_of(self)[0], self._form.row))

    @property
    def scales(self) -> Tensor:
        """A copy of the scales as a checkpoint stores them, transposed if this tensor is."""
        scales = stored.stored_scales(parts_of(self)[1], self._form.row, self._given[0])
        return self._oriented(scales) if self._form.row.further_parts else self._as_given(scales)

    @property
    def zeros(self) -> Tensor | None:
        """A copy of the zero points of "int4", shaped as the scales, or None if it has none."""
        if not self._form.row.has_zeros:
            return None
        return self._oriented(packing.scales_and_zeros(parts_of(self)[1].contiguous())[1].contiguous())

    @property
    def global_scale(self) -> Tensor | None:
        """A copy of the second scale of "nvfp4", for each matrix or each row, or None in another format."""
        return self._as_given(parts_of(self)[2].clone()) if self._form.row.further_parts else None

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes of its codes and scales."""
        return sum(part.numel() * part.itemsize for part in self._parts)

    def element_size(self) -> Any:
        """Returns the bytes that it holds for each value, as a float, so that tools which add up sizes are right."""
        if self._is_traced() or not self.numel():
            return self.dtype.itemsize
        return self.nbytes / self.numel()

    def data_ptr(self) -> Any:
        """Raises, except that a parameter returns a number by which tools find ties. That is no address."""
        if not isinstance(self, nn.Parameter) or self._is_traced():
            return super().data_ptr()
        return _NO_ADDRESS | (self._codes.data_ptr() or id(self._codes))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the values as a new plain tensor."""
        if dtype not in NOMINAL_DTYPES:
            raise TypeError(f"dtype must be a float of 16 bits or more, not {dtype!r}")
        if self.is_cuda and not torch.compiler.is_compiling() and not self._is_traced():
            upright = self._view(self._parts, self._form._replace(transposed=False))
            return self._oriented(_FUNCTIONS[QuantizedTensor.dequantize](upright, dtype))
        values = codec.dequantized(parts_of(self), row := self._form.row, row.block, dtype)
        return self._oriented(values.contiguous())

    @staticmethod
    def cat(tensors: Sequence["QuantizedTensor"], dim: int = 0) -> "QuantizedTensor":
        """Joins tensors between their blocks. Joining rows of "fp8" gives "fp8_row", so that each keeps its scale."""
        return _FUNCTIONS[QuantizedTensor.cat](tensors, dim)  # type: ignore[no-any-return]

    @staticmethod
    def stack(tensors: Sequence["QuantizedTensor"], dim: int = 0) -> "QuantizedTensor":
        """Joins tensors along a new leading dimension, as of experts."""
        return _FUNCTIONS[QuantizedTensor.stack](tensors, dim)  # type: ignore[no-any-return]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Moves the codes and scales to a device. Given another dtype, it returns the values as a plain tensor."""
        return super().to(*args, **kwargs)

    def narrow(self, dim: int, start: int, length: int) -> Any:  # type: ignore[override]
        """Returns a quantised view. Both cuts must lie between blocks."""
        return super().narrow(dim, start, length)

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Any:
        """Copies another `QuantizedTensor` in place, so that views and captured graphs see it."""
        return super().copy_(other, non_blocking)

    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc]
        """`weight.data += delta`, by which adapters merge, makes a module's weight plain. Codes would lose `delta`."""
        if (weight := self._data_of) is None:
            refuse_write("+= (an adapter merges only with safe_merge=False, into a weight that is not offloaded)")
        if not isinstance(weight, QuantizedTensor):
            return weight.data.add_(other)
        values = weight.dequantize(torch.promote_types(weight.dtype, torch.float32)).add_(other)
        weight._become_plain(values.detach().to(weight.dtype).contiguous())
        return weight.data

    # Tensor's own two would replace the message of any TypeError by "unsupported operand".

    def __matmul__(self, other: Any) -> Any:
        return _FUNCTIONS[torch.matmul](self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return _FUNCTIONS[torch.matmul](other, self)

    def __repr__(self) -> str:  # type: ignore[override]
        facts = f"format={self.format!r}, shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}'"
        if self._is_traced() or self.is_meta or torch.compiler.is_compiling():
            return f"QuantizedTensor({facts})"
        return f"QuantizedTensor({facts}, values=\n{self._read()})"

    # Dispatch and tracing.

    @classmethod
    @internals.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FUNCTIONS:
            if isinstance(kwargs.get("out"), ReadOnly):
                refuse_write("out=")
            result = _FUNCTIONS[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        with internals.without_subclass_functions():
            return func(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = _PART_NAMES[: len(self._form.row.parts)]
        return _TracedNames(names, self._form.row) if self._is_traced() else names, (
            tuple(self._form),
            tuple(self._given),
            self._shares_scales,
        )

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> "QuantizedTensor":
        form, given, shares_scales = context
        return _wrap(
            [parts[name] for name in _PART_NAMES if name in parts],
            Form(*form),
            list(given),
            shares_scales,
            shape,
            strides,
        )

    def _is_traced(self) -> bool:
        return type(vars(self)["_codes"]) is not Tensor  # Export would record a plain read of the attribute.

    def _cache_key(self) -> str:
        parts = [(part.shape, part.stride(), part.dtype, part.device) for part in self._parts]
        return hashlib.sha256(repr((self.shape, parts, self.__tensor_flatten__())).encode()).hexdigest()

    # Copying and storing.

    def __copy__(self) -> "QuantizedTensor":
        return self._as_same_kind(self._view(self._parts))

    def __deepcopy__(self, memo: Any) -> "QuantizedTensor":
        return self._as_same_kind(self._with(self._codes.clone(), *self._parts[1:]))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _FUNCTIONS[QuantizedTensor.__reduce_ex__](self, protocol)

    def __getstate__(self) -> Any:
        return _FUNCTIONS[QuantizedTensor.__getstate__](self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _FUNCTIONS[QuantizedTensor.__setstate__](self, state)

    def _as_same_kind(self, copy: "QuantizedTensor") -> "QuantizedTensor":
        if isinstance(self, nn.Parameter):
            internals.mark_as_parameter(copy)
        return copy

    def _become(self, other: "QuantizedTensor") -> None:
        """Takes the parts and the sizes of `other`, and stays the same object, so that ties hold."""
        with like_in_inference(self):
            fresh = other._view(other._parts)
        parts, old = dict(vars(fresh)), dict(vars(self))
        internals.swap_metadata(self, fresh)
        vars(self).update(parts)
        vars(fresh).update(old)  # Whatever saved this tensor for a backward pass now holds `fresh`.

    def _become_plain(self, values: Tensor) -> None:
        """Turns into an `nn.Parameter`, and stays the same object, so that ties hold."""
        holders = list(self._holders or ())
        with like_in_inference(self):
            other: Any = nn.Parameter(values.clone(), requires_grad=False)
        internals.swap_metadata(self, other)
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__
        self.__class__, other.__class__ = other.__class__, self.__class__
        for holder in holders:
            holder._on_merge(self)

    # Working on the parts.

    def _read(self) -> Tensor:
        return self.dequantize(self._form.dtype)

    @property
    def _parts(self) -> tuple[Tensor, ...]:
        return tuple([getattr(self, name) for name in _PART_NAMES[: len(self._form.row.parts)]])

    def _oriented(self, tensor: Tensor) -> Tensor:
        return tensor.mT if self._form.transposed else tensor

    def _as_given(self, last_part: Tensor) -> Tensor:
        dropped = self._given[1]
        return last_part.reshape(last_part.shape[:-dropped]) if dropped else self._oriented(last_part)

    def _axis(self, dim: int) -> tuple[int, int]:
        """Returns the dimension of the held tensors, and the multiple at which it can be cut."""
        count = self._codes.ndim
        if not isinstance(dim, int) or not -count <= dim < count:
            raise ValueError(f"dim={dim!r} is not a dimension of shape {tuple(self.shape)}")
        if dim % count < count - 2:
            return dim % count, 1
        along = (dim % count - count + 2) ^ self._form.transposed
        return count - 2 + along, self._form.row.cut_multiple(along)

    def _view(self, parts: Sequence[Tensor], form: Form | None = None) -> "QuantizedTensor":
        return _wrap(parts, form or self._form, self._given, self._shares_scales)

    def _with(self, codes: Tensor, *scales: Tensor) -> "QuantizedTensor":
        """Returns a tensor of this form that holds these codes and a copy of these scales."""
        return _wrap(self._held(codes, *scales), self._form, list(self._given))

    def _laid_out(self) -> "QuantizedTensor":
        """Returns this tensor with a copy of its scales in the kernels' layout."""
        return wrap_parts(self._held(*parts_of(self)), self._form, self._given)

    def _held(self, codes: Tensor, *scales: Tensor) -> list[Tensor]:
        """Returns the codes, and copies of the scales on their device. Scales from `meta` are left unfilled."""
        copies = [packing.empty_scales(scales[0].shape, self._form.row, codes.device)]
        copies += [torch.empty(part.shape, dtype=part.dtype, device=codes.device) for part in scales[1:]]
        return [codes, *[copy if part.is_meta else copy.copy_(part) for copy, part in zip(copies, scales, strict=True)]]

    def _unfilled(self, device: torch.device) -> "QuantizedTensor":
        return self._with(torch.empty_like(self._codes, device=device), *[part.to("meta") for part in self._parts[1:]])

    def _converted(self, device: torch.device, dtype: torch.dtype) -> "QuantizedTensor":
        """Returns the same codes and scales on a device, with a nominal dtype. From `meta`, they are left unfilled."""
        moved: Any = self if device == self.device else self._unfilled(device) if self.is_meta else self.to(device)
        return moved._with_dtype(dtype)  # type: ignore[no-any-return]

    def _with_dtype(self, dtype: torch.dtype) -> "QuantizedTensor":
        """Returns the same codes and scales with another nominal dtype."""
        return wrap_parts(parts_of(self), self._form._replace(dtype=dtype), self._given)

    def _by_rows(self) -> "QuantizedTensor":
        """Repeats a scale for the matrix for each of its rows. A tensor that has none is returned as it is."""
        if self._form.format not in BY_ROWS:
            return self
        *parts, last = parts_of(self)
        form = self._form._replace(format=BY_ROWS[self._form.format])
        return wrap_parts([*parts, last.expand(*parts[0].shape[:-1], 1)], form, (self._given[0], 0))

    def _check_alike(self, name: str, other: Any) -> None:
        if not isinstance(other, QuantizedTensor):
            raise TypeError(f"{name} must be a QuantizedTensor, not {type(other).__name__}")
        for what, given, wanted in (
            ("format", other.format, self.format),
            ("group, dtype of scales and zero points", _variant(other), _variant(self)),
            ("codes' dtype", other._codes.dtype, self._codes.dtype),
            ("number of dimensions", other.ndim, self.ndim),
            ("blocks' dimension", -1 - other._form.transposed, -1 - self._form.transposed),
        ):
            if given != wanted:
                raise ValueError(f"{name} has {given} as its {what}, and must have {wanted}")


def _variant(tensor: QuantizedTensor) -> Any:
    row = tensor._form.row
    return "a row" if row.block[1] == WHOLE else row.block[1], row.stored_scales or row.scale_dtype, row.has_zeros


def parts_of(tensor: QuantizedTensor) -> tuple[Tensor, ...]:
    """Returns `_parts`. Code that `torch.export` may trace must call this, or gets constants."""
    if torch.compiler.is_exporting() and (torch.compiler.is_dynamo_compiling() or tensor._is_traced()):
        return tuple(torch.ops.gemmsmith.parts_of.default(tensor))
    if tensor._global_scale is None:  # Dynamo cannot follow a property that gives a tuple.
        return tensor._codes, tensor._scales
    return tensor._codes, tensor._scales, tensor._global_scale


def wrap_parts(parts: Sequence[Tensor], form: Form, given: Sequence[Any] = _AS_HELD) -> QuantizedTensor:
    """Wraps parts that are in the kernels' layout, unchecked.

    In a compiled graph it is an operator, which AOTAutograd can cache, and a call of the class is not.
    """
    if torch.compiler.is_compiling():
        return torch.ops.gemmsmith.wrap_parts.default(list(parts), *form, *given)  # type: ignore[no-any-return]
    return _wrap(parts, form, list(given))


@internals.never_compiled
def _wrap(
    parts: Sequence[Tensor], form: Form, given: list[Any], shares_scales: bool = False,
    shape: Any = None, strides: Any = None,
) -> QuantizedTensor:  # fmt: skip
    codes, scales, *further = parts
    if shape is None:
        *batch, rows, width = codes.shape
        columns = width * form.row.codes_per_byte
        shape = (*batch, rows, columns)
        if form.transposed:  # The strides are those of `dequantize()`.
            shape, strides, step = (*batch, columns, rows), [1, columns], rows * columns
            for size in reversed(batch):
                strides, step = [step, *strides], step * size
    tensor: QuantizedTensor = internals.make_wrapper(
        QuantizedTensor, shape, strides, dtype=form.dtype, device=codes.device
    )
    internals.forbid_data_access(tensor, NO_MEMORY)
    tensor._codes, tensor._scales, tensor._global_scale = codes, scales, further[0] if further else None
    tensor._form, tensor._given, tensor._shares_scales = form, given, shares_scales
    return tensor


def is_plain(value: Any) -> bool:
    """Returns whether `value` is a tensor that is not quantised."""
    return isinstance(value, Tensor) and not isinstance(value, QuantizedTensor)


def _wrap_flat(parts: list[Tensor], format: str, transposed: bool, dtype: Any, *given: Any) -> Tensor:
    return _wrap(parts, Form(format, transposed, dtype), list(given))


# An exported graph can name only operators. Both of these vanish when it is compiled.
_library = torch.library.Library("gemmsmith", "FRAGMENT")
_library.define("parts_of(Tensor tensor) -> Tensor[]")
_library.impl("parts_of", lambda tensor: list(tensor._parts), "CompositeImplicitAutograd")
_library.define(
    "wrap_parts(Tensor[] parts, str format, bool transposed, ScalarType dtype, ScalarType? scales_dtype, "
    "int dropped_dimensions) -> Tensor"
)
_library.impl("wrap_parts", _wrap_flat, "CompositeImplicitAutograd")

setattr(QuantizedTensor, internals.CACHE_KEY_METHOD, QuantizedTensor._cache_key)

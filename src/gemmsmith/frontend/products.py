"""The nodes of one product, `activation(alpha * (a @ b) + beta * c + bias)`, and the checks on its tensors.

Every spelling of a product comes here: gemmsmith's own functions, its modules, and PyTorch's in a fused function.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith import internals
from gemmsmith.frontend.quantized import is_plain
from gemmsmith.frontend.quantized.tensor import NOMINAL_DTYPES
from gemmsmith.frontend.recording import Recording
from gemmsmith.ir.builder import ALPHA
from gemmsmith.ir.program import ORDINARY, Node, ProductOptions
from gemmsmith.ir.sizes import Shape, compute

FLOATS = NOMINAL_DTYPES
INDEX_DTYPES = (torch.int32, torch.int64)

_HALVES = FLOATS[:2]
_OTHER_OPERANDS = (torch.complex64, torch.complex128, torch.uint8, torch.int8, torch.int16, *INDEX_DTYPES)


class Terms(NamedTuple):
    """With `offsets` the product is ragged, and its bias has a row for each group. A factor of None is 1."""

    a: Node
    b: Node
    bias: Node | None = None
    c: Node | None = None
    offsets: Node | None = None
    alpha: Any = None
    beta: Any = None
    is_linear: bool = False  # Whether `b` is a weight, [N, K].

    @property
    def names(self) -> tuple[str, str]:
        return ("x", "weight") if self.is_linear else ("a", "b")


def autocast(operands: tuple[Any, ...], addends: tuple[Any, ...] = ()) -> list[Any]:
    """Casts a product's tensors as `torch.autocast` asks. Anything else, a quantised tensor too, is left as it is."""
    plain = [item for item in operands if is_plain(item)]
    device = operands[0].device.type if isinstance(operands[0], Tensor) else "meta"
    if not internals.is_any_autocast_enabled() or device == "meta" or not torch.is_autocast_enabled(device):
        return [*operands, *addends]
    dtype = torch.get_autocast_dtype(device) if plain else torch.bfloat16

    def cast(item: Any, eligible: tuple[torch.dtype, ...]) -> Any:
        return item.to(dtype) if is_plain(item) and item.dtype != dtype and item.dtype in eligible else item

    # The epilogue reads an fp32 addend as it is, which saves a kernel and a rounding.
    return [cast(item, FLOATS[:3]) for item in operands] + [cast(item, _HALVES) for item in addends]


def check_tensors(recording: Recording, operands: dict[str, Any], others: dict[str, Any]) -> None:
    """Checks that all are tensors on one device. An operand may be quantised, and one of `others` may be None."""
    first = next(iter(operands))
    for name, node in (operands | {name: node for name, node in others.items() if node is not None}).items():
        if not isinstance(node, Node) or (node.is_quantized and name not in operands):
            given = "QuantizedTensor" if isinstance(node, Node) else "float" if hasattr(node, "operation") else None
            raise TypeError(f"{name} must be a tensor, not {given or node.__class__.__name__}")
        if (device := recording.device_of(node)) != (wanted := recording.device_of(operands[first])):
            raise ValueError(f"{name} is on {device} and {first} on {wanted}; all must be on one device")


def check_dtype(name: str, dtype: torch.dtype, allowed: tuple[torch.dtype, ...], why: str = "and") -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} is {dtype} {why} must be {' or '.join(map(str, dict.fromkeys(allowed)))}")


def operand_dtype(*operands: Node) -> torch.dtype:
    """The dtype of the first operand that is not quantised, or bf16."""
    return next((operand.dtype for operand in operands if not operand.is_quantized), torch.bfloat16)


def as_operand(recording: Recording, name: str, operand: Node, dtype: torch.dtype, k_is_last: bool) -> Node:
    """Gives a quantised operand the other's dtype, and checks that its blocks run along K."""
    if not operand.is_quantized:
        return operand
    (rows, length), transposed = operand.attribute.block, operand.attribute.transposed
    if rows == 1 and length in (16, 32, 64, 128) and transposed == k_is_last:
        raise ValueError(
            f"{name} has 1x{length} blocks that do not run along K; quantise it with K as its last "
            "dimension, and then transpose it if need be"
        )
    return recording.dequantize(operand.arguments, operand.attribute, dtype)


def affine(
    recording: Recording,
    terms: Terms,
    dtype: torch.dtype | None = None,
    dtype_name: str = "out_dtype",
    options: ProductOptions = ORDINARY,
) -> Node:
    """Checks the terms, and returns `alpha * (a @ b) + beta * c + bias`. By default it has the operands' dtype."""
    (a, b, bias, c, offsets, alpha, beta, is_linear), (name_a, name_b) = terms, terms.names
    check_tensors(recording, {name_a: a, name_b: b}, {"bias": bias, "c": c, "offsets": offsets})
    dtype = _result_dtype(terms, dtype, dtype_name)
    plain = operand_dtype(a, b)
    a, b = as_operand(recording, name_a, a, plain, True), as_operand(recording, name_b, b, plain, is_linear)
    if offsets is None:
        value, shape = _dense(recording, terms._replace(a=a, b=b), dtype, options)
    else:
        value = _ragged(recording, a, b, offsets, dtype)
        shape = value.shape
    product = value
    if alpha is not None:
        value = recording.apply("mul", value, alpha, dtype=dtype, attribute=ALPHA)
    value = recording.reshape(value, shape)
    for name, addend in (("c", c), ("bias", bias)):
        if addend is None:
            continue
        check_dtype(name, addend.dtype, (plain, dtype, torch.float32) if plain in FLOATS else (dtype,))
        grouped = name == "bias" and offsets is not None
        whose, target = ("a row for each group,", (*offsets.shape, shape[-1])) if grouped else ("the result's", shape)  # type: ignore[union-attr]
        message = f"{name} has shape {{}}, which does not broadcast to {whose} {{}}"
        recording.require_broadcast(addend.shape, target, message, addend.shape, target)
        if name == "c" and beta == 0:
            value = recording.ignoring(value, addend)
            continue
        if name == "c" and beta is not None:
            addend = recording.apply("mul", addend, beta, dtype=dtype)
        value = recording.apply(
            "add", value, group_bias(recording, addend, product) if grouped else addend, dtype=dtype
        )
    return value


def group_bias(recording: Recording, bias: Node, product: Node) -> Node:
    """Makes a bias that broadcasts to [G, N] broadcast to a ragged product."""
    groups, width = (1, 1, *bias.shape)[-2:]
    if product.row_offsets is None:
        return recording.reshape(bias, (groups, 1, width))
    return recording.spread(recording.reshape(bias, (groups, width)), product.row_offsets, product.shape[0])


def _result_dtype(terms: Terms, dtype: torch.dtype | None, dtype_name: str) -> torch.dtype:
    (a, b), (name_a, name_b), plain = terms[:2], terms.names, operand_dtype(*terms[:2])
    if (a.is_quantized or b.is_quantized) and plain not in FLOATS:
        raise TypeError(
            f"{name_b if a.is_quantized else name_a} is {plain}; beside a quantised operand it must be a float of "
            "16 bits or more, or a QuantizedTensor"
        )
    if a.dtype != b.dtype and not (a.is_quantized or b.is_quantized):
        raise TypeError(f"{name_a} is {a.dtype} and {name_b} is {b.dtype}; both must have one dtype")
    if plain not in FLOATS + _OTHER_OPERANDS:
        raise TypeError(f"{name_a} is {plain}; operands must be floats of 16 bits or more, complex or integers")
    check_dtype(dtype_name, dtype or plain, FLOATS if plain in FLOATS else (plain,), f"and, with {plain} operands,")
    return dtype or plain


def _dense(recording: Recording, terms: Terms, dtype: torch.dtype, options: ProductOptions) -> tuple[Node, Shape]:
    """Returns a product of matrices, and the shape that `torch.matmul` or `F.linear` gives it."""
    (a, b), names = terms[:2], terms.names
    for name, operand in zip(names, (a, b), strict=True):
        if operand.ndim == 0:
            raise ValueError(f"{name} must have at least one dimension")
    recording.require(
        not terms.is_linear or b.ndim <= 2, f"{names[1]} has shape {{}} and must be [N, K] or [K]", b.shape
    )
    shapes = f"{names[0]} has shape {{}} and {names[1]} has shape {{}}: "
    left = recording.reshape(a, (1, *a.shape)) if a.ndim == 1 else a
    right = recording.reshape(b, (*b.shape, 1)) if b.ndim == 1 else recording.transpose(b) if terms.is_linear else b
    _check_inner_sizes(recording, left, right, shapes, a.shape, b.shape)
    batch = recording.broadcast(
        left.shape[:-2], right.shape[:-2], shapes + "their batch sizes do not broadcast", a.shape, b.shape
    )
    shape = (*batch, *a.shape[-2:-1], *right.shape[-1:] * (b.ndim > 1))
    return recording.product(left, right, dtype, options=options), shape


def _ragged(recording: Recording, a: Node, b: Node, offsets: Node, dtype: torch.dtype) -> Node:
    check_dtype("offsets", offsets.dtype, INDEX_DTYPES)
    has_groups = offsets.ndim == 1 and compute("gt", offsets.shape[0], 0)
    recording.require(has_groups, "offsets has shape {} and must be [G], with an end for each group", offsets.shape)
    shapes = "a has shape {} and b has shape {}: "
    forms = "with offsets they must be [T, K] and [G, K, N], or [M, T] and [T, N]"
    recording.require(a.ndim == 2 and b.ndim in (2, 3), shapes + forms, a.shape, b.shape)
    if b.ndim == 3:
        message = "offsets has {} groups and b, of shape {}, has {}"
        recording.require_shape(b.shape[:1], offsets.shape, message, offsets.shape[0], b.shape, b.shape[0])
    _check_inner_sizes(recording, a, b, shapes, a.shape, b.shape)
    return recording.product(a, b, dtype, offsets)


def _check_inner_sizes(recording: Recording, a: Node, b: Node, message: str, *shapes: Shape) -> None:
    sizes = a.shape[-1], b.shape[-2]
    recording.require_shape(
        sizes[:1], sizes[1:], message + "their inner sizes, {} and {}, must be equal", *shapes, *sizes
    )

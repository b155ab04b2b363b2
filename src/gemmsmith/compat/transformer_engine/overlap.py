"""A product beside a transfer: `ub`, `ub_type`, `extra_output` and `bulk_overlap`.

A transfer is either *fused*, where one call of the communicator's also multiplies, or runs *around* an ordinary
product: beside it under `bulk_overlap`, and otherwise before it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.compat.transformer_engine import checks
from gemmsmith.compat.transformer_engine.buffers import UserBuffer, fills, lies_in, start_gather, start_scatter
from gemmsmith.compat.transformer_engine.enums import as_overlap_type
from gemmsmith.compat.transformer_engine.epilogue import Epilogue, Terms, multiply
from gemmsmith.compat.transformer_engine.operands import Matrix, Product
from gemmsmith.distributed import CommOverlapType, Communicator
from gemmsmith.distributed.checks import operand_dtype
from gemmsmith.distributed.communicator import link_of
from gemmsmith.frontend.quantized import is_plain, wrap_parts

_UB = "a UserBuffer or a gs.distributed.Communicator"


class RefusedGeneralGemmArguments:
    """A stand-in for a tensor. The other ranks' errors show its name."""


def tell_other_ranks(ub: Any) -> None:
    """Makes the other ranks raise too, since they are waiting to compare arguments."""
    if isinstance(communicator := ub.communicator if isinstance(ub, UserBuffer) else ub, Communicator):
        with suppress(TypeError, ValueError):
            communicator.all_gather(RefusedGeneralGemmArguments())  # type: ignore[arg-type]


def transfer_of(ub: Any, kind: Any, bulk: Any, extra_output: Any) -> "Transfer | None":
    if ub is None:
        if kind is not None or extra_output is not None or bulk:
            name = "ub_type" if kind is not None else "bulk_overlap" if extra_output is None else "extra_output"
            raise ValueError(f"{name} needs ub, {_UB}")
        return None
    checks.check_flags(bulk_overlap=bulk)
    if not isinstance(ub, UserBuffer | Communicator):
        advice = "; call install() before initialize_ub" if type(ub).__name__.startswith("CommOverlap") else ""
        raise TypeError(f"ub must be {_UB}, not {type(ub).__name__}{advice}")
    if not isinstance(kind := as_overlap_type(kind), CommOverlapType):
        raise TypeError(f"with ub, ub_type must be CommOverlapType.AG or CommOverlapType.RS, not {kind!r}")
    if isinstance(ub, UserBuffer):
        return Transfer(ub.communicator, ub, kind is CommOverlapType.AG, bool(bulk), extra_output)
    if bulk:
        raise ValueError("bulk_overlap=True sends a buffer, which a Communicator does not have; make ub a UserBuffer")
    return Transfer(ub, None, kind is CommOverlapType.AG, False, extra_output)


class Transfer(NamedTuple):
    communicator: Communicator
    buffer: UserBuffer | None
    gathers: bool  # Otherwise it sums and scatters.
    bulk: bool
    extra_output: Any

    @property
    def scatters_result(self) -> bool:
        return not (self.gathers or self.bulk)

    def inner_shards(self, layout: Any) -> int:
        """Returns how many tensors like B make up the inner dimension."""
        return self.communicator.size if self.gathers and self.buffer is None and layout == "NT" else 1

    def checked(self, product: Product, out: Any, gelu_input: Any) -> tuple[tuple[int, ...], Tensor | None]:
        """Returns the shape of this rank's result, and `extra_output` as a matrix if it takes what is sent."""
        if self.buffer is not None and not self.scatters_result:
            _check_apart(self.buffer, A=product.right, out=out, gelu_input=gelu_input)
        if self.buffer is not None and self.bulk:
            return product.shape, self._checked_bulk(self.buffer, product)
        if len(product.shape) < 2:
            raise ValueError("with ub, B must have two dimensions or more")
        (rows, *rest), size = product.shape, self.communicator.size
        if self.gathers:
            shape = (rows * size, *rest) if self.buffer is None and product.layout != "NT" else product.shape
            return shape, self._checked_gather(product, shape)
        if self.extra_output is None or out is not None:
            raise ValueError("ub_type=RS writes this rank's rows to extra_output; give that, and no out")
        if rows % size:
            raise ValueError(
                f"B gives a result of shape {product.shape}, and the {size} ranks must divide its first size"
            )
        return (rows // size, *rest), None

    def _checked_bulk(self, buffer: UserBuffer, product: Product) -> Tensor | None:
        if not self.gathers and buffer.is_fp8_ubuf():
            raise TypeError("ub holds FP8 codes, which bulk_overlap with ub_type=RS cannot sum; use a 16-bit buffer")
        _check_apart(buffer, B=product.left)
        if self.extra_output is None:
            return None
        sent = buffer.get_buffer(local_chunk=not self.gathers)
        return self._checked_copy(sent.shape, sent.device)

    def _checked_gather(self, product: Product, shape: tuple[int, ...]) -> Tensor | None:
        b, shards = product.b, self.communicator.size if self.buffer is None else 1
        if self.buffer is not None:
            if not fills(_memory(b), self.buffer):
                raise ValueError(
                    "with ub_type=AG, B must lie in the UserBuffer: call ub.copy_into_buffer(shard, local_chunk=True), "
                    "and pass ub.get_buffer(shape=...) at the gathered shape"
                )
        elif product.layout == "NT" and (block := _rows_in_a_block(b)) and product.tokens % block:
            raise ValueError(f"B has {product.tokens} rows, and to be gathered must have whole blocks of {block}")
        if self.extra_output is None:
            return None
        if not is_plain(b):
            raise ValueError("extra_output cannot take a quantised B; use ub.all_gather(B)")
        leading = (product.tokens * shards,) if product.layout == "NT" else shape[:-1]
        return self._checked_copy((*leading, b.shape[1]), product.device)

    def _checked_copy(self, shape: Any, device: torch.device) -> Tensor:
        """Returns `extra_output` as a matrix. It may divide the rows of `shape` into any leading dimensions."""
        checks.check_plain("extra_output", copy := self.extra_output)
        fits = copy.shape[-1:] == shape[-1:] and copy.numel() == torch.Size(shape).numel()
        return checks.checked_matrix("extra_output", copy, copy.shape if fits else shape, device, written=True)

    def is_fused(self, product: Product) -> bool:
        """Returns whether the communicator also multiplies. In a gather, each rank's B must be rows of the result."""
        if self.bulk or (self.gathers and product.layout == "NT"):
            return False
        if self.buffer is None or not self.gathers:
            return True
        b, size = product.left, self.communicator.size
        if isinstance(b, gs.QuantizedTensor) and (b._form.transposed or b._form.row.is_for_weights):
            return False
        multiple = b._form.row.cut_multiple(0) if isinstance(b, gs.QuantizedTensor) else 1
        return _memory(b).is_contiguous() and product.tokens % (size * multiple) == 0

    def multiply(
        self, terms: Terms, epilogue: Epilogue, kept: Tensor | None, wants_b: bool
    ) -> tuple[Any, Tensor | None, Matrix | None]:
        """Returns what the function `multiply` does, and then the gathered B if it is wanted."""
        communicator, (left, right, bias, c, out, _), gathered = self.communicator, terms, None
        is_whole = not epilogue.gelu and c is None  # The communicator's epilogue is enough.
        options: dict[str, Any] = {"alpha": epilogue.alpha, "out_dtype": torch.float32}
        if is_whole:
            options |= {"bias": bias, "out_dtype": epilogue.out_dtype}
        if not self.gathers:
            sums = communicator.matmul_reduce_scatter(left, right, **options)
        elif self.buffer is not None:
            rows = left.shape[0] // communicator.size
            shard = left.narrow(0, communicator.rank * rows, rows)
            sums, gathered = communicator.all_gather_matmul(shard, right, return_gathered=True, **options)
            _memory(left).copy_(_memory(gathered))  # The weight's gradient reads it there.
        elif wants_b or kept is not None:
            sums, gathered = communicator.all_gather_matmul(left, right, return_gathered=True, **options)
        else:
            sums = communicator.all_gather_matmul(left, right, **options)
        if kept is not None and gathered is not None:
            kept.copy_(gathered)
        if is_whole:
            return sums if out is None else out.copy_(sums), None, gathered
        if c is not None:
            sums.add_(c, alpha=epilogue.beta)
        # A product with no K is one pass of the epilogue over the sums.
        dtype = operand_dtype(left, right)
        left, right = (sums.new_empty(shape, dtype=dtype) for shape in ((len(sums), 0), (0, sums.shape[1])))
        terms = terms._replace(left=left, right=right, c=sums)
        return *multiply(terms, epilogue._replace(alpha=1.0, beta=1.0)), gathered

    @contextmanager
    def around(self, product: Product, kept: Tensor | None) -> Iterator[Product]:
        """Runs the transfer before or beside a `with` block, and yields the product to run there, whose B is whole."""
        if self.buffer is not None and self.bulk:
            wait = start_gather(self.buffer) if self.gathers else start_scatter(self.buffer)
            try:
                with link_of(self.communicator, "ub", product.left).leaving_room():
                    yield product
            finally:
                sent = wait()
        else:
            if self.buffer is None:
                product = product._replace(left=_gathered(self.communicator, product.b).T)
            else:
                start_gather(self.buffer)()
            yield product
            sent = product.b
        if kept is not None:
            kept.copy_(sent)


def _memory(matrix: Matrix) -> Tensor:
    return matrix._codes if isinstance(matrix, gs.QuantizedTensor) else matrix


def _check_apart(buffer: UserBuffer, **tensors: Any) -> None:
    for name, tensor in tensors.items():
        if (type(tensor) is Tensor or isinstance(tensor, gs.QuantizedTensor)) and lies_in(_memory(tensor), buffer):
            raise ValueError(f"{name} lies in the UserBuffer, which this call's transfer writes; give it other memory")


def _rows_in_a_block(b: Matrix) -> int | None:
    """Returns the height of blocks that run down the columns. The communicator sends only those along the rows."""
    if isinstance(b, gs.QuantizedTensor) and b._form.transposed and b.format in ("fp8_group", "fp8_block", "mxfp8"):
        return b._form.row.block[1]
    return None


def _gathered(communicator: Communicator, b: Any) -> Matrix:
    if not _rows_in_a_block(b):
        return communicator.all_gather(b)()  # type: ignore[no-any-return]
    waits = [communicator.all_gather(part.T.contiguous()) for part in (b._codes.view(torch.uint8), b._scales)]
    codes, scales = (wait().T for wait in waits)
    return wrap_parts((codes.view(b._codes.dtype), scales), b._form)

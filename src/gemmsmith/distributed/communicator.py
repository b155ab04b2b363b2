"""`Communicator`, which checks every overlapped product and transfer, and starts it."""

import enum
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from gemmsmith import Schedule, matmul
from gemmsmith.api.epilogues import Activation
from gemmsmith.distributed import checks, operators, pipelines
from gemmsmith.distributed.epilogue import Epilogue
from gemmsmith.distributed.gradients import Gathering, Scattering, Transfer, eagerly, needs_gradient, product
from gemmsmith.distributed.link import Link, Options
from gemmsmith.distributed.rows import Operand, Rows, as_rows
from gemmsmith.frontend.products import FLOATS
from gemmsmith.frontend.quantized import is_plain

Terms = tuple[Any, Any, Any, Any, Any]  # The bias, activation, alpha, out_dtype and schedule.


class CommOverlapType(enum.Enum):
    """The transfer that a product overlaps with, numbered as in TransformerEngine."""

    RS = 0
    AG = 1


class Communicator:
    """A process group, and how products overlap with its transfers. Every rank must make the same calls, in order.

    `chunks` is how many pieces a shard travels in: by default up to 4, of 256 rows or more. `reserved_sms` stay free
    while a transfer runs: by default as many as NCCL may take. With `symmetric_memory`, copy engines move the pieces
    between the GPUs of one node, and on Hopper a product is one launch that waits for them or signals them.

    With `check`, the ranks first compare their arguments, which synchronises with the host, and all raise if
    one must. Partial sums travel in fp32, or in `partial_dtype`.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        *,
        chunks: int | None = None,
        reserved_sms: int | None = None,
        check: bool = True,
        symmetric_memory: bool = False,
        partial_dtype: torch.dtype | None = None,
    ) -> None:
        self.group = checks.checked_group(group)
        self.rank, self.size = self.group.rank(), self.group.size()
        for name, count, least in (("chunks", chunks, 1), ("reserved_sms", reserved_sms, 0)):
            if count is not None:
                checks.check_count(name, count, least)
        checks.check_flag("check", check)
        checks.check_flag("symmetric_memory", symmetric_memory)
        if partial_dtype not in (None, *FLOATS[:3]):
            raise TypeError(f"partial_dtype must be torch.bfloat16, float16 or float32, not {partial_dtype!r}")
        self._options = Options(chunks, reserved_sms, check, symmetric_memory, partial_dtype)

    def __deepcopy__(self, memo: Any) -> Self:
        """Returns this communicator: a process group cannot be copied, and the copy of a model wants the same one."""
        return self

    def all_gather_matmul(
        self,
        a_shard: Operand,
        b: Operand,
        *,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        alpha: float = 1.0,
        out_dtype: torch.dtype | str | None = None,
        schedule: Schedule | None = None,
        return_gathered: bool = False,
    ) -> Any:
        """Does what the function `all_gather_matmul` does, with this communicator's group and settings."""
        terms = bias, activation, alpha, out_dtype, schedule
        if torch.compiler.is_compiling():
            a_shard, b, epilogue = checks.admit(("a_shard", "b"), a_shard, b, None, *terms)
            checks.check_flag("return_gathered", return_gathered)
            run = operators.in_graph(True, self.group, self._options, return_gathered)
            result, gathered = product(run, _as_matrix("a_shard", a_shard), b, epilogue, takes_functions=False)
        else:
            result, gathered = self._gather_and_multiply(a_shard, b, terms, return_gathered)
        leading = (self.group.size() * a_shard.shape[0], *a_shard.shape[1:-1])
        return (_shaped(result, leading), _shaped(gathered, leading)) if return_gathered else _shaped(result, leading)

    def matmul_reduce_scatter(
        self,
        a: Operand,
        b_shard: Operand,
        *,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        alpha: float = 1.0,
        out_dtype: torch.dtype | str | None = None,
        schedule: Schedule | None = None,
    ) -> Any:
        """Does what the function `matmul_reduce_scatter` does, with this communicator's group and settings."""
        terms = bias, activation, alpha, out_dtype, schedule
        if torch.compiler.is_compiling():
            a, b_shard, epilogue = checks.admit(("a", "b_shard"), a, b_shard, None, *terms)
            checks.check_divides("a", a, self.group.size())
            run = operators.in_graph(False, self.group, self._options)
            result, _ = product(run, _as_matrix("a", a), b_shard, epilogue, takes_functions=False)
        else:
            result = self._multiply_and_scatter(a, b_shard, terms)
        return _shaped(result, (a.shape[0] // self.group.size(), *a.shape[1:-1]))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def all_gather(self, tensor: Operand) -> Callable[[], Any]:
        """Starts to join the ranks' tensors along their first dimension. The function returned waits for the result."""
        with self._agreement("all_gather", tensor) as facts:
            checks.check_tensor("tensor", tensor, self.group)
            link, rows = link_of(self, "tensor", tensor), as_rows("tensor", tensor)
            facts |= {"tensor's shape": tuple(tensor.shape), "tensor's type": rows} | _trained(tensor=tensor)
        wait = pipelines.gather(link, rows)
        return _awaited(tensor, lambda: wait().operand(), lambda grad: pipelines.scatter(link, link.by_rank(grad))())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def reduce_scatter(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts to sum the ranks' tensors. The function returned waits for this rank's share of the rows."""
        with self._agreement("reduce_scatter", tensor) as facts:
            checks.check_tensor("tensor", tensor, self.group, quantized=False)
            checks.check_float("tensor", tensor)
            checks.check_divides("tensor", tensor, self.size)
            link = link_of(self, "tensor", tensor)
            facts |= {"tensor's shape": tuple(tensor.shape), "tensor's type": tensor.dtype} | _trained(tensor=tensor)
        wait = pipelines.scatter(link, link.by_rank(tensor))
        return _awaited(
            tensor, lambda: wait().to(tensor.dtype), lambda grad: link.transfers.all_gather(grad)().flatten(0, 1)
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _gather_and_multiply(self, a_shard: Operand, b: Operand, terms: Terms, keep: bool) -> tuple[Any, Any]:
        with self._agreement("all_gather_matmul", a_shard) as facts:
            a_shard, b, epilogue = checks.admit(("a_shard", "b"), a_shard, b, self.group, *terms)
            checks.check_flag("return_gathered", keep)
            link, rows = link_of(self, "a_shard", a_shard), _as_matrix("a_shard", a_shard)
            if self._options.check:
                _rehearse(a_shard, b, epilogue)
                facts |= {"a_shard's shape": tuple(a_shard.shape), "a_shard's type": rows}
                facts |= {"schedule": epilogue.schedule} | _trained(a_shard=a_shard, b=b)
                facts |= pipelines.way_of(True, link, rows, b, epilogue)
        return product(eagerly(Gathering, link, keep), rows, b, epilogue)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _multiply_and_scatter(self, a: Operand, b_shard: Operand, terms: Terms) -> Any:
        with self._agreement("matmul_reduce_scatter", a) as facts:
            a, b_shard, epilogue = checks.admit(("a", "b_shard"), a, b_shard, self.group, *terms)
            checks.check_divides("a", a, self.size)
            link, rows = link_of(self, "a", a), _as_matrix("a", a)
            if self._options.check:
                _rehearse(a, b_shard, epilogue)
                facts |= {
                    "a's shape before K": tuple(a.shape[:-1]),
                    "b_shard's number of columns": b_shard.shape[1],
                    "the dtype of a and b_shard": epilogue.dtype,
                    "bias": None if epilogue.bias is None else "given",
                    "activation": "a function" if callable(epilogue.activation) else epilogue.activation,
                    "alpha": epilogue.alpha,
                    "out_dtype": epilogue.out_dtype,
                    "schedule": epilogue.schedule,
                }
                facts |= _trained(a=a, b_shard=b_shard, bias=epilogue.bias)
                facts |= pipelines.way_of(False, link, rows, b_shard, epilogue)
        return product(eagerly(Scattering, link), rows, b_shard, epilogue)[0]

    def _agreement(self, call: str, operand: Any) -> AbstractContextManager[dict[str, Any]]:
        return self._options.agreement(self.group, call, operand)


def link_of(communicator: Communicator, name: str, operand: Operand) -> Link:
    """Returns the communicator's transfers and settings on an operand's device. An error calls the operand `name`."""
    return communicator._options.link(communicator.group, name, operand.device)


def _as_matrix(name: str, operand: Operand) -> Rows:
    return as_rows(name, operand.flatten(0, -2) if is_plain(operand) else operand)


def _shaped(matrix: Any, leading: tuple[int, ...]) -> Any:
    return matrix if len(leading) == 1 else matrix.unflatten(0, leading)


def _trained(**tensors: Any) -> dict[str, bool]:
    """Returns which tensors need gradients. The ranks must agree, since that decides the backward pass's transfers."""
    return {f"{name}.requires_grad": needs_gradient(tensor) for name, tensor in tensors.items()}


def _rehearse(a: Operand, b: Operand, epilogue: Epilogue) -> None:
    """Runs the product on no rows, to raise what `matmul` would while the other ranks can still be told."""
    with torch.no_grad():
        matmul(a[:0], b, **epilogue._replace(schedule=None).keywords())


def _awaited(tensor: Operand, wait: Callable[[], Any], adjoint: Callable[[Tensor], Tensor]) -> Callable[[], Any]:
    return functools.cache((lambda: Transfer.apply(tensor, wait, adjoint)) if needs_gradient(tensor) else wait)

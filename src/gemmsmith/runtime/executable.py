"""Binds a program to tensors: lowers it at their sizes, plans each kernel, and makes one straight-line function.

That function serves every call with the same layouts. It only allocates, patches addresses and launches.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith import backends, internals
from gemmsmith.backends.contexts import following
from gemmsmith.backends.memory import allocator, scales_allocator
from gemmsmith.ir.exchange import Exchange
from gemmsmith.ir.gemm import Gemm
from gemmsmith.ir.layout import Strided, alignment_of
from gemmsmith.ir.program import Program
from gemmsmith.ir.sizes import Symbolic, evaluate
from gemmsmith.passes.exchange import with_exchange
from gemmsmith.passes.lower import Choices, Lowered, lower
from gemmsmith.passes.steps import Allocate, Launch, Step, TorchCall, View
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.plan import Mode, Plan
from gemmsmith.planning.schedule import ScheduleError, from_text
from gemmsmith.runtime import between, cache
from gemmsmith.runtime.overlap import OverlapCheck
from gemmsmith.runtime.settings import Settings
from gemmsmith.runtime.templates import templated
from gemmsmith.runtime.tuning import plan_for
from gemmsmith.runtime.warming import watching

Executable = Callable[[Sequence[Tensor], Sequence[Any]], tuple[Tensor, ...]]  # Takes the tensors and the numbers.


class Planned(NamedTuple):
    lowered: Lowered
    plans: dict[int, Plan]  # Of each step that is a Gemm, by its index.


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    """Returns the tensors' one device. A tensor with no dimensions may be on the CPU, as anywhere in PyTorch."""
    devices = {tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu}
    if len(devices) > 1:
        raise ValueError(f"all tensors must be on one device, not on {' and '.join(sorted(map(str, devices)))}")
    return devices.pop() if devices else torch.device("cpu")


def planned(
    program: Program, tensors: Sequence[Tensor], sizes: Sequence[int], settings: Settings, gpu: Gpu | None = None,
    own_memory: bool = False, stores_directly: bool = True,
) -> Planned:  # fmt: skip
    """Lowers and plans a program, for the tensors' own GPU unless one is given.

    If a Gemm cannot be planned, the program is lowered again without the sum, join or quantised result that stood in
    the way.
    """
    device = device_of(tensors)
    for node, tensor in zip(program.inputs, tensors, strict=True):
        if (tensor.dtype, tensor.ndim) != (node.dtype, node.ndim):
            raise TypeError(
                f"{node.attribute} is {tensor.dtype}{list(tensor.shape)} and must be {node.dtype}{list(node.shape)}"
            )
    alignments = tuple([alignment_of(tensor) if tensor.device == device else None for tensor in tensors])
    integers = [*[size for tensor in tensors for size in (*tensor.shape, *tensor.stride())], *sizes]
    gpu, asked = gpu or backends.gpu_of(device), from_text(program.schedule)
    mode = settings.mode(program.batch_invariant)
    # Whether operands lie alike can depend on M, and a sum in one accumulator has other bits.
    choices, joins = Choices(frozenset(), own_memory, stores_directly, not mode.batch_invariant), stores_directly

    def can_join(gemm: Gemm) -> bool:
        return joins and backends.can_join(gemm, gpu, asked, mode)

    while True:
        lowered = templated(_lowered, (program, alignments, choices), integers)
        lowered = lowered.joined(lambda gemm: backends.can_list(gemm, gpu, asked, mode), can_join)
        lowered, plans = _exchanging(lowered, program.exchange), {}
        for index, step in enumerate(lowered.steps):
            if isinstance(step, Launch) and isinstance(gemm := step.kernel, Gemm):
                if gemm.is_sum and not can_join(gemm):
                    choices = choices._replace(apart=frozenset(), sums_products=False)
                    break
                try:
                    plans[index] = plan_for(gemm, gpu, asked, mode)
                except ScheduleError:
                    if gemm.is_joined:
                        joins = False
                    elif step.quantized:  # No tile that is allowed holds whole blocks of them all.
                        choices = choices._replace(apart=choices.apart.union(_hardest_to_quantize(step)))
                    else:
                        raise
                    break
        else:
            return Planned(lowered, plans)


def _lowered(program: Program, alignments: Sequence[int | None], choices: Choices, integers: Sequence[int]) -> Lowered:
    """Lowers a program from one flat list: each input's shape and strides, and then the program's other sizes."""
    left, inputs = iter(integers), []
    for node, alignment in zip(program.inputs, alignments, strict=True):
        shape, strides = tuple(islice(left, node.ndim)), tuple(islice(left, node.ndim))
        inputs.append(Strided(shape, strides, node.dtype, alignment) if alignment else None)
    return lower(program, inputs, list(left), choices)


def _exchanging(lowered: Lowered, exchange: Exchange | None) -> Lowered:
    if not exchange:
        return lowered
    if exchanging := with_exchange(lowered, exchange):
        return exchanging
    raise ScheduleError(f"a {exchange.kind} in the kernel needs one plain product of whole pieces")


def _hardest_to_quantize(step: Launch) -> Sequence[int]:
    """Returns, of each member, the last quantised result with the tallest block, and then the widest."""
    blocks = step.kernel.output_blocks  # type: ignore[union-attr]
    _, first = max((block, number) for number, block in enumerate(blocks))
    return step.quantized[first :: len(blocks)]


def executable(
    program: Program, tensors: Sequence[Tensor], sizes: Sequence[int], settings: Settings, own_memory: bool = False
) -> Executable:
    """Lowers, plans and binds a program, for all calls whose tensors lie as these do.

    With `own_memory`, outputs share none with the inputs or each other, and lie as the operator promises.
    """
    device, mode = device_of(tensors), settings.mode(program.batch_invariant)

    def bind_here(stores_directly: bool, tensors: Sequence[Tensor]) -> Executable:
        steps = planned(program, tensors, sizes, settings, None, own_memory, stores_directly)
        watching.note(program, tensors, sizes, device, mode, own_memory, stores_directly, steps.plans.values())
        return _straight_line(program, steps, device, mode)

    def bind(tensors: Sequence[Tensor], stores_directly: bool) -> Executable:
        return following(device, bind_here(stores_directly, tensors), partial(bind_here, stores_directly))

    if not program.written:
        return bind(tensors, True)
    forms, written = {True: bind(tensors, True)}, program.written
    check = OverlapCheck([node.attribute for node in program.inputs], written, tensors)

    def run_into(tensors: Sequence[Tensor], numbers: Sequence[Any]) -> tuple[Tensor, ...]:
        is_apart = check(tensors)
        outputs = (forms.get(is_apart) or forms.setdefault(is_apart, bind(tensors, is_apart)))(tensors, numbers)
        torch.autograd.graph.increment_version([tensors[index] for index in written])
        return outputs

    return run_into


def _straight_line(program: Program, planned: Planned, device: torch.device, mode: Mode) -> Executable:
    """Binds each step, and gives them to the function that was printed for them."""
    steps, (source, constants) = planned.lowered.steps, planned.lowered.printed
    functions: list[Any] = []
    for index, step in enumerate(steps):
        if not isinstance(step, Launch):
            functions.append(_function(step, device))
        elif isinstance(step.kernel, Gemm):
            functions.append(backends.bind(planned.plans[index], device))
        else:
            functions.append(backends.bind_kernel(step.kernel, device, from_text(program.schedule).backend, mode))
    make = cache.cached((_compiled, source), partial(_compiled, source), weight=1 + len(steps) // 32)
    return make(f"gemmsmith::{program.name}", device.index if device.type == "cuda" else None, functions, constants)  # type: ignore[no-any-return]


def _compiled(source: str) -> Any:
    scope: dict[str, Any] = {"is_profiling": internals.is_profiling, "current_gpu": internals.current_gpu}
    scope |= {"torch": torch, "evaluated": _evaluated}
    exec(compile(source, "<gemmsmith executable>", "exec"), scope)
    return scope["make"]


def _evaluated(expression: Symbolic, numbers: Sequence[Any]) -> Any:
    return evaluate(expression, {f"n{index}": number for index, number in enumerate(numbers)})


def _function(step: Step, device: torch.device) -> Callable[..., Tensor]:
    if isinstance(step, TorchCall):
        return partial(between.FUNCTIONS[step.operation], device, *step.options)
    assert isinstance(step, Allocate | View)
    shape, strides, dtype = step.layout[:3]
    if isinstance(step, Allocate) and step.scales_of:
        return scales_allocator(shape, step.scales_of, device)
    if isinstance(step, Allocate):
        return allocator(shape, strides, dtype, device, is_current=True)
    offset = step.offset
    return lambda base: base.as_strided(shape, strides, base.storage_offset() + offset)

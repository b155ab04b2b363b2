"""Runs a program on real tensors, with autograd."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gemmsmith import backends
from gemmsmith.ir.layout import Strided
from gemmsmith.ops.calls import remember, signature
from gemmsmith.ops.fusion.derive import Backward, derive, differentiable, with_saved_values
from gemmsmith.ops.fusion.lower import Lowered, Manner, lower
from gemmsmith.ops.fusion.steps import KernelStep
from gemmsmith.ops.fusion.values import Program, Value
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.plan import Mode, Plan
from gemmsmith.planning.schedule import ScheduleError, for_gradients
from gemmsmith.runtime.settings import settings
from gemmsmith.runtime.tuning import plan_for

Values = Sequence[Any]  # Tensors and Python numbers.
Run = Callable[[Values], Sequence[Tensor]]


def device_of(values: Values) -> torch.device:
    """A tensor with no dimensions may be on the CPU, as anywhere in PyTorch."""
    devices = {value.device for value in values if isinstance(value, Tensor) and (value.ndim or not value.is_cpu)}
    if len(devices) > 1:
        raise ValueError(
            f"a fused function's tensors must be on one device, not on {' and '.join(sorted(map(str, devices)))}"
        )
    return devices.pop() if devices else torch.device("cpu")


def planned(
    program: Program, values: Values, manner: Manner, gpu: Gpu | None = None
) -> tuple[Lowered, dict[int, Plan]]:
    """The steps, and by its index the plan of each that is a kernel."""
    device = device_of(values)
    layouts = [Strided.of(value) if isinstance(value, Tensor) and value.device == device else None for value in values]
    mode, gpu = Mode(manner.batch_invariant, settings.reserved_sms), gpu or backends.gpu_of(device)
    apart: set[Value] = set()
    while True:
        lowered, plans = (
            lower(
                program,
                layouts,
                device,
                manner,
                apart,
                lambda gemm: backends.can_list(gemm, gpu, manner.schedule, mode),
            ),
            {},
        )
        for index, step in enumerate(lowered.steps):
            if not isinstance(step, KernelStep):
                continue
            try:
                plans[index] = plan_for(step.gemm, gpu, manner.schedule, mode)
            except ScheduleError:
                if not step.coded:
                    raise
                apart.update(step.hardest_to_code)  # No tile that the schedule allows holds whole blocks of them all.
                break
        else:
            return lowered, plans


def bind(program: Program, values: Values, manner: Manner) -> Run:
    """For these layouts, below autograd."""
    lowered, plans = planned(program, values, manner)
    device = device_of(values)
    steps = [
        (backends.bind(plans[index], device), step.tensors, step.scalars, None)
        if isinstance(step, KernelStep)
        else (step.function, step.arguments, (), step.result)
        for index, step in enumerate(lowered.steps)
    ]
    rest, outputs = lowered.slots[len(values) :], lowered.outputs
    # An intermediate is dropped after its last use, so a chain of products holds no more than two.
    last_use = {slot: index for index, step in enumerate(steps) for slot in step[1] if slot >= len(values)}
    drops = [
        [slot for slot, last in last_use.items() if last == index and slot not in outputs]
        for index in range(len(steps))
    ]
    actions: list[Any] = [(*step, dropped) for step, dropped in zip(steps, drops, strict=True)]

    def run(values: Values) -> list[Tensor]:
        slots = [*values, *rest]
        for function, arguments, scalars, result, dropped in actions:
            if result is None:
                function([slots[slot] for slot in arguments], [slots[slot] for slot in scalars])
            else:
                slots[result] = function(*[slots[slot] for slot in arguments])
            for slot in dropped:
                slots[slot] = None
        return [slots[slot] for slot in outputs]

    return run


def key_of(values: Values) -> tuple[Any, ...]:
    """All that binding depends on, with which tensors need a gradient."""
    grad = torch.is_grad_enabled()
    return tuple(
        [(signature(value), grad and value.requires_grad) if isinstance(value, Tensor) else None for value in values]
    )


def needs_of(values: Values) -> tuple[bool, ...]:
    return tuple(torch.is_grad_enabled() and isinstance(value, Tensor) and value.requires_grad for value in values)


def bind_with_gradients(program: Program, values: Values, manner: Manner) -> Run:
    needs = needs_of(values)
    if not any(needs):
        return bind(program, values, manner)
    training = Training(program, needs, manner)
    run, count = training.bind_forward(values), len(program.outputs)
    return lambda values: _Fused.apply(training, run, *values)[:count]


class Training:
    """A program's forward pass, which saves what its gradients need, and its backward passes."""

    def __init__(self, program: Program, needs: tuple[bool, ...], manner: Manner) -> None:
        self._program, self.needs, self._manner = program, needs, manner
        self.forward, self._recalled = with_saved_values(program, needs)
        everything = self.forward.sources + self.forward.outputs
        self.kept = [everything.index(value) for value in self._recalled]  # Among the sources and then the outputs.
        self._backwards: dict[tuple[bool, ...], Backward] = {}
        self._runs: dict[Any, Run] = {}

    @cached_property
    def constant_outputs(self) -> list[int]:
        varying = differentiable(self.forward, self.needs)
        return [index for index, output in enumerate(self.forward.outputs) if output not in varying]

    def bind_forward(self, values: Values) -> Run:
        if self._manner.strict:
            planned(self._program, values, self._manner)  # Only the user's own outputs must fuse.
        return bind(self.forward, values, self._manner._replace(strict=False))

    def gradients(self, kept: Values, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """For each source."""
        present = tuple(grad is not None for grad in grads)
        if present not in self._backwards:
            self._backwards[present] = derive(self.forward, self.needs, present)
        backward = self._backwards[present]
        values = [kept[self._recalled.index(value)] for value in backward.recalled] + [
            g for g in grads if g is not None
        ]
        key = present, key_of(values), settings.reserved_sms, settings.tunings
        if (run := self._runs.get(key)) is None:
            manner = Manner(for_gradients(self._manner.schedule), self._manner.batch_invariant, False)
            run = remember(self._runs, key, bind_with_gradients(backward.program, values, manner))
        results: list[Tensor | None] = [None] * len(self.needs)
        for index, grad in zip(backward.reached, run(values), strict=True):
            results[index] = grad
        return results


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, training: Training, run: Run, *values: Any) -> tuple[Tensor, ...]:
        outputs = [output.detach() for output in run(values)]  # So that autograd takes none for a view of another.
        everything = (*values, *outputs)
        ctx.training = training
        kept = [everything[index] for index in training.kept]
        ctx.numbers = {index: value for index, value in enumerate(kept) if not isinstance(value, Tensor)}
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in kept))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(outputs[index] for index in training.constant_outputs))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        kept = [ctx.numbers.get(index, tensor) for index, tensor in enumerate(ctx.saved_tensors)]
        return None, None, *ctx.training.gradients(kept, grads)

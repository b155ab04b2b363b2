"""Runs a program on tensors, by a route that is only as heavy as the call needs.

- Plain tensors and no gradient: straight to the executable.
- Plain tensors and a gradient: through an autograd function.
- Fake tensors, subclasses and dispatch modes: through the operator `gemmsmith::run`.
- `torch.func` and forward mode: through an autograd function around that operator.

A backward pass is a program too, and takes the same routes, so derivatives have derivatives.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gemmsmith import internals
from gemmsmith.frontend.signature import is_direct, settings_in, signature_of
from gemmsmith.frontend.writing import Writing, put_targets, why_no_gradient, writing_of
from gemmsmith.ir.program import Program, viewed
from gemmsmith.ir.sizes import Values
from gemmsmith.passes import gradients
from gemmsmith.passes.gradients import Derivative, Wanted
from gemmsmith.planning.schedule import for_gradients, from_text, to_text
from gemmsmith.runtime import cache
from gemmsmith.runtime.executable import Executable, executable
from gemmsmith.runtime.settings import Settings


def run(program: Program, tensors: Sequence[Tensor], sizes: Sequence[Any], numbers: Sequence[Any]) -> Sequence[Tensor]:
    if not torch.compiler.is_dynamo_compiling():
        if is_direct() and (signature := signature_of(tensors)):
            key = bind, program, tuple(sizes), signature
            bound = cache.entries.get(key) or cache.remember(key, bind(program, tensors, sizes, settings_in(signature)))
            return bound(tensors, numbers)  # type: ignore[no-any-return]
        if internals.is_transforming():
            return run_transformed(program, tensors, sizes, numbers)
        if any(tensors[at].is_neg() for at in program.written):
            raise ValueError("out is a negated view, whose memory does not hold its values; use out.resolve_neg()")
    if not program.written:
        return run_operator(program.text, tensors, sizes, numbers)
    return run_writing(cache.cached((writing_of, program), lambda: writing_of(program)), tensors, sizes, numbers)


def run_operator(
    text: str, tensors: Sequence[Tensor], sizes: Sequence[Any], numbers: Sequence[Any]
) -> Sequence[Tensor]:
    """Runs a program, given as its text, through `gemmsmith::run`. torch.compile traces this."""
    return torch.ops.gemmsmith.run.default(text, list(tensors), list(sizes), list(numbers))  # type: ignore[no-any-return]


def run_writing(
    writing: Writing, tensors: Sequence[Tensor], sizes: Sequence[Any], numbers: Sequence[Any]
) -> Sequence[Tensor]:
    """Runs a program that writes, through the operators. torch.compile traces this."""
    computing, stores, outputs, why_not = writing
    if torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors]):  # noqa: C419
        raise ValueError(why_not)
    known = [*tensors, *(run_operator(computing, tensors, sizes, numbers) if computing else ())]
    for text, written, read, places in stores:
        given = [*sizes, *[known[at].shape[dimension] for at, dimension in places]]
        outs, others = [known[at] for at in written], [known[at] for at in read]
        torch.ops.gemmsmith.run_into.default(text, outs, others, given, list(numbers))
    return [known[at] for at in outputs]


def bind(program: Program, tensors: Sequence[Tensor], sizes: Sequence[int], settings: Settings) -> Executable:
    """Returns a function of plain tensors like these, which records the gradients that they want."""
    if (training := training_of(program, tensors)) is None:
        bound = executable(program, tensors, sizes, settings)
        # After a graph break Dynamo would trace the check for overlaps, and fail in NumPy.
        return internals.never_compiled(bound) if put_targets(program) else bound
    values, count = program.size_values([tensor.shape for tensor in tensors], sizes), len(program.outputs)
    step = _Step(training, values, _detaching(training, executable(training.forward, tensors, sizes, settings)))
    if len(training.forward.outputs) == count and not training.has_kept_codes:
        return lambda tensors, numbers: _record(step, numbers, *tensors)
    return lambda tensors, numbers: _record(step, numbers, *tensors)[:count]


def _detaching(training: "Training", forward: Executable) -> Executable:
    """Makes each detached output an object of its own. As one with its original, both would lose the gradient."""
    detached = {at for at, node in enumerate(training.forward.outputs) if viewed(node).operation == "detach"}
    if not detached:
        return forward
    return lambda tensors, numbers: tuple(
        [output.detach() if at in detached else output for at, output in enumerate(forward(tensors, numbers))]
    )


def run_recording(
    training: "Training", tensors: Sequence[Tensor], sizes: Sequence[Any], numbers: Sequence[Any]
) -> Sequence[Tensor]:
    """Runs the forward pass through the operator, and records its gradients."""
    step = _operator_step(training, tensors, sizes, numbers)
    return _Differentiable.apply(step, numbers, *tensors)[: training.result_count]  # type: ignore[no-any-return]


class Training:
    """A program's forward pass, which also returns what its derivatives need, and those derivatives."""

    def __init__(self, program: Program, wanted: Wanted) -> None:
        self.wanted, self.result_count = wanted, len(program.outputs)
        self.forward, self.kept = gradients.with_saved_values(program, wanted)
        varying = gradients.differentiable(self.forward, wanted.needs)
        self.has_kept_codes = wanted.keeps_codes and any(
            node.operation == "straight_through" and len(node.arguments) > 2 for node in program.nodes
        )
        self.constant_outputs = [index for index, node in enumerate(self.forward.outputs) if node not in varying]
        # From the inputs and then the outputs, as a tuple however many there are.
        kept = self.kept
        self.keep = operator.itemgetter(*kept) if len(kept) > 1 else lambda items: [items[at] for at in kept]

    def backward(self, needs: tuple[bool, ...], present: tuple[bool, ...]) -> Derivative:
        wanted = self.wanted._replace(needs=needs)
        return self._derivative((needs, present), lambda: gradients.gradients(self.forward, wanted, present))

    def tangents(self, needs: tuple[bool, ...]) -> Derivative:
        return self._derivative(needs, lambda: gradients.tangents(self.forward, self.wanted._replace(needs=needs)))

    def _derivative(self, key: Any, derive: Callable[[], Derivative]) -> Derivative:
        """Returns a cached derivative, whose `recalled` indexes the kept tensors and not all inputs and outputs."""
        if (found := cache.entries.get((self, key))) is None:
            program, recalled, reached = derive()
            program = replace(program, schedule=to_text(for_gradients(from_text(self.forward.schedule))))
            places = {place: index for index, place in enumerate(self.kept)}
            found = cache.remember((self, key), Derivative(program, tuple(places[at] for at in recalled), reached))
        return found  # type: ignore[no-any-return]


def training_of(program: Program, tensors: Sequence[Tensor], everything: bool = False) -> Training | None:
    """Returns None where no gradient is wanted. With `everything`, each tensor that can have one wants it."""
    if everything:
        needs = tuple(tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize > 1) for tensor in tensors)
    elif not torch.is_grad_enabled() or not any(needs := tuple(tensor.requires_grad for tensor in tensors)):
        return None
    if program.written:
        raise ValueError(why_no_gradient(program))
    column_major = [needed and _is_column_major(tensor) for needed, tensor in zip(needs, tensors, strict=True)]
    wanted = Wanted(needs, tuple(column_major), keeps_codes=not everything)
    return cache.cached((Training, program, wanted), lambda: Training(program, wanted))


def _is_column_major(tensor: Tensor) -> bool:
    known = internals.is_surely
    return tensor.ndim > 1 and known(tensor.stride(-2) == 1) and not known(tensor.stride(-1) == 1)


@dataclass(frozen=True, slots=True)
class _Step:
    training: Training
    sizes: Values
    forward: Executable


def _operator_step(
    training: Training, tensors: Sequence[Tensor], sizes: Sequence[Any], numbers: Sequence[Any]
) -> _Step:
    def forward(tensors: Sequence[Tensor], _: Sequence[Any]) -> tuple[Tensor, ...]:
        with internals.below_autograd():
            return tuple(run_operator(training.forward.text, tensors, sizes, numbers))

    return _Step(training, training.forward.size_values([tensor.shape for tensor in tensors], sizes), forward)


def _run_derivative(
    ctx: Any, kept: Sequence[Tensor], derivative: Derivative, given: Sequence[Tensor | None], count: int
) -> list[Any]:
    (program, recalled, reached), sizes = derivative, ctx.step.sizes
    tensors = [kept[at] for at in recalled] + [tensor for tensor in given if tensor is not None]
    results: list[Any] = [None] * count
    outputs = run(program, tensors, [sizes[name] for name in program.sizes], ctx.numbers) if reached else ()
    for index, output in zip(reached, outputs, strict=True):
        results[index] = output
    return results


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: _Step, numbers: Sequence[Any], *tensors: Tensor) -> Any:
        outputs, training = step.forward(tensors, numbers), step.training
        ctx.step, ctx.numbers = step, numbers
        # Once saved, an empty output leads to every input in autograd's graph, and holds the memory of none.
        link = (outputs[0].new_empty(0, dtype=torch.float32),) if training.has_kept_codes else ()
        ctx.save_for_backward(*training.keep(tensors + outputs), *link)
        outputs += link
        if len(outputs) > 1:
            ctx.set_materialize_grads(False)
        if training.constant_outputs:
            ctx.mark_non_differentiable(*[outputs[index] for index in training.constant_outputs])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        training, needs = ctx.step.training, ctx.needs_input_grad[2:]
        saved, grads = ctx.saved_tensors, grads[: len(training.forward.outputs)]
        if training.constant_outputs:
            grads = tuple(None if at in training.constant_outputs else grad for at, grad in enumerate(grads))
        derivative = training.backward(needs, tuple([grad is not None for grad in grads]))
        results = _run_derivative(ctx, saved, derivative, grads, len(needs))
        if training.has_kept_codes and torch.is_grad_enabled():
            results = [one if one is None else _Final.apply(one, saved[-1], *grads) for one in results]
        return None, None, *results


class _Final(torch.autograd.Function):
    """Passes on a gradient that was computed from codes, and refuses its derivative by any of its `sources`.

    Without them autograd would find no path to the layer's input, and take that derivative for zero.
    """

    @staticmethod
    def forward(_: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(*_: Any) -> Any:
        raise RuntimeError("a layer with a recipe has first derivatives only; leave it out of convert, with ignore")


_record = internals.direct_apply(_Differentiable)


def run_transformed(
    program: Program, tensors: Sequence[Tensor], sizes: Sequence[Any], numbers: Sequence[Any]
) -> Sequence[Tensor]:
    """Runs a program under `torch.func` or forward mode, where any tensor may turn out to need its derivative."""
    training = training_of(program, tensors, everything=True)
    assert training
    step = _operator_step(training, tensors, sizes, numbers)
    return _Transformed.apply(step, _Numbers(numbers), *tensors)[: training.result_count]  # type: ignore[no-any-return]


class _Numbers(tuple[Any, ...]):
    """A tuple that the transforms do not look into."""

    __slots__ = ()


class _Transformed(torch.autograd.Function):
    generate_vmap_rule = True
    backward = staticmethod(_Differentiable.backward)  # type: ignore[assignment]

    @staticmethod
    def forward(step: _Step, numbers: Sequence[Any], *tensors: Tensor) -> Any:
        return step.forward(tensors, numbers)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.step, ctx.numbers, *tensors = inputs
        training = ctx.step.training
        ctx.outputs = [(tensor.shape, tensor.dtype, tensor.device) for tensor in output]
        ctx.save_for_backward(*training.keep((*tensors, *output)))
        ctx.save_for_forward(*training.keep((*tensors, *output)))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[output[index] for index in training.constant_outputs])

    @staticmethod
    def jvp(ctx: Any, step: None, numbers: None, *tangents: Tensor | None) -> Any:
        training = ctx.step.training
        derivative = training.tangents(tuple(tangent is not None for tangent in tangents))
        results = _run_derivative(ctx, ctx.saved_tensors, derivative, tangents, len(ctx.outputs))
        for index, (shape, dtype, device) in enumerate(ctx.outputs):
            if results[index] is None and index not in training.constant_outputs:
                results[index] = torch.zeros(shape, dtype=dtype, device=device)
        return tuple(results)

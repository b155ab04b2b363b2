"""Compiles with gemmsmith's back end on any device, and compares a model's results and gradients with float64."""

import copy
from dataclasses import replace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from gemmsmith.backends import reference
from gemmsmith.frontend.inductor.backend import Backend
from gemmsmith.ir.layout import ROW_SUM_SIZE
from gemmsmith.planning.gpus import GPUS
from gemmsmith.runtime import cache


def compiled_for(backend, model, codegen=None, **options):
    """On a CPU, Inductor's own code takes long to build, so by default PyTorch runs what is left of each graph."""
    on_gpu = backend is not None and backend.device == "cuda"
    return torch.compile(model, backend=Backend(GPUS["h100"], on_gpu if codegen is None else codegen), **options)


def launches_of(report):
    """The second kernel of a split belongs to its product."""
    return [launch.name for plan in report.plans for launch in plan.launches if launch.name != "finish"]


def results_of(call, model, inputs, trains):
    """Returns the outputs in float64, and then any gradients of the first input and of the parameters."""
    first = inputs[0].detach().requires_grad_(trains and inputs[0].is_floating_point())
    with torch.set_grad_enabled(trains):
        outputs = [
            one for one in tree_leaves(call(first, *inputs[1:])) if torch.is_tensor(one) and one.is_floating_point()
        ]
    gradients = []
    if trains:
        weights = torch.arange(outputs[0].numel(), device=first.device).view(outputs[0].shape) % 5 - 2
        leaves = [one for one in (first, *model.parameters()) if one.requires_grad]
        gradients = torch.autograd.grad(outputs[0], leaves, weights.to(outputs[0].dtype), materialize_grads=True)
    return [one.detach().double() for one in (*outputs, *gradients)]


def assert_as_accurate(backend, model, inputs, trains, codegen=None, slack=1.25):
    """The rival is `torch.compile` where Inductor's code runs, and otherwise eager PyTorch.

    A single small tensor's error is mostly chance, so each may have twice the slack that all have together.
    """
    codegen = backend.device == "cuda" if codegen is None else codegen
    wide = copy.deepcopy(model).double()
    widened = tree_map_only(torch.Tensor, lambda one: one.double() if one.is_floating_point() else one, list(inputs))
    exact = results_of(wide, wide, widened, trains)
    errors = [
        torch.stack(
            [
                (result - wanted).norm()
                for result, wanted in zip(results_of(call, model, inputs, trains), exact, strict=True)
            ]
        )
        for call in (compiled_for(backend, model, codegen), torch.compile(model) if codegen else model)
    ]
    norms = torch.stack([wanted.norm() for wanted in exact])
    counts = norms > 1e-6 * norms.max()  # The gradient of a key's bias, for one, is zero but for rounding.
    ours, rivals = ((error / norms)[counts] for error in errors)
    assert ours.mean() <= slack * rivals.mean() and (ours <= 2 * slack * rivals + 2**-9).all(), (ours, rivals)


def join_on_the_reference(monkeypatch):
    """Has the reference take every launch that Hopper might join, and run its parts one after another."""
    bind, partly_reduced = reference.Reference.bind, reference._partly_reduced

    def with_row_sums(values, how):
        if how.operation != "row_sum":
            return partly_reduced(values, how)
        return torch.stack([part.sum(-1) for part in values.split(ROW_SUM_SIZE, -1)], -1)

    def bind_part(self, plan, device, gemm):
        rotary, summed = gemm.rotary, gemm.partial_input
        tensors = [one._replace(layout=_of_sums(one.layout, gemm)) if one is summed else one for one in gemm.tensors]
        plain = replace(gemm, tensors=tuple(tensors), rotary=None)
        multiply = bind(self, replace(plan, gemm=plain), device)

        def run(tensors, scalars):
            named = dict(zip(gemm.names, tensors, strict=True))
            if summed:
                partials = reference.view(named[summed.name], summed.layout, gemm.batch)
                named[summed.name] = partials.sum(-1) / summed.layout.partial.divisor
            if rotary:
                target, named["heads"] = named["heads"], torch.empty(gemm.m * gemm.n, dtype=rotary.dtype)
            multiply([named[name] for name in plain.names], scalars[: plain.scalar_count])
            if rotary:
                tensors = [named["heads"], *(named[name] for name in rotary.INPUTS), target]
                self.bind_kernel(rotary, device, plan.gpu, plan.mode)(tensors, scalars[-1:])

        return run

    def bind_joined(self, plan, device):
        if not plan.gemm.is_joined:
            return bind(self, plan, device)
        parts, count = (
            [bind_part(self, plan, device, one) for one in plan.gemm.members or [plan.gemm]],
            plan.gemm.scalar_count,
        )
        return lambda tensors, scalars: [
            part(tensors[place :: len(parts)], scalars[place * count :][:count]) for place, part in enumerate(parts)
        ]

    monkeypatch.setattr(reference.Reference, "can_join", lambda *_: True)
    monkeypatch.setattr(reference.Reference, "bind", bind_joined)
    monkeypatch.setattr(reference, "_partly_reduced", with_row_sums)
    monkeypatch.setattr(cache, "entries", {})
    monkeypatch.setattr(cache, "_weights", {})


def _of_sums(layout, gemm):
    return layout._replace(columns=gemm.n, row_stride=1, column_stride=0, partial=None)

"""Compiles with gemmsmith's back end on any device, and compares a model's results and gradients with float64."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from gemmsmith.frontend.inductor.backend import Backend
from gemmsmith.planning.gpus import GPUS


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

"""The back end itself: Inductor, with our two passes among the options of this one compile."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from gemmsmith import backends, internals
from gemmsmith.frontend.inductor.carving import Findings, Target, carve
from gemmsmith.frontend.inductor.heads import fuse_heads
from gemmsmith.frontend.inductor.saving import prepare
from gemmsmith.planning.gpus import Gpu
from gemmsmith.runtime import hooks
from gemmsmith.runtime.settings import settings

# These would take products apart, or pad them, by their sizes.
_UNDER_BATCH_INVARIANCE = {"coordinate_descent_tuning": False, "shape_padding": False, "batch_invariant": True}
_MOST_UNROLLED_CHOICES = 16  # Of experts, for one token.


@cache
def _source_digest() -> str:
    files = sorted(Path(internals.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _defaults_beside_our_kernels(graph: fx.Graph) -> dict[str, Any]:
    """Returns Inductor's options for a graph whose products are ours. The user's come before them."""
    # Inductor would pad odd sizes for cuBLAS's sake, and the slice that follows would end each epilogue.
    options: dict[str, Any] = {"shape_padding": False}
    if any("grouped_mm" in str(node.target) for node in graph.nodes):
        # As a reduction, the sum of a token's gathered rows reads them at a fraction of the memory's rate.
        options["unroll_reductions_threshold"] = _MOST_UNROLLED_CHOICES + 1
    return options


class _Pass(internals.graph_pass_class()):  # type: ignore[misc]
    """Runs any passes of the user's, and then one of ours. A cache hit skips it, so it must have no other effect."""

    def __init__(self, ours: Callable[[fx.Graph], None], identity: str | None, users: Any) -> None:
        self._ours, self._identity = ours, identity
        self._users = list(users) if isinstance(users, list | tuple) else [users] if users else []

    def __call__(self, graph: fx.Graph) -> None:
        for run in self._users:
            run(graph)
        with torch.autocast("cuda", enabled=False):
            self._ours(graph)

    def uuid(self) -> Any:
        parts = [self._identity, *(run.uuid() if hasattr(run, "uuid") else None for run in self._users)]
        return tuple(parts) if all(parts) else None


class Backend:
    """With a `gpu`, it decides as for that one wherever the tensors are.

    Without `codegen`, what is left of each graph runs in plain PyTorch. With `findings`, all of it does.
    """

    __name__ = "gemmsmith"

    def __init__(self, gpu: Gpu | None = None, codegen: bool = True, findings: Findings | None = None) -> None:
        self._gpu, self._codegen, self._findings = gpu, codegen, findings

    def __call__(
        self,
        graph: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Any:
        options = dict(options or {})
        if not isinstance(symmetric_memory := options.pop("symmetric_memory", False), bool):
            raise TypeError(f"options['symmetric_memory'] must be True or False, not {symmetric_memory!r}")
        chosen = internals.inductor_options(mode, options or None)

        def setting(name: str) -> Any:
            return chosen.get(name, internals.inductor_setting(name))

        internals.guard_on("gemmsmith.runtime.settings", "settings", "batch_invariant")
        target = Target(self._gpu_of, settings.batch_invariant, bool(setting("emulate_precision_casts")))
        if target.batch_invariant:
            chosen |= {name: value for name, value in _UNDER_BATCH_INVARIANCE.items() if setting(name) is not None}
        if not target.keeps_roundings:
            fuse_heads(graph, lambda device: target.batch_invariant or self._gpu_of(device).is_timed)
        values = [*inputs, *(node.meta.get("example_value") for node in graph.graph.nodes)]
        tensors = [value for value in values if isinstance(value, Tensor)]
        devices = {tensor.device for tensor in tensors}
        narrow = {tensor.device for tensor in tensors if tensor.dtype in (torch.bfloat16, torch.float16)}
        if any(self._gpu_of(device).is_timed for device in narrow):
            chosen = _defaults_beside_our_kernels(graph.graph) | chosen
        if torch.device("meta") in devices:  # Folding would replace all their work by empty tensors.
            chosen["joint_graph_constant_folding"] = False
        gpus = sorted({repr(self._gpu_of(device)) for device in devices})
        makers = hooks.overlapping_passes if self._findings is None else ()
        overlaps = [overlap for make in makers if (overlap := make(graph.graph, symmetric_memory))]
        identity = repr((_source_digest(), gpus, target.batch_invariant, overlaps)) if self._codegen else None

        def overlap_and_carve(graph: fx.Graph) -> None:
            for overlap in overlaps:
                overlap(graph, target.would_run_alone)
            carve(graph, target, self._findings)

        passes: dict[str, Callable[[fx.Graph], None]] = {
            "joint_custom_post_pass": partial(prepare, target=target),
            "post_grad_custom_pre_pass": overlap_and_carve,
        }
        chosen |= {name: _Pass(ours, identity, setting(name)) for name, ours in passes.items()}
        if self._codegen:
            return internals.compile_with_inductor(graph, inputs, chosen)
        with internals.compiling_both_graphs_afresh():
            return internals.compile_with_inductor(graph, inputs, chosen, inner_compile=internals.without_codegen)

    def _gpu_of(self, device: torch.device) -> Gpu:
        return self._gpu or backends.gpu_of(device)

    def reset(self) -> None:
        internals.reset_inductor()


BACKEND = Backend()


def findings_of(model: Callable[..., Any], args: Any, kwargs: Any, gpu: Gpu | None) -> Findings:
    """Calls a model that is not compiled, and returns what the back end would make of its graphs."""
    findings = Findings()

    def call() -> Any:
        return model(*args, **kwargs)

    call.__code__ = call.__code__.replace()  # Dynamo counts compiles, and learns which sizes change, by code object.
    torch.compile(call, backend=Backend(gpu, codegen=False, findings=findings), dynamic=False)()
    return findings

"""The pass on a forward or a backward graph, which replaces each region by a call of its program."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import fx

from gemmsmith.frontend.inductor import choosing, graphs
from gemmsmith.frontend.inductor.calls import Call, Replacement, call_in
from gemmsmith.frontend.inductor.graphs import name_of, value_of
from gemmsmith.frontend.inductor.lifting import LiftedGraph, Unliftable
from gemmsmith.frontend.inductor.patterns import Patterns
from gemmsmith.frontend.inductor.regions import Carving, Reach, Region
from gemmsmith.frontend.inductor.residuals import widen_residuals
from gemmsmith.planning.gpus import Gpu
from gemmsmith.runtime.settings import Settings


@dataclass(frozen=True)
class Target:
    """All that the passes depend on but the graph."""

    gpu_of: Callable[[torch.device], Gpu]
    batch_invariant: bool
    keeps_roundings: bool = False  # Whether the user has told Inductor to round as eager PyTorch does.

    def gpu_for(self, product: fx.Node) -> Gpu:
        result = value_of(product)
        return self.gpu_of((result[0] if isinstance(result, list | tuple) else result).device)

    def _expected_loss(self, product: fx.Node) -> str | None:
        """Batch invariance needs our kernels, however slow they are."""
        return None if self.batch_invariant else choosing.expected_loss(product, self.gpu_for(product))

    def would_win(self, product: fx.Node) -> bool:
        return not self._expected_loss(product)

    def would_run_alone(self, product: fx.Node) -> bool:
        """Whether it is ours even if nothing fuses with it."""
        return self.would_win(product) and (self.batch_invariant or self.gpu_for(product).is_timed)

    def why_left(self, product: fx.Node, lifted: LiftedGraph) -> str | None:
        """Says why a product stays with PyTorch, if it does."""
        if product in lifted.refusals:
            return lifted.refusals[product]
        if not (self.batch_invariant or self.gpu_for(product).backends):
            return "the tensors are not on a GPU that has kernels"
        return self._expected_loss(product)


@dataclass
class Findings:
    calls: list[Call] = field(default_factory=list)
    left: list[tuple[str, str]] = field(default_factory=list)  # Each of PyTorch's products that stays, and why.


def give_up(error: Exception, target: Target) -> None:
    """Leaves a graph that a pass has failed on to Inductor, unless that would break batch invariance."""
    if target.batch_invariant:
        raise error
    warnings.warn(f"gemmsmith leaves a graph to Inductor, because its pass failed on it: {error!r}", stacklevel=2)


def carve(graph: fx.Graph, target: Target, findings: Findings | None = None) -> None:
    """Replaces the graph's regions by calls of their programs. With `findings`, it only notes what it would do."""
    if not any(map(graphs.is_product, graph.nodes)):
        return
    try:
        if not target.keeps_roundings:
            widen_residuals(graph, target.would_win)
        carver = _Carver(graph, target)
        replacements = carver.settled()
    except Exception as error:  # The graph still computes what it did.
        return give_up(error, target)
    if findings is not None:
        carver.report(replacements, findings)
        return
    replaced: dict[fx.Node, fx.Node] = {}
    for replacement in replacements.values():
        replacement.insert(replaced)
    graph.eliminate_dead_code(
        lambda node: node.op != "call_function" or graphs.is_barrier(node) or node.is_impure(False)
    )


class _Carver:
    def __init__(self, graph: fx.Graph, target: Target) -> None:
        self._graph, self._target, self._lifted = graph, target, LiftedGraph(graph)
        self._order = {node: place for place, node in enumerate(graph.nodes)}
        self._settings = Settings(target.batch_invariant, 0, 0)
        self._reasons = {node: target.why_left(node, self._lifted) for node in graph.nodes if graphs.is_product(node)}
        most = Reach.ITSELF if target.keeps_roundings else Reach.ALL
        self._reach = {node: Reach.NOTHING if reason else most for node, reason in self._reasons.items()}
        self._verdicts: dict[object, bool] = {}  # Layers are alike, and so are their programs.

    def settled(self) -> dict[Region, Replacement]:
        """Carves the graph again with less reach for each region that does not pay, until all do."""
        patterns = Patterns(self._lifted)
        while True:
            carving = Carving(self._graph, self._lifted, patterns, self._reach)
            replacements = {region: self._replacement(region) for region in carving.regions}
            failed = [node for region, found in replacements.items() if not found for node in region.products]
            if not failed and not carving.stranded:
                return {region: found for region, found in replacements.items() if found}
            for product in {*failed, *carving.stranded}:
                self._reach[product] = Reach(self._reach[product] - 1)

    def _replacement(self, region: Region) -> Replacement | None:
        first, is_invariant = region.products[0], self._target.batch_invariant
        gpu, fuses = self._target.gpu_for(first), choosing.fuses(region)
        try:
            if not (fuses or len(region.products) > 1) and name_of(first) == graphs.OURS:
                raise Unliftable("it is a call of ours already")
            if not (fuses or gpu.is_timed or is_invariant):
                raise Unliftable(f"nothing fuses with it, and gemmsmith has never been timed on the {gpu.name}")
            replacement = Replacement(region, self._order, is_invariant)
            # Each is lowered here, even if it need not pay, so that none is first refused when it runs.
            if self._pays(replacement.call_for(gpu), region) or region.reach == Reach.ITSELF or is_invariant:
                return replacement
        except ValueError as error:  # Lowering refuses an epilogue that is past its limits.
            self._reasons.update(dict.fromkeys(region.products, str(error)))
        return None

    def _pays(self, call: Call, region: Region) -> bool:
        key = (
            call.program,
            call.gpu,
            *call.sizes,
            *((tensor.shape, tensor.stride(), tensor.storage_offset()) for tensor in call.tensors),
        )
        if key not in self._verdicts:
            self._verdicts[key] = not choosing.needs_further_work(call, region, self._settings)
        return self._verdicts[key]

    def report(self, replacements: dict[Region, Replacement], findings: Findings) -> None:
        calls = {
            region.products[0]: found.call_for(self._target.gpu_for(region.products[0]))
            for region, found in replacements.items()
        }
        for node, reach in self._reach.items():
            if node in calls:
                findings.calls.append(calls[node])
            elif not reach and name_of(node) == graphs.OURS:
                findings.calls.append(call_in(node, self._target.gpu_for(node)))
            elif not reach:
                findings.left.append((choosing.described(node), str(self._reasons[node])))

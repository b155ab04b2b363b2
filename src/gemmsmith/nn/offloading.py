"""What Accelerate needs of a quantised weight, to place it and to offload it. Nothing here imports Accelerate."""

import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

import gemmsmith as gs
from gemmsmith import internals
from gemmsmith.nn import state


class _OffloadedState(Mapping[str, Tensor]):
    """A module's offloaded state dict, in which the key of a quantised weight gives the whole weight."""

    def __init__(self, entries: Mapping[str, Tensor], weights: dict[str, gs.QuantizedTensor], device: Any) -> None:
        self._entries, self._weights, self._device = entries, weights, device

    def __getitem__(self, key: str) -> Tensor:
        if (like := self._weights.get(key)) is None:
            return self._entries[key]
        found = {state.PARTS[suffix]: self._entries.get(key + suffix) for suffix in state.suffixes_of(like)}
        parts = {name: part.to(self._device) for name, part in found.items() if part is not None}
        if "codes" not in parts:
            raise KeyError(key)
        internals.mark_as_parameter(weight := state.weight_from(parts, like))
        return weight

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def offloading_hooks(hook: Any) -> list[Any]:
    """Returns those of Accelerate's hooks, or of a sequence of them, that offload weights."""
    if hasattr(hook, "hooks"):
        return [inner for outer in hook.hooks for inner in offloading_hooks(outer)]
    return [hook] if getattr(hook, "offload", False) is True else []


def join_offloaded_parts(hook: Any, weights: dict[str, gs.QuantizedTensor]) -> None:
    """Makes a hook bring back each weight with its scales. Alone, it would take the codes for the values."""
    for inner in offloading_hooks(hook) if weights else ():
        if not isinstance(inner.weights_map, _OffloadedState):
            inner.weights_map = _OffloadedState(inner.weights_map, weights, inner.execution_device)


def teach_device_maps() -> None:
    """Makes Accelerate, if it is loaded, count stored bytes. It multiplies a dtype's size, and has no hook for that."""
    modeling: Any = sys.modules.get("accelerate.utils.modeling")
    nominal: Any = getattr(modeling, "compute_module_sizes", None)
    if nominal is None or hasattr(nominal, "counts_codes"):
        return

    @functools.wraps(nominal)
    def compute_module_sizes(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        sizes = nominal(model, *args, **kwargs)
        for name, weight in model.named_parameters():
            if isinstance(weight, gs.QuantizedTensor) and name in sizes:
                excess, path = sizes[name] - weight.nbytes, name.split(".")
                for depth in range(len(path) + 1):
                    sizes[".".join(path[:depth])] -= excess
        return sizes

    vars(compute_module_sizes)["counts_codes"] = True
    for module in (modeling, sys.modules["accelerate.utils"]):
        vars(module)["compute_module_sizes"] = compute_module_sizes

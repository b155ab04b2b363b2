"""Changes a module's class in place, so that hooks, ties and an optimiser's references hold."""

from typing import Any

from torch import nn

_grafts: dict[tuple[type, type], type[nn.Module]] = {}


def set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Also redirects Accelerate's hook, which holds the `forward` of the old class."""
    module.__class__, attributes = kind, vars(module)
    if "_old_forward" in attributes:
        attributes["_old_forward"] = kind.forward.__get__(module)
    else:
        attributes.pop("forward", None)


def has_own_forward(module: nn.Module) -> bool:
    """Returns whether something other than Accelerate has replaced this one module's `forward`."""
    attributes = vars(module)
    forward = attributes.get("_old_forward", attributes.get("forward"))
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def grafted(ours: type[nn.Module], theirs: type[nn.Module]) -> type[nn.Module]:
    """Returns a class with our `forward` that is still the model's class, and has its name."""

    def reduce(module: nn.Module, protocol: Any) -> Any:
        return _empty_graft, (ours, theirs), module.__getstate__()

    if (ours, theirs) not in _grafts:
        _grafts[ours, theirs] = type(theirs.__name__, (ours, theirs), {"__reduce_ex__": reduce, "__module__": __name__})
    return _grafts[ours, theirs]


def theirs_of(kind: type[nn.Module]) -> type[nn.Module]:
    """Returns the model's own class, of one that may be grafted."""
    return kind.__bases__[1] if kind.__module__ == __name__ else kind


def _empty_graft(ours: type[nn.Module], theirs: type[nn.Module]) -> nn.Module:
    return object.__new__(grafted(ours, theirs))

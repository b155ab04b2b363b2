"""Turns an experts module's `_apply_gate`, a function of both halves at once, into the `gate(g, u)` of `gs.moe`."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations.moe import _default_apply_gate

import gemmsmith as gs
from gemmsmith import internals

_EVEN, _ODD = (..., slice(None, None, 2)), (..., slice(1, None, 2))


class _Halves:
    """Stands for the first product's result, which a gate may only take apart."""

    def __init__(self, g: Tensor, u: Tensor, interleaved: bool) -> None:
        self._halves, self._interleaved = (g, u), interleaved

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, Tensor]:
        if self._interleaved or (chunks, dim) != (2, -1):
            raise ValueError("the gate does not take halves of the last dimension")
        return self._halves

    def __getitem__(self, index: Any) -> Tensor:
        if not self._interleaved or index not in (_EVEN, _ODD):
            raise ValueError("the gate does not take even and odd columns")
        return self._halves[index == _ODD]


class Gate:
    """A module's gate as a function of the two halves."""

    def __init__(self, experts: nn.Module, interleaved: bool) -> None:
        self._settings: Any = experts
        self.interleaved = interleaved

    def __call__(self, g: Tensor, u: Tensor) -> Tensor:
        result: Tensor = self._settings._apply_gate(_Halves(g, u, self.interleaved))
        return result

    def __repr__(self) -> str:
        return f"{type(self._settings).__name__}._apply_gate"


_interleavings: dict[Any, bool | None] = {}


def is_swiglu(experts: Any) -> bool:
    """Returns whether the experts use plain SwiGLU, as most do, in a way that torch.compile can follow."""
    usual = type(experts)._apply_gate is _default_apply_gate and experts.has_gate
    plain = usual and not getattr(experts, "has_post_expert_norm", False)
    return bool(plain and type(experts.act_fn) in (SiLUActivation, nn.SiLU))


def interleaving_of(experts: Any) -> bool | None:
    """Returns whether the gate takes even and odd columns and not halves, or None if `gs.moe` cannot run it.

    torch.compile cannot find that out, so it reads the last answer, and breaks its graph only if there is none.
    """
    if torch.compiler.is_dynamo_compiling() and hasattr(experts, "_interleaving"):
        return experts._interleaving  # type: ignore[no-any-return]
    return _find_interleaving(experts)


@internals.never_compiled
def _find_interleaving(experts: Any) -> bool | None:
    key = _settings_key(experts)
    if key not in _interleavings:
        plain = experts.has_gate and not getattr(experts, "has_post_expert_norm", False)
        ways = (way for way in (False, True) if plain and _fuses(Gate(experts, way)))
        _interleavings[key] = next(ways, None)
    vars(experts)["_interleaving"] = _interleavings[key]
    return _interleavings[key]


def _settings_key(module: nn.Module) -> tuple[Any, ...]:
    """Returns a key of all that a gate may depend on. The module's configuration counts by its identity."""
    state = module.__dict__
    numbers = [
        (name, value) for name, value in state.items() if type(value) in (int, float, bool, str) and name[0] != "_"
    ]
    children = [(_settings_key(child), tuple(internals.parameter_table(child))) for child in module.children()]
    return type(module), id(state.get("config")), state.get("act"), state.get("act_fn"), *numbers, *children


def _fuses(gate: Gate) -> bool:
    x, gate_up, down, weights = (
        torch.empty(shape, device="meta") for shape in ((4, 8), (2, 32, 8), (2, 8, 16), (4, 1))
    )
    try:
        gs.explain(gs.moe, x, gate_up, down, weights.long(), weights, gate=gate, interleaved=gate.interleaved)
    except (AttributeError, RuntimeError, TypeError, ValueError):  # It is the model's code, given a stand-in.
        return False
    return True

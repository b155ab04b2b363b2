"""Turns an experts module's `_apply_gate`, a function of both halves at once, into the `gate(g, u)` of `gs.moe`."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations.moe import _default_apply_gate

import gemmsmith as gs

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
    """It keeps the module's settings, and none of its weights."""

    def __init__(self, experts: nn.Module, interleaved: bool) -> None:
        self._settings: Any = copy.copy(experts)
        self._settings.__dict__.update(_parameters={}, _buffers={})
        self.interleaved = interleaved

    def __call__(self, g: Tensor, u: Tensor) -> Tensor:
        result: Tensor = self._settings._apply_gate(_Halves(g, u, self.interleaved))
        return result

    def __repr__(self) -> str:
        return f"{type(self._settings).__name__}._apply_gate"


_gates: dict[Any, Gate | None] = {}


def is_swiglu(experts: Any) -> bool:
    """Most are, and torch.compile can follow this."""
    usual = type(experts)._apply_gate is _default_apply_gate and experts.has_gate
    plain = usual and not getattr(experts, "has_post_expert_norm", False)
    return bool(plain and type(experts.act_fn) in (SiLUActivation, nn.SiLU))


def gate_of(experts: Any) -> Gate | None:
    """None if `gs.moe` cannot run the module. Layers that are alike get one gate, and so share their traces."""
    key = _picture(experts)
    if key not in _gates:
        plain = experts.has_gate and not getattr(experts, "has_post_expert_norm", False)
        gates = [Gate(experts, interleaved) for interleaved in (False, True)] if plain else []
        _gates[key] = next(filter(_fuses, gates), None)
    return _gates[key]


def _picture(module: nn.Module) -> tuple[Any, ...]:
    """All that a gate may depend on, but for the module's configuration, which is known by its identity."""
    state = module.__dict__
    numbers = [(name, own) for name, own in state.items() if type(own) in (int, float, bool, str) and name[0] != "_"]
    children = [
        (_picture(child), tuple(child._parameters)) for child in state["_modules"].values() if child is not None
    ]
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

"""The sustained method, on a pretended GPU whose clock is the test's own."""

from contextlib import nullcontext
from itertools import groupby
from types import SimpleNamespace

import pytest
import torch

from gemmsmith.runtime import timing

_BURST_SECONDS = 0.4  # For this long, a kernel that follows another contender's runs at twice its speed.


class Machine:
    """A host and one stream, each with a time in seconds."""

    def __init__(self):
        self.host = self.gpu = self.turn_started = self.idle = 0.0
        self.launched, self.captured = [], None

    def launch(self, name, us):
        if self.captured is not None:
            return self.captured.append((name, us))
        if self.launched[-1:] != [name]:
            self.turn_started = max(self.gpu, self.host)
        else:
            self.idle += max(0, self.host - self.gpu)
        self.gpu = max(self.gpu, self.host)
        self.gpu += us / (2e6 if self.gpu - self.turn_started < _BURST_SECONDS else 1e6)
        self.launched.append(name)

    def now(self):
        self.host += 2e-5
        return self.host

    def event(self, enable_timing):
        event = SimpleNamespace(at=None)
        event.record = lambda: setattr(event, "at", max(self.gpu, self.host))
        event.synchronize = lambda: setattr(self, "host", max(self.host, event.at))
        event.elapsed_time = lambda end: (end.at - event.at) * 1e3 if end.at <= self.host else pytest.fail("not ready")
        return event

    def graph(self):
        kernels = []
        return SimpleNamespace(
            capture_begin=lambda pool: setattr(self, "captured", kernels),
            capture_end=lambda: setattr(self, "captured", None),
            replay=lambda: [self.launch(*kernel) for kernel in kernels],
        )


@pytest.fixture
def machine(monkeypatch):
    machine, nothing = Machine(), SimpleNamespace(synchronize=lambda: None, pool=lambda: None)
    cuda = {"Event": machine.event, "CUDAGraph": machine.graph, "stream": nullcontext, "current_device": int}
    for name, stand_in in (cuda | {"synchronize": nothing.synchronize}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(timing, "_capture_context", lambda device: (nothing, nothing))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=machine.now))
    return machine


def contenders(machine, **us):
    return {name: [lambda name=name: machine.launch(name, us[name])] * 2 for name in us}


@pytest.mark.parametrize("eager", [False, True])
def test_only_the_second_half_of_a_turn_is_timed(machine, eager):
    times = timing.sustained(contenders(machine, ours=700, rival=3000), eager=eager)
    assert times == pytest.approx({"ours": 700, "rival": 3000})
    assert 6 <= machine.host < 6.5 and machine.idle < 1e-3


def test_each_round_gives_everyone_one_turn_in_an_order_of_its_own(machine):
    us = dict.fromkeys("abcdefgh", 1000)
    timing.sustained(contenders(machine, **us), seconds=0, rounds=10, eager=True)
    rounds = [machine.launched[first : first + 32] for first in range(0, 320, 32)]
    orders = {"".join(name for name, _ in groupby(launched)) for launched in rounds}
    assert len(machine.launched) == 320 and len(orders) > 5 and all(sorted(order) == list(us) for order in orders)

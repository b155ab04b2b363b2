"""Ranks that take turns on the simulator, with copy engines that are as late and as disorderly as they may be.

Each rank's call runs twice. The first round only fills the buffers and collects what each rank sends.
"""

import ctypes
import random
from collections import defaultdict
from contextlib import contextmanager

import torch

from gemmsmith.distributed.link import Link
from gemmsmith.distributed.symmetric import SymmetricMemory

POISON = 0xFF


def word_at(address):
    return ctypes.c_uint32.from_address(address)


class SimulatedRanks:
    def __init__(self, size, device):
        self.size, self.device, self.random = size, device, random.Random(size)
        self.buffers = [torch.empty(1 << 20, dtype=torch.uint8) for _ in range(size)]
        self.sent, self.waits = defaultdict(dict), 0  # For each rank, what is on its way to each of its flags.

    def run(self, call, chunks=None, partial_dtype=None, reserved_sms=0):
        """Returns what `call(link, rank)` gives on each rank."""
        for self.is_rehearsal in (True, False):
            self.waits = 0
            links = [
                Link(_Rank(self, rank), self.size, chunks, reserved_sms, partial_dtype) for rank in range(self.size)
            ]
            results = [call(link, rank) for rank, link in enumerate(links)]
        return results

    def owner_of(self, address):
        return next(rank for rank, one in enumerate(self.buffers) if 0 <= address - one.data_ptr() < len(one))


class _Rank(SymmetricMemory):
    """Stands for both `SymmetricMemory` and the `Peers` that it lends."""

    def __init__(self, ranks, rank):
        self._ranks, self.rank, self.own = ranks, rank, ranks.buffers[rank]

    def timeout_ms(self, device):
        return 1000

    @contextmanager
    def shared(self, nbytes, device):
        assert nbytes <= len(self.own)
        self.own.fill_(POISON)
        yield self

    def addresses(self, offset):
        return [buffer.data_ptr() + offset for buffer in self._ranks.buffers]

    def meet(self):
        self._ranks.device.held = []

    def meet_after_moves(self):
        pass

    def move(self, moves):
        ranks, device = self._ranks, self._ranks.device
        self._leaving, self._arriving = [move for move in moves if move.counter], dict(ranks.sent[self.rank])
        for copies, flag, counter, _ in moves:
            for target, source, nbytes in copies:
                ctypes.memset(source if counter else target, POISON, nbytes)
            if not counter:
                self._arriving[flag] = _read(copies)
            elif ranks.is_rehearsal:
                self._arriving[flag - ranks.buffers[ranks.owner_of(flag)].data_ptr() + self.own.data_ptr()] = []
        launches, device.held, device.copy_engines = device.held, None, self._work
        for launch in launches:
            launch()
        device.copy_engines = None
        assert not self._leaving
        assert all(word_at(move.counter).value == move.least for move in moves if move.counter)
        while self._arriving:
            self._land()

    def _work(self, is_stuck):
        """A piece leaves the moment that it may. One lands only when all have left and the kernel can do no more."""
        for move in [move for move in self._leaving if word_at(move.counter).value >= move.least]:
            self._ranks.sent[self._ranks.owner_of(move.flag)][move.flag] = _read(move.copies)
            self._leaving.remove(move)
        if not is_stuck or self._leaving or not self._arriving:
            return False
        self._ranks.waits += 1
        self._land()
        return True

    def _land(self):
        flag = self._ranks.random.choice(sorted(self._arriving))
        for target, data in self._arriving.pop(flag):
            ctypes.memmove(target, data, len(data))
        word_at(flag).value = 1


def _read(copies):
    return [(target, ctypes.string_at(source, nbytes)) for target, source, nbytes in copies]

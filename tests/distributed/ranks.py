"""Real processes, which start once and then run the body of each test that they are sent."""

import importlib
import multiprocessing.connection
import os
import sys
import time
import traceback
from datetime import timedelta
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import gemmsmith as gs

PATIENCE = timedelta(seconds=25)


class World(NamedTuple):
    """What a test's body sees, on one rank."""

    group: dist.ProcessGroup
    rank: int
    size: int
    store: dist.Store
    device: str
    symmetric_memory: bool

    def communicator(self, **settings):
        return gs.distributed.Communicator(self.group, symmetric_memory=self.symmetric_memory, **settings)

    def integers(self, *shape, dtype=torch.bfloat16):
        """The same on every rank, and small enough that fp32 sums of their products are exact."""
        return torch.randint(-3, 4, shape).to(self.device, dtype)

    def share(self, whole, dim=0):
        length = whole.shape[dim] // self.size
        return whole.narrow(dim, self.rank * length, length)


def _serve(pipe, rank, count, path, device):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    torch.set_num_threads(1)
    store = dist.FileStore(path, count)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=PATIENCE)
    # The last ranks make the smaller groups, so that a rank in the group is not the rank in the world.
    groups = {size: dist.new_group(list(range(count - size, count)), timeout=PATIENCE) for size in range(1, count)}
    groups[count] = dist.group.WORLD
    while True:
        module, name, arguments, size, symmetric_memory, prefix = pipe.recv()
        world = World(
            groups[size], groups[size].rank(), size, dist.PrefixStore(prefix, store), device, symmetric_memory
        )
        torch.manual_seed(0)
        try:
            getattr(importlib.import_module(module), name)(world=world, **arguments)
            if device == "cuda":
                torch.cuda.synchronize()
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


class Ranks:
    """After a failure, the next test gets new processes."""

    def __init__(self, count, device, directories):
        self.count, self._device, self._directories = count, device, directories
        self._processes, self._pipes = [], []

    def start(self):
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        if self._device == "cpu":
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["torch", "torch._dynamo", "pytest", "gemmsmith.distributed"])
        path = str(self._directories.mktemp("ranks") / "store")
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, self.count, path, self._device), daemon=True)
            with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ""} if self._device == "cpu" else {}):
                process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def stop(self):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._processes, self._pipes = [], []

    def run(self, function, arguments, size, symmetric_memory=False, dying=None):
        if not self._processes:
            self.start()
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes[-size:])}
        message = function.__module__, function.__name__, arguments, size, symmetric_memory, str(time.monotonic_ns())
        for pipe in waiting:
            pipe.send(message)
        failure = None
        while waiting and not failure:
            ready = multiprocessing.connection.wait(list(waiting), 2 * PATIENCE.total_seconds())
            if not ready:
                failure = f"ranks {list(waiting.values())} hang"
                break
            rank = waiting.pop(ready[0])
            try:
                failure = (error := ready[0].recv()) and f"rank {rank}:\n{error}"
            except (EOFError, ConnectionError):
                failure = None if rank == dying else f"rank {rank} died"
        if failure or dying is not None:
            self.stop()
        if failure:
            pytest.fail(failure, pytrace=False)


def worlds(*kinds):
    return pytest.mark.parametrize("world", kinds, indirect=True)

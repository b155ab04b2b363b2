"""`gs.compile` under DDP and FSDP2, on two real ranks, against the eager model on both ranks' data."""

import datetime
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from gemmsmith.frontend.inductor.backend import Backend
from gemmsmith.planning.gpus import GPUS
from tests.frontend.test_compile import Stack, block_inputs
from tests.support import Backend as Place
from tests.support import relative_error


def build():
    torch.manual_seed(0)
    return Stack(head_norm=True).bfloat16()


def batch(rank, step):
    torch.manual_seed(10 * step + rank)
    return block_inputs(Place("reference", "cpu"))


def replicated(backend):
    """Small buckets make Dynamo cut the graph, and give the back end each piece."""
    model, dist._DEFAULT_FIRST_BUCKET_BYTES = build(), 1024
    return model, torch.compile(DistributedDataParallel(model, bucket_cap_mb=0.1), backend=backend)


def compiled_and_replicated(backend):
    model = build()
    return model, DistributedDataParallel(torch.compile(model, backend=backend))


def sharded(backend):
    model, mesh = build().float(), dist.init_device_mesh("cpu", (2,))
    options = {"mesh": mesh, "mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    for block in model.blocks:
        block.compile(backend=backend)
        fully_shard(block, **options)
    return model, fully_shard(model, **options)


def sharded_and_compiled(backend):
    model, mesh = build(), dist.init_device_mesh("cpu", (2,))
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return model, torch.compile(fully_shard(model, mesh=mesh), backend=backend)


def products_in(profile):
    return sum(event.name == "gemmsmith::compiled" for event in profile.events())


def check(wrap, rank, codegen):
    """A second step sees what the first has left: rebuilt buckets, and weights that were freed."""
    torch.compiler.reset()
    (model, wrapped), exact = wrap(Backend(GPUS["h100"], codegen)), build().double()
    for step in range(2):
        wanted = [exact(*(one.double() for one in batch(other, step))) for other in range(2)]
        sum(one.square().sum() / 2 for one in wanted).backward()
        with torch.profiler.profile() as forward:
            result = wrapped(*batch(rank, step))
        with torch.profiler.profile() as backward:
            result.float().square().sum().backward()
        assert products_in(forward) >= 4 and products_in(backward) >= 8, wrap.__name__
        assert relative_error(result, wanted[rank]) < 0.01, wrap.__name__
        for (name, ours), other in zip(model.named_parameters(), exact.parameters(), strict=True):
            gradient = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
            assert relative_error(gradient, other.grad) < 0.03, (wrap.__name__, name)


def run(rank, folder, codegen):
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "gemmsmith leaves a graph")
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=600), 2, rank)
    for wrap in (replicated, compiled_and_replicated, sharded, sharded_and_compiled):
        check(wrap, rank, codegen)
    dist.barrier()  # Gloo aborts a rank that exits while its threads still hold work.
    dist.destroy_process_group()


@pytest.mark.parametrize("codegen", [False, pytest.param(True, marks=pytest.mark.every_case)])
def test_on_two_ranks(tmp_path, monkeypatch, codegen):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run, (tmp_path, codegen), 2)

"""Two real ranks of FSDP2, against the gradients of one process."""

import copy
import datetime
import gc

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import gemmsmith as gs
from tests.support import relative_error

HIDDEN, INNER = 48, 80


class Block(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.first, self.mlp = (
            gs.nn.Linear(HIDDEN, HIDDEN, activation="gelu"),
            gs.nn.GatedMLP(HIDDEN, INNER, recipe=recipe),
        )

    def forward(self, x):
        return x + checkpoint(lambda x: self.mlp(self.first(x)), x, use_reentrant=False)


def whole_weights():
    """The bytes of every tensor that has an unsharded weight's shape, quantised or not."""
    gc.collect()
    shapes = ((INNER, HIDDEN), (HIDDEN, INNER))
    plain = (own for own in gc.get_objects() if type(own) in (torch.Tensor, nn.Parameter) and own.shape in shapes)
    return sum(own.untyped_storage().nbytes() for own in plain)


def loss_of(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x).float().square().mean()


def check_gradients(rank, mesh, recipe, compiled):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    whole, batches = nn.Sequential(Block(recipe), Block(recipe)), torch.randn(2, 32, HIDDEN)
    sharded = copy.deepcopy(whole)
    for x in batches:
        (loss_of(whole, x) / 2).backward()
    expected = [parameter.grad.flatten().clone() for parameter in whole.parameters()]
    del whole
    for block in sharded:
        if compiled:
            block.mlp.compile(backend="aot_eager", fullgraph=True)
        fully_shard(block, mesh=mesh)
    fully_shard(sharded, mesh=mesh)
    before = whole_weights()
    loss = loss_of(sharded, batches[rank])
    assert not recipe or whole_weights() <= before, "a weight outlived the forward pass"
    loss.backward()
    assert whole_weights() <= before, "a weight outlived the backward pass"
    for parameter, wanted in zip(sharded.parameters(), expected, strict=True):
        assert relative_error(parameter.grad.full_tensor().flatten(), wanted.double()) < 0.01


def run(rank, file):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{file}", datetime.timedelta(seconds=120), 2, rank)
    mesh = dist.init_device_mesh("cpu", (2,))
    for recipe, compiled in ((None, True), ("fp8_block", False)):
        check_gradients(rank, mesh, recipe, compiled)
    dist.barrier()  # Gloo aborts a rank that exits while its threads still hold work.
    dist.destroy_process_group()


def test_fsdp2_with_autocast_compile_and_checkpointing(tmp_path):
    torch.multiprocessing.spawn(run, (tmp_path / "store",), 2)

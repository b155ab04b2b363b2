"""The overlapped products in compiled graphs: called by name, and put there by `gs.compile` for DTensor."""

import collections
import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel, parallelize_module

import gemmsmith as gs
from gemmsmith import internals
from gemmsmith.distributed.link import Options
from gemmsmith.distributed.operators import Call
from tests.compiling import compiled_for
from tests.distributed import claims
from tests.distributed.ranks import worlds
from tests.support import assert_same


def compiled(communicator, **options):
    torch.compiler.reset()
    names = "all_gather_matmul", "matmul_reduce_scatter"
    options = {"backend": "aot_eager", "fullgraph": True} | options
    return SimpleNamespace(**{name: torch.compile(getattr(communicator, name), **options) for name in names})


def operators_in(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = call()
    names = (event.name for event in profile.events() if not event.cpu_parent or event.cpu_parent.name != event.name)
    return result, collections.Counter(name.partition("::")[2] for name in names)


@pytest.mark.parametrize("activation", [None, "relu", claims.clamped])
def test_a_full_graph_holds_both_products_and_their_gradients(world, activation):
    communicator = compiled(world.communicator(chunks=2))
    claims.assert_gather_is_exact(world, communicator, rows=(4, 3), activation=activation)
    claims.assert_scatter_is_exact(world, communicator, rows=(4, 3), activation=activation)


@pytest.mark.parametrize(("format", "b_format"), [("fp8_block", "fp8_block"), ("fp8_row", "mxfp4")])
def test_and_quantised_operands(world, format, b_format):
    claims.assert_quantized_is_exact(world, compiled(world.communicator()), format, b_format)


def test_one_graph_serves_every_count_of_rows(world):
    weight = claims.leaf(world.integers(8, 8))

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def both(x):
        hidden, whole = gs.distributed.all_gather_matmul(x, weight, world.group, chunks=2, return_gathered=True)
        return gs.distributed.matmul_reduce_scatter(hidden + whole, weight.T, world.group, out_dtype=torch.float32)

    for rows in (3, 5, 6):
        whole = world.integers(rows * world.size, 8).sign()
        x, exact = claims.leaf(world.share(whole)), claims.wide(whole)
        with torch.compiler.set_stance("fail_on_recompile" if rows > 3 else "default"):
            result = both(x)
        expected = world.size * (exact @ weight.double() + exact) @ weight.double().T
        assert_same(result, world.share(expected))
        result[:, 0].sum().backward(), expected[:, 0].sum().backward()
        assert_same(x.grad, world.share(exact.grad))


def test_ranks_still_compare_their_calls(world):
    with pytest.raises(ValueError, match="a's shape is"):
        compiled(world.communicator()).all_gather_matmul(world.integers(2 + world.rank, 8), world.integers(8, 8))


@worlds(1)
def test_the_operators_keep_pytorchs_rules(world):
    assert internals.group_named(world.group.group_name) is world.group
    a, weight, bias = (claims.leaf(world.integers(*shape, dtype=torch.float32)) for shape in ((6, 8), (5, 8), (5,)))
    call = Call(world.group.group_name, 1, Options(), torch.float32, torch.float32)
    for name in ("all_gather_matmul", "matmul_reduce_scatter"):
        arguments = a, None, weight.T, None, None, bias, 8, 5, 2.0, call._replace(keep="gather" in name).text
        torch.library.opcheck(getattr(torch.ops.gemmsmith, name).default, arguments)


def test_a_calls_text_is_a_stored_format():
    text = (
        '[1, "0", 2, [3, null, false, true, "torch.bfloat16"], "torch.float16", "torch.float32", true, "relu", "", '
        '"fp8_row", ["mxfp4", true, "torch.bfloat16"]]'
    )
    options, form = Options(3, None, False, True, torch.bfloat16), ("mxfp4", True, torch.bfloat16)
    assert Call.parsed(text) == Call("0", 2, options, torch.float16, torch.float32, True, "relu", "", "fp8_row", form)
    with pytest.raises(ValueError, match="version 2"):
        Call.parsed(text.replace("[1", "[2"))


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        return self.down(F.relu(self.gate(x)) + self.up(x))


def assert_sequence_parallel_overlaps(world, shape, dimension, codegen=False, **options):
    """Small integers in fp32, so that every order of summation is exact."""
    torch.compiler.reset()
    model, mesh = Gated(shape[-1]).to(world.device), DeviceMesh.from_group(world.group, world.device)
    for parameter in model.parameters():
        parameter.data = world.integers(*parameter.shape, dtype=torch.float32).sign()
    exact, whole = copy.deepcopy(model).double(), world.integers(*shape, dtype=torch.float32)
    plan = {
        "gate": ColwiseParallel(),
        "up": ColwiseParallel(),
        "down": RowwiseParallel(output_layouts=Shard(dimension)),
    }
    gather = PrepareModuleInput(input_layouts=(Shard(dimension),), desired_input_layouts=(Replicate(),))
    parallelize_module(parallelize_module(model, mesh, plan, src_data_rank=None), mesh, gather)
    run, wide = compiled_for(None, lambda x: model(x), codegen, fullgraph=True, **options), claims.wide(whole)
    x, grad = claims.leaf(world.share(whole, dimension).contiguous()), world.integers(*shape, dtype=torch.float32)
    run(x).backward(world.share(grad, dimension).contiguous())
    x.grad = None
    model.zero_grad()
    result, forward = operators_in(lambda: run(x))
    _, backward = operators_in(lambda: result.backward(world.share(grad, dimension).contiguous()))
    (expected := exact(wide)).backward(grad.double())
    assert_same(result + 0, world.share(expected, dimension))
    assert_same(x.grad + 0, world.share(wide.grad, dimension))
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert_same(ours.grad.to_local(), world.share(theirs.grad, ours.placements[0].dim))
    assert forward["all_gather_matmul"] == forward["matmul_reduce_scatter"] == backward["all_gather_matmul"] == 1
    assert not forward["all_gather_into_tensor"] + forward["reduce_scatter_tensor"]


@pytest.mark.parametrize(("shape", "dimension"), [((12, 8), 0), ((6, 3, 8), 0), ((1, 10, 8), 1), ((3, 10, 8), 1)])
def test_gs_compile_overlaps_dtensors_gather_and_scatter(world, shape, dimension):
    assert_sequence_parallel_overlaps(world, shape, dimension, dynamic=shape[0] == 3)


@pytest.mark.parametrize("hidden", [1, 3])
def test_but_not_where_shards_are_uneven(world, hidden):
    """A rank whose shard is empty or one wide has no product in its graph."""
    torch.compiler.reset()
    mesh, x, weight = DeviceMesh.from_group(world.group, "cpu"), world.integers(8, hidden), world.integers(8, hidden)
    shards = [distribute_tensor(one, mesh, [Shard(1)], src_data_rank=None) for one in (x, weight)]
    run = compiled_for(None, lambda x, weight: F.linear(x, weight).redistribute(placements=[Shard(0)]).to_local())
    assert_same(run(*shards) + 0, world.share(x.double() @ weight.double().T))


def test_nor_over_ranks_that_have_data_of_their_own(world):
    """One rank alone compiles again for its new count of tokens."""
    torch.compiler.reset()
    mesh = DeviceMesh.from_group(world.group, "cpu")
    weight = distribute_tensor(world.integers(8, 8), mesh, [Shard(0)], src_data_rank=None).requires_grad_()
    run = compiled_for(None, lambda x: F.linear(x, weight.full_tensor(grad_placements=[Partial()])))
    for counts in ((6, 6), (6, 7)):
        x, weight.grad = world.integers(sum(counts), 8), None
        run(x.split(counts)[world.rank].clone()).sum().backward()
        assert_same(weight.grad.to_local() + 0, x.double().sum(0).expand(4, 8))

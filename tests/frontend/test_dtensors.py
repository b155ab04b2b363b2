"""Products and modules of DTensors on two and four real ranks, against one rank's float64."""

import copy
import datetime
import itertools
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import gemmsmith as gs
from tests.compiling import compiled_for
from tests.support import relative_error


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def integers(*shape):
    return torch.randint(-3, 4, shape).float()


def placed(tensor, mesh, placements):
    """A partial tensor has different integers on each rank."""
    others = [Replicate() if one.is_partial() else one for one in placements]
    local = distribute_tensor(tensor, mesh, others, src_data_rank=None).to_local()
    for axis, one in enumerate(placements):
        if one.is_partial():
            local = local - (mesh.size(axis) - 1) if mesh.get_local_rank(axis) == 0 else torch.ones_like(local)
    spread = DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=tensor.stride())
    return spread.requires_grad_()


def check_exactly(ours, theirs, shapes, mesh, placements):
    tensors = [integers(*shape) for shape in shapes]
    spread = [placed(tensor, mesh, own) for tensor, own in zip(tensors, placements, strict=True)]
    exact = [tensor.double().requires_grad_() for tensor in tensors]
    result, wanted = ours(*spread).full_tensor(), theirs(*exact)
    assert torch.equal(result.double(), wanted), (shapes, placements)
    result.backward(gradient := integers(*wanted.shape))
    wanted.backward(gradient.double())
    for one, other in zip(spread, exact, strict=True):
        assert torch.equal(one.grad.full_tensor().double(), other.grad), (shapes, placements)


def centred(y):
    return y - y.sum(-1, keepdim=True)


# Every size is odd or 1, so the shards are uneven and some are empty.
PRODUCTS = [
    (gs.linear, F.linear, [(3, 5, 7), (9, 7)]),
    (lambda *all: gs.linear(*all, activation="relu"), lambda *all: F.linear(*all).relu(), [(1, 5), (3, 5), (3,)]),
    (lambda *all: gs.linear(*all, activation=centred), lambda *all: centred(F.linear(*all)), [(3, 5), (7, 5), (7,)]),
    (
        lambda a, b, c: gs.matmul(a, b, c=c, alpha=2.0, beta=3.0),
        lambda a, b, c: 2 * a @ b + 3 * c,
        [(3, 1, 5), (1, 5, 7), (3, 1, 1)],
    ),
    (gs.matmul, torch.matmul, [(5,), (3, 5, 7)]),
    (gs.matmul, torch.matmul, [(3, 7, 5), (5,)]),
    (gs.matmul, torch.matmul, [(5,), (5,)]),
]


def check_placements(mesh, most):
    """Tries up to `most` ways to place each product's operands, with any placement of its addend."""
    for ours, theirs, shapes in PRODUCTS:
        choices = [[Replicate(), Partial(), *map(Shard, range(len(shape)))] for shape in shapes]
        left, right, *rest = [list(itertools.product(own, repeat=mesh.ndim)) for own in choices]
        pairs = list(itertools.product(left, right))
        for at in torch.randperm(len(pairs))[:most].tolist():
            check_exactly(ours, theirs, shapes, mesh, [*pairs[at], *(own[at % len(own)] for own in rest)])


def check_nothing_moves(mesh):
    x, up, down = integers(4, 8), integers(12, 8), integers(8, 12)
    x, up, down = placed(x, mesh, [Replicate()]), placed(up, mesh, [Shard(0)]), placed(down, mesh, [Shard(1)])
    gradient = distribute_tensor(integers(4, 8), mesh)
    with CommDebugMode() as collectives:
        result = gs.linear(gs.linear(x, up, activation="relu"), down)
        gradients = torch.autograd.grad(result, (x, up, down), gradient)
    assert collectives.get_total_counts() == 0 and result.placements == (Partial(),)
    assert [one.placements for one in gradients] == [(Partial(),), (Shard(0),), (Shard(1),)]


def mlp_plan(prefix="", output=None, **options):
    return {
        f"{prefix}gate_proj": ColwiseParallel(**options),
        f"{prefix}up_proj": ColwiseParallel(**options),
        f"{prefix}down_proj": RowwiseParallel(output_layouts=output),
    }


class Block(nn.Module):
    def __init__(self, inner, **options):
        super().__init__()
        self.norm, self.mlp = nn.RMSNorm(128, 1e-6), gs.nn.GatedMLP(128, inner, bias=True, **options)
        self.up, self.down = nn.Linear(128, inner), gs.nn.Linear(inner, 128, activation="gelu", **options)

    def forward(self, x):
        x = x + self.mlp(self.norm(x))
        return x + self.down(self.up(x))


def parallelized(block, mesh, is_local):
    """Shards the sequence between the layers, as torchtitan does."""
    plan = mlp_plan("mlp.", Shard(1), use_local_output=is_local) | {
        "norm": SequenceParallel(),
        "mlp": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "up": ColwiseParallel(input_layouts=Shard(1), use_local_output=is_local),
        "down": RowwiseParallel(output_layouts=Shard(1)),
    }
    return parallelize_module(block, mesh, plan)


def check_block(mesh, inner=256, converts_first=True, compile=None, autocast=False, is_local=True, **options):
    """With a format, the rival is the same block on one rank, whose blocks of 128 are the shards' too."""
    torch.compiler.reset()
    tensor_mesh, replicas = mesh["tp"], mesh["dp"].size() if mesh.ndim > 1 else 1
    block = Block(inner, **options)
    exact = gs.nn.convert(copy.deepcopy(block)).to(torch.float32 if options else torch.float64)
    parallelized(gs.nn.convert(block) if converts_first else block, tensor_mesh, is_local)
    holder = nn.Sequential(block)
    if compile:
        holder[0] = compile(block)
    if mesh.ndim > 1:
        fully_shard(holder, mesh=mesh["dp"])
    assert type(gs.nn.convert(holder) and block.up) is gs.nn.Linear
    limit = 0.02 if autocast else 2e-3 if options else 1e-5
    for length in (128, 256) if options else (8, 12):  # A compiled block then has a symbol for it.
        batches, gradients = torch.randn(2, replicas, 2, length, 128)
        wanted = torch.stack([exact(x.to(exact.up.weight.dtype)) for x in batches])
        wanted.backward(gradients.to(wanted.dtype) / replicas)
        replica = mesh.get_local_rank("dp") if mesh.ndim > 1 else 0
        x, gradient, wanted = (
            one[replica].chunk(tensor_mesh.size(), 1)[tensor_mesh.get_local_rank()].contiguous()
            for one in (batches, gradients, wanted)
        )
        with torch.autocast("cpu", torch.bfloat16, autocast):
            result = holder(x)
        result.backward(gradient)
        assert relative_error(result, wanted.double()) < limit
        for (name, ours), other in zip(block.named_parameters(), exact.parameters(), strict=True):
            assert relative_error(whole(ours.grad), other.grad.double()) < limit, name


def check_mlps(mesh):
    mlp, x = gs.nn.GatedMLP(32, 64), torch.randn(4, 32)
    wanted = copy.deepcopy(mlp).double()(x.double())
    assert relative_error(parallelize_module(copy.deepcopy(mlp), mesh, mlp_plan())(x) + 0, wanted) < 1e-5
    without_hooks = distribute_module(mlp, mesh)
    assert relative_error(without_hooks(distribute_tensor(x, mesh, [Shard(0)])).full_tensor(), wanted) < 1e-5
    for style, (format, scale) in itertools.product((ColwiseParallel, RowwiseParallel), [("fp8", 0.004), ("mxfp4", 0)]):
        layer, x = gs.nn.Linear(128, 8, activation_format=format, activation="silu"), torch.randn(4, 128)
        layer.input_scale = torch.tensor([scale]) if scale else None
        wanted = layer(x).double()
        parallelize_module(layer, mesh, style(input_layouts=Replicate(), output_layouts=Replicate()))
        assert relative_error(layer(x) + 0, wanted) < 1e-5


def check_refusals(mesh):
    x, w, vector = (placed(integers(*shape), mesh, [Shard(0)]) for shape in ((4, 32), (32, 32), (32,)))
    experts, plain, ids = distribute_tensor(torch.ones(2, 32, 32), mesh), torch.ones(32, 32), torch.zeros(4, 1).long()
    elsewhere = distribute_tensor(plain, dist.init_device_mesh("cpu", (1, mesh.size())))

    def layer(style, **options):
        plan = style(input_layouts=Replicate())
        return parallelize_module(gs.nn.Linear(32, 32, **options), mesh, plan, src_data_rank=None)

    for call, message in (
        (lambda: gs.linear(plain, w), "weight is a DTensor, so x must be one too"),
        (lambda: layer(ColwiseParallel, recipe="fp8_block").forward(plain.bfloat16()), "so x must be one too"),
        (lambda: gs.linear(x, w, plain[0]), "so bias must be one too"),
        (lambda: gs.linear(x, elsewhere), "different meshes"),
        (lambda: gs.linear(x, w[:, :31]), r"weight has shape \(32, 31\)"),
        (lambda: gs.linear(x, w, vector[: mesh.size()]), "must broadcast"),
        (lambda: gs.matmul(x, w, activation="swish"), "activation='swish' is unknown"),
        (lambda: gs.matmul(x, w, out=x), "out cannot"),
        (lambda: gs.linear(x, w, out_dtype="fp8"), "out_dtype='fp8' cannot"),
        (lambda: gs.linear(x, gs.quantize(plain, "fp8")), "weight is quantised"),
        (lambda: gs.linear(plain, plain, activation=lambda y: y * vector), "activation must be.*to_local"),
        (lambda: gs.quantize(x, "fp8"), "tensor must be.*to_local"),
        (lambda: gs.fuse(lambda x, w: x @ w.T)(x, w), "to_local"),
        (lambda: gs.explain(gs.linear, x, w), "x must be.*to_local"),
        (lambda: gs.grouped_matmul([x], [w]), "a must be.*to_local"),
        (lambda: gs.moe(plain[:4], experts, experts[..., :16], ids, ids.float()), "gate_up must be.*to_local"),
        (lambda: torch.autograd.grad(gs.linear(x, w).sum(), x, create_graph=True), "first derivatives only"),
        (lambda: layer(ColwiseParallel, format="fp8_row"), "weight is in 'fp8_row'"),
        (lambda: layer(RowwiseParallel, format="mxfp4"), "weight is in 'mxfp4'"),
        (lambda: gs.nn.convert(layer(ColwiseParallel), "fp8"), "under tensor parallelism use ignore"),
        (lambda: layer(RowwiseParallel, activation_format="mxfp4")(plain), "an equal multiple of 32"),
    ):
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            call()
            raise AssertionError(f"nothing said {message!r}")


def check_llama(mesh):
    from transformers import AutoConfig, AutoModelForCausalLM

    from gemmsmith.compat.transformers import convert

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    config, ids = AutoConfig.for_model("llama", vocab_size=31, **sizes), torch.randint(31, (2, 8))
    for converts_first in (True, False):
        model = AutoModelForCausalLM.from_config(config)
        exact, layer = copy.deepcopy(model).double(), model.model.layers[0]
        plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
        if converts_first:
            convert(model)
        parallelize_module(layer, mesh["tp"], plan | mlp_plan("mlp."))
        parallelize_module(model.lm_head, mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
        fully_shard(layer.mlp, mesh=mesh["dp"])
        convert(fully_shard(model, mesh=mesh["dp"]))
        assert isinstance(layer.mlp, FSDPModule) and isinstance(layer.mlp, gs.nn.GatedMLP) == converts_first
        assert all(type(one) is gs.nn.Linear for one in model.modules() if isinstance(one, nn.Linear))
        for one in (model, exact):
            one(ids, labels=ids).loss.backward()
        for (name, ours), other in zip(model.named_parameters(), exact.parameters(), strict=True):
            assert relative_error(ours.grad.full_tensor(), other.grad) < 1e-4, name


def carved(model):
    return compiled_for(None, model, fullgraph=True)


def on_two_ranks():
    mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    check_placements(mesh, 25)
    check_nothing_moves(mesh)
    check_mlps(mesh)
    check_refusals(mesh)
    check_block(mesh)
    check_block(mesh, inner=51, converts_first=False, is_local=False)
    check_block(mesh, autocast=True)
    check_block(mesh, recipe="fp8_block")
    check_block(mesh, compile=carved, autocast=True)


def on_four_ranks():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    check_placements(mesh, 8)
    check_block(dist.init_device_mesh("cpu", (4,), mesh_dim_names=("tp",)), inner=51, is_local=False)
    check_block(mesh, converts_first=False)
    check_block(mesh, recipe="fp8_block")
    check_llama(mesh)
    check_block(mesh, recipe="fp8_block", compile=carved)


def compiled_on_two_ranks():
    mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    check_block(mesh, inner=51, is_local=False, compile=carved)
    check_block(mesh, compile=lambda block: gs.compile(block, fullgraph=True, dynamic=True))
    for ours, theirs, shapes in PRODUCTS[1:4]:
        torch.compiler.reset()
        check_exactly(carved(ours), theirs, shapes, mesh, [[Shard(0)], [Shard(1)], [Replicate()]])


def run(rank, count, file, checks):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.filterwarnings("error", "gemmsmith leaves a graph")
    dist.init_process_group("gloo", f"file://{file}", datetime.timedelta(seconds=300), count, rank)
    checks()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("count", "checks"),
    [
        (2, on_two_ranks),
        pytest.param(4, on_four_ranks, marks=pytest.mark.every_case),
        pytest.param(2, compiled_on_two_ranks, marks=pytest.mark.every_case),
    ],
)
def test_against_one_rank(tmp_path, monkeypatch, count, checks):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run, (count, tmp_path / "store", checks), count)


def test_plain_tensors_do_not_load_dtensor():
    code = "import sys, torch, gemmsmith as gs; gs.nn.GatedMLP(8, 8)(torch.ones(2, 8)); "
    subprocess.run([sys.executable, "-c", code + "assert 'torch.distributed.tensor' not in sys.modules"], check=True)

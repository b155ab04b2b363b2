"""Quantised weights under FSDP2 and PyTorch's distributed checkpoints, on two real ranks."""

import copy
import datetime
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import gemmsmith as gs

X = torch.linspace(-1, 1, 4 * 128).view(4, 128).sin()
FULL = StateDictOptions(full_state_dict=True)
BROADCAST = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)


class Block(nn.Module):
    def __init__(self, format):
        super().__init__()
        self.first, self.last = gs.nn.Linear(128, 256, format=format), gs.nn.Linear(256, 128, format=format)
        self.experts = gs.nn.Experts(2, 128, 32, format=format)
        if format == "int4":
            self.first.weight = gs.quantize(torch.randn(256, 128) / 9, "int4", group_size=32, symmetric=False)
        if format == "fp8":
            self.first.activation_format, self.first.input_scale = "fp8", torch.rand(1) / 100 + 0.002

    def forward(self, x):
        x = self.last(self.first(x))
        return x + self.experts(x, torch.arange(4).view(4, 1) % 2, x.new_ones(4, 1))


def build(format, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(Block(format), Block(format))


def sharded(model, mesh, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*dequantised")
        for block in model:
            fully_shard(block, mesh=mesh, **options)
        return fully_shard(model, mesh=mesh, **options)


def result_and_gradient(model, dtype=torch.float32):
    result = model(x := X.to(dtype).clone().requires_grad_())
    result.square().sum().backward()
    return torch.cat([result.detach(), x.grad])


@pytest.mark.parametrize("format", ["fp8", "int4", "nvfp4"])
@pytest.mark.parametrize("options", [None, FULL], ids=["local", "full"])
def test_a_compiled_model_gives_and_takes_its_state(format, options, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        source, target = (torch.compile(build(format, seed), backend="eager") for seed in (0, 1))
        state = get_model_state_dict(source, options=options)
        assert list(state) == list(build(format).state_dict())
        set_model_state_dict(target, state, options=options)
    finally:
        dist.destroy_process_group()
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(target(X), source(X))


def test_a_state_without_frozen_parameters_loads_only_over_the_same_weights():
    options = StateDictOptions(ignore_frozen_params=True, strict=False)
    source, same, other = build("int4"), build("int4"), build("int4", 1)
    nn.init.normal_(source[0].first.bias)
    state = get_model_state_dict(source, options=options)
    assert "0.first.bias" in state and "0.first.weight" not in state
    set_model_state_dict(same, dict(state), options=options)
    assert torch.equal(same(X), source(X))
    with pytest.raises(RuntimeError, match="other scales for it, and no codes"):
        set_model_state_dict(other, state, options=options)


def check_sharding(format, mesh, folder):
    whole = build(format)
    expected, model = result_and_gradient(whole), sharded(build(format), mesh)
    held = model[0].first.weight.to_local().held
    assert model[0].first.format == format and held.nbytes <= whole[0].first.weight.nbytes / 2 + 4
    seen = []
    model[0].first.register_forward_hook(lambda layer, *_: seen.append(layer.weight))
    for _ in range(2):
        assert torch.equal(result_and_gradient(model), expected)
    assert seen[0].format == format and not any(part.untyped_storage().nbytes() for part in seen[0]._parts)
    assert torch.equal(model[0].first.weight.full_tensor(), whole[0].first.weight.dequantize())

    dcp.save(get_model_state_dict(model), checkpoint_id=folder)
    for target in (sharded(build(format, 1), mesh), build(format, 1)):
        result_and_gradient(target)
        dcp.load(state := get_model_state_dict(target), checkpoint_id=folder)
        set_model_state_dict(target, state)
        assert torch.equal(result_and_gradient(target), expected)


def check_full_states(format, mesh):
    whole = build(format)
    expected = result_and_gradient(whole)
    for make in (
        lambda: build(format, 1),
        lambda: build(format, 1).to("meta"),
        lambda: sharded(build(format, 1), mesh),
        lambda: sharded(build(format, 1).to("meta"), mesh),
        lambda: sharded(build(format, 1).to("meta"), mesh).to_empty(device="cpu"),
    ):
        for options in (FULL, BROADCAST):
            state = dict(whole.state_dict()) if options is FULL or dist.get_rank() == 0 else {}
            set_model_state_dict(target := make(), state, options=options)
            assert torch.equal(result_and_gradient(target), expected)
    torch.testing.assert_close(get_model_state_dict(target, options=FULL), whole.state_dict(), rtol=0, atol=0)


def check_other_ways_to_shard(mesh):
    model = sharded(build("mxfp4"), mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    expected = result_and_gradient(build("mxfp4").bfloat16(), torch.bfloat16)
    assert torch.equal(result_and_gradient(model, torch.bfloat16), expected)
    torch.manual_seed(0)
    whole = gs.nn.Linear(128, 192, format="fp8_block")
    kept, cut = copy.deepcopy(whole), copy.deepcopy(whole)
    fully_shard(kept, mesh=mesh, ignored_params={kept.weight})
    with pytest.warns(UserWarning, match="ignored_params"):
        fully_shard(cut, mesh=mesh)
    assert torch.equal(kept(X), whole(X)) and kept.format == "fp8_block"
    torch.testing.assert_close(cut(X), whole(X))

    stock = sharded(nn.Sequential(nn.Sequential(nn.Linear(128, 8)), nn.Linear(8, 8)), mesh)
    expected, kind = stock(X), type(stock[1])
    gs.nn.convert(stock)
    assert type(stock[0][0]) is gs.nn.Linear and type(stock[1]) is kind
    torch.testing.assert_close(stock(X), expected)
    with pytest.raises(TypeError, match="before sharding"):
        gs.nn.convert(stock, "fp8")


def check_one_row_for_each_rank(mesh):
    torch.manual_seed(0)
    rows = torch.randn(2, 128) * torch.tensor([[1], [9]])
    by_rows = gs.QuantizedTensor.cat([gs.quantize(row, "nvfp4") for row in rows.split(1)])
    for weight in (by_rows, gs.quantize(rows, "int4")):
        layer = gs.nn.Linear(128, 2, bias=False)
        layer.weight = weight
        expected, model = layer(X), sharded(nn.Sequential(layer), mesh)
        set_model_state_dict(model, get_model_state_dict(model))
        assert torch.equal(model(X), expected)


def check_another_variant():
    state = build("int4")[0].first.state_dict()
    with pytest.raises(RuntimeError, match="zero points, which other ranks"):
        set_model_state_dict(gs.nn.Linear(128, 256, format="int4"), state, options=FULL)


def check_lora(mesh):
    from peft import LoraConfig, get_peft_model

    whole, model = (
        get_peft_model(build("int4"), LoraConfig(target_modules=["last"], init_lora_weights=False)) for _ in range(2)
    )
    sharded(model.base_model.model, mesh)
    assert torch.equal(result_and_gradient(model.base_model.model), result_and_gradient(whole.base_model.model))
    for own, other in zip(model.parameters(), whole.parameters(), strict=True):
        assert own.grad is other.grad is None or torch.equal(own.grad.full_tensor(), other.grad)


def run(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), 2, rank)
    mesh = dist.init_device_mesh("cpu", (2,))
    for format in ("fp8", "int4", "nvfp4"):
        check_sharding(format, mesh, folder / format)
    for format in ("int4", "mxfp4"):  # Gloo cannot send 8-bit floats.
        check_full_states(format, mesh)
    check_other_ways_to_shard(mesh)
    check_one_row_for_each_rank(mesh)
    check_another_variant()
    check_lora(mesh)
    dist.barrier()  # Gloo aborts a rank that exits while its threads still hold work.
    dist.destroy_process_group()


def test_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run, (tmp_path,), 2)

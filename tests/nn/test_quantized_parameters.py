"""A quantised weight as a module's frozen parameter, under the tools that walk parameters."""

import copy
import datetime
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gemmsmith as gs


def layer(format="fp8_row", **options):
    return gs.nn.Linear(64, 32, format=format, **{"dtype": torch.bfloat16} | options)


def stock_layer():
    stock = nn.Linear(64, 32, dtype=torch.bfloat16)
    stock.weight = nn.Parameter(gs.quantize(stock.weight, "fp8_row"), requires_grad=False)
    return stock


def pickled(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_the_weight_is_a_frozen_parameter_that_training_leaves_alone():
    module = layer().requires_grad_(True)
    assert [(name, p.requires_grad) for name, p in module.named_parameters()] == [("weight", False), ("bias", True)]
    weight, bias = module.weight.dequantize(), module.bias.detach().clone()
    optimizer = torch.optim.AdamW(module.parameters(), 0.1)
    module(torch.randn(4, 64).bfloat16()).sum().backward()
    nn.utils.clip_grad_norm_(module.parameters(), 1.0)
    optimizer.step()
    assert torch.equal(module.weight.dequantize(), weight) and not torch.equal(module.bias, bias)


@pytest.mark.parametrize("make", [layer, stock_layer])
def test_a_change_of_dtype_changes_only_the_nominal_one(make):
    module = make()
    weight, values = module.weight, module.weight.dequantize(torch.float64)
    for dtype in (torch.float16, torch.float64, torch.float64, torch.bfloat16):
        assert module.to(dtype).weight is weight and weight.dtype == dtype and weight.format == "fp8_row"
        assert isinstance(weight, nn.Parameter) and torch.equal(weight.dequantize(torch.float64), values)


@pytest.mark.parametrize("make", [layer, stock_layer])
def test_a_module_goes_to_meta_and_loads_again(make):
    module, x = make(), torch.randn(4, 64).bfloat16()
    state, expected = copy.deepcopy(module.state_dict()), module(x)
    assert module.to("meta").weight.is_meta and module.weight.codes.is_meta
    module.to_empty(device="cpu").load_state_dict(state)
    assert module.weight.format == "fp8_row" and torch.equal(module(x), expected)


def test_a_module_moves_after_it_was_compiled():
    module = layer()
    torch.compile(lambda x: x + module.weight, backend="eager")(torch.ones(32, 64))
    assert module.half().to("meta").weight.dtype == torch.float16


@pytest.mark.parametrize("assign", [False, True])
def test_loading_keeps_a_parameter_and_its_dtype(assign):
    source = layer(dtype=torch.float16)
    for state in (source.state_dict(), dict(source.named_parameters())):
        module = layer(dtype=torch.float16)
        module.load_state_dict(state, assign=assign)
        assert dict(module.named_parameters())["weight"].dtype == torch.float16
        assert torch.equal(module.weight.dequantize(), source.weight.dequantize())
    with pytest.raises(RuntimeError, match="rounded twice"):
        layer("mxfp4").load_state_dict(state, assign=assign)


def test_the_state_is_plain_tensors_in_the_usual_order():
    state = gs.nn.Experts(2, 32, 32, True, format="mxfp4").state_dict()
    weights = ["gate_up_proj", "gate_up_proj_scale", "down_proj", "down_proj_scale"]
    assert list(state) == [*weights, "gate_up_proj_bias", "down_proj_bias"]
    assert {type(tensor) for tensor in state.values()} == {torch.Tensor}


@pytest.mark.parametrize(
    "way", [copy.deepcopy, pickled, nn.Module.half, lambda model: model.to("meta").to_empty(device="cpu")]
)
def test_ties_hold(way):
    model = nn.Sequential(layer(), layer())
    model[1].weight = model[0].weight
    model = way(model)
    assert model[0].weight is model[1].weight and isinstance(model[0].weight, nn.Parameter)
    assert len(list(model.parameters())) == 3


def test_the_format_follows_an_assigned_weight():
    module = layer()
    module.weight = gs.quantize(torch.ones(32, 64), "mxfp4")
    assert module.format == "mxfp4" and "weight" in dict(module.named_parameters())
    module.weight = nn.Parameter(torch.ones(32, 64))
    assert module.format is None and list(module.state_dict()) == ["weight", "bias"]


def test_a_pickle_with_the_weight_as_an_attribute_gives_a_parameter():
    model, weight = nn.Sequential(layer(), layer()), gs.quantize(torch.randn(32, 64), "fp8_row")
    for module in model:
        del module.weight
        vars(module).update(weight=weight, format="fp8_row")
    model = pickled(model)
    assert dict(model.named_parameters())["0.weight"] is model[1].weight and isinstance(model[1].weight, nn.Parameter)
    assert torch.equal(model[0].weight.dequantize(), weight.dequantize()) and "weight_scale" in model[0].state_dict()


def check_ddp(rank, x):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(layer())
    model(x * rank).sum().backward()
    assert model.module.format == "fp8_row" and model.module.bias.grad.eq(len(x)).all()
    with pytest.raises(RuntimeError, match="read-only"):
        dist.broadcast(model.module.weight, 0)


def check_shards(x):
    torch.manual_seed(0)
    whole = layer("mxfp4")
    column = gs.distributed.ColumnParallelLinear.from_linear(whole)
    assert column.weight.format == "mxfp4"
    assert torch.equal(column(x), whole(x).repeat(2, 1).chunk(2, 1)[dist.get_rank()])


def run(rank, file):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{file}", datetime.timedelta(seconds=120), 2, rank)
    x = torch.linspace(-1, 1, 4 * 64).view(4, 64).bfloat16()
    check_ddp(rank, x)
    check_shards(x)
    if rank == 0:  # It cannot know that the other rank's weights differ.
        nn.parallel.DistributedDataParallel(layer())
    else:
        torch.manual_seed(1)
        with pytest.raises((RuntimeError, TypeError), match="must be a QuantizedTensor"):
            nn.parallel.DistributedDataParallel(layer())
    dist.barrier()  # The rank that raised still has a broadcast under way, and Gloo aborts if it exits then.
    dist.destroy_process_group()


def test_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run, (tmp_path / "store",), 2)

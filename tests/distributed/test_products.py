import copy
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.distributed import pipelines, transfers
from gemmsmith.distributed.link import Options
from gemmsmith.formats.table import FORMATS
from gemmsmith.runtime.settings import settings
from tests.distributed import claims
from tests.distributed.claims import leaf, wide
from tests.distributed.ranks import worlds
from tests.support import assert_same

BOTH = claims.assert_gather_is_exact, claims.assert_scatter_is_exact


@worlds(1, 2, 3, 4)
@pytest.mark.parametrize("claim", BOTH, ids=["gather", "scatter"])
def test_results_and_gradients_are_those_of_one_process(world, claim):
    for chunks, activation in ((None, None), (3, None), (2, "relu"), (100, claims.clamped)):
        claim(world, world.communicator(chunks=chunks, check=chunks != 3), activation=activation)


@pytest.mark.parametrize("claim", BOTH, ids=["gather", "scatter"])
def test_any_shape_and_dtype(world, claim):
    for options in ({"rows": (3, 5)}, {"rows": (0,)}, {"rows": (600,)}, {"k": 0}, {"n": 0}, {"k": 1, "n": 1}):
        claim(world, world.communicator(chunks=None if options.get("rows") == (600,) else 2), **options)
    for dtype in (torch.float16, torch.float32, torch.float64):
        claim(world, world.communicator(chunks=2), activation="relu", dtype=dtype)


@worlds(3)
def test_the_functions_take_the_group_and_the_epilogue(world):
    a, b, bias = world.integers(12, 96), world.integers(96, 32), world.integers(32, dtype=torch.float32)
    terms = {"bias": bias, "activation": "gelu", "alpha": 0.125, "schedule": gs.Schedule(backend="reference")}
    for out_dtype in (torch.float32, "mxfp8"):
        expected = wide(gs.matmul(a, b, out_dtype=out_dtype, **terms))
        gathering = gs.distributed.all_gather_matmul(world.share(a), b, world.group, out_dtype=out_dtype, **terms)
        scattering = gs.distributed.matmul_reduce_scatter(
            world.share(a, 1), world.share(b), world.group, out_dtype=out_dtype, chunks=2, **terms
        )
        torch.testing.assert_close(wide(gathering), expected, rtol=1e-5, atol=1e-5)
        torch.testing.assert_close(wide(scattering), world.share(expected), rtol=1e-5, atol=1e-5)
        assert getattr(gathering, "format", None) == getattr(scattering, "format", None)
        assert getattr(gathering, "format", torch.float32) == out_dtype


def test_a_bias_may_have_the_results_dtype_in_training(world):
    a, bias = world.integers(4, 4), leaf(world.integers(4, dtype=torch.float16))
    terms = {"bias": bias, "activation": "relu", "out_dtype": torch.float16}
    assert_same(world.communicator().all_gather_matmul(world.share(a), a, **terms), gs.matmul(a, a, **terms))


def test_ranks_may_have_different_shares_of_the_weight(world):
    a, b = world.integers(6, 16), world.integers(16, 16)
    own, communicator = slice(0, 5) if world.rank else slice(5, 16), world.communicator(chunks=2)
    assert_same(communicator.all_gather_matmul(world.share(a), b[:, own]), wide(a) @ wide(b)[:, own])
    assert_same(communicator.matmul_reduce_scatter(a[:, own], b[own]), world.share(wide(a) @ wide(b)))


def test_partial_sums_are_rounded_only_on_request(world):
    a, b = torch.tensor([[256.0, 1.0] if world.rank else [-256.0, 0.0]] * 2).bfloat16(), torch.ones(2, 1).bfloat16()
    assert world.communicator().matmul_reduce_scatter(a, b).item() == 1
    assert world.communicator(partial_dtype=torch.bfloat16).matmul_reduce_scatter(a, b).item() == 0


@worlds(3)
@pytest.mark.parametrize("format", [name for name, row in FORMATS.items() if not row.is_for_weights])
def test_quantised_operands_are_exact(world, format):
    rows = 130 if format == "fp8_block" else 6  # A shard then ends inside a block.
    claims.assert_quantized_is_exact(world, world.communicator(chunks=2), format, format, rows)


def test_a_format_for_weights_does_not_travel(world):
    with pytest.raises(ValueError, match="'int4', which is for weights"):
        world.communicator().all_gather(gs.quantize(world.integers(8, 256), "int4"))


def test_codes_and_scales_travel(world):
    a, b, sent = gs.quantize(world.integers(8, 256), "fp8_group", dtype=torch.float8_e5m2), world.integers(256, 8), []
    start = transfers.Collectives.all_gather
    with mock.patch.object(transfers.Collectives, "all_gather", lambda *given: sent.append(given[1]) or start(*given)):
        world.communicator(chunks=2, check=False).all_gather_matmul(a, b)
    assert sum(tensor.nbytes for tensor in sent) == a.codes.nbytes + a.scales.nbytes
    assert_same(world.communicator().all_gather(a)().dequantize(), a.dequantize().repeat(2, 1))


def test_gradients_reach_the_operand_that_is_not_quantised(world):
    a, weight, communicator = world.integers(8, 64), world.integers(64, 64), world.communicator(chunks=2)
    for index in (0, 1):
        for call, dims in ((communicator.all_gather_matmul, (0, 0)), (communicator.matmul_reduce_scatter, (1, 1))):
            operands = [a, weight]
            operands[index] = claims.quantized(operands[index], "mxfp8")
            wholes, shards = [*map(wide, operands)], [*map(world.share, operands, dims)]
            shards[1 - index] = leaf(shards[1 - index])
            (wholes[0] @ wholes[1].T).sum().backward()
            call(shards[0], shards[1].T).sum().backward()
            assert_same(shards[1 - index].grad, world.share(wholes[1 - index].grad, dims[0]))


@worlds(3)
def test_the_gathered_operand_has_a_gradient(world):
    a, b = world.integers(12, 2, 8), world.integers(8, 4)
    shard, whole = leaf(world.share(a)), wide(a)
    result, gathered = world.communicator(chunks=2).all_gather_matmul(shard, b, return_gathered=True)
    assert torch.equal(gathered, a)
    (result.sum() + gathered.square().sum()).backward()
    (world.size * ((whole @ b.double()).sum() + whole.square().sum())).backward()
    assert_same(shard.grad, world.share(whole.grad))


def test_an_activation_may_close_over_a_parameter(world):
    a, b, slope = (
        world.integers(4, 8, dtype=torch.float32),
        world.integers(8, 4, dtype=torch.float32),
        leaf(torch.ones(4)),
    )
    world.communicator(chunks=2).all_gather_matmul(world.share(a), b, activation=lambda z: z * slope).sum().backward()
    assert_same(slope.grad, (a @ b).sum(0))


@worlds(2, 3, 4)
def test_plain_transfers(world):
    communicator = world.communicator()
    assert (communicator.group, communicator.rank, communicator.size) == (world.group, world.rank, world.size)
    claims.assert_transfers_are_exact(world, communicator)
    x = leaf(world.integers(2, 3))
    communicator.reduce_scatter(communicator.all_gather(x)() * (world.rank + 1))().sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, sum(range(world.size + 1))))


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("gathers", [False, True])
def test_a_slowed_transfer_runs_during_a_product(world, gathers, backward):
    communicator, a, b = world.communicator(chunks=2, check=False), leaf(world.integers(4, 8)), world.integers(8, 8)
    product = communicator.all_gather_matmul if gathers else communicator.matmul_reduce_scatter

    def step(loss):
        return torch.autograd.grad(loss, a)[0] if backward else product(a, b)

    expected, loss = step(product(a, b).sum()), product(a, b).sum()
    kind = "all_to_all" if gathers == backward else "all_gather"
    assert torch.equal(claims.assert_overlaps(world, lambda: step(loss), kind), expected)


@worlds(2)
@pytest.mark.parametrize(("limit", "reserved"), [("", 32), ("8", 8), ("500", 66)])
def test_by_default_they_are_as_many_as_nccl_may_take(world, limit, reserved):
    h100 = mock.patch.object(torch.cuda, "get_device_properties", lambda _: mock.Mock(multi_processor_count=132))
    with h100, mock.patch.dict(os.environ, NCCL_MAX_CTAS=limit):
        assert Options().link(world.group, "a", torch.device("cuda", 0)).reserved_sms == reserved


def test_sms_are_left_free_while_a_transfer_runs(world):
    communicator, a, seen = world.communicator(chunks=3, reserved_sms=8), world.integers(6, 6), []

    def watched(*args, **kwargs):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(settings.read).result().reserved_sms == settings.reserved_sms == own
        seen.append(settings.read().reserved_sms)
        return gs.matmul(*args, **kwargs)

    for own, gathering in ((0, [8, 8, 0]), (4, [8, 8, 4]), (20, [20, 20, 20])):
        seen.clear()
        with gs.reserve_sms(own), mock.patch.object(pipelines, "matmul", watched):
            communicator.all_gather_matmul(a, a)
            communicator.matmul_reduce_scatter(a, a)
            assert settings.reserved_sms == own
        assert seen == gathering + gathering[::-1]


def test_without_the_check_the_host_reads_nothing(world):
    a, communicator = leaf(world.integers(4, 4)), world.communicator(chunks=2, check=False)
    ids, gate_up, down = torch.zeros(4, 4).long(), world.integers(1, 8, 4), world.integers(1, 4, 4)
    readers = dict.fromkeys(("item", "tolist", "cpu", "numpy", "nonzero", "__bool__"), mock.Mock(side_effect=OSError))
    local_layer = mock.patch.object(gs, "moe", lambda x, *_, **__: x * 2)  # On the CPU, it reads its own offsets.
    with mock.patch.multiple(torch.Tensor, **readers), local_layer:
        x = communicator.matmul_reduce_scatter(communicator.all_gather_matmul(a, a), a)
        gs.distributed.moe(x, gate_up, down, ids, a, world.group, check=False).sum().backward()
    assert not readers["item"].called and a.grad.shape == a.shape


def _mlp(world, up, down, **settings):
    communicator = world.communicator(**settings)
    return torch.nn.Sequential(
        gs.distributed.ColumnParallelLinear.from_linear(up, group=communicator, activation="gelu"),
        gs.distributed.RowParallelLinear.from_linear(down, group=communicator),
    )


@worlds(2, 3, 4)
def test_layers_are_the_whole_ones_divided(world):
    up, down, x = torch.nn.Linear(8, 24).double(), torch.nn.Linear(24, 8).double(), torch.randn(12, 2, 8).double()
    model = copy.deepcopy(_mlp(world, up, down, chunks=2))
    result, expected = model(world.share(x)), down(F.gelu(up(x)))
    torch.testing.assert_close(result, world.share(expected))
    for y in (result, expected):
        y.square().sum().backward()
    grads = world.share(up.weight.grad), world.share(up.bias.grad), world.share(down.weight.grad, 1), down.bias.grad
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], grads)
    assert model[1].state_dict().keys() == down.state_dict().keys()


def test_layers_under_autocast_checkpointing_inference_and_compile(world):
    model, x = _mlp(world, torch.nn.Linear(8, 16), torch.nn.Linear(16, 8), chunks=2), torch.randn(4, 8)
    expected = model(x)
    grads = torch.autograd.grad(expected.sum(), [*model.parameters()])
    with torch.autocast("cpu"):
        result = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
    assert result.dtype == torch.bfloat16
    torch.testing.assert_close(result.float(), expected, rtol=0.02, atol=0.02)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), [*model.parameters()]), grads, rtol=0.05, atol=0.1)
    with torch.inference_mode():
        torch.testing.assert_close(model(x), expected)
    assert torch.equal(torch.compile(model, backend="eager")(x), expected)


def test_ranks_with_one_seed_start_with_different_weights_and_one_bias(world):
    layer = gs.distributed.RowParallelLinear(64, 32, group=world.group, device="meta")
    layer.to_empty(device="cpu").reset_parameters()
    weights, biases = (layer.communicator.all_gather(own.detach()[None])() for own in (layer.weight, layer.bias))
    assert weights.shape == (2, 32, 32) and not torch.equal(*weights) and torch.equal(*biases)
    assert 0.9 / 8 < weights.abs().max() <= 1 / 8


@worlds(4)
def test_the_default_group_is_the_world(world):
    assert gs.distributed.Communicator().group is dist.group.WORLD
    assert gs.distributed.all_gather_matmul(torch.ones(1, 2), torch.ones(2, 3)).tolist() == [[2] * 3] * 4

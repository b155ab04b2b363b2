"""Comparisons with the one-process result in float64, for the CPU and the GPU alike."""

from unittest import mock

import torch

import gemmsmith as gs
from gemmsmith.distributed import pipelines, transfers
from tests.distributed.ranks import PATIENCE
from tests.support import ACTIVATIONS, assert_same


def clamped(z):
    return 2 * z.clamp(-5.25, 7.25)


def leaf(tensor):
    return tensor.detach().clone().requires_grad_()


def wide(operand):
    """As a leaf in float64."""
    return leaf(operand.double() if isinstance(operand, torch.Tensor) else operand.dequantize(torch.float64))


def activated(activation, z):
    return activation(z) if callable(activation) else ACTIVATIONS[activation](z)


def quantized(values, format, spread=3):
    """Small integers under scales that are powers of two, and differ between blocks."""
    scales = gs.quantize(values.cpu(), format).scales
    powers = torch.randint(0, spread, scales.shape)
    scales = (126 + powers).to(torch.uint8) if scales.dtype == torch.uint8 else 2.0 ** (powers - 1)
    bytewise = values.cpu().to(torch.int8 if format == "int8" else torch.float8_e4m3fn)
    codes = gs.quantize(values.cpu(), format).codes if format == "mxfp4" else bytewise
    return gs.QuantizedTensor.from_parts(codes, scales, format).to(values.device)


def assert_gather_is_exact(world, communicator, rows=(7,), k=24, n=10, activation=None, dtype=torch.bfloat16):
    """The result, and the gradients of the operands and the bias."""
    a = world.integers(rows[0] * world.size, *rows[1:], k, dtype=dtype)
    weight, bias = world.integers(n * world.size, k, dtype=dtype), world.integers(n * world.size, dtype=dtype)
    grad = world.integers(*a.shape[:-1], len(weight), dtype=dtype)
    wholes, shards = [*map(wide, (a, weight, bias))], [leaf(world.share(whole)) for whole in (a, weight, bias)]
    expected = activated(activation, 2 * wholes[0] @ wholes[1].T + wholes[2])
    expected.backward(grad.double())
    for training in (False, True):
        with torch.set_grad_enabled(training):
            result = communicator.all_gather_matmul(
                shards[0], shards[1].T, bias=shards[2], activation=activation, alpha=2
            )
        assert result.dtype == dtype
        assert_same(result, world.share(expected, -1))
    result.backward(world.share(grad, -1).contiguous())
    for shard, whole in zip(shards, wholes, strict=True):
        assert_same(shard.grad, world.share(whole.grad))


def assert_scatter_is_exact(world, communicator, rows=(7,), k=24, n=10, activation=None, dtype=torch.bfloat16):
    a = world.integers(rows[0] * world.size, *rows[1:], k * world.size, dtype=dtype)
    weight, bias = world.integers(n, k * world.size, dtype=dtype), leaf(world.integers(n, dtype=dtype))
    grad = world.integers(*a.shape[:-1], n, dtype=dtype)
    wholes, shards = [*map(wide, (a, weight, bias))], [leaf(world.share(whole, -1)) for whole in (a, weight)]
    expected = activated(activation, 2 * wholes[0] @ wholes[1].T + wholes[2])
    expected.backward(grad.double())
    for training in (False, True):
        with torch.set_grad_enabled(training):
            result = communicator.matmul_reduce_scatter(
                shards[0], shards[1].T, bias=bias, activation=activation, alpha=2
            )
        assert result.dtype == dtype
        assert_same(result, world.share(expected))
    result.backward(world.share(grad))
    for shard, whole in zip(shards, wholes, strict=False):
        assert_same(shard.grad, world.share(whole.grad, -1))
    assert_same(bias.grad, wholes[2].grad)


def assert_quantized_is_exact(world, communicator, format, b_format, rows=6, k=256, n=16):
    """Both products, where each rank has quantised its own operands."""
    ranks = range(world.size)
    shards = [quantized(world.integers(rows, k), format) for _ in ranks]
    talls = [quantized(world.integers(rows * world.size, k), format) for _ in ranks]
    weights = [quantized(world.integers(n, k), b_format) for _ in ranks]
    b, whole = weights[world.rank].T, torch.cat([wide(shard) for shard in shards])
    result, gathered = communicator.all_gather_matmul(
        shards[world.rank], b, out_dtype=torch.float32, return_gathered=True
    )
    assert_same(result, whole @ wide(b))
    assert_same(wide(gathered), whole)
    result = communicator.matmul_reduce_scatter(talls[world.rank], b, out_dtype=torch.float32)
    assert_same(result, world.share(sum(wide(a) @ wide(weight).T for a, weight in zip(talls, weights, strict=True))))


def assert_transfers_are_exact(world, communicator, shape=(3, 5)):
    tensors = [world.integers(shape[0] * world.size, *shape[1:]) for _ in range(world.size)]
    gathered, scattered = communicator.all_gather(tensors[world.rank]), communicator.reduce_scatter(tensors[world.rank])
    assert_same(scattered(), world.share(sum(tensor.double() for tensor in tensors)))
    assert torch.equal(gathered(), torch.cat(tensors))
    assert gathered() is gathered()


def assert_overlaps(world, call, kind):
    """`call` has two chunks, and ends only if a whole transfer can run while rank 0 is inside a product.

    Rank 1 holds the transfer back until rank 0 is in that product, which then lasts until the transfer is over.
    """
    product, transfer = (0, 1) if kind == "all_gather" else (1, 0)
    matmul, start, events = pipelines.matmul, getattr(transfers.Collectives, kind), []

    def slow_matmul(*args, **kwargs):
        if world.rank == 0 and events.count("product") == product:
            world.store.set("multiplying", "")
            world.store.wait(["arrived"], PATIENCE)
        events.append("product")
        return matmul(*args, **kwargs)

    def slow_start(self, tensor):
        held = world.rank == 1 and events.count("transfer") == transfer
        events.append("transfer")
        if held:
            world.store.wait(["multiplying"], PATIENCE)
        wait = start(self, tensor)
        if held:
            wait()
            world.store.set("arrived", "")
        return wait

    with (
        mock.patch.object(pipelines, "matmul", slow_matmul),
        mock.patch.object(transfers.Collectives, kind, slow_start),
    ):
        result = call()
    assert events.count("product") == events.count("transfer") == 2
    return result


def gate(g, u):
    """Its values and derivatives are small integers, with no ties."""
    return torch.where(g > 0.5, u.clamp(-2.5, 2.5), 0) * 2


def assert_moe_is_exact(world, counts, check, choose=None, width=16, inner=8, tolerance=0):
    """The result and every gradient. Rank r has `counts[r]` tokens; some ids name no expert, and some one twice."""
    tokens, experts = sum(counts), 2 * world.size
    ids = (torch.randint(-1, experts + 1, (tokens, 3)) if choose is None else torch.full((tokens, 3), choose)).int()
    ids = ids.to(world.device)
    shapes = (tokens, width), (tokens, 3), (experts, 2 * inner, width), (experts, width, inner), (experts, width)
    dtype = torch.bfloat16 if tolerance else torch.float32
    inputs, grad = [world.integers(*shape, dtype=dtype) for shape in shapes], world.integers(tokens, width, dtype=dtype)
    x, weights, gate_up, down, down_bias = wholes = [*map(wide, inputs)]
    expected = 0
    for expert in range(experts):
        y = gate(*(x @ gate_up[expert].T).chunk(2, -1)) @ down[expert].T + down_bias[expert]
        expected = expected + y * (weights * (ids == expert)).sum(1, keepdim=True)
    expected.backward(grad.double())

    def own_tokens(whole):
        return whole.split(counts)[world.rank]

    cuts = [own_tokens] * 2 + [world.share] * 3
    x, weights, gate_up, down, down_bias = shards = [leaf(cut(own)) for cut, own in zip(cuts, inputs, strict=True)]
    result = gs.distributed.moe(
        x, gate_up, down, own_tokens(ids), weights, world.group, gate=gate, down_bias=down_bias, check=check
    )
    assert_same(result, own_tokens(expected))
    result.backward(own_tokens(grad))
    for shard, cut, whole in zip(shards, cuts, wholes, strict=True):
        assert (shard.grad - cut(whole.grad)).norm() <= tolerance * cut(whole.grad).norm()

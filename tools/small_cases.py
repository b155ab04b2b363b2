"""One small product for each part of the kernel, checked, to run under NVIDIA's tools.

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --report-api-errors no \\
    --kernel-name kns=gemmsmith_ python tools/small_cases.py
ncu --clock-control none -k regex:gemmsmith_ --metrics memory_l1_wavefronts_shared,memory_l1_wavefronts_shared_ideal \\
    python tools/small_cases.py stores
"""

import sys

import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.distributed import pieces
from gemmsmith.distributed.epilogue import Epilogue
from gemmsmith.ir.exchange import Exchange
from gemmsmith.planning.schedule import PRECISIONS, SPLIT_REDUCTIONS, STREAM_REDUCTIONS


def check(m, n, k, dtype=torch.bfloat16, operands=torch.bfloat16, **fields):
    a, b, bias = (torch.randint(-3, 4, shape).to(operands) for shape in ((m, k), (n, k), (n,)))
    result = gs.linear(a.cuda(), b.cuda(), bias.cuda(), out_dtype=dtype, schedule=gs.Schedule(**fields))
    assert torch.equal(result.cpu(), (a.double() @ b.double().T + bias.double()).to(dtype)), fields


def check_groups():
    """Against the reference back end, on the CPU."""
    x, weights, down = (torch.randint(-1, 2, shape).bfloat16() for shape in ((150, 72), (3, 80, 72), (3, 72, 40)))
    offsets, ids = torch.tensor([37, 37, 140]), torch.randint(-1, 3, (150, 2))

    def products(x, weights, down, offsets, ids):
        yield gs.grouped_matmul(x, weights.mT, offsets=offsets)
        yield gs.grouped_matmul(x.T, x, offsets=offsets)
        yield gs.moe(x, weights, down, ids, x[:, :2], gate=torch.minimum, out_dtype=torch.float32)
        for update in ("shared", "global"):
            schedule = gs.Schedule(tensormap_update=update)
            yield from gs.grouped_matmul([x, x[:7]], list(weights[:2].mT), schedule=schedule)

    tensors = x, weights, down, offsets, ids
    for result, expected in zip(products(*(tensor.cuda() for tensor in tensors)), products(*tensors), strict=True):
        assert torch.equal(result.cpu(), expected)


def check_quantized():
    """Likewise. All values have one size, so every scale is a power of two and every sum is exact."""
    x, weight = (torch.randint(0, 2, (rows, 288)).bfloat16() * 2 - 1 for rows in (70, 160))

    def products(x, weight):
        fp8 = gs.quantize(x * 448, "fp8_group"), gs.quantize(weight * 448, "fp8_block")
        for a, b in (fp8, (x, gs.quantize(weight, "mxfp4")), (gs.quantize(x, "mxfp8"), gs.quantize(weight, "mxfp4"))):
            yield from gs.grouped_matmul([a, a[:7]], [b.T, b.T], out_dtype=torch.float32)
            for format in ("fp8_group", "fp8_block", "mxfp4"):
                yield gs.linear(a, b, out_dtype=format).dequantize()

    for result, expected in zip(products(x.cuda(), weight.cuda()), products(x, weight), strict=True):
        assert torch.equal(result.cpu(), expected)


def check_close(function, *tensors):
    """Against the reference back end, for what is rounded on its way."""
    results = function(*(tensor.cuda() for tensor in tensors))
    for result, expected in zip(results, function(*tensors), strict=True):
        assert (result.cpu().double() - expected.double()).norm() <= 0.02 * expected.double().norm(), function


def weight_formats(x, weight):
    for format in ("int4", "nvfp4", "int8", "mxfp4"):
        coded, leaf = gs.quantize(weight, format), x.detach().requires_grad_()
        yield (result := gs.linear(leaf, coded))
        yield from torch.autograd.grad(result, leaf, torch.ones_like(result))
        yield coded.dequantize()
    yield gs.linear(gs.quantize(x, "int8"), gs.quantize(weight, "int8"))
    for rows in (x, x.repeat(8, 1)):
        yield gs.linear(gs.quantize(rows, "fp8_row"), gs.quantize(weight, "int4"))
    yield gs.quantize(x.T, "fp8_group").dequantize()


@gs.fuse
def segments(x, weight):
    return x @ weight[:72].T, x @ weight[72:].T, x[:, :64] @ weight[:, :64].T + x[:, 64:] @ weight[:, 64:].T


def adapter(x, weight):
    lora = gs.fuse(lambda x, coded, down, up: F.linear(x, coded) + F.linear(F.linear(x, down), up))
    return [lora(x, gs.quantize(weight, "int4"), weight[:16], weight[:, :16])]


@gs.fuse
def norm(x, weight):
    return [F.rms_norm(x @ weight.T, (128,), weight[0, :128], 1e-6) @ weight[:, :128].T]


def rope(x, weight):
    @gs.fuse
    def rotated(x, cos, sin):
        heads = (x @ weight.T).unflatten(-1, (2, 64)).transpose(1, 2)
        low, high = heads.chunk(2, -1)
        return [heads * cos + torch.cat([-high, low], -1) * sin]

    return rotated(x[None], x[:, :64], x[:, 64:128])


def loss(x, weight):
    leaves = (x / 16).requires_grad_(), weight[:101].detach().requires_grad_()
    result = gs.linear_cross_entropy(*leaves, torch.arange(len(x), device=x.device))
    return result.detach(), *torch.autograd.grad(result, leaves)


def many_choices(x, weight):
    ids = (torch.arange(len(x) * 64, device=x.device) % 4).view(-1, 2)
    tokens = x[:, :64].repeat(32, 1) / 8
    return [gs.moe(tokens, weight.view(4, 128, 64), weight[:64].view(4, 64, 64), ids, tokens[:, :2])]


def check_exchanges():
    """Every flag is set beforehand, since a tool may hold the copy engines back until the kernel ends."""
    a, b = (torch.randint(-3, 4, (rows, 72)).to("cuda", torch.bfloat16) for rows in (210, 44))
    expected, epilogue = a.float() @ b.float().T, Epilogue(torch.bfloat16, torch.float32)
    gather, scatter = (Exchange(kind, 3, 1, 1, 10_000) for kind in ("gather", "scatter"))
    signals = torch.tensor([1, 1, 1, 0, 0, 0, 0], dtype=torch.int32, device="cuda")
    boxes = [torch.zeros(2 * scatter.slot_bytes(70, 44), dtype=torch.uint8, device="cuda") for _ in range(2)]
    assert torch.equal(pieces.multiply_arriving(gather, a, b.T, epilogue, signals), expected)
    assert torch.equal(pieces.multiply_departing(scatter, a, b.T, None, epilogue, (signals, *boxes)), expected[70:140])


for dtype in (torch.bfloat16, torch.float32):
    for swap in (False, True):
        check(256, 256, 64, dtype, tile=(128, 128, 64), swap=swap, store="tma", split_k=1, cluster=(1, 1))

if sys.argv[1:] != ["stores"]:
    check(300, 264, 200, tile=(128, 64, 64), pipeline="pingpong", cluster=(2, 2), blocks=4)
    check(300, 264, 200, tile=(128, 64, 64), pipeline="unspecialized", cluster=(2, 1))
    check(133, 77, 201, load="threads", store="threads")
    check(133, 77, 202, load="threads", store="direct")
    for reduction in SPLIT_REDUCTIONS:
        check(70, 72, 1000, tile=(64, 64, 64), reduction=reduction, split_k=11)
    for reduction in STREAM_REDUCTIONS:
        check(70, 72, 1000, tile=(64, 64, 64), reduction=reduction, blocks=11, cluster=(1, 1))
    for precision in PRECISIONS:
        for load in ("tma", "threads"):
            check(133, 77, 201, torch.float32, torch.float32, precision=precision, load=load)
    check(3, 77, 2001, pipeline="simt", split_k=3)
    check(3, 77, 2001, torch.float32, torch.float32, pipeline="simt", split_k=3)
    check_groups()
    check_quantized()
    for function in (weight_formats, segments, adapter, norm, rope, loss, many_choices):
        check_close(function, torch.randn(70, 256).bfloat16(), torch.randn(128, 256).bfloat16())
    check_exchanges()
print("all right")

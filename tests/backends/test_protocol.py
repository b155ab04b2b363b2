"""What lies between a program and a back end: named tensors, lists of products, small kernels and kernels' names."""

import os
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.backends.naming import kernel_name
from gemmsmith.formats import codec
from gemmsmith.formats.table import E2M1, E8M0, FORMATS
from gemmsmith.ir.epilogue import GraphBuilder
from gemmsmith.ir.gemm import Gemm, Product
from gemmsmith.ir.kernels import Combine, Quantize, Route
from gemmsmith.ir.layout import Strided
from gemmsmith.passes.describe import Quantized, describe
from gemmsmith.planning.plan import Mode
from tests.support import assert_same, exact, meta


def difference(accumulators):
    graph = GraphBuilder()
    leaves = [graph.leaf("product") for _ in range(accumulators)]
    return graph.finish(graph.apply("sub", *leaves) if accumulators == 2 else leaves[0])


def described(tensors, products):
    layouts = {name: Strided.of(tensor) for name, tensor in tensors.items()}
    out, accumulators = layouts.pop("out"), len({product.accumulator for product in products})
    return describe(layouts, products, {}, {"out": out}, difference(accumulators))


def run(tensors, products, schedule):
    gemm, device = described(tensors, products), tensors["out"].device
    plan = backends.best_plan(gemm, backends.gpu_of(device), schedule, Mode())
    backends.bind(plan, device)(gemm.in_launch_order(tensors), ())
    return plan


def test_one_table_orders_the_tensors_whatever_their_names():
    format, fresh = FORMATS["mxfp4"], Strided.fresh
    weight = Quantized(format, fresh((64, 64), torch.uint8), fresh((64, 4), torch.uint8), format.block, True)
    result = Quantized(
        format, fresh((8, 32), torch.uint8), fresh((8, 2), torch.uint8), format.block, False, torch.float32
    )
    operands = {"up": weight, "gate": weight, "x": fresh((8, 128), torch.bfloat16)}
    products = Product("x", "gate", 0), Product("x", "up", 1)
    gemm = describe(operands, products, {"bias": fresh((64,), torch.float32)}, {"h": result}, difference(2))
    assert gemm.names == ("x", "gate", "up", "bias", "h", "gate.scales", "up.scales", "h.scales")
    assert (gemm.named["up"].layout.dtype, gemm.named["up.scales"].layout.dtype) == (E2M1, E8M0)
    assert (gemm.dual_side, gemm.transposed.dual_side, gemm.transposed.names[:3]) == ("b", "a", ("gate", "x", "up"))
    assert {gemm: 1}[gemm.transposed.transposed] == 1
    listed = Gemm.listing([gemm, gemm]).in_launch_order(*({name: (name, n) for name in gemm.names} for n in (0, 1)))
    assert listed[:3] == [("x", 0), ("x", 1), ("gate", 0)]


def test_bytes_without_a_format_are_integers():
    tensors = {name: meta(8, 8, dtype=torch.uint8) for name in ("a", "b", "out")}
    gemm = described(tensors, [Product("a", "b")])
    assert (gemm.is_quantized, gemm.plain_dtype, gemm.k) == (False, torch.uint8, 8)


@pytest.mark.parametrize("swap", [False, True])
def test_a_dual_gemm_finds_its_tensors_by_name(backend, swap):
    (x, weight), y = backend.operands(40, 72, 64), backend.operands(40, 72, 64)[0]
    tensors = {"out": backend.poisoned((40, 72)), "y": y, "weight": weight, "x": x}
    run(tensors, [Product("x", "weight", 0), Product("y", "weight", 1)], gs.Schedule(swap=swap))
    assert_same(tensors["out"], exact(x, weight) - exact(y, weight))


def test_segments_of_k_run_on_the_reference(reference):
    (a, b), (c, d) = reference.operands(8, 16, 64), reference.operands(8, 16, 24)
    tensors = {"a": a, "b": b, "c": c, "d": d, "out": reference.poisoned((8, 16))}
    plan = run(tensors, [Product("a", "b"), Product("c", "d")], gs.Schedule())
    assert_same(tensors["out"], exact(a, b) + exact(c, d))
    assert plan.gemm.flops == 2 * 8 * 16 * (64 + 24)


def filled(node, *inputs, backend=None):
    outputs = [torch.empty_strided(*out[:2], dtype=out.dtype, device=inputs[0].device) for out in node.outputs]
    backends.bind_kernel(node, inputs[0].device, backend, Mode())((*inputs, *outputs))
    return outputs


def test_small_kernels_fill_what_the_caller_allocated(backend):
    ids = torch.tensor([[2, 0], [0, 7], [1, 2]], device=backend.device)
    offsets, tokens, rows, _ = filled(Route(3, 2, 3, ids.dtype, torch.bfloat16), ids, backend.normal(3, 2))
    assert (offsets.tolist(), tokens.tolist()[:5]) == ([2, 3, 5], [0, 1, 2, 0, 2])
    assert rows.tolist() == [[3, 0], [1, -1], [2, 4]]
    values, format = backend.integers(6, 64, dtype=torch.float32), FORMATS["mxfp4"]
    (sums,) = filled(Combine(3, 2, 64, values.dtype), values, rows)
    assert torch.equal(sums, torch.stack([values[3] + values[0], values[1], values[2] + values[4]]))
    parts = filled(Quantize((3, 64), values.dtype, format, torch.uint8, top_k=2), values, rows)
    assert all(map(torch.equal, parts, codec.quantized(sums, format, torch.uint8)))


@pytest.mark.no_launch
def test_a_small_kernel_runs_on_the_back_end_that_is_asked_for(simulated, monkeypatch):
    monkeypatch.setattr("gemmsmith.backends.hopper.small.nodes.bind", None)
    node = Quantize((4, 32), torch.bfloat16, FORMATS["mxfp8"], torch.float8_e4m3fn)
    found = filled(node, values := simulated.normal(4, 32), backend="reference")
    expected = codec.quantized(values, node.format, node.code_dtype)
    assert torch.equal(found[0].float(), expected[0].float()) and torch.equal(found[1], expected[1])


def test_a_kernels_name_tells_it_apart():
    def name(op, *operands, **keywords):
        return re.search(r"#define KERNEL_NAME (.*)", gs.explain(op, *operands, gpu="h100", **keywords).source)[1]

    x, schedule = meta(512, 512), gs.Schedule(tile=(128, 128, 128), split_k=1)
    gate = gs.fuse(lambda x, gate, up: F.silu(x @ gate.T) * (x @ up.T), schedule=schedule)
    assert name(gate, x, meta(512, 512), meta(512, 512)) == "gemmsmith_bf16_128x128x128_tn_silu_mul"
    assert name(gs.matmul, x.T, x, schedule=schedule) == "gemmsmith_bf16_128x128x128_nt"
    quantized = name(gs.linear, x, gs.quantize(x, "mxfp4"), out_dtype="mxfp8", schedule=schedule)
    assert quantized == "gemmsmith_bf16_e2m1_128x128x128_tn_to_e4m3"
    assert len(long := kernel_name(*["softplus"] * 40)) <= 100 and long.isidentifier()


def test_planning_for_a_named_gpu_loads_no_driver_and_no_compiler():
    script = (
        "import sys, torch; before = set(sys.modules); import gemmsmith as gs\n"
        "a = torch.empty(64, 64, dtype=torch.bfloat16, device='meta')\n"
        "[gs.explain(gs.matmul, a, a, gpu=gpu).source for gpu in ('h100', 'a100')]; print(*set(sys.modules) - before)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    loaded = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert not re.findall(r"(?<![\w.])(?:cuda\.bindings|triton)\b", loaded)

"""What NVRTC makes of the kernel. Compiling also runs the source's own assertions on sizes."""

import re

import pytest
import torch

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.backends.hopper import simt
from gemmsmith.backends.hopper.small import copies, nodes
from gemmsmith.backends.hopper.source import gemm_source
from gemmsmith.cli.bench.command import SUITES
from gemmsmith.cli.bench.draws import drawn
from gemmsmith.distributed import pieces
from gemmsmith.distributed.epilogue import Epilogue
from gemmsmith.formats.table import FORMATS
from gemmsmith.ir.exchange import Exchange
from gemmsmith.ir.kernels import Quantize, QuantizeColumns, Route
from gemmsmith.ir.layout import Layout
from gemmsmith.planning.gpus import GPUS
from gemmsmith.planning.schedule import SPLIT_REDUCTIONS, STREAM_REDUCTIONS
from gemmsmith.runtime import cache
from gemmsmith.runtime.warming import survey
from gemmsmith.runtime.warming.watching import watching
from tests.api.test_moe import backward_call
from tests.api.test_weight_products import PAIRS
from tests.backends.hopper.test_schedules import PLAIN, VARIANTS, label
from tests.backends.sass import disassembled, races_with_wgmmas
from tests.planning.test_shortlist import plan_at
from tests.support import h100_plan, meta, needs_nvrtc

compiler = needs_nvrtc()


def clean_ptx(source, name):
    compiled = compiler.compile_source(source)
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", compiled.log)) == {"0"}, (name, compiled.log)
    assert not re.search("serialized|setmaxnreg|warning", compiled.log), (name, compiled.log)
    assert not races_with_wgmmas(disassembled(compiled.cubin)), name
    return compiled.ptx


def compiled_cleanly(plan):
    is_simt = plan.schedule.pipeline == "simt"
    return clean_ptx(simt.source_of(plan) if is_simt else gemm_source(plan.config, plan.gemm.epilogue), plan.schedule)


@pytest.mark.parametrize("suite", [name for name in SUITES if name not in ("fused", "random")])
def test_the_planners_kernels_neither_spill_nor_serialise(suite, sample):
    plans = [plan for case in SUITES[suite] for plan in case.explained(case.operands("meta"), None, "h100").plans]
    distinct = list({plan.config: plan for plan in plans}.values())
    for plan in sample(distinct, 5):
        compiled_cleanly(plan)


@pytest.mark.parametrize("suite", ["fp32", "tf32", "tiny", "survey"])
def test_nor_do_those_of_drawn_products(suite, sample):
    cases = sample(drawn(suite, 0)[:96], 47, 7)
    for case in cases:
        for plan in case.explained(case.operands("meta"), None, "h100").plans:
            compiled_cleanly(plan)


@pytest.mark.parametrize("kind", ["experts", "experts' gradient"])
def test_nor_do_the_shortlisted_kernels_of_groups(kind, sample):
    plans = backends.shortlist(plan_at(kind, 1024), 8 * 16384)
    for plan in sample(plans, 5):
        compiled_cleanly(plan)


@pytest.mark.parametrize("format", [None, "fp8_group"])
@pytest.mark.parametrize("kind", ["gather", "scatter"])
def test_nor_do_those_that_wait_and_signal(kind, format, monkeypatch):
    plans, signals = [], meta(17, dtype=torch.int32)
    monkeypatch.setattr(backends, "gpu_of", lambda _: GPUS["h100"])
    monkeypatch.setattr(backends, "bind", lambda plan, _: plans.append(plan) or (lambda *_: None))
    monkeypatch.setattr(cache, "entries", {})
    a, weight, exchange = meta(8192, 3584), meta(8192, 3584), Exchange(kind, 8, 3, 1, 1000)
    a, weight = (gs.quantize(a, format), gs.quantize(weight, "fp8_block")) if format else (a, weight)
    epilogue = Epilogue(torch.bfloat16, torch.bfloat16, meta(8192), "gelu")
    if kind == "gather":
        pieces.multiply_arriving(exchange, a, weight.T, epilogue, signals)
    else:
        pieces.multiply_departing(exchange, a, weight.T, None, epilogue, [signals] * 3)
    ptx = compiled_cleanly(plans[-1])
    assert "ld.acquire.sys" in ptx and ("fence.proxy.async.global" if kind == "gather" else "red.release.sys") in ptx


@pytest.mark.parametrize("swap", [False, True])
def test_a_list_of_mixed_alignments_is_loaded_and_stored_along_its_lines(swap):
    a, b = [meta(1025, 2049), meta(512, 512)], [meta(2049, 1027), meta(512, 512)]
    (plan,) = gs.explain(gs.grouped_matmul, a, b, schedule=gs.Schedule(swap=swap), gpu="h100").plans
    assert [tensor.row_major for tensor in plan.config.tensors] == [not swap, swap, not swap]


@pytest.mark.parametrize("fields", [{"tile": (256, 128, 64), "split_k": 1}, {"distribution": "stream_k"}], ids=str)
def test_nor_those_of_a_list_of_odd_sizes(fields):
    a, b = [meta(1025, 2049)] * 8, [meta(2049, 1027)] * 8
    (plan,) = gs.explain(gs.grouped_matmul, a, b, schedule=gs.Schedule(**fields), gpu="h100").plans
    compiled_cleanly(plan)


@pytest.mark.parametrize("formats", [(None, None), ("fp8", "fp8"), (None, "mxfp4"), *PAIRS], ids=str)
@pytest.mark.parametrize("m", [16, 4096])
def test_the_registers_of_a_wgmma(m, formats):
    """A descriptor outside the uniform registers would make each wait for up to four moves."""
    if formats[0] and formats[1] == "int4":
        m = min(m, 512)  # With more rows, the weight is widened for the FP8 kernel.
    x, weight = (
        gs.quantize(meta(rows, 4096), name) if name else meta(rows, 4096)
        for rows, name in zip((m, 4096), formats, strict=True)
    )
    (plan,) = gs.explain(gs.linear, x, weight, gpu="h100").plans
    code = disassembled(compiler.cubin_of(gemm_source(plan.config, plan.gemm.epilogue)))
    assert not races_with_wgmmas(code)
    assert "R2UR" not in code[code.index("GMMA.64x") : code.rindex("GMMA.64x")]


@pytest.mark.parametrize(
    "fields", [{"reduction": "tree"}, {"tile": (128, 128, 128), "pipeline": "pingpong"}], ids=label
)
def test_nor_when_a_promotion_is_left_in_flight(fields):
    x, weight = gs.quantize(meta(4096, 4096), "fp8_group"), gs.quantize(meta(4096, 4096), "fp8_block")
    schedule = gs.Schedule(**{"tile": (256, 128, 128), "swap": False, "prefetch_gap": 1} | fields)
    (plan,) = gs.explain(gs.linear, x, weight, schedule=schedule, gpu="h100").plans
    code = disassembled(compiler.cubin_of(gemm_source(plan.config, plan.gemm.epilogue)))
    assert not races_with_wgmmas(code)
    assert "R2UR" not in code[code.rindex("TRYWAIT", 0, code.rindex("GMMA.64x")) : code.rindex("GMMA.64x")]


@pytest.mark.parametrize("formats", [("fp8_row", "mxfp4"), ("fp8_group", "int4"), (None, "int4")], ids=str)
def test_nor_when_four_bits_are_decoded_meanwhile(formats):
    """Where registers are plenty, the assembler copies sums that are in flight without a word."""
    first, second = formats
    x, ids = gs.quantize(meta(30, 256), first) if first else meta(30, 256), meta(30, 2, dtype=torch.int64)
    gate_up, down = (gs.quantize(meta(3, 256, k), second) for k in (256, 128))
    for plan in gs.explain(gs.moe, x, gate_up, down, ids, meta(30, 2), activation_format=first, gpu="h100").plans:
        compiled_cleanly(plan)


@pytest.mark.parametrize("size", [16, 600, 4096, 4099])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_nor_do_they_with_the_heaviest_epilogue(size, dtype):
    terms = {"bias": meta(size + 4096), "c": meta(size, size + 4096), "alpha": 2, "beta": 3, "activation": "gelu"}
    terms["bias"].requires_grad_()  # So that the pre-activation is stored as well.
    compiled_cleanly(h100_plan(size, size + 4096, 4096, out_dtype=dtype, **terms))


@pytest.mark.parametrize("format", ["fp8_group", "mxfp4"])
@pytest.mark.parametrize("m", [16, 4096])
def test_nor_with_a_quantised_result(format, m):
    @gs.fuse
    def swiglu(x, weight):
        g, u = (x @ weight.T).chunk(2, -1)
        return gs.quantize(torch.nn.functional.silu(g) * u, format)

    x, weight = gs.quantize(meta(m, 4096), "fp8_group"), gs.quantize(meta(8192, 4096), "fp8_block")
    compiled_cleanly(gs.explain(swiglu, x, weight, gpu="h100").plans[0])
    compiled_cleanly(h100_plan(m, 4096, 4096, bias=meta(4096), activation="gelu", out_dtype=format))


def test_nor_where_two_warpgroups_share_a_block():
    """With few rows, the cheapest tile would be a deep one that leaves a single stage."""
    gated = gs.fuse(lambda x, weight: gs.quantize(torch.mul(*(x @ weight.T).chunk(2, -1)), "fp8_block"))
    (plan,) = gs.explain(gated, meta(16, 4096), gs.quantize(meta(4096, 4096), "mxfp8"), gpu="h100").plans
    assert plan.config.shared.crew == 2 and plan.schedule.stages > 1
    compiled_cleanly(plan)


@pytest.mark.parametrize("sizes", [(128, 8, 2048, 768), (64, 6, 4096, 1024)], ids=str)
def test_nor_do_the_shortlisted_kernels_that_gather_for_gradients(sizes, sample):
    gathering = [plan for plan in survey._work(backward_call(4096, *sizes)).plans if "index" in plan.gemm.names]
    plans = [plan for own in gathering for plan in backends.shortlist(own, sizes[1] * 16384)]
    assert len(gathering) == 3
    for plan in sample(plans, 10):
        compiled_cleanly(plan)


def test_nor_does_the_gradient_of_large_experts():
    x, ids = meta(4096, 4096).requires_grad_(), meta(4096, 2, dtype=torch.int64)
    with watching() as calls:
        gs.moe(x, meta(8, 28672, 4096), meta(8, 4096, 14336), ids, meta(4096, 2)).sum().backward()
    plans = [plan for call in calls for plan in survey._work(call._replace(gpu=GPUS["h100"])).plans]
    gradient = max(plans, key=lambda plan: len(plan.gemm.tensors))
    assert gradient.gemm.epilogue.count("input") >= 2
    compiled_cleanly(gradient)


@pytest.mark.parametrize("ids", [torch.int32, torch.int64])
@pytest.mark.parametrize("tokens", [16, 16384])
def test_nor_does_routing(tokens, ids):
    for source in nodes.sources_of(Route(tokens, 8, 128, ids, torch.bfloat16)):
        clean_ptx(source, "route")


def test_nor_does_the_coded_sum_of_experts():
    (source,) = nodes.sources_of(
        Quantize((256, 256), torch.float32, FORMATS["fp8_block"], torch.float8_e4m3fn, top_k=2)
    )
    clean_ptx(source, "coded_combine")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["fp8_group", "fp8_block", "mxfp4"])
def test_nor_does_quantising_columns(name, dtype):
    format = FORMATS[name]
    (source,) = nodes.sources_of(QuantizeColumns((256, 256), dtype, format, format.code_dtypes[0], (0, 256)))
    clean_ptx(source, name)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_nor_does_a_padded_copy(dtype):
    layout = Layout.of(dtype, (77, 201), (201, 1), (77 * 201,), 2)
    for own in (layout, layout.turned):
        clean_ptx(copies.pad_source(own), own)


@pytest.mark.parametrize("fields", [fields for fields in VARIANTS if not {"blocks", "raster"} & set(fields)], ids=label)
def test_a_field_reaches_the_instructions(fields):
    plan = h100_plan(4096, 4096, 4096, schedule=gs.Schedule(**PLAIN | fields))
    ptx, schedule = compiled_cleanly(plan), plan.schedule
    rows, width = plan.config.warp_tile
    assert ptx.count(f"wgmma.mma_async.sync.aligned.m64n{width}k16") == rows // 64 * schedule.tile[2] // 16
    assert f"wgmma.wait_group.sync.aligned {schedule.prefetch_gap}" in ptx
    assert ("multicast::cluster" in ptx) == (schedule.cluster != (1, 1))
    assert ("tensor.3d.shared::cluster.global" in ptx) == (schedule.load == "tma")
    assert ("tensor.3d.global.shared::cta" in ptx) == (schedule.store == "tma")
    assert "griddepcontrol.wait" in ptx


@pytest.mark.parametrize("reduction", SPLIT_REDUCTIONS + STREAM_REDUCTIONS)
def test_only_the_atomic_reduction_adds_atomically(reduction):
    ptx = compiled_cleanly(h100_plan(256, 256, 8192, schedule=gs.Schedule(reduction=reduction)))
    assert ("add.v4.f32" in ptx) == (reduction == "atomic")
    assert ("st.async" in ptx) == (reduction == "cluster")
    assert bool(re.search(r"\.entry gemmsmith_\w+_finish", ptx)) == (reduction in ("buffers", "counted"))


@pytest.mark.parametrize("order", ["relaxed", "release", "acquire", "acq_rel"])
def test_the_memory_order_is_emitted(order):
    ptx = compiled_cleanly(h100_plan(256, 256, 8192, schedule=gs.Schedule(reduction="atomic", memory_order=order)))
    assert set(re.findall(r"\.(\w+)\.gpu\.global\.add\.v4\.f32", ptx)) == {order}


@pytest.mark.parametrize("update", ["shared", "global"])
def test_a_lists_tensor_maps_are_edited_where_asked_and_fenced(update):
    groups = [meta(512, 512)] * 3
    schedule = gs.Schedule(tensormap_update=update)
    ptx = compiled_cleanly(gs.explain(gs.grouped_matmul, groups, groups, schedule=schedule, gpu="h100").plans[0])
    assert set(re.findall(r"tensormap\.replace\.tile\.\w+\.(shared|global)", ptx)) == {update}
    assert ("tensormap.cp_fenceproxy" in ptx) == (update == "shared")
    assert ("fence.proxy.tensormap::generic.release.gpu" in ptx) == (update == "global")
    assert "fence.proxy.tensormap::generic.acquire.gpu" in ptx

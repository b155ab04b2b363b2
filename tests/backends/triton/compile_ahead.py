"""Compiles a covering set of kernels for the chips named, with no GPU, and prints what each holds as JSON.

It is a process of its own, because one that has imported Triton for its interpreter cannot compile.
"""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import torch
import triton
from triton.compiler.code_generator import CodeGenerator

import gemmsmith as gs
from gemmsmith.backends.triton import compiler, launcher, small
from gemmsmith.formats.table import FORMATS
from gemmsmith.ir.kernels import HeadForm, HeadNorm, QuantizeColumns, Reduce, Rotary, Rotation
from gemmsmith.planning.gpus import GPUS
from gemmsmith.runtime.warming import survey
from tests.api.test_moe import backward_call
from tests.backends.sass import disassembled, races_with_wgmmas
from tests.support import meta

ORDERS = ("relaxed", "release", "acquire", "acq_rel")


def quantized(format, *shape):
    return gs.quantize(meta(*shape), format)


@gs.fuse
def gated(x, weight):
    return torch.mul(*(x @ weight.T).chunk(2, -1))


@gs.fuse
def paired(x, y, weight):
    return (x @ weight.T) * (y @ weight.T)


@gs.fuse(schedule=gs.Schedule(backend="triton"))
def both_ways(x, weight):
    h = x @ weight.T
    return gs.quantize(h.T, "fp8_block"), gs.quantize(h, "mxfp4")


def summed(lefts, rights):
    return sum((a @ b.T for a, b in zip(lefts[1:], rights[1:], strict=True)), lefts[0] @ rights[0].T)


def side_by_side(x, weights):
    return [(x @ weight.T) * (number + 0.5) for number, weight in enumerate(weights)]


def segment_cases():
    found, fields = {}, {"plain": {}, "buffers": {"reduction": "buffers"}, "tree": {"reduction": "tree"}}
    for way, rows in (("plain", 4096), ("buffers", 16), ("tree", 256)):
        schedule, x = gs.Schedule(backend="triton", **fields[way]), meta(rows, 4096)
        sums = [x, meta(rows, 16), meta(rows, 1024)], [meta(4096, k) for k in (4096, 16, 1024)]
        weights = [quantized("int4", n, 4096) if way == "buffers" else meta(n, 4096) for n in (4096, 1024, 1024)]
        found[f"segments of K, {way}"] = gs.fuse(summed, schedule=schedule), sums, {}, None
        found[f"segments of N, {way}"] = gs.fuse(side_by_side, schedule=schedule), (x, weights), {}, None
    return found


def cases(name):
    """Each is an operation, its arguments, its keywords and fields of its schedule, if it takes one."""
    big, few, tile = meta(4096, 4096), meta(256, 4096), {"tile": (64, 64, 64), "stages": 2}
    fp4, offsets = quantized("mxfp4", 4096, 4096), {"offsets": meta(8, dtype=torch.int32)}
    found = {
        "dense": (gs.linear, (big, big, meta(4096)), {}, {}),
        "grouped": (gs.grouped_matmul, (meta(16384, 4096), meta(8, 4096, 4096).mT), offsets, {}),
        "fp32": (gs.linear, (few.float(), few.float()), {}, {}),
        "fp8": (gs.linear, (quantized("fp8_group", 64, 4096), quantized("fp8_block", 4096, 4096)), {}, {"split_k": 1}),
        "mxfp4 weights": (gs.linear, (meta(16, 4096), fp4), {"out_dtype": "mxfp8"}, {"split_k": 1}),
    }
    for first, second in (("int8", "int8"), (None, "int4"), (None, "nvfp4")):
        x = quantized(first, 16, 4096) if first else meta(16, 4096)
        found[f"{first} by {second}"] = gs.linear, (x, quantized(second, 4096, 4096)), {}, {"split_k": 1}
    found |= {
        order: (gs.linear, (few, few), {}, tile | {"reduction": "atomic", "memory_order": order}) for order in ORDERS
    }
    for reduction in ("counted", "serial", "tree"):
        found[reduction] = gs.linear, (few, few), {}, tile | {"reduction": reduction}
    if name == "h100":
        found["two panels"] = gs.linear, (big, big), {}, {"tile": (128, 144, 64), "load": "tma"}
        found["pointers"] = gs.linear, (big, big), {}, {"tile": (128, 256, 64), "load": "threads"}
        found["fp8 weights"] = gs.linear, (big, quantized("fp8_row", 4096, 4096)), {}, {"load": "tma"}
        found["tf32"] = gs.linear, (big.float(), big.float()), {}, {"precision": "tf32"}
        found["both ways"] = both_ways, (few, fp4), {}, None
    if name in ("b200", "mi355"):
        found["mxfp4"] = gs.linear, (fp4, fp4), {}, {}
        found["mxfp8"] = gs.linear, (quantized("mxfp8", 4096, 4096),) * 2, {}, {}
        found["list"] = gs.grouped_matmul, ([big] * 3, [big] * 3), {}, {}
    if name == "b200":
        found["mxfp4 paired"] = paired, (fp4, quantized("mxfp4", 4096, 4096), quantized("mxfp4", 4096, 4096)), {}, None
        found["mixed-input gated"] = gated, (quantized("fp8_row", 4096, 4096), fp4), {}, None
    if name == "mi355":
        found["mxfp4 gated"] = gated, (fp4, fp4), {}, None
    for reduction in ("buffers", "last_arrival", "counted", "tree") if name == "mi355" else ():
        found[f"mxfp4 {reduction}"] = gs.linear, (quantized("mxfp4", 32, 4096), fp4), {}, {"reduction": reduction}
    return found | segment_cases()


def finishing_nodes():
    """Only the first has positions."""
    forms = [
        HeadForm(128, HeadNorm(torch.float32), Rotation(128, False, (-1, 1), False, torch.bfloat16)),
        HeadForm(80, HeadNorm(None), Rotation(48, True, (1, -1), True, torch.float32)),
        HeadForm(512, None, Rotation(32, False, (-1, 1), True, torch.float16)),
        HeadForm(16),
    ]
    nodes = [Rotary((1, 1, 1), torch.bfloat16, form, (), 8 if form is forms[0] else None) for form in forms]
    operations = "sum", "amax", "logsumexp"
    return nodes + [Reduce(name, (8, 8, inner), torch.bfloat16) for name in operations for inner in (1, 8)]


def refuse_bare_strings():
    """Triton 3.6 fails on a string that is passed to a function and is no `tl.constexpr`. Later ones take it."""
    call = CodeGenerator.call_JitFunction

    def checked(generator, function, args, kwargs, *rest, **keywords):
        assert not any(isinstance(one, str) for one in (*args, *kwargs.values())), f"{function} got a bare string"
        return call(generator, function, args, kwargs, *rest, **keywords)

    CodeGenerator.call_JitFunction = checked


def is_serialized(ptx):
    """Whether the assembler waits for each wgmma, which halves the speed."""
    command = [triton.knobs.nvidia.ptxas.path, "-arch=sm_90a", "-o", os.devnull, "-"]
    return "serialized" in subprocess.run(command, input=ptx, capture_output=True, text=True, check=True).stderr


def early_releases(text):
    """Counts AMD's releases of a counter, and those of them whose barrier a wave may reach with stores in flight."""
    releases, early, in_flight, at_barrier = 0, 0, False, False
    for line in map(str.strip, text.splitlines()):
        if re.match(r"(global|buffer|flat)_(store|atomic_add_f32)", line):
            in_flight = True
        elif re.match(r"s_waitcnt.* vmcnt\(0\)", line):
            in_flight = False
        elif line.startswith("s_barrier"):
            at_barrier = in_flight
        elif re.match(r"(global|buffer|flat)_atomic_(add|swap) ", line):
            releases, early = releases + 1, early + at_barrier
    return releases, early


def facts(kernel, gpu):
    binary = compiler.compiled(kernel._replace(least_stages=kernel.stages), gpu)
    text = binary.asm.get("ptx") or binary.asm["amdgcn"]
    words = set(re.findall(r"^\s*(?:@!?%p\d+\s+)?([a-z][\w.:]+)", text, re.MULTILINE))
    orders = re.findall(r"atomicrmw fadd .* (\w+), align", binary.asm["llir"])
    assert binary.name == kernel.constants[-1] and binary.name.startswith("gemmsmith_") and binary.name in text
    return {
        "instructions": " ".join(sorted(words)),
        "llvm_orders": sorted(set(orders)),
        "serialized": gpu.architecture == "sm_90" and is_serialized(text),
        "races": races_with_wgmmas(disassembled(binary.asm["cubin"])) if gpu.architecture == "sm_90" else [],
        "releases": early_releases(text),
        "shared": binary.metadata.shared,
        "tensor_columns": getattr(binary.metadata, "tmem_size", None) or 0,
        "can_fail": "__assertfail" in text or "s_trap" in text,
        "specialized": "ttg.warp_specialize" in binary.asm["ttgir"],
    }


def chip_facts(name):
    found = {}
    for case, (op, args, keywords, fields) in cases(name).items():
        schedule = {} if fields is None else {"schedule": gs.Schedule(backend="triton", **fields)}
        (plan,) = gs.explain(op, *args, gpu=name, **schedule, **keywords).plans
        found[case] = [facts(kernel, plan.gpu) for kernel, _ in launcher.kernels_of(plan)]
    backward = backward_call(4096, 128, 8, 2048, 768)._replace(gpu=replace(GPUS[name], backends=("triton",)))
    plans = {plan.gemm.ragged.gathered_side: plan for plan in survey._work(backward).plans if plan.gemm.grouping == "k"}
    for side in "ab":
        kernels = launcher.kernels_of(plans[side])
        found[f"{side} gathered along K"] = [facts(kernel, backward.gpu) for kernel, _ in kernels]
    others = small.route_kernel(torch.int64, torch.bfloat16), small.combine_kernel(torch.bfloat16, 8)
    others += tuple(small.quantize_kernels(torch.bfloat16, FORMATS["mxfp4"], torch.uint8, 8))
    others += tuple(small.quantize_kernels(torch.float32, FORMATS["fp8_group"], torch.float8_e4m3fn, 4, combines=True))
    others += (small.dequantize_kernel(torch.bfloat16, FORMATS["int4"], (1, 128), torch.uint8),)
    both_ways = QuantizeColumns(
        (256, 256), torch.bfloat16, FORMATS["fp8_group"], torch.float8_e4m3fn, (0, 256), 16, True
    )
    others += (small.columns_kernel(both_ways),)
    found["finishing"] = [facts(*small.kernels_of(node), GPUS[name]) for node in finishing_nodes()]
    return found | {"small": [facts(kernel, GPUS[name]) for kernel in others]}


if __name__ == "__main__":
    refuse_bare_strings()
    print(json.dumps({name: chip_facts(name) for name in sys.argv[1:]}))

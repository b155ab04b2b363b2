"""What the kernels hold when they are compiled for each chip, which needs none of them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gemmsmith.planning.gpus import GPUS

ROOT = Path(__file__).parents[3]

AMPERE, HOPPER, BLACKWELL = r"mma\.sync\S*bf16", r"wgmma\.mma_async\S*bf16", r"tcgen05\.mma\S*kind::f16"
CDNA, SCALED_CDNA = r"v_mfma_f32_\S*bf16", r"v_mfma_scale_f32_\S*f8f6f4"
DESCRIBED = r"cp\.async\.bulk\.tensor.* tensormap\.replace"
INTEGERS = r"mma\S*\.s32\.s8\.s8|tcgen05\.mma\S*kind::i8|v_mfma_i32_\S*i8"

# For each chip: its 16-bit instruction, and what some cases must hold besides or instead.
EXPECTED = {
    "a100": (AMPERE, {"dense": r"cp\.async\.cg.* " + AMPERE}),
    "l40s": (AMPERE, {"fp8": r"mma\.sync\S*e4m3\.e4m3"}),
    "h100": (HOPPER, {"fp8": r"wgmma\S*e4m3\.e4m3", "tf32": r"wgmma\S*tf32"}),
    "b200": (
        BLACKWELL,
        {
            "fp8": r"tcgen05\.mma\S*kind::f8f6f4",
            **dict.fromkeys(("mxfp4", "mxfp4 paired"), r"tcgen05\.mma\S*kind::mxf4\S*block_scale"),
            "mxfp8": r"tcgen05\.mma\S*kind::mxf8f6f4\S*block_scale",
            **dict.fromkeys(("dense", "grouped", "list"), DESCRIBED),
        },
    ),
    "mi300": (CDNA, {"fp8": r"v_mfma_f32_\S*fp8_fp8"}),
    "mi355": (
        CDNA,
        {"fp8": r"v_mfma\S*(f8f6f4|fp8_fp8)", "mxfp4": SCALED_CDNA, "mxfp8": SCALED_CDNA}
        | {f"mxfp4 {name}": SCALED_CDNA for name in ("buffers", "last_arrival", "counted", "tree", "gated")},
    ),
}


SAMPLED = ("a100", "mi300")  # One of each maker's.


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.every_case] * (name not in SAMPLED)) for name in EXPECTED]
)
def test_each_chip_gets_its_own_instructions_and_the_kernels_fit(name):
    pytest.importorskip("triton")
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "GEMMSMITH_DEBUG": "0",
        "PYTHONPATH": f"{ROOT / 'src'}{os.pathsep}{ROOT}",
    }
    printed = subprocess.check_output(
        [sys.executable, Path(__file__).with_name("compile_ahead.py"), name], env=environment
    )
    found, (usual, special) = json.loads(printed)[name], EXPECTED[name]
    special = special | {"int8 by int8": INTEGERS}
    assert special.keys() <= found.keys()
    for case, kernels in found.items():
        assert all(kernel["shared"] <= GPUS[name].shared_bytes for kernel in kernels), case
        assert all(kernel["tensor_columns"] <= 512 for kernel in kernels), case
        assert not any(kernel["races"] for kernel in kernels), case
        if case not in ("fp32", "small", "finishing"):
            assert re.search(special.get(case, usual), kernels[0]["instructions"]), case
    quick = {"dense", "grouped", "two panels", "pointers", "segments of K, plain", "segments of N, plain"}
    quick |= {"a gathered along K", "b gathered along K"}
    assert not any(found[case][0]["serialized"] for case in quick & set(found))
    assert [kernel["can_fail"] for kernel in found["finishing"][:2]] == [True, False]
    assert not re.search("tf32|xf32", found["fp32"][0]["instructions"])
    assert all(found[case][0]["specialized"] == (name == "b200") for case in ("dense", "grouped"))
    for case in ("relaxed", "counted", "serial", "tree") if name.startswith("mi") else ():
        releases, early = found[case][0]["releases"]
        assert releases and not early, case
    for order in ("relaxed", "release", "acquire", "acq_rel"):
        (kernel,) = found[order]
        if name.startswith("mi"):
            # For acq_rel, a thread's first add may release and its last acquire.
            spread = [["acquire", "monotonic", "release"]] * (order == "acq_rel")
            assert kernel["llvm_orders"] in ([order.replace("relaxed", "monotonic")], *spread)
            assert "global_atomic_add_f32" in kernel["instructions"]
        else:
            assert set(re.findall(r"atom\.global\.gpu\.(\w+)\.add(?:\.v\d)?\.f32", kernel["instructions"])) == {order}

"""What was written against version 0.1.0, or stored by it, still works. Its files are never changed."""

import enum
import importlib
import inspect
import json
import os
import subprocess
import sys
from functools import reduce
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import gemmsmith as gs

HERE = Path(__file__).parent / "0.1.0"
MODULES = [(kind, format) for kind in ("linear", "mlp", "experts") for format in (None, "fp8_block", "mxfp4")]


def test_every_signature_takes_what_it_took():
    for name, old in json.loads((HERE / "signatures.json").read_text()).items():
        module, path = name.split(":")
        found = reduce(getattr, path.split("."), importlib.import_module(module))
        if not old or isinstance(found, enum.EnumType):  # An enum's signature is Python's own, and varies with it.
            continue
        new = inspect.signature(found)
        named = {parameter: None for parameter, kind, _ in old if kind == "KEYWORD_ONLY"}
        by_place = [parameter for parameter, kind, _ in old if kind.startswith("POSITIONAL")]
        new.bind(*by_place, **named)
        for parameter, kind, default in old:
            if parameter in new.parameters and default is not None:
                assert repr(new.parameters[parameter].default) == default, (name, parameter)
            if kind == "POSITIONAL_OR_KEYWORD" and parameter in new.parameters:
                assert list(new.parameters).index(parameter) == by_place.index(parameter), (name, parameter)


@pytest.mark.parametrize("script", sorted(HERE.glob("examples/*.txt")), ids=lambda script: script.stem)
def test_the_examples_of_its_manual_run(script, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    exec(compile(script.read_text(), str(script), "exec"), {"__name__": "example"})


def test_its_commands_run(tmp_path):
    from gemmsmith.cli import main

    (shapes := tmp_path / "shapes.csv").write_text("m;n;k;layout\n8;16;32;NT\n")
    assert not main(
        ["explain", "512x6144x4096", "--gpu", "h100", "--schedule", "tile=(128, 192, 64), pipeline='pingpong'"]
    )
    assert not main(
        ["bench", "8x8x8:NT", "--shapes", str(shapes), "--batch-invariant", "--json", str(tmp_path / "out.json")]
    )


def test_its_quantised_tensors_open():
    stored = torch.load(HERE / "tensors.pt", weights_only=True)
    for name, tensor in stored["tensors"].items():
        assert torch.equal(tensor.dequantize(), stored["values"][name]), name


@pytest.mark.parametrize(("kind", "format"), MODULES)
def test_its_modules_open_pickled_and_as_state(kind, format):
    key, stored = f"{kind}-{format}", torch.load(HERE / "results.pt")
    make, sizes = {
        "linear": (gs.nn.Linear, (64, 32)),
        "mlp": (gs.nn.GatedMLP, (64, 32)),
        "experts": (gs.nn.Experts, (2, 64, 32)),
    }[kind]
    fresh = make(*sizes, dtype=torch.bfloat16, format=format)
    state = {
        name.removeprefix(f"{key}."): tensor
        for name, tensor in load_file(HERE / "states.safetensors").items()
        if name.startswith(f"{key}.")
    }
    fresh.load_state_dict(state)
    assert set(fresh.state_dict()) == set(state)
    for module in (fresh, torch.load(HERE / "modules.pt", weights_only=False)[key]):
        torch.testing.assert_close(
            module(*stored["inputs"][: 3 if kind == "experts" else 1]), stored["results"][key], atol=2e-3, rtol=2e-2
        )


def test_its_exported_program_runs():
    stored = torch.load(HERE / "results.pt")
    torch.testing.assert_close(
        torch.export.load(HERE / "linear.pt2").module()(stored["inputs"][0]), stored["results"]["linear-None"]
    )


@pytest.mark.parametrize("name", ["into", "lists", "quantize", "training"])
def test_the_other_operators_that_its_exports_name_run(name):
    inputs, expected = torch.load(HERE / "exports.pt")[name]
    torch.testing.assert_close(torch.export.load(HERE / f"{name}.pt2").module()(*inputs), expected)


def test_its_tuning_file_is_used():
    code = """
import torch, gemmsmith as gs
x, w, b = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((96, 1024), (1280, 1024), (1280,)))
assert gs.explain(gs.linear, x, w, gpu="h100").plans[0].schedule.tile == (128, 40, 64)
assert gs.explain(gs.linear, x, w, b, activation="gelu", gpu="h100").plans[0].schedule.tile == (128, 56, 64)
"""
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", code],
        env=os.environ | {"GEMMSMITH_TUNING_FILE": str(HERE / "tuning.json"), "PYTHONPATH": os.pathsep.join(sys.path)},
        check=True,
    )

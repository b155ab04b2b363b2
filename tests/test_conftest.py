"""The fixtures' own rules, shown on tests that break them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import simulator

TESTS = """
import pytest
import gemmsmith as gs
from gemmsmith.runtime import cache

def product(backend, /, **fields):
    gs.matmul(*backend.operands(8, 8, 8), schedule=gs.Schedule(**fields))

def test_launch(kernels):
    product(kernels)

def test_reference(kernels):
    product(kernels, backend="reference")

def test_stale_binding(reference, request):
    product(reference)
    stale = cache.entries
    simulated = request.getfixturevalue("simulated")
    cache.entries.update(stale)
    product(simulated)

@pytest.mark.no_launch
def test_marked(simulated):
    pass

def test_listed_refusal(interpreted):
    product(interpreted, pipeline="pingpong")

def test_other_refusal(interpreted):
    product(interpreted, tile=(24, 64, 64))
"""


@pytest.mark.skipif(not simulator.COMPILER, reason="the simulator needs g++")
def test_a_back_end_must_run_and_only_listed_refusals_skip(tmp_path, monkeypatch):
    pytest.importorskip("triton", "3.7")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "test_rules.py").write_text(TESTS)
    options = ["-v", "-c", "pyproject.toml", "-p", "tests.conftest", "-p", "no:cacheprovider", "-m", "not gpu"]
    command = [sys.executable, "-m", "pytest", *options, tmp_path / "test_rules.py"]
    printed = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True).stdout
    assert dict(re.findall(r"::test_(\S+) (PASSED|FAILED|SKIPPED|ERROR)", printed)) == {
        "launch[simulated]": "PASSED",
        "launch[interpreted]": "PASSED",
        "reference[simulated]": "FAILED",
        "reference[interpreted]": "FAILED",
        "stale_binding": "FAILED",
        "marked": "PASSED",
        "listed_refusal": "SKIPPED",
        "other_refusal": "FAILED",
    }
    assert all(f"launched nothing with {name} on cpu" in printed for name in ("hopper", "triton"))

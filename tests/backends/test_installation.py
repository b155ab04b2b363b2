"""What a back end needs of the machine is named where it is absent, and another back end runs."""

import re
import sys
import sysconfig
import tomllib
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.backends.hopper import compiler
from gemmsmith.cli import doctor
from gemmsmith.ir.kernels import Combine
from gemmsmith.planning.plan import Mode
from tests.support import meta

ROOT = Path(__file__).parents[2]


@pytest.fixture
def h100(monkeypatch):
    """Describes an H100 on this machine's software, whatever device is asked about."""
    pytest.importorskip("triton")
    properties = SimpleNamespace(
        name="NVIDIA H100 80GB HBM3", major=9, minor=0, multi_processor_count=132, L2_cache_size=50 << 20,
        memory_clock_rate=2619000, memory_bus_width=5120,
    )  # fmt: skip
    describe = backends._gpu_in.__wrapped__
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(backends, "gpu_of", lambda device: describe(device, None))
    backends._warn_once.cache_clear()


@pytest.fixture
def no_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(compiler, "version", compiler.version.__wrapped__)


@pytest.fixture(params=["a C compiler", "Python's headers"])
def lack(request, monkeypatch, tmp_path):
    for name in ("CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    if request.param == "a C compiler":
        monkeypatch.setenv("PATH", str(tmp_path))
    else:
        monkeypatch.setenv("CC", sys.executable)
        monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    return request.param


def backend_for(dtype=torch.bfloat16, **fields):
    a = meta(256, 256, dtype=dtype)
    return gs.explain(gs.matmul, a, a, schedule=gs.Schedule(**fields)).plans[0].schedule.backend


def test_without_the_bindings_triton_runs_after_one_warning(h100, no_bindings, monkeypatch):
    triton = backends.backend_named("triton")
    monkeypatch.setattr(triton, "missing", lambda: None)
    monkeypatch.setattr(triton, "bind_kernel", lambda *_: "Triton's")
    with pytest.warns(UserWarning, match='pip install "cuda-bindings==') as caught:
        assert backend_for() == backend_for(torch.float16) == "triton"
        assert backends.bind_kernel(Combine(4, 2, 8, torch.float32), torch.device("cpu"), None, Mode()) == "Triton's"
    assert len(caught) == 1
    with pytest.raises(gs.ScheduleError, match='pip install "cuda-bindings=='):
        backend_for(backend="hopper")


def test_without_tritons_tools_only_its_products_warn_and_take_the_reference(h100, lack, monkeypatch):
    hopper = backends.backend_named("hopper")
    monkeypatch.setattr(hopper, "missing", lambda: None)
    monkeypatch.setattr(hopper, "described", lambda gpu, device: gpu)
    with warnings.catch_warnings(action="error"):
        assert backend_for() == "hopper"
    with pytest.warns(UserWarning, match=f"Triton needs {lack}; install") as caught:
        for _ in range(2):  # Only Triton has a kernel for fp32 beside a quantised operand.
            (plan,) = gs.explain(gs.linear, meta(8, 128, dtype=torch.float32), gs.quantize(meta(8, 128), "fp8")).plans
            assert plan.schedule.backend == "reference"
    assert len(caught) == 1
    with pytest.raises(gs.ScheduleError, match=f"Triton needs {lack}"):
        backend_for(backend="triton")


def test_doctor_names_all_that_is_absent(lack, no_bindings, monkeypatch, capsys):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(doctor, "_self_test", lambda *_: "")
    doctor.run()
    printed = capsys.readouterr().out
    assert f"Triton needs {lack}" in printed and 'pip install "cuda-bindings==' in printed


def test_the_cache_key_names_the_nvrtc_that_compiles(monkeypatch):
    monkeypatch.setattr(compiler, "_bindings", lambda: SimpleNamespace(nvrtcVersion=lambda: (0, 99, 7)))
    assert compiler.version.__wrapped__() == (99, 7)


def test_no_advice_installs_gemmsmith_from_an_index():
    texts = [path.read_text() for pattern in ("*.md", "docs/*.md", "src/**/*.py") for path in ROOT.glob(pattern)]
    advice = {line for text in texts for line in re.findall(r"pip install [\"']?([^\s\"'`]+)", text)}
    (needed,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["transformers"]
    assert {line for line in advice if line.startswith(("gemmsmith", "transformers"))} == {needed}

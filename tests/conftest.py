import functools
import math
import os
import random
import uuid
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.backends.triton.planning import candidates
from gemmsmith.planning.gpus import GPUS, HOST
from gemmsmith.runtime import cache
from tests import interpreter, simulator
from tests.support import Backend

SHARES = {"simulated": 0.33, "interpreted": 0.5}
HAS_GPU = torch.cuda.is_available()

os.environ.setdefault("GEMMSMITH_DEBUG", "1")  # A wait that would hang traps instead.
os.environ["TRITON_INTERPRET"] = "0" if HAS_GPU else "1"  # A process can only do one or the other.
torch.set_num_threads(1)  # Tests run side by side, and idle threads spin.


def pytest_addoption(parser):
    parser.addoption(
        "--triton",
        choices=["descriptors", "pointers"],
        help="on a Hopper GPU, use the Triton back end: with descriptors wherever they can be, or as on Ampere",
    )
    parser.addoption("--examples", type=int, help="how many functions each property test draws")
    parser.addoption("--every-case", action="store_true", help="emulate and compile every case, not a sample")


def pytest_configure(config):
    if not (loads := config.getoption("--triton")):
        return
    if not HAS_GPU:
        raise pytest.UsageError("--triton needs a Hopper GPU")
    own = backends.gpu_of(torch.device("cuda", 0))
    forced = replace(own, backends=("triton",), features=GPUS["a100"].features if loads == "pointers" else own.features)
    backends.gpu_of = functools.cache(lambda device: forced if device.type == "cuda" else HOST)
    candidates.descriptor_choices = lambda *_: [True]


def _gpu_backend():
    return backends.gpu_of(torch.device("cuda", 0)).backends[0]


def _left_out(items):
    """The simulator and the interpreter are slow, so each test gives them a fixed sample of its cases."""
    cases = defaultdict(list)
    for item in items:
        values = getattr(item, "callspec", None) and map(str, item.callspec.params.values())
        for emulator in SHARES.keys() & set(values or ()) if "triton" not in item.path.parts else ():
            cases[item.path.name, item.originalname, emulator].append(item)
    for key, own in cases.items():
        kept = max(2, math.ceil(SHARES[key[2]] * len(own)))
        yield from random.Random(str(key)).sample(own, max(0, len(own) - kept))


def pytest_collection_modifyitems(config, items):
    for item in () if config.getoption("--every-case") else _left_out(items):
        item.add_marker(pytest.mark.skip(reason="runs with --every-case"))
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Tests name their schedules for Hopper. tests/backends/triton checks which fields Triton refuses."""
    try:
        return (yield)
    except gs.ScheduleError as error:
        if "Triton back end" in str(error) and "triton" not in item.path.parts:
            pytest.skip(str(error))
        raise


def _forget_calls(monkeypatch):
    """Neither this test nor a later one may find an executable that was bound for another back end."""
    monkeypatch.setattr(cache, "entries", {})
    monkeypatch.setattr(cache, "_weights", {})


@pytest.fixture(autouse=True)
def _untuned(tmp_path_factory, monkeypatch):
    """A test sees no winners of this machine's, or of another test's."""
    monkeypatch.setenv("GEMMSMITH_TUNING_FILE", str(tmp_path_factory.getbasetemp() / "tuning" / uuid.uuid4().hex))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def simulated(monkeypatch):
    """Sends products of CPU tensors to the Hopper back end, on the simulator."""
    if not simulator.COMPILER:
        pytest.skip("the simulator needs g++")
    driver = pytest.importorskip("gemmsmith.backends.hopper.driver")
    device = simulator.SimulatedDevice()
    monkeypatch.setattr(backends, "gpu_of", lambda _: simulator.GPU)
    monkeypatch.setattr(driver, "open_device", lambda _: device)
    _forget_calls(monkeypatch)
    yield Backend("simulated", "cpu")
    assert device.pool is None or not device.pool.any(), "a kernel left a counter raised"


@pytest.fixture
def interpreted(request, monkeypatch):
    """Sends products of CPU tensors to the Triton back end, in its interpreter, as for a chip that a test may name."""
    device = interpreter.open_interpreter()
    chip = interpreter.like(getattr(request, "param", "a100"))
    monkeypatch.setattr(backends, "gpu_of", lambda _: chip)
    _forget_calls(monkeypatch)
    yield Backend("interpreted", "cpu")
    assert not any(pool.any() for pool in device._kept), "a kernel left a counter raised"


@pytest.fixture
def gpu():
    return Backend(_gpu_backend(), "cuda")


@pytest.fixture
def hopper(gpu):
    if gpu.name != "hopper":
        pytest.skip("needs the Hopper back end")
    return gpu


@pytest.fixture
def reference():
    return Backend("reference", "cpu")


ON_GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture(params=["reference", "simulated", "interpreted", ON_GPU])
def backend(request):
    """Every back end."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["simulated", "interpreted", ON_GPU])
def kernels(request):
    """The back ends that follow a schedule."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def thorough(kernels, pytestconfig):
    """As `kernels`, for a test that is too slow to emulate in every run."""
    if kernels.is_emulated and not pytestconfig.getoption("--every-case"):
        pytest.skip("runs with --every-case")
    return kernels


@pytest.fixture(params=["reference", ON_GPU])
def native(request):
    """The back ends that users have, for tests of what lies above the kernels."""
    return request.getfixturevalue(request.param)

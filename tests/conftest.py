import os

import pytest
import torch

from gemmsmith import backends
from gemmsmith.ops import calls, fuse, lists, quantize, routing
from tests import simulator
from tests.support import Backend

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)

os.environ.setdefault("GEMMSMITH_DEBUG", "1")  # A wait that would hang traps instead.
torch.set_num_threads(1)  # Tests run side by side, and idle threads spin.


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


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
    monkeypatch.setattr(calls, "_calls", {})
    monkeypatch.setattr(fuse, "_adapted", {})
    monkeypatch.setattr(lists, "_calls", {})
    monkeypatch.setattr(quantize, "_calls", {})
    monkeypatch.setattr(routing, "_calls", {})
    yield Backend("simulated", "cpu")
    assert device.pool is None or not device.pool.any(), "a kernel left a counter raised"


@pytest.fixture
def hopper():
    return Backend("hopper", "cuda")


@pytest.fixture
def reference():
    return Backend("reference", "cpu")


ON_GPU = pytest.param("hopper", marks=pytest.mark.gpu)


@pytest.fixture(params=["reference", "simulated", ON_GPU])
def backend(request):
    """Every back end."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["simulated", ON_GPU])
def kernels(request):
    """The back ends that follow a schedule."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["reference", ON_GPU])
def native(request):
    """The back ends that users have, for tests of what lies above the kernels."""
    return request.getfixturevalue(request.param)

import functools
import itertools
import math
import os
import random
import re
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
from tests import idle, interpreter, simulator
from tests.support import Backend

EMULATORS, QUICK_SHARE = {"simulated", "interpreted"}, 0.125
HAS_GPU = torch.cuda.is_available()
MUST_LAUNCH = pytest.StashKey[set]()  # Pairs of a back end and a kind of device. A launch on any one will do.

# Tests name their schedules for Hopper. These refusals by Triton skip a test, and any other fails it.
HOPPER_ONLY_FIELDS = (
    r"(warp_tile|prefetch_gap|on_chip_splits|tensormap_update)=",
    r"cluster=(?!\(1, 1\))",
    r"pipeline='(pingpong|cooperative|simt)'",
    r"reduction='(cluster|local)'",
    r"store='(tma|direct)'",
    r"load='tma'",
    r"distribution='stream_k' for groups",
)
REFUSALS_BY_TEST = {
    "test_a_schedule_that_holds_no_whole_block_gets_a_second_pass": r"tile=\(16, 192, 64\) must",
    "test_every_layout_of_both_ragged_forms": r"load='tma' needs",
    "test_every_pipeline_store_and_reduction_runs_it": r"tile=\(24, 64, 64\) must",
    "test_fp8_tiles_that_cut_across_blocks": r"tile=\(128, (192, 128|40, 256)\) must",
    "test_nothing_needs_to_be_aligned": r"load='tma' needs",
    "test_one_block_may_have_a_scale_unlike_its_neighbours": r"tile=\(16, 128, 256\) must",
    "test_scales_are_loaded_in_fours_only_where_aligned": r"tile=\(64, 64, 256\) must",
    "test_under_every_reduction_beside_other_tensors": r"tile=\(24, 128, 64\) must",
}

_launched = set()

os.environ.setdefault("GEMMSMITH_DEBUG", "1")  # A wait that would hang traps instead.
os.environ["GEMMSMITH_BACKGROUND_COMPILE"] = "0"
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
    parser.addoption("--share", type=float, default=1.0, help="with --every-case, keep this share of the slowest kinds")


def _record_launches(name, method):
    """This lasts for the whole run, because on a GPU a test may launch what an earlier one has bound."""
    backend = backends.backend_named(name)

    def bind(work, device, *arguments, **keywords):
        run, place = getattr(type(backend), method)(backend, work, device, *arguments, **keywords), (name, device.type)

        def record_and_run(*arguments):
            _launched.add(place)
            return run(*arguments)

        return record_and_run

    setattr(backend, method, bind)


def pytest_configure(config):
    for name, method in itertools.product(("hopper", "triton"), ("bind", "bind_kernel")):
        _record_launches(name, method)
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


def _left_out(items, config):
    """The simulator and the interpreter are slow, so each test gives them a fixed sample of its cases."""
    is_quick = not config.getoption("--every-case")
    yield from (item for item in items if is_quick and item.get_closest_marker("every_case"))
    cases, share = defaultdict(list), QUICK_SHARE if is_quick else config.getoption("--share")
    for item in items:
        values = getattr(item, "callspec", None) and map(str, item.callspec.params.values())
        for emulator in EMULATORS & set(values or ()) if "triton" not in item.path.parts else ():
            cases[item.path.name, item.originalname, emulator].append(item)
    for key, own in cases.items():
        kept = math.ceil(share * len(own))
        yield from random.Random(str(key)).sample(own, len(own) - kept)


def pytest_collection_modifyitems(config, items):
    for item in _left_out(items, config):
        item.add_marker(pytest.mark.skip(reason="runs with --every-case"))
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def _is_expected(refusal, item):
    expected = [f"the Triton back end cannot honour {field}" for field in HOPPER_ONLY_FIELDS]
    if own := REFUSALS_BY_TEST.get(item.originalname):
        expected.append(f"{own}.* Triton back end")
    return "triton" not in item.path.parts and bool(re.search("|".join(expected), refusal))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fails a test whose back end never ran, and skips one whose schedule Triton is known to refuse."""
    _launched.clear()
    try:
        result = yield
    except gs.ScheduleError as error:
        if _is_expected(str(error), item):
            pytest.skip(str(error))
        raise
    places = item.stash.get(MUST_LAUNCH, None)
    if places and not places & _launched and not item.get_closest_marker("no_launch"):
        names = " or ".join(f"{name} on {device}" for name, device in sorted(places))
        pytest.fail(f"the test launched nothing with {names}; if it should not, mark it no_launch", pytrace=False)
    return result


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
def sample(pytestconfig):
    """Thins a list that is slow to go through: to one in `every`, and --every-case adds one in `at_most`."""
    is_quick, share = not pytestconfig.getoption("--every-case"), pytestconfig.getoption("--share")

    def thinned(items, every, at_most=1):
        more = every if is_quick else round(at_most / share)
        return [item for place, item in enumerate(items) if place % every == 0 or place % more == 0]

    return thinned


@pytest.fixture
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def simulated(request, monkeypatch):
    """Sends products of CPU tensors to the Hopper back end, on the simulator."""
    if not simulator.COMPILER:
        pytest.skip("the simulator needs g++")
    driver = pytest.importorskip("gemmsmith.backends.hopper.driver")
    device = simulator.SimulatedDevice()
    monkeypatch.setattr(backends, "gpu_of", lambda _: simulator.GPU)
    monkeypatch.setattr(driver, "open_device", lambda _: device)
    _forget_calls(monkeypatch)
    request.node.stash[MUST_LAUNCH] = {("hopper", "cpu")}
    yield Backend("simulated", "cpu")
    assert device.pool is None or not device.pool.any(), "a kernel left a counter raised"


@pytest.fixture
def interpreted(request, monkeypatch):
    """Sends products of CPU tensors to the Triton back end, in its interpreter, as for a chip that a test may name."""
    device = interpreter.open_interpreter()
    chip = interpreter.like(getattr(request, "param", "a100"))
    monkeypatch.setattr(backends, "gpu_of", lambda _: chip)
    _forget_calls(monkeypatch)
    request.node.stash[MUST_LAUNCH] = {("triton", "cpu")}
    yield Backend("interpreted", "cpu")
    assert not any(pool.any() for pool in device._kept), "a kernel left a counter raised"


@pytest.fixture
def idle_gpu(request, monkeypatch):
    """Binds products of CPU and meta tensors as for a chip that a test may name, and compiles and launches nothing."""
    _forget_calls(monkeypatch)
    return idle.install(GPUS[getattr(request, "param", "h100")], monkeypatch)


@pytest.fixture
def gpu(request):
    request.node.stash[MUST_LAUNCH] = {("hopper", "cuda"), ("triton", "cuda")}  # Hopper leaves some to Triton.
    return Backend(_gpu_backend(), "cuda")


@pytest.fixture(params=["reference", pytest.param("gpu", marks=pytest.mark.gpu)])
def quick_backend(request):
    """For tests that would take too long on the simulator and the interpreter."""
    return request.getfixturevalue(request.param)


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

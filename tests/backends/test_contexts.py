"""A launch goes to the context that PyTorch would use, with a plan for its SMs."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.api.explain import calls_of
from gemmsmith.backends import contexts
from gemmsmith.planning.gpus import GPUS, in_green_context
from gemmsmith.planning.plan import Mode
from gemmsmith.runtime import executable
from gemmsmith.runtime.settings import settings
from tests.support import meta

CUDA = torch.device("cuda", 0)
PRIMARY, GREEN, OTHER_GREEN, FOREIGN, OTHER_GPU = (2**40 + number for number in range(5))
POOLED, EXTERNAL = 2**41, 2**41 + 1


class FakeDriver:
    """One thread's view of the driver. A green context's handle is its context's, plus 100."""

    def __init__(self):
        self.stack, self.stream, self.queries = [PRIMARY], 0, 0
        self.owners, self.sms = {POOLED: PRIMARY, EXTERNAL: GREEN}, {GREEN: 16, OTHER_GREEN: 32}

    def cuDevicePrimaryCtxRetain(self, answer, device):
        answer[0] = PRIMARY

    def cuCtxGetCurrent(self, answer):
        answer[0] = self.stack[-1] if self.stack else 0

    def cuCtxGetDevice(self, answer):
        answer[0] = self.stack[-1] == OTHER_GPU

    def cuCtxSetCurrent(self, context):
        self.stack[-1:] = [context.value]

    def cuCtxPushCurrent_v2(self, context):
        self.stack.append(context.value)

    def cuCtxPopCurrent_v2(self, answer):
        answer[0] = self.stack.pop()

    def cuStreamGetCtx_v2(self, stream, context, green):
        self.queries += 1
        owner = self.owners[stream.value] if stream.value else self.stack[-1]
        context[0], green[0] = (PRIMARY, owner + 100) if owner in self.sms else (owner, 0)

    def cuGreenCtxGetDevResource(self, green, resource, kind):
        resource[96 // 4] = self.sms[green.value - 100]


@pytest.fixture
def driver(monkeypatch):
    """Its `launch` returns the SMs that the binding which ran was planned for, and the context that it ran in."""
    fake, ran = FakeDriver(), []
    monkeypatch.setattr(contexts, "current_raw_stream", lambda index: fake.stream)
    monkeypatch.setattr(contexts, "current_gpu", lambda: 0)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda _: SimpleNamespace(stream_id=3 if fake.stream == POOLED else fake.stream)
    )
    fake.contexts, fake.plans = contexts.CudaContexts(CUDA, fake), []

    def gpu_of(device):
        return in_green_context(GPUS["h100"], green.sm_count) if (green := fake.contexts.green()) else GPUS["h100"]

    def bound(plan, device):
        fake.plans.append(plan)
        return lambda tensors, scalars: ran.append((plan.gpu.sm_count, fake.stack[-1]))

    def bind():
        ((program, tensors),) = calls_of(gs.linear, (meta(4096, 4096), meta(4096, 4096)), {})
        run = executable.executable(program, tensors, (), settings.read())
        return lambda: run(tensors, ()) and ran.pop()

    monkeypatch.setattr(executable, "following", lambda _, *rest: fake.contexts.following(*rest))
    monkeypatch.setattr(backends, "gpu_of", gpu_of)
    monkeypatch.setattr(backends, "bind", bound)
    fake.bind = bind
    return fake


PLACES = [  # The stack of contexts and the stream; then the SMs to plan for, and the context to launch in.
    ([PRIMARY], 0, (132, PRIMARY)),
    ([PRIMARY], POOLED, (132, PRIMARY)),
    ([PRIMARY, GREEN], 0, (16, GREEN)),
    ([PRIMARY, OTHER_GREEN], 0, (32, OTHER_GREEN)),
    ([PRIMARY], EXTERNAL, (16, PRIMARY)),
    ([PRIMARY, OTHER_GREEN], EXTERNAL, (16, PRIMARY)),
    ([PRIMARY, GREEN], POOLED, (132, PRIMARY)),
    ([], 0, (132, PRIMARY)),
    ([], EXTERNAL, (16, PRIMARY)),  # Autograd's thread.
    ([OTHER_GPU], 0, (132, PRIMARY)),
]


@pytest.mark.parametrize(("first_stack", "first_stream"), [place[:2] for place in PLACES])
def test_a_binding_follows_its_caller_wherever_it_was_made(driver, first_stack, first_stream):
    driver.stack, driver.stream = list(first_stack), first_stream
    launch = driver.bind()
    for stack, driver.stream, expected in PLACES * 2:
        driver.stack = list(stack)
        assert launch() == expected
        assert driver.stack == (stack or [PRIMARY])
    assert sorted(plan.gpu.sm_count for plan in driver.plans) == [16, 32, 132]
    assert all(plan.launches[0].blocks <= 2 * plan.gpu.sm_count for plan in driver.plans)


def test_a_repeated_launch_on_a_stream_of_pytorchs_asks_nothing_about_it(driver):
    driver.stream = POOLED
    launch = driver.bind()
    assert [launch(), launch(), driver.queries] == [(132, PRIMARY), (132, PRIMARY), 1]


def test_a_handle_that_is_given_out_again_gets_a_new_plan(driver):
    driver.stream, driver.owners[EXTERNAL] = EXTERNAL, PRIMARY
    launch = driver.bind()
    assert launch()[0] == 132
    driver.owners[EXTERNAL] = GREEN
    assert launch()[0] == 16
    driver.sms[GREEN] = 64
    assert launch()[0] == 64


def test_each_context_has_a_stream_zero_of_its_own(driver):
    found = []
    for driver.stack[-1] in (PRIMARY, GREEN, OTHER_GREEN, PRIMARY):
        driver.contexts.green()
        found.append(driver.contexts.of_stream_zero())
    assert found == [0, GREEN, OTHER_GREEN, 0]


@pytest.mark.parametrize("module", ["hopper.driver", "triton.device"])
def test_two_contexts_never_share_the_counters_of_stream_zero(driver, module, monkeypatch):
    module = pytest.importorskip(f"gemmsmith.backends.{module}")
    monkeypatch.setattr(module, "contexts_of", lambda _: driver.contexts)
    monkeypatch.setattr(module, "current_raw_stream", lambda index: 0)
    if hasattr(module, "driver"):
        for name in ("cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuStreamIsCapturing"):
            monkeypatch.setattr(module.driver, name, lambda _: (0, 0))
        monkeypatch.setattr(module.Device, "_permanent_copy", lambda *_: 4096)
    else:
        monkeypatch.setattr(module.Device, "is_capturing", lambda _: False)
        monkeypatch.setattr(module.Device, "_permanent_zeros", lambda *_: 4096)
    device, slices = module.Device(CUDA), []
    for driver.stack[-1] in (PRIMARY, GREEN, OTHER_GREEN) * 2:
        driver.contexts.green()
        slices.append(device.counters.take(0, 1))
    assert slices[:3] == slices[3:] and len(set(slices)) == 3


def test_a_context_that_shares_nothing_with_the_primary_one_is_refused(driver):
    launch = driver.bind()
    driver.stack.append(FOREIGN)
    with pytest.raises(RuntimeError, match="PyTorch did not make"):
        launch()


def test_gradients_are_refused_where_their_thread_could_not_follow(driver):
    launch, x = driver.bind(), torch.ones(1, requires_grad=True)

    class Launching(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * launch()[0]

    driver.stack.append(GREEN)
    with pytest.raises(RuntimeError, match=r"inside GreenContext.set_context\(\)"):
        Launching.apply(x)
    with torch.autograd.set_multithreading_enabled(False):
        assert Launching.apply(x) == 16
    driver.stream = EXTERNAL
    assert Launching.apply(x) == 16


def test_tuning_is_refused_in_a_green_context(driver):
    driver.stream = EXTERNAL
    driver.bind()
    with pytest.raises(ValueError, match="outside the green context"):
        backends.candidate_plans(driver.plans[0], gs.Schedule(), Mode(), 3)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["set_context", "stream"])
@pytest.mark.parametrize("name", ["hopper", "triton"])
def test_results_are_exact_before_inside_and_after_a_green_context(name, way):
    if torch.version.hip or name not in backends.gpu_of(CUDA).backends:
        pytest.skip(f"needs green contexts and the {name} back end")
    command = [sys.executable, Path(__file__).with_name("in_green_context.py"), name, way]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GEMMSMITH_DEBUG": "1"}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    print(finished.stdout, finished.stderr[-3000:])
    assert finished.returncode == 0

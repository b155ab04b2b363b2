"""Runs each feature before, inside and after a green context, and prints what fails. It takes a back end and a way in.

It is a process of its own, so that a fault or a context left current spoils no other test.
"""

import gc
import os
import sys
import traceback
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.cuda.green_contexts import GreenContext

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.cli.selftest import Checks, verify

BACKEND, WAY = sys.argv[1:]
SEEN_OUTSIDE_FIRST = ["dense", "large tiles", "reduction last_arrival", "reduction linear", "gradients", "moe"]
SEEN_INSIDE_FIRST = ["reduction counted", "reduction tree", "grouped", "mxfp4", "fp8"]
SEEN_INSIDE_FIRST += ["reduction cluster"] * (BACKEND == "hopper")
SCHEDULE = gs.Schedule(backend=BACKEND)

failures, planned_for, bound = [], set(), backends.bind


def recording(plan, device):
    run = bound(plan, device)
    if device.type != "cuda":
        return run
    return lambda *arguments: (planned_for.add(plan.gpu.sm_count), run(*arguments))[1]


@contextmanager
def inside(context):
    torch.cuda.synchronize()
    if WAY == "stream":
        with torch.cuda.stream(stream := context.Stream()):
            yield
        stream.synchronize()
        return
    context.set_context()
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        context.pop_context()
    torch.cuda.synchronize()


def operands():
    return [torch.randint(-2, 3, shape).bfloat16().cuda() for shape in ((64, 4096), (4096, 256), (64, 4096))]


def after_a_slow_kernel():
    """A launch in another context would not wait for the copy."""
    a, b, later = operands()
    for schedule in (SCHEDULE, gs.Schedule(backend=BACKEND, split_k=4, reduction="last_arrival")):
        for _ in range(2):  # The second time, nothing has to be compiled.
            a.zero_()
            torch.cuda._sleep(100_000_000)
            a.copy_(later)
            yield gs.matmul(a, b, out_dtype=torch.float32, schedule=schedule), later.cpu().double() @ b.cpu().double()


def captured():
    a, b, later = operands()
    schedule = gs.Schedule(backend=BACKEND, split_k=4, reduction="last_arrival")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        result = gs.matmul(a, b, out_dtype=torch.float32, schedule=schedule)
    a.copy_(later)
    graph.replay()
    yield result, later.cpu().double() @ b.cpu().double()


def refusals():
    a, b, _ = operands()
    with pytest.raises(ValueError, match="outside the green context"):
        gs.tune(gs.matmul, a, b, schedule=SCHEDULE)
    if WAY == "set_context":
        with torch.autograd.set_multithreading_enabled(True), pytest.raises(RuntimeError, match="gradients cannot"):
            gs.matmul(a.requires_grad_(), b, schedule=SCHEDULE)


def attempt(label, function):
    try:
        function()
    except BaseException:
        failures.append(label)
        print(f"FAILED {label}\n{traceback.format_exc(-4)}", flush=True)


def check(stage, names, least_sms, most_sms):
    features = Checks("cuda", BACKEND).features() | {"order": after_a_slow_kernel, "captured": captured}
    planned_for.clear()
    for name in (*names, "order"):
        attempt(f"{stage}: {name}", partial(verify, features[name]))
    big = torch.empty(4096, 4096, dtype=torch.bfloat16, device="cuda")
    (plan,) = gs.explain(gs.matmul, big, big, schedule=SCHEDULE).plans
    print(stage, plan.gpu.name, plan.gpu.resident_clusters, plan.launches[-1], planned_for, flush=True)
    if planned_for != {plan.gpu.sm_count} or not least_sms <= plan.gpu.sm_count <= most_sms:
        failures.append(f"{stage}: the plans")


def main():
    backends.bind = recording
    torch.ones(1, device="cuda"), torch.cuda.Stream()  # PyTorch makes its streams in the context that is current.
    sms, every = torch.cuda.get_device_properties(0).multi_processor_count, SEEN_OUTSIDE_FIRST + SEEN_INSIDE_FIRST
    small, large = (GreenContext.create(num_sms=count, device_id=0) for count in (16, 48))
    check("before", SEEN_OUTSIDE_FIRST, sms, sms)
    with inside(small):
        check("inside", every + ["captured"] * (WAY == "stream"), 16, 24)
        attempt("refusals", refusals)
    with inside(large):
        check("inside another", ["dense", "reduction linear"], 48, 56)
    if WAY == "set_context":  # PyTorch's allocator remembers the streams of the other way.
        del small
        gc.collect()
    check("after", every, sms, sms)
    print(f"failures: {failures}", flush=True)
    os._exit(bool(failures))


if __name__ == "__main__":
    main()

"""A product's second token count starts a process that compiles its other kernels."""

import contextlib
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import pytest

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.runtime.warming import background
from gemmsmith.runtime.warming.survey import kernels_for
from tests.support import meta, needs_nvrtc


@pytest.fixture
def submitted(idle_gpu, monkeypatch):
    calls = []
    monkeypatch.setattr(background, "submit", calls.append)
    return calls


def test_a_product_is_submitted_once_at_its_second_token_count(submitted):
    for width in (64, 128, 64):
        gs.linear(meta(5, 64), meta(width, 64))
    assert not submitted
    for tokens in (6, 7, 5):
        gs.linear(meta(tokens, 64), meta(128, 64))
    assert [call.inputs[0].shape for call in submitted] == [(6, 64)]


def test_a_product_that_was_warmed_is_not(submitted):
    with gs.warm(8):
        gs.linear(meta(5, 64), meta(64, 64)), gs.linear(meta(1, 64), meta(64, 64))
    gs.linear(meta(7, 64), meta(64, 64))
    assert not submitted


def test_nor_is_one_that_runs_in_pytorch(monkeypatch):
    monkeypatch.setattr(background, "submit", lambda call: pytest.fail("there is nothing to compile"))
    assert [len(gs.linear(meta(tokens, 24), meta(8, 24))) for tokens in (5, 6)] == [5, 6]


def test_the_call_s_own_kernel_comes_first_in_another_process_too(submitted, idle_gpu):
    for tokens in (5, 3000):
        idle_gpu.needed.clear()
        gs.linear(meta(tokens, 512), meta(512, 512))
    kernels = kernels_for(pickle.loads(pickle.dumps(submitted[0])), 4096)
    assert {kernels[0].source} == idle_gpu.needed and kernels == kernels_for(submitted[0], 4096)


@pytest.mark.parametrize(("switch", "cores", "starts"), [("0", 8, False), ("1", 1, False), ("1", 2, True)])
def test_it_starts_only_if_it_is_on_and_has_a_core_to_spare(switch, cores, starts, idle_gpu, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_BACKGROUND_COMPILE", switch)
    monkeypatch.setattr(background, "core_count", lambda: cores)
    monkeypatch.setattr(background, "_queues", {})
    monkeypatch.setattr(background, "_feed", lambda jobs: None)
    for tokens in (5, 6):
        gs.linear(meta(tokens, 64), meta(64, 64))
    assert bool(background._queues) == starts


SERVER = """
import logging, os, sys, time, pytest, gemmsmith as gs
from gemmsmith.backends.hopper import compiler
from gemmsmith.backends import disk_cache
from gemmsmith.planning.gpus import GPUS
from tests import idle
from tests.support import meta

logging.basicConfig(level="INFO", format="%(message)s")
gpu = idle.install(GPUS["h100"], pytest.MonkeyPatch())
for tokens in (3000, 5):
    gpu.needed.clear()
    gs.linear(meta(tokens, 512), meta(512, 512))
while not list(disk_cache.folder().glob("*.lock")):
    time.sleep(0.01)
if not (child := os.fork()):  # It needs the kernel that the worker is compiling.
    os._exit(not compiler.cubin_of(*gpu.needed))
assert os.waitpid(child, 0)[1] == 0
print(len(list(disk_cache.folder().glob("*.kernel"))))
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def uses_cache(folder):
    """Says whether any process has this folder in its environment."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"GEMMSMITH_CACHE_DIR={folder}".encode() in (process / "environ").read_bytes():
                return True
    return False


@pytest.mark.every_case
@pytest.mark.skipif(sys.platform != "linux" or backends.core_count() < 2, reason="needs Linux and two cores")
def test_a_forked_child_waits_for_the_worker_s_kernel_and_an_exit_waits_for_nothing(tmp_path):
    needs_nvrtc()
    given = {"GEMMSMITH_BACKGROUND_COMPILE": "1", "GEMMSMITH_CACHE_DIR": str(tmp_path)}
    environment = os.environ | given | {"PYTHONPATH": os.pathsep.join(sys.path)}
    server = subprocess.run(
        [sys.executable, "-c", SERVER], env=environment, capture_output=True, text=True, timeout=200
    )
    assert server.returncode == 0 and int(server.stdout) >= 1, server.stderr
    assert "compiled kernel" not in server.stderr and "has ended" not in server.stderr
    worker, deadline = int(server.stderr.partition("process ")[2].split()[0]), time.monotonic() + 10
    while is_running(worker) or uses_cache(tmp_path):
        assert time.monotonic() < deadline, "the worker or a compiler of its own outlived the server"
        time.sleep(0.05)

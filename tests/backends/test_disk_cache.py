import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gemmsmith.backends import disk_cache
from gemmsmith.backends.hopper.source import Source, gemm_source
from tests.support import h100_plan, needs_nvrtc

compiler = needs_nvrtc()
PROBE = Source("probe.cu")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    sources, real = [], compiler.compile_source
    monkeypatch.setattr(compiler, "compile_source", lambda source: sources.append(source) or real(source))
    return sources


def test_a_kernel_is_compiled_once(folder, compiles):
    assert compiler.cubin_of(PROBE) == compiler.cubin_of(PROBE)
    assert len(compiles) == len(list(folder.iterdir())) == 1


def test_the_key_has_the_source_the_options_and_the_compiler(monkeypatch):
    plan = h100_plan(64, 64, 64)
    source = gemm_source(plan.config, plan.gemm.epilogue)
    keys = [
        compiler.cache_key(source),
        compiler.cache_key(gemm_source(plan.config, plan.gemm.epilogue, debug=True)),
    ]
    for name, value in [("OPTIONS", ("-O0",)), ("version", lambda: (99, 0)), ("_files_digest", lambda: "edited")]:
        monkeypatch.setattr(compiler, name, value)
        keys.append(compiler.cache_key(source))
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"??" + data[101:]]
)
def test_a_damaged_file_is_compiled_again_and_mended(folder, compiles, damage):
    cubin = compiler.cubin_of(PROBE)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert compiler.cubin_of(PROBE) == compiler.cubin_of(PROBE) == cubin
    assert len(compiles) == 2


def test_a_home_that_cannot_be_written_costs_one_compile_for_each_process(tmp_path, monkeypatch, compiles):
    (tmp_path / "home").write_text("a file, which not even root can make a folder in")
    monkeypatch.delenv("GEMMSMITH_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert disk_cache.folder() == tmp_path / "home/.cache/gemmsmith"
    assert compiler.cubin_of(PROBE).startswith(b"\x7fELF")
    assert compiler.cubin_of(PROBE) and len(compiles) == 1 and not disk_cache.is_writable()


def test_a_thread_waits_for_the_kernel_that_another_is_compiling(folder, compiles):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(compiler.cubin_of, [PROBE] * 4))) == 1
    assert len(compiles) == 1


def test_a_holder_that_never_finishes_is_not_awaited_for_ever(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_LOCK_SECONDS", 0.1)
    with ThreadPoolExecutor(1) as pool, disk_cache.compiling(compiler.cache_key(PROBE)):
        assert pool.submit(compiler.cubin_of, PROBE).result(timeout=30)


def python(script):
    prelude = "import os, hashlib\nfrom gemmsmith.backends.hopper import compiler, source\n"
    prelude += "probe = source.Source('probe.cu')\n"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run([sys.executable, "-c", prelude + script], env=environment, capture_output=True, text=True)


def test_of_eight_processes_that_need_a_kernel_at_once_only_one_compiles_it(folder):
    finished = python(
        "import logging, multiprocessing\n"
        "logging.basicConfig(level='INFO')\n"
        "context = multiprocessing.get_context('fork')\n"
        "start = context.Barrier(8)\n"
        "def work():\n"
        "    start.wait()\n"
        "    os.write(1, hashlib.sha256(compiler.cubin_of(probe)).hexdigest().encode() + b' ')\n"
        "processes = [context.Process(target=work) for _ in range(8)]\n"
        "[process.start() for process in processes], [process.join() for process in processes]\n"
    )
    digests = finished.stdout.split()
    assert (len(digests), len(set(digests))) == (8, 1), finished.stderr
    assert finished.stderr.count("compiled kernel") == 1
    assert len(list(folder.iterdir())) == 1
    assert disk_cache.read(compiler.cache_key(PROBE))


def test_a_kill_in_mid_write_leaves_no_kernel(folder):
    finished = python(
        "import pathlib\n"
        "write = pathlib.Path.write_bytes\n"
        "pathlib.Path.write_bytes = lambda path, data: (write(path, data[:500]), os.kill(os.getpid(), 9))\n"
        "compiler.cubin_of(probe)\n"
    )
    assert finished.returncode == -signal.SIGKILL
    assert sorted(path.suffix for path in folder.iterdir()) == [".draft", ".lock"]
    started = time.monotonic()
    assert compiler.cubin_of(PROBE) == disk_cache.read(compiler.cache_key(PROBE))
    assert time.monotonic() - started < disk_cache._LOCK_SECONDS / 2, "the lock outlived its holder"


def test_an_edit_of_any_source_file_changes_the_key(tmp_path, monkeypatch):
    digests = {compiler._files_digest()}
    folder = shutil.copytree(compiler.KERNEL_FOLDER, tmp_path / "kernel")
    monkeypatch.setattr(compiler, "KERNEL_FOLDER", folder)
    assert compiler._files_digest.__wrapped__() in digests
    for name, text in compiler.kernel_files().items():
        (folder / name).write_text(text + "\n", encoding="utf-8")
        digests.add(compiler._files_digest.__wrapped__())
    assert len(digests) == 1 + len(compiler.kernel_files())

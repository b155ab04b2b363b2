"""A test that takes `world` runs on every rank of a group of real processes."""

import inspect

import pytest

from tests.distributed.ranks import Ranks


@pytest.fixture(scope="session")
def cpu_ranks(tmp_path_factory):
    yield (ranks := Ranks(4, "cpu", tmp_path_factory))
    ranks.stop()


@pytest.fixture(scope="module")
def gpu_ranks(tmp_path_factory):
    yield (ranks := Ranks(2, "cuda", tmp_path_factory))
    ranks.stop()


@pytest.fixture
def world(request):
    """`ranks.worlds` gives a number of ranks on the CPU, or "gloo" or "symmetric" for two that share the GPU."""
    kind = getattr(request, "param", 2)
    if isinstance(kind, int):
        return request.getfixturevalue("cpu_ranks"), kind, False
    return request.getfixturevalue("gpu_ranks"), 2, kind == "symmetric"


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.function).parameters}
    if "world" not in arguments:
        return None
    ranks, *kind = arguments.pop("world")
    ranks.run(pyfuncitem.function, arguments, *kind)
    return True

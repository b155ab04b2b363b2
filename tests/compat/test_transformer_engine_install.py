"""`install`, on a package laid out as TransformerEngine is, and `NVTE_EXT_MARGIN_SM`."""

import sys
from types import ModuleType

import pytest

import gemmsmith as gs
from gemmsmith.compat import transformer_engine as te
from tests.compat.launches import launches_of
from tests.compat.stand_ins import grouped
from tests.support import meta

FUNCTIONS = ("general_gemm", "general_grouped_gemm", "general_grouped_gemm_for_grouped_tensor")
EXTENSION = ("CommOverlapHelper", "CommOverlap", "CommOverlapP2P", "bulk_overlap_ag_with_external_gemm")


@pytest.fixture
def module(monkeypatch):
    """Returns a function that adds a module. TransformerEngine's first two are there."""

    def add(path, **names):
        vars(made := ModuleType(path)).update(names)
        monkeypatch.setitem(sys.modules, path, made)
        return made

    add("transformer_engine.pytorch.cpp_extensions.gemm", **{name: lambda: None for name in FUNCTIONS})
    add("transformer_engine_torch", **{name: lambda: None for name in EXTENSION})
    yield add
    te.uninstall()


def test_install_rebinds_every_import_and_uninstall_restores_it(module):
    gemm, extension = (
        sys.modules["transformer_engine.pytorch.cpp_extensions.gemm"],
        sys.modules["transformer_engine_torch"],
    )
    before = dict(vars(gemm)), dict(vars(extension))
    linear = module("transformer_engine.pytorch.module.linear", general_gemm=gemm.general_gemm, other=len)
    fused = module("transformer_engine.pytorch.ops.fused", gather=extension.bulk_overlap_ag_with_external_gemm)
    outside = module("transformer_engine_user", general_gemm=gemm.general_gemm)
    for _ in range(2):
        te.install()
        assert [getattr(gemm, name) for name in FUNCTIONS] == [getattr(te, name) for name in FUNCTIONS]
        assert (linear.general_gemm, linear.other) == (te.general_gemm, len)
        assert all(getattr(extension, name) is not before[1][name] for name in EXTENSION)
        assert fused.gather is extension.bulk_overlap_ag_with_external_gemm
        assert outside.general_gemm is before[0]["general_gemm"]
    late = module("transformer_engine.pytorch.late", general_gemm=gemm.general_gemm)
    te.uninstall()
    assert (vars(gemm), vars(extension)) == before
    assert linear.general_gemm is late.general_gemm is gemm.general_gemm
    assert fused.gather is extension.bulk_overlap_ag_with_external_gemm


def test_install_adds_no_function_that_a_version_lacks(module):
    gemm = module("transformer_engine.pytorch.cpp_extensions.gemm", general_gemm=lambda: None)
    te.install()
    assert gemm.general_gemm is te.general_gemm and not hasattr(gemm, FUNCTIONS[2])


def test_install_says_what_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch.cpp_extensions.gemm", None)
    with pytest.raises(ImportError, match="needs TransformerEngine"):
        te.install()
    with pytest.raises(TypeError, match="communicator must be"):
        te.install("nccl")


def experts(rows):
    return grouped([meta(rows, 4096)] * 2, ragged=False)


CALLS = {
    "dense": lambda: te.general_gemm(meta(4096, 4096), meta(8192, 4096)),
    "list": lambda: te.general_grouped_gemm([meta(4096, 4096)] * 2, [meta(8192, 4096)] * 2),
    "grouped tensors": lambda: te.general_grouped_gemm_for_grouped_tensor(experts(4096), experts(8192), experts(8192)),
}


@pytest.mark.parametrize("call", CALLS)
def test_the_margin_leaves_sms_free_for_the_call_alone(idle_gpu, monkeypatch, call):
    def blocks(function):
        plans, _ = launches_of(function, monkeypatch)
        return plans[0].launches[0].blocks

    monkeypatch.setenv("NVTE_EXT_MARGIN_SM", "40")
    assert 60 < blocks(CALLS[call]) <= 132 - 40
    assert blocks(lambda: gs.linear(meta(8192, 4096), meta(4096, 4096))) > 132 - 40
    with gs.reserve_sms(80):
        assert blocks(CALLS[call]) <= 132 - 80
    monkeypatch.setenv("NVTE_EXT_MARGIN_SM", "0")
    assert blocks(CALLS[call]) > 132 - 40


@pytest.mark.parametrize("text", ["many", "-1"])
def test_a_margin_that_is_no_count_is_refused(monkeypatch, text):
    monkeypatch.setenv("NVTE_EXT_MARGIN_SM", text)
    with pytest.raises(ValueError, match="NVTE_EXT_MARGIN_SM"):
        CALLS["dense"]()

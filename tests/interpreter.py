"""Runs the Triton back end on CPU tensors, in Triton's interpreter."""

from dataclasses import replace
from functools import cache

import numpy
import pytest
import torch
from packaging.version import Version

from gemmsmith.planning.gpus import GPUS


def like(name):
    """Few SMs, so that small products take several waves."""
    return replace(GPUS[name], sm_count=3, backends=("triton",))


def open_interpreter():
    triton = pytest.importorskip("triton")
    if not triton.knobs.runtime.interpret:
        pytest.skip("this process compiles Triton's kernels for its GPU")
    if Version(triton.__version__) < Version("3.7") and Version(numpy.__version__) >= Version("2.4"):
        pytest.skip("this Triton's interpreter needs NumPy before 2.4")
    from gemmsmith.backends.triton.device import open_device

    _patch_once_for_each_launch()
    _skip_unused_work()
    return open_device(torch.device("cpu"))


def skip_if_old():
    if Version(pytest.importorskip("triton").__version__) < Version("3.8"):
        pytest.skip("this Triton's interpreter may lack dot_scaled and CDNA3's FP8")


@cache
def _skip_unused_work():
    """The interpreter tests integers for overflow and ignores the answer, and keeps rebuilding a table of types."""
    from triton.runtime import interpreter

    builder, look_up, known = interpreter.interpreter_builder, interpreter._get_np_dtype, {}

    def numpy_type(dtype):
        if dtype.name not in known:
            known[dtype.name] = look_up(dtype)
        return known[dtype.name]

    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    interpreter._get_np_dtype = numpy_type


@cache
def _patch_once_for_each_launch():
    """The interpreter patches all of triton.language again at every call of a function, which is most of its time."""
    from triton.runtime import interpreter

    launch, patch, seen = interpreter.GridExecutor.__call__, interpreter._patch_lang, {}

    def patch_once(function):
        key = function.__module__.startswith("triton")  # Triton's own functions see other modules than ours.
        if key not in seen:
            seen[key] = patch(function)
        return seen[key]

    def launch_afresh(*args, **kwargs):
        seen.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh

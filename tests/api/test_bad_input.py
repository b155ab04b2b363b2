"""Bad input raises an error that names the argument, and nothing is written."""

import pytest
import torch

import gemmsmith as gs
from tests.support import assert_same, exact, meta


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": [[1.0]]}, TypeError, "a must be a tensor"),
        ({"a": ones()}, ValueError, "a must have at least one dimension"),
        ({"a": ones(4, 8).to_sparse()}, TypeError, "a must be a dense tensor"),
        ({"a": ones(1, 8).expand(2**31, 8)}, ValueError, r"a has shape .* 2\^31 - 1"),
        ({"b": ones(7, 6)}, ValueError, r"a has shape \(4, 8\) and b has shape \(7, 6\)"),
        ({"a": ones(2, 4, 8), "b": ones(3, 8, 6)}, ValueError, "do not broadcast"),
        ({"b": ones(8, 6, dtype=torch.float16)}, TypeError, "b is torch.float16"),
        ({"a": ones(4, 8, dtype=torch.bool), "b": ones(8, 6, dtype=torch.bool)}, TypeError, "a is torch.bool"),
        ({"b": meta(8, 6)}, ValueError, "b is on meta"),
        ({"bias": ones(5)}, ValueError, "bias has shape"),
        ({"bias": ones(6, dtype=torch.int32)}, TypeError, "bias is torch.int32"),
        ({"bias": 1.0}, TypeError, "bias must be a tensor"),
        ({"c": ones(2, 4, 6)}, ValueError, "c has shape"),
        ({"c": ones(4, 5), "beta": 0}, ValueError, "c has shape"),
        ({"beta": 2}, ValueError, "beta=2 scales c"),
        ({"alpha": torch.tensor(2.0)}, TypeError, "alpha must be a real number"),
        ({"alpha": 10**400}, ValueError, "alpha"),
        ({"activation": "swish"}, ValueError, "activation='swish' is unknown; use one of 'relu'"),
        ({"activation": ["relu"]}, TypeError, "activation"),
        ({"out_dtype": "bf16"}, ValueError, "out_dtype"),
        ({"out_dtype": 16}, TypeError, "out_dtype"),
        ({"out_dtype": torch.float32}, TypeError, "out is torch.bfloat16 and out_dtype is torch.float32"),
        ({"out": None, "out_dtype": torch.int32}, TypeError, "out_dtype is torch.int32"),
        ({"out": ones(6, 4)}, ValueError, "out has shape"),
        ({"out": ones(1, 6).expand(4, 6)}, ValueError, "out overlaps itself"),
        ({"out": ones(24).as_strided((4, 6), (3, 1))}, ValueError, "out overlaps itself"),
        ({"a": ones(4, 8).requires_grad_()}, ValueError, "out cannot be differentiated"),
        ({"schedule": {"stages": 3}}, TypeError, "schedule must be"),
        ({"schedule": gs.Schedule(tile=(256, 256, 64), stages=4)}, gs.ScheduleError, "KiB of shared memory"),
        ({"schedule": gs.Schedule(backend="hopper")}, gs.ScheduleError, "not on a GPU"),
    ],
)
def test_the_error_names_the_argument(changes, error, message):
    out = torch.full((4, 6), 7, dtype=torch.bfloat16)
    with pytest.raises(error, match=message):
        gs.matmul(**{"a": ones(4, 8), "b": ones(8, 6), "out": out} | changes)
    assert (out == 7).all()


def test_linear_uses_its_own_names():
    with pytest.raises(ValueError, match=r"x has shape .* weight has shape"):
        gs.linear(ones(4, 8), ones(8, 6))
    with pytest.raises(ValueError, match=r"weight has shape .* must be \[N, K\]"):
        gs.linear(ones(4, 8), ones(2, 6, 8))


@pytest.mark.parametrize("name", ["a", "b", "c", "bias"])
def test_overlap_is_checked_on_every_call(native, name):
    memory = native.integers(17, 8)
    terms = {key: native.integers(8, 8) for key in ("a", "b", "c", "bias")}
    gs.matmul(**terms | {name: memory[9:]}, out=memory[:8])
    before = memory.clone()
    with pytest.raises(ValueError, match=f"out overlaps {name}"):
        gs.matmul(**terms | {name: memory[7:15]}, out=memory[:8])
    assert torch.equal(memory, before)


def test_c_transposed_is_not_out():
    out = ones(8, 8)
    with pytest.raises(ValueError, match="out overlaps c"):
        gs.matmul(ones(8, 8), ones(8, 8), c=out.T, out=out)


def test_interleaved_but_disjoint_views_are_allowed(native):
    memory, b = native.integers(12, 32), native.integers(16, 16)
    gs.matmul(memory[:, :16], b, out=memory[:, 16:])
    assert_same(memory[:, 16:], exact(memory[:, :16], b))


@pytest.mark.parametrize(
    ("call", "value", "error"),
    [(gs.reserve_sms, -1, ValueError), (gs.reserve_sms, 1.5, TypeError), (gs.batch_invariant, "no", TypeError)],
)
def test_settings_refuse_nonsense(call, value, error):
    with pytest.raises(error, match=r"count|enabled"):
        call(value)

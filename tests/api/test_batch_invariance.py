import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gemmsmith as gs
from gemmsmith.runtime import cache
from tests.support import exact, h100_plan, relative_error


@pytest.fixture(autouse=True)
def _invariant():
    with gs.batch_invariant():
        yield


def assert_rows_keep_their_bits(backend, n, k, counts):
    x, weight, bias = backend.normal(max(counts) + 5, k), backend.normal(n, k), backend.normal(n)

    def layer(rows):
        return gs.linear(rows, weight, bias, activation="gelu", out_dtype=torch.float32)

    whole, changed = layer(x), []
    assert relative_error(whole, exact(x, weight.T, bias=bias, activation="gelu")) < 1e-4
    for count in counts:
        rows = slice(count % 5, count % 5 + count)
        changed.append((layer(x[rows]) != whole[rows]).any())
    assert [count for count, differs in zip(counts, torch.stack(changed).tolist(), strict=True) if differs] == []


def test_a_row_has_the_same_bits_at_every_m(native):
    n, k = (256, 4096) if native.device == "cuda" else (9, 24)
    assert_rows_keep_their_bits(native, n, k, range(1, 4097))


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (2112, 7168), (1000, 1001)])
def test_so_does_a_row_of_a_large_layer(gpu, n, k):
    assert_rows_keep_their_bits(gpu, n, k, [*range(1, 300, 7), *range(300, 4097, 211)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_so_does_a_row_anywhere_in_a_tile_of_the_interpreter(interpreted, dtype):
    x, weight = torch.randn(128, dtype=dtype).expand(64, -1), torch.randn(64, 128, dtype=dtype)
    result = gs.linear(x, weight, out_dtype=torch.float32)
    assert torch.equal(result, result[:1].expand_as(result))


def test_so_does_a_row_whose_k_is_split(backend):
    assert_rows_keep_their_bits(backend, 24, 2100, [1, 40, 600])


@pytest.mark.parametrize(("n", "k"), [(64, 65536), (256, 7168), (2112, 7168), (4096, 4096)])
@pytest.mark.parametrize("reserved", [0, 16])
def test_the_order_of_summation_depends_on_n_and_k_alone(n, k, reserved):
    orders = set()
    with gs.reserve_sms(reserved):
        for m in [*range(1, 4097, 29), 100_000]:
            schedule = h100_plan(m, n, k).schedule
            assert schedule.distribution != "stream_k"
            assert schedule.reduction in (None, "cluster", "last_arrival", "serial", "buffers", "counted")
            assert schedule.on_chip_splits in (None, schedule.split_k)
            orders.add((schedule.split_k, schedule.split_k > 1 and schedule.tile[2]))
    assert len(orders) == 1


@pytest.mark.parametrize("fields", [{"reduction": "atomic"}, {"distribution": "stream_k"}, {"reduction": "tree"}])
@pytest.mark.no_launch
def test_a_schedule_that_would_break_it_is_refused(native, fields):
    with pytest.raises(gs.ScheduleError, match="batch_invariant"):
        gs.matmul(*native.operands(8, 8, 8), schedule=gs.Schedule(**fields))


def test_backward_keeps_the_mode_of_its_forward(monkeypatch):
    x, modes, run = torch.ones(3, 4, requires_grad=True), [], gs.backends.bind
    result = gs.linear(x, x)
    cache.clear()
    monkeypatch.setattr(gs.backends, "bind", lambda plan, *rest: modes.append(plan.batch_invariant) or run(plan, *rest))
    with gs.batch_invariant(False):
        result.sum().backward()
    assert modes == [True, True]


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_changes_no_bit(native, reentrant):
    inputs = [native.normal(*shape).requires_grad_() for shape in ((20, 2048), (64, 2048), (32, 64))]

    def block(x, up, down):
        return gs.linear(gs.linear(x, up, activation="silu"), down)

    grads = []
    for result in (block(*inputs), checkpoint(block, *inputs, use_reentrant=reentrant)):
        result.float().square().sum().backward()
        grads.append([tensor.grad for tensor in inputs])
        for tensor in inputs:
            tensor.grad = None
    assert all(map(torch.equal, *grads))


def test_the_setting_is_restored_even_after_an_error():
    with pytest.raises(KeyError), gs.batch_invariant(False):
        assert not h100_plan(1, 8, 8).batch_invariant
        raise KeyError
    assert h100_plan(1, 8, 8).batch_invariant

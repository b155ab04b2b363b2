"""Each private name of PyTorch's by which a call finds its route still does what we rely on."""

import re
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.flop_counter import FlopCounterMode

from gemmsmith import internals


@pytest.mark.parametrize(
    ("probe", "context"),
    [
        (internals.dispatch_mode_count, FakeTensorMode),
        (internals.is_any_autocast_enabled, lambda: torch.autocast("cpu")),
        (internals.has_function_mode, lambda: torch.device("cpu")),
        (internals.is_profiling, torch.profiler.profile),
        (internals.is_transforming, forward_ad.dual_level),
    ],
)
def test_a_probe_sees_its_mode(probe, context):
    with context():
        assert probe()
    assert not probe()


@pytest.mark.filterwarnings("ignore")
def test_a_probe_sees_its_transform():
    seen = []
    torch.vmap(lambda x: seen.append(internals.is_transforming()) or x)(torch.ones(2))
    torch.jit.trace(lambda x: seen.append(internals.is_jit_tracing()) or x + 1, torch.ones(2), check_trace=False)
    assert seen == [True, True] and not internals.is_jit_tracing()


@pytest.mark.filterwarnings("ignore")
def test_shapes_are_read_unseen_by_a_trace():
    seen = []
    traced = torch.jit.trace(
        lambda x: seen.extend(internals.shapes_of([x])[0]) or x + 1, torch.ones(2), check_trace=False
    )
    assert [type(size) for size in seen] == [int] and traced(torch.ones(1)) == 2


def test_a_dispatch_mode_misses_a_block_and_sees_what_follows():
    x = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter:
        with internals.unseen_by_dispatch_modes():
            x @ x
        x @ x
    assert counter.get_total_flops() == 16


def test_a_zero_tensor_has_no_address():
    zero = torch._efficientzerotensor(3)
    assert internals.is_zero_tensor(zero) and not zero.data_ptr() and not internals.is_zero_tensor(torch.zeros(0))


def test_a_hidden_batch_comes_back():
    x = torch.arange(6.0).view(2, 3)
    level, (batch, plain) = internals.unbatched([internals.batched(x, 0, 2), x])
    assert level == 2 and torch.equal(batch, x) and plain is None


def test_an_operator_can_be_given_another_entry():
    torch.library.custom_op("entries::twice", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor")
    dispatch = internals.replace_entry(torch.ops.entries.twice.default, lambda x: dispatch(x) + 1)
    assert torch.ops.entries.twice.default(torch.ones(())) == 3


def test_nothing_is_recorded_below_autograd():
    x = torch.ones(2, requires_grad=True)
    with internals.below_autograd():
        assert not (x * 2).requires_grad


def test_a_function_applied_directly_records_its_gradient():
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 3)
        backward = staticmethod(lambda ctx, grad: grad * 3)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(internals.direct_apply(Triple)(x), x) == (3,)


def test_dynamo_calls_a_constant_function_once_and_settles_a_size():
    calls = []

    @internals.constant_result
    def double(size):
        calls.append(size)
        return 2 * size

    compiled = torch.compile(
        lambda x: x * double(internals.settled(x.shape[0])), fullgraph=True, dynamic=True, backend="eager"
    )
    assert [compiled(torch.ones(size))[0] for size in (3, 3, 4)] == [6, 6, 8] and calls == [3, 4]


def test_conditions_on_a_size_that_depends_on_data():
    size = ShapeEnv().create_unbacked_symint()
    assert not internals.is_surely(size == 5) and not internals.is_impossible(size == 4)
    internals.assume(size == 5)
    assert internals.is_surely(size == 5) and internals.is_impossible(size == 4)


def test_a_counter_that_is_already_active_learns_a_formula(monkeypatch):
    monkeypatch.setattr(torch.utils.flop_counter, "flop_registry", {})
    with FlopCounterMode(display=False) as counter:
        internals.teach_flop_counters(torch.ops.aten.sin, lambda *_, **__: 7)
        torch.ones(2).sin()
    assert counter.get_total_flops() == 7


def test_every_name_has_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_internals*.py"))
    names = re.findall(r"^(?:def )?([a-zA-Z]\w+)(?:\(|:| =)", Path(internals.__file__).read_text(), re.M)
    assert len(names) > 20 and not {name for name in names if f"internals.{name}" not in tests} - {
        "Arguments",
        "Result",
        "Function",
    }

"""The private names of PyTorch's behind our back end of `torch.compile` still do what we need."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from gemmsmith import internals

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def test_a_mode_and_options_become_inductors_settings():
    assert internals.inductor_options("reduce-overhead", None)["triton.cudagraphs"]
    assert internals.inductor_options(None, {"shape_padding": False})["shape_padding"] is False


@pytest.mark.parametrize("name", ["emulate_precision_casts", "shape_padding", "joint_graph_constant_folding"])
def test_inductor_has_the_settings_that_we_read(name):
    assert isinstance(internals.inductor_setting(name), bool) and internals.inductor_setting("no_such") is None


def test_a_reset_drops_cuda_graphs(monkeypatch):
    from torch._inductor import cudagraph_trees

    resets = []
    monkeypatch.setattr(cudagraph_trees, "reset_cudagraph_trees", lambda: resets.append(True))
    internals.reset_inductor()
    assert resets


def test_a_guard_on_a_modules_attribute(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "watched", state := SimpleNamespace(value=1), raising=False)
    seen = []

    def backend(graph, inputs):
        internals.guard_on(__name__, "watched", "value")
        seen.append(state.value)
        return graph

    compiled = torch.compile(lambda x: x + 1, backend=backend)
    for state.value in (1, 1, 2):
        compiled(torch.ones(1))
    assert seen == [1, 2]


def test_what_was_compiled_is_found_again():
    module, x = nn.Tanh(), torch.ones(1)
    for original in (module, lambda x: x):
        assert internals.uncompiled(original) is None
        assert internals.uncompiled(torch.compile(original, backend="eager")) is original
    module.compile(backend=lambda *_: pytest.fail("it was compiled"))
    assert internals.uncompiled(module)(x) == x.tanh()


def test_a_symbolic_size_has_an_expression_and_a_hint_and_gets_no_guard():
    sizes = []

    def backend(graph, inputs):
        (size,) = (node.meta["example_value"].shape[0] for node in graph.graph.nodes if node.target == "repeat")
        sizes.append((len(internals.size_expression(size).free_symbols), internals.size_hint(size, -1)))
        return graph

    compiled = torch.compile(lambda x: x.repeat(2), backend=backend, dynamic=True)
    for length in (3, 5):
        compiled(torch.ones(length))
    assert sizes == [(1, 6)] and internals.size_expression(4) == internals.size_hint(4, -1) == 4


def test_whether_an_operator_changes_its_arguments():
    operators = torch.ops.aten.copy_.default, torch.ops.aten.mm.out, torch.ops.aten.view.default, len
    assert [*map(internals.changes_its_arguments, operators)] == [True, True, False, False]


def through_a_pass(function, rewrite):
    class Pass(internals.graph_pass_class()):
        __call__ = staticmethod(rewrite)

        def uuid(self):
            return None

    def backend(graph, inputs):
        with internals.compiling_both_graphs_afresh():
            settings = {"post_grad_custom_pre_pass": Pass()}
            return internals.compile_with_inductor(graph, inputs, settings, inner_compile=internals.without_codegen)

    return torch.compile(function, backend=backend)


def test_a_pass_sees_the_backward_graph_with_the_forward_one():
    seen, x = [], torch.ones(2, requires_grad=True)
    assert torch.equal(through_a_pass(torch.sin, lambda graph: seen.append(str(graph)))(x), x.sin())
    assert ["aten.cos" in text for text in seen] == [False, True]


@torch.library.custom_op("gemmsmith_tests::fill", mutates_args=["outs"])
def fill(outs: list[torch.Tensor], value: float) -> None:
    outs[0].fill_(value)


def test_a_functional_call_returns_what_it_would_write():
    graph, operator = torch.fx.Graph(), torch.ops.gemmsmith_tests.fill.default
    graph.output(internals.as_functional(graph, operator, "outs", [graph.placeholder("x")], value=3.0))
    _, written = torch.fx.GraphModule({}, graph)(x := torch.zeros(2))
    assert (written.tolist(), x.tolist()) == ([3, 3], [0, 0])


@torch.library.custom_op("gemmsmith_tests::clear", mutates_args=["outs"])
def clear(program: str, outs: list[torch.Tensor], unused: list[torch.Tensor]) -> None:
    outs[0].zero_()


@clear.register_fake
def _(program, outs, unused):
    internals.order_reads_before_writes(torch.ops.gemmsmith_tests.clear.default)


def test_inductor_reads_a_tensor_before_an_operator_overwrites_it():
    def function(y):
        doubled = y * 2
        clear("", [y], [doubled])
        return doubled + y

    assert torch.compile(function, fullgraph=True, options={"fx_graph_cache": False})(torch.ones(2)).tolist() == [2, 2]


def tangent_of_sin(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(x, x).sin()).tangent


@pytest.mark.parametrize(
    "function", [torch.sin, torch.vmap(torch.sin), torch.func.grad(lambda x: x.sin().sum()), tangent_of_sin]
)
def test_a_transform_shows_in_dynamos_graph(function):
    seen = []

    def backend(module, _):
        seen.append(internals.has_transforms(module.graph))
        return module

    torch.compile(lambda x: function(x), backend=backend, fullgraph=True)(torch.ones(2))
    assert seen == [function is not torch.sin]

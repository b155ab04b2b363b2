"""The private names of PyTorch's behind `QuantizedTensor`, the modules and the transfers still do what we need."""

import datetime
import inspect
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gemmsmith as gs
from gemmsmith import internals

aten = torch.ops.aten


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise LookupError(func)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return "intercepted"


def test_make_wrapper_and_without_subclass_functions():
    wrapper = internals.make_wrapper(Wrapper, (2, 3), (1, 2), dtype=torch.float16, device="cpu")
    assert wrapper.stride() == "intercepted"
    with internals.without_subclass_functions():
        assert (wrapper.shape, wrapper.stride(), wrapper.dtype) == ((2, 3), (1, 2), torch.float16)


def test_forbid_data_access():
    plain, wrapper = torch.ones(2), internals.make_wrapper(Wrapper, (2,))
    internals.forbid_data_access(wrapper, "no memory")
    plain.data = wrapper
    with pytest.raises(RuntimeError, match="no memory"):
        plain.sum()


def test_to_copy_is_what_a_cast_reaches():
    with internals.without_subclass_functions(), pytest.raises(LookupError) as caught:
        internals.make_wrapper(Wrapper, (2, 3)).half()
    assert caught.value.args[0] is internals.TO_COPY


def test_version_of():
    tensor = torch.ones(2)
    before = internals.version_of(tensor)
    tensor[:1].zero_()
    assert internals.version_of(tensor) > before


def test_swap_metadata():
    first, second = torch.ones(2), torch.ones(3, device="meta")
    reference = weakref.ref(first)
    internals.swap_metadata(first, second)
    assert reference() is first and first.shape == (3,) and first.is_meta and second.is_cpu


def test_the_cache_key_method_is_the_one_that_pytorch_calls():
    from torch._functorch._aot_autograd import autograd_cache

    if torch.__version__ >= "2.14":  # Earlier versions may pickle the tensor instead.
        assert f"tensor.{internals.CACHE_KEY_METHOD}()" in inspect.getsource(autograd_cache)
    tensors = [gs.quantize(torch.randn(8, 8), "fp8") for _ in range(2)]
    first, second, turned = (getattr(tensor, internals.CACHE_KEY_METHOD)() for tensor in (*tensors, tensors[0].T))
    assert first == second != turned


def test_mark_as_parameter():
    internals.mark_as_parameter(tensor := gs.quantize(torch.ones(2, 2), "fp8"))
    assert isinstance(tensor, nn.Parameter)
    setattr(tensor, internals.PARAMETER_FLAG, False)
    assert not isinstance(tensor, nn.Parameter)


def test_written_arguments():
    assert internals.written_arguments(aten.add.Tensor, "ab", {}) == []
    assert internals.written_arguments(aten.add_.Tensor, "ab", {}) == ["a"]
    assert internals.written_arguments(aten.add.out, "ab", {"out": "c"}) == ["c"]
    assert internals.written_arguments(aten.__and__.Tensor, "ab", {}) == []
    assert internals.written_arguments(torch.ops.c10d.broadcast_.default, "ab", {}) == ["a"]


def test_never_compiled():
    seen = []
    function = internals.never_compiled(lambda: seen.append(torch.compiler.is_compiling()))
    torch.compile(lambda x: (x + 1, function()), backend="eager")(torch.ones(1))
    torch.compile(torch.compiler.disable(lambda: function(), recursive=False), backend="eager")()
    function()
    assert seen == [False] * 3


def test_parameter_table():
    layer = nn.Linear(2, 2, bias=False)
    assert list(internals.parameter_table(layer)) == ["weight", "bias"]
    internals.parameter_table(layer)["weight"] = None
    assert layer.weight is None


def test_without_tensors():
    norm = nn.BatchNorm1d(2, eps=0.5)
    bare = internals.without_tensors(norm)
    assert bare.eps == 0.5 and not bare.state_dict() and len(norm.state_dict()) == 5


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_has_hooks(kind):
    module = nn.Identity()
    with getattr(module, f"register_{kind}_hook")(print):
        assert internals.has_hooks(module)
    assert not internals.has_hooks(module)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_global_hooks(kind, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)  # Removing a hook leaves it set.
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert print in internals.global_hooks()
    assert print not in internals.global_hooks()


def test_the_method_that_runs_hooks_and_forward():
    module = nn.Identity()
    module.register_forward_hook(lambda _, __, result: result + 1)
    assert getattr(module, internals.MODULE_CALL)(1) == 2


def test_copy_each():
    internals.copy_each(targets := [torch.zeros(1), torch.zeros(2).half()], [torch.ones(1), torch.ones(2)])
    assert all(target.all() for target in targets)


def test_scaled_mm():
    codes, scale = torch.ones(16, 16, device="meta").to(torch.float8_e4m3fn), torch.ones((), device="meta")
    result = internals.scaled_mm(codes, codes.T, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=False)
    assert (result.shape, result.dtype) == ((16, 16), torch.bfloat16)


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=datetime.timedelta(seconds=7))
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_timeout_of(group):
    assert internals.timeout_of(group, torch.device("cpu")).total_seconds() == 7


def test_group_named(group):
    assert internals.group_named(group.group_name) is group


def test_symmetric_memory_has_the_names_that_we_call():
    """tests/distributed runs them on a GPU."""
    with pytest.raises(RuntimeError, match=r"(?i)device type"):
        internals.symmetric_buffer(16, torch.device("meta"))
    with pytest.raises(TypeError, match="group"):
        internals.rendezvous(torch.ones(1), 0)


def test_the_tables_of_buffers_and_children():
    parent, child = nn.Module(), nn.Identity()
    parent.first = parent.second = child
    internals.buffer_table(parent)["extra"] = torch.ones(1)
    assert list(parent.state_dict()) == ["extra"] and internals.child_table(parent) == {"first": child, "second": child}


def test_no_torch_function():
    class Quiet(torch.Tensor):
        __torch_function__ = internals.no_torch_function

    assert type(torch.ones(1).as_subclass(Quiet) + 1) is torch.Tensor


def test_the_local_tensor_of_a_dtensor(monkeypatch):
    from torch.distributed.tensor import DTensor

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        spread = DTensor.from_local(torch.ones(2), dist.init_device_mesh("cpu", (1,)))
        internals.set_local_tensor(spread, local := torch.zeros(2))
        assert internals.local_tensor(spread) is local and not spread.full_tensor().any()
    finally:
        dist.destroy_process_group()
    assert internals.local_tensor(local) is None


def test_the_structure_of_a_jagged_tensor():
    values, offsets = torch.ones(8, 2, 4), torch.tensor([0, 3, 8])
    assert internals.jagged_structure(torch.nested.nested_tensor_from_jagged(values, offsets)) == (1, None, None)
    noted = torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=3, max_seqlen=5)
    assert internals.jagged_structure(noted.transpose(1, 2)) == (2, 3, 5)

"""A fused module or method reads its state at each call, and its hooks run or are refused."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import gemmsmith as gs

HOOKS = ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.RMSNorm(16), nn.Dropout(0.0)
        self.gate, self.up, self.down = nn.Linear(16, 24), nn.Linear(16, 24), nn.Linear(24, 16, bias=False)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.dropout(self.down(F.silu(self.gate(normed)) * self.up(normed))) * (1 + self.training)


class Decorated(Block):
    @gs.fuse
    def forward(self, x):
        return super().forward(x)


def as_decorated(block):
    decorated = Decorated()
    decorated.load_state_dict(block.state_dict())
    return decorated


def with_its_forward_replaced(block):
    block.forward = gs.fuse(block.forward)
    return block


FORMS = [gs.fuse, as_decorated, with_its_forward_replaced]


def assert_alike(fused, plain, x, call=None):
    found = []
    for module, function in ((fused, fused if call is None else call), (plain, plain)):
        result = function(x)
        found.append([result, *torch.autograd.grad(result.square().sum(), list(module.parameters()))])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_it_follows_training_loading_casts_and_modes(form):
    plain, x, state = Block(), torch.randn(2, 5, 16), Block().state_dict()
    fused = form(copy.deepcopy(plain))
    assert fused.state_dict().keys() == state.keys()

    def train(module):
        module(x).square().mean().backward()
        torch.optim.SGD(module.parameters(), 0.1).step()

    for change in (train, nn.Module.eval, lambda module: module.load_state_dict(state, assign=False), nn.Module.train):
        change(fused), change(plain)
        assert_alike(fused, plain, x)
    assert_alike(fused.double(), plain.double(), x.double())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("copier", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_uses_its_own_parameters(form, copier):
    copied, plain = copier(form(Block())), Block()
    copied.load_state_dict(plain.state_dict())
    assert_alike(copied, plain, torch.randn(3, 16))


@pytest.mark.parametrize("form", FORMS)
def test_it_compiles(form):
    fused = form(copy.deepcopy(plain := Block()))
    assert_alike(fused, plain, torch.randn(3, 16), torch.compile(fused, backend="aot_eager", fullgraph=True))


def test_a_fused_module_shares_all_state_and_can_take_the_original_s_place():
    plain, x = Block(), torch.randn(3, 16)
    model = nn.Sequential(gs.fuse(plain))
    plain.eval()
    plain.down = nn.Linear(24, 16)
    assert isinstance(model[0], Block) and not model[0].training
    assert_alike(model, plain, x)
    assert_alike(model, plain, x, gs.fuse(model))
    assert len(gs.explain(model[0].bfloat16(), x.bfloat16(), gpu="h100").plans) > 1


@pytest.mark.parametrize("make", [lambda: gs.nn.Linear(16, 8, activation="relu"), lambda: gs.nn.GatedMLP(16, 24)])
def test_our_own_modules_fuse_and_compile(make):
    fused = gs.fuse(model := nn.Sequential(nn.Linear(16, 16), make()))
    assert_alike(fused, model, torch.randn(3, 16), torch.compile(fused, backend="aot_eager", fullgraph=True))


def test_llama_s_mlp_is_two_kernels():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    mlp = llama.LlamaMLP(llama.LlamaConfig(hidden_size=32, intermediate_size=48, num_attention_heads=2))
    assert_alike(gs.fuse(mlp), mlp, x := torch.randn(2, 5, 32))
    assert len(gs.explain(gs.fuse(mlp).bfloat16(), x.bfloat16(), gpu="h100").plans) == 2


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", HOOKS)
def test_its_own_hooks_run_at_every_call(form, kind):
    fused, x, calls = form(Block()), torch.randn(3, 16, requires_grad=True), []
    fused(x)
    getattr(fused, f"register_{kind}")(lambda *_: calls.append(kind))
    for _ in range(3):
        fused(x).sum().backward()
    assert len(calls) == 3


@pytest.mark.parametrize("kind", HOOKS)
@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_inside_is_refused_for_as_long_as_it_is_there(kind, is_global, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)  # Registering one sets it for good.
    fused, x = gs.fuse(Block()), torch.randn(3, 16, requires_grad=True)
    before = fused(x)
    owner, name = (nn.modules.module, f"register_module_{kind}") if is_global else (fused.up, f"register_{kind}")
    with getattr(owner, name)(lambda *_: None), pytest.raises(ValueError, match=r"test_modules.py, line.* a hook"):
        fused(x)
    assert torch.equal(fused(x), before)


def test_a_flop_counter_is_no_such_hook():
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        gs.fuse(Block())(torch.randn(3, 16))
    assert counter.get_total_flops() == 3 * 2 * 3 * 16 * 24


def test_a_module_s_own_call_is_not_skipped():
    class Doubling(nn.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    model = nn.Sequential(Doubling(16, 8))
    assert_alike(gs.fuse(model), model, torch.randn(3, 16))
    assert_alike(gs.fuse(model[0]), model, torch.randn(3, 16))

"""What `convert` takes, what it leaves, and what it says of both."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import gemmsmith as gs
from tests.support import relative_error


class Renamed(nn.Linear):
    def width(self):
        return self.in_features


class Spelled(nn.Linear):
    def forward(self, x):
        y = x @ self.weight.T
        return y if self.bias is None else y + self.bias


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


class Inherits(Doubled):
    pass


class Switched(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, None if self.training else self.bias)


def patched(*sizes):
    layer = nn.Linear(*sizes)
    layer.forward = lambda x: nn.Linear.forward(layer, x).relu()
    return layer


def with_codes(*sizes):
    layer = nn.Linear(*sizes)
    layer.weight = nn.Parameter(layer.weight.to(torch.float8_e4m3fn), requires_grad=False)
    return layer


@pytest.mark.parametrize("kind", [Renamed, Spelled])
def test_a_subclass_that_computes_the_same_is_quantised_and_keeps_its_class(kind):
    layer, x = gs.nn.convert(kind(64, 8), "int8"), torch.randn(3, 64)
    expected = F.linear(x.double(), layer.weight.dequantize(torch.float64), layer.bias.double()).detach()
    for other in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(other, kind) and isinstance(other, gs.nn.Linear) and other.format == "int8"
        assert relative_error(other(x), expected) < 1e-6


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (Doubled, "may compute something else"),
        (Inherits, "may compute something else"),
        (Switched, "may compute something else"),
        (patched, "its forward was replaced"),
        (with_codes, "its weight is torch.float8_e4m3fn"),
        (lambda *sizes: parametrizations.weight_norm(nn.Linear(*sizes)), "its weight is computed"),
        (lambda *sizes: prune.l1_unstructured(nn.Linear(*sizes), "weight", 0.5), "its weight is computed"),
    ],
)
def test_a_layer_that_may_compute_something_else_is_left_with_a_reason(make, reason, capsys):
    model = nn.Sequential(nn.Linear(64, 64), layer := make(64, 64))
    kind = type(layer)
    with pytest.warns(UserWarning, match="missed 5"):
        gs.nn.convert(model, "mxfp4")
    gs.nn.summary(model)
    assert type(layer) is kind and model[0].format == "mxfp4" and reason in capsys.readouterr().out


def test_ignore_covers_all_beneath_a_match_and_every_name_of_a_layer():
    model = nn.ModuleDict({name: nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)) for name in ("a", "ab", "c")})
    model["head"], model["odd"] = model["c"][0], nn.Linear(40, 8)
    gs.nn.convert(model, "mxfp4", ignore=iter(["a", "h*d", "odd"]))
    assert [name for name, layer in model.named_modules() if type(layer) is gs.nn.Linear] == ["ab.0", "ab.1", "c.1"]


def test_a_weight_that_an_ignored_layer_shares_stays_plain():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight = model[0].weight
    gs.nn.convert(model, "mxfp4", ignore=["1"])
    assert model[0].format is None and model[1].weight is model[0].weight


def test_a_bad_ignore_is_named():
    with pytest.warns(UserWarning, match="lmhead.*no layer"):
        gs.nn.convert(nn.Sequential(nn.Linear(8, 8)), ignore=["lmhead"])
    for ignore in (None, [nn.Linear], 3):
        with pytest.raises(TypeError, match="ignore must be"):
            gs.nn.convert(nn.Linear(8, 8), ignore=ignore)


def test_the_summary_gives_formats_bytes_and_reasons(capsys):
    model = nn.Sequential(nn.Embedding(8, 64), nn.Linear(64, 64, False), nn.Linear(64, 8, False)).bfloat16()
    model[2].weight = model[0].weight
    gs.nn.summary(gs.nn.convert(model, "int4", "fp8_row"))
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[1:]] == [
        "0 Embedding bfloat16 1,024 it is an embedding",
        "1 Linear int4 by 64, inputs in fp8_row 2,304",
        "2 Linear bfloat16 1,024 its weight is tied to a module that is not quantised",
        "3,328 bytes in all, of which 69% are quantised weights, which are frozen",
    ]

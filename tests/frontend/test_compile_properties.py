"""Drawn graphs give, through `gs.compile`, the values, gradients, mutations and aliases of eager float64.

Each is drawn from a seed as Python's source, which a failure prints. `--examples 500` runs them for long.
"""

import itertools
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import gemmsmith as gs
from tests.compiling import compiled_for, join_on_the_reference

pytestmark = pytest.mark.filterwarnings("error:gemmsmith leaves a graph")

LARGEST = 128  # Up to twice this, bf16 has every integer.

# `h` is a recent value, and `g` and `f` are any that fit. `W` is a new weight for `h`, `V` one that keeps its width,
# `B` a new bias, `C` a new tensor of its shape, and `T` a table for its heads. `d` is a dimension of `h`.
PRODUCTS = [
    "{h} @ {W}.mT",
    "F.linear({h}, {W})",
    "F.linear({h}, {V}, {B})",
    "{h} + F.linear({h}, {V})",
    "{h} @ {g}.mT",
    "{h}.mT @ {g}",
    "{g} @ {h}",
    "torch.addmm({g}, {h}, {V}, beta={n}, alpha=-1)",
    "torch.baddbmm({g}, {h}, {f}.mT, alpha=2)",
    "F.linear({h}, {V}) + F.linear({g}, {V})",
    "F.linear({h}, {V}) * 2 - F.linear({h}, {V}) + {g}",
    "{g} + F.linear({h}, {V}) + F.linear(F.linear({h}, {V}), {V}) * {n}",
    "F.linear({h}, {V}) * F.linear({h}, {V})",
    "F.linear({h} * 2, {W})",
    "gs.linear({h}, {V}, bias={B})",
    "gs.matmul({h}, {V}, c={g}, alpha=2)",
    "heads(F.linear({h}, {V}))",
    "(lambda q: q * {T} + turned(q) * {T})(heads(F.linear({h}, {V})))",
    "(lambda q: q * {T} - paired(q) * {T})(heads(F.linear({g}, {V})))",
    "checkpoint(lambda x, w: (x @ w * 2) @ w, {h}, {V}, use_reentrant=False)",
]
LINEAR = [
    "{h} + {g}",
    "torch.add({g}, {h}, alpha={n})",
    "{g} - {h}",
    "{h} * {g}",
    "{h} * {B} + {C}",
    "(1 - {h}) * {n}",
    "{h} + {h}.shape[{d}]",
    "{h}.float()",
    "{h}.to(x.dtype)",
    "({h}.float() * {g}).to(x.dtype)",
    "{h}.detach()",
    "{h}.clone()",
    "{h}.sum({d})",
    "{h}.sum({d}, keepdim=True)",
    "{h}.flatten(0, -2).sum(0)",
    "{h}.transpose(-1, {d})",
    "{h}.transpose(0, {d}).contiguous()",
    "{h}.flatten(0, -2)",
    "{h}.flatten(-2)",
    "{h}.unflatten(-1, (2, -1))",
    "{h}.unflatten(-1, (-1, 16)).transpose(-2, -3)",
    "{h}.unsqueeze({d})",
    "{h}.expand(2, *{h}.shape)",
    "{h}[..., :1].expand_as({h})",
    "{h}[..., {n}:]",
    "{h}[..., ::2]",
    "{h}[1:]",
    "{h}.select({d}, -1)",
    "{h}.chunk(2, {d})[-1]",
    "torch.mul(*{h}.chunk(2, -1))",
    "torch.sub(*{h}.unflatten(-1, (-1, 2)).unbind(-1))",
    "torch.cat([{h}, {g}], {d})",
    "torch.cat([{h} * 2, -{h}], -1)",
    "torch.stack([{h}, {g}], {d})",
    "{h} * {C} + turned({h}) * {C}",
    "{h} * {B} + paired({h}) * {B}",
    "{h} * {g} + turned({h}) * {f}",
    "{h}.flip({d})",
]
MUTATIONS = [
    "{h}.add_({g})",
    "{h}.mul_(-1)",
    "{g}.copy_({h})",
    "{C}.copy_({h})",
    "{C}.add_({h})",
    "{h}[..., ::2].sub_(1)",
    "{g}[:1].zero_()",
    "{h}.mT.add_(1)",
    "{g}.index_copy_({d}, places[:1], {h}.narrow({d}, 0, 1))",
    "{cache}.index_copy_({d}, places[: {h}.shape[{d}]], {h})",
    "{cache}.index_copy_(2, places[: {h}.shape[2]], {h})",
]
# A rounding could take a value across one of these kinks, so they are drawn only among small integers,
KINKS = [
    "{h}.relu()",
    "{h}.abs()",
    "{h}.clamp(-2, 2)",
    "torch.where({h} > {g}, {h}, -{g})",
    "{h} * ({h} > 0)",
    "{h}.masked_fill({g} == 0, 3)",
    "{h}.detach().amax({d}, keepdim=True)",
    "{h}.relu_()",
]
# and these never are.
SMOOTH = [
    "F.silu({h}) * {g}",
    "F.gelu({h})",
    "F.gelu({h}, approximate='tanh')",
    "{h}.tanh()",
    "{h}.sigmoid()",
    "{h} / (1 + {g} * {g})",
    "{h}.mean({d}, keepdim=True)",
    "{h}.softmax({d})",
    "F.layer_norm({h}, {h}.shape[-1:], eps=0.1)",
    "normed({h}, -1)",
    "normed({h}, -1) * {B}",
    "F.linear(normed({h}, -1) * {B}, {W})",
    "F.linear(normed({h}, -1) * {g}, {W})",
    "F.linear(normed({h}, {d}) * (1 + {B}), {W})",
    "(lambda q: q * {T} + turned(q) * {T})(normed(heads(F.linear({h}, {V})), -1))",
    "(lambda n: F.silu(F.linear(n, {V})) * F.linear(n, {V}))(normed({h} + F.linear({h}, {V}), -1) * {B})",
    "F.linear({h} * {g}.mean(-1, keepdim=True), {W})",
]


def normed(x, dimension):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.pow(2).mean(dimension, keepdim=True) + 0.1)).to(x.dtype)


def heads(x):
    return x.unflatten(-1, (2, -1)).transpose(-2, -3)


def turned(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def paired(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


NAMES = {
    "torch": torch,
    "gs": gs,
    "heads": heads,
    "F": F,
    "checkpoint": checkpoint,
    "normed": normed,
    "turned": turned,
    "paired": paired,
}


class Exactness(TorchDispatchMode):
    """Sees whether every value is a small integer."""

    holds = True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for one in tree_leaves(result) if "empty" not in function.__name__ else ():
            if torch.is_tensor(one) and one.is_floating_point():
                self.holds &= bool(((one == one.round()) & (one.abs() <= LARGEST)).all())
        return result


class Drawn:
    """A function and its inputs. A step is kept only if eager PyTorch can run the function with it."""

    def __init__(self, seed):
        self.seed, self._random = seed, random.Random(seed)
        draw = self._random
        self.is_smooth, self.trains = draw.random() < 0.35, draw.random() < 0.5
        self.dtype = draw.choice([torch.bfloat16] * 3 + [torch.float16])
        self.inputs, self.lines, self.values = {}, [], {}
        self._add_input("x", (*draw.choice([(5,), (1,), (32,), (2, 5), (1, 5), (3, 1), (2, 2, 5)]), 32))
        self._add_input("w", (32, 32))
        self._try("F.linear(x, w)")
        tables = [PRODUCTS, PRODUCTS, LINEAR, LINEAR, LINEAR, MUTATIONS, *[SMOOTH if self.is_smooth else KINKS] * 2]
        for _ in range(draw.randint(3, 12)):
            template = draw.choice(draw.choice(tables))
            any(self._try(template) for _ in range(4))
        made = [name for name in self.values if name not in self.inputs]
        unused = [name for name in made if not any(f"{name}_" in line.partition("=")[2] for line in self.lines)]
        self.outputs = [*dict.fromkeys([made[-1], *unused]), *draw.choices(made, k=draw.randint(0, 2))]

    def _add_input(self, name, shape):
        layout = self._random.choice(["rows"] * 4 + ["columns", "padded", "strided"])
        self.inputs[name] = tuple(shape), layout, self.trains and self._random.random() < 0.7
        return name

    def _try(self, template):
        draw, before, known = self._random, dict(self.inputs), list(self.values) or ["x"]
        h = draw.choice(known[-3:] if draw.random() < 0.8 else known)
        shape = self.values[h].shape if self.values else ()
        width, d = (*shape, 1)[len(shape) - 1], draw.randrange(max(1, len(shape)))
        at = 2 if "index_copy_(2" in template else d
        fresh = {"W": (draw.choice([1, 16, 32, 32, 40, 64]), width), "V": (width, width), "B": (width,), "C": shape}
        fresh["T"] = (*shape[-2:-1], width // 2)
        fresh["cache"] = (*shape[:at], 9, *shape[at + 1 :])
        for key, size in fresh.items():
            while f"{{{key}}}" in template:
                template = template.replace(f"{{{key}}}", self._add_input(f"t{len(self.inputs)}", size), 1)
        names = {key: self._spelled(name) for key, name in zip("hgf", (h, *draw.choices(known, k=2)), strict=True)}
        self.lines.append(f"v{len(self.lines)}_ = " + template.format(**names, d=d, n=draw.choice([0, 2, -1, 3])))
        try:
            values = self.function("locals()")(*self.arguments(self.dtype))
            values = {name.rstrip("_"): one for name, one in values.items() if name != "places"}
            if not all(0 < one.numel() <= 2**14 and one.abs().max() <= LARGEST for one in values.values()):
                raise ValueError
            if sums := [one.sum() for one in values.values() if one.requires_grad]:
                torch.autograd.backward(sums)
        except (RuntimeError, IndexError, ValueError, TypeError):
            self.inputs = before
            self.lines.pop()
            return False
        self.values = dict(sorted(values.items(), key=lambda item: (item[0][0] == "v", len(item[0]), item[0])))
        return True

    def _spelled(self, name):
        return name if name in self.inputs else f"{name}_"

    def source(self, result=None):
        result = result or f"[{', '.join(map(self._spelled, self.outputs))}]"
        return "\n    ".join([f"def drawn(places, {', '.join(self.inputs)}):", *self.lines, f"return {result}"])

    def function(self, result=None):
        source, scope = self.source(result), dict(NAMES)
        exec(source, scope)
        exec(source.replace("def drawn", "def wide").replace(".float()", ".double()"), scope)
        scope["drawn"].wide = scope["wide"]
        return scope["drawn"]

    def arguments(self, dtype, tokens=5, device="cpu"):
        """Every size of 5 becomes `tokens`."""
        generator, tensors = torch.Generator().manual_seed(self.seed), [torch.tensor([0, 7, 2, 5, 3, 8, 1]).to(device)]
        for shape, layout, needs_gradient in self.inputs.values():
            shape = [tokens if size == 5 else size for size in shape]
            values = torch.randn(shape, generator=generator) * 0.4
            values = (values.to(self.dtype) if self.is_smooth else values.round()).to(device, dtype)
            if layout == "columns" and len(shape) > 1:
                values = values.mT.contiguous().mT
            elif layout != "rows" and shape:
                wider = values.new_zeros(*shape[:-1], 2 * shape[-1] + 1)
                values = (wider[..., 1::2] if layout == "strided" else wider[..., 1 : 1 + shape[-1]]).copy_(values)
            tensors.append(values.detach().requires_grad_(needs_gradient))
        return tensors


def outcome(function, arguments):
    """Returns the outputs, the inputs as they are afterwards, and the gradients; and which tensors share memory."""
    leaves = [one for one in arguments if one.requires_grad]
    outputs = function(*arguments)
    tensors = [*outputs, *arguments]
    shared = [a.untyped_storage() is b.untyped_storage() for a, b in itertools.combinations(tensors, 2)]
    found = [one.detach().clone() for one in tensors]
    if ends := [one for one in outputs if one.requires_grad]:
        weights = [(torch.arange(one.numel()) % 7 % 3 - 1).view(one.shape).to(one) for one in ends]
        found += torch.autograd.grad(ends, leaves, weights, materialize_grads=True)
    return [one.cpu() for one in found], shared


def check(drawn, compiled, tokens, device):
    function = drawn.function()
    try:
        eager, shared = outcome(function, drawn.arguments(drawn.dtype, tokens))
    except (RuntimeError, IndexError):
        assert tokens != 5
        return
    with Exactness() as exactness:
        exact, _ = outcome(function.wide, drawn.arguments(torch.float64, tokens))
    found, found_shared = outcome(compiled, drawn.arguments(drawn.dtype, tokens, device))
    for index, (ours, rival, wanted) in enumerate(zip(found, eager, exact, strict=True)):
        assert (ours.shape, ours.dtype) == (rival.shape, rival.dtype)
        error, rivals = ((one.double() - wanted).norm() for one in (ours, rival))
        allowed = 0 if exactness.holds else 3 * rivals + 2**-6 * (wanted.double().norm() + 1)
        assert error <= allowed, f"tensor {index} of seed {drawn.seed}:\n{drawn.source()}"
    assert all(was or not is_now for was, is_now in zip(shared, found_shared, strict=True)), drawn.source()


def takes_products(backend, seed, codegen=False, dynamic=False):
    torch.compiler.reset()
    drawn = Drawn(seed)
    compiled = compiled_for(backend, drawn.function(), codegen, dynamic=dynamic, fullgraph=True)
    try:
        with torch.profiler.profile() as profile:
            for tokens in (5, 7) if dynamic else (5,):
                check(drawn, compiled, tokens, backend.device)
    except RuntimeError as error:  # PyTorch mixes up the outputs of some graphs that return several changed inputs.
        plain = torch.compile(drawn.function(), backend="aot_eager", dynamic=dynamic)
        with pytest.raises(RuntimeError, match=re.escape(str(error))):
            check(drawn, plain, tokens, backend.device)
        return False
    return any(event.name == "gemmsmith::compiled" for event in profile.events())


def check_seeds(backend, config, first, usual, **options):
    count = config.getoption("--examples") or usual * (4 if config.getoption("--every-case") else 1)
    taken = [takes_products(backend, seed, **options) for seed in range(first, first + count)]
    assert sum(taken) > 0.8 * count


def test_drawn_graphs(reference, pytestconfig, monkeypatch):
    join_on_the_reference(monkeypatch)
    check_seeds(reference, pytestconfig, 0, 30)


def test_drawn_graphs_at_sizes_that_change(reference, pytestconfig):
    check_seeds(reference, pytestconfig, 10_000, 8, dynamic=True)


@pytest.mark.every_case
def test_drawn_graphs_with_inductors_code(reference, pytestconfig, monkeypatch):
    join_on_the_reference(monkeypatch)
    check_seeds(reference, pytestconfig, 20_000, 3, codegen=True)


def test_drawn_graphs_on_the_kernels(thorough, pytestconfig):
    check_seeds(thorough, pytestconfig, 30_000, 3, codegen=None)

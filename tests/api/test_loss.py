"""`linear_cross_entropy` and its module, against PyTorch's two functions in float64."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import gemmsmith as gs
from tests.compiling import compiled_for
from tests.support import relative_error


def unfused(input, linear_weight, target, linear_bias=None, softcap=None, z_loss=0.0, chunk_tokens=None, **options):
    logits = F.linear(input, linear_weight, linear_bias).flatten(0, -2)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits = (logits / softcap).tanh() * softcap if softcap else logits
    weight, flat = options.pop("weight", None), target.flatten().long()
    loss = F.cross_entropy(logits, flat, None if weight is None else weight.to(logits.dtype), **options)
    counts = flat != options.get("ignore_index", -100)
    squares = torch.where(counts, logits.logsumexp(-1).square() * z_loss, 0)
    if options.get("reduction") == "none":
        return (loss + squares).view(target.shape)
    total = counts.sum() if weight is None else weight[flat[counts]].sum()
    return loss + squares.sum() / (1 if options.get("reduction") == "sum" else total)


def head(backend, tokens=(3, 15), classes=211, width=64, dtype=torch.bfloat16):
    """Every device gets the same values, since the error of so few is partly chance."""
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((*tokens, width), (classes, width), (classes,)))
    target = torch.randint(classes, tokens)
    target.view(-1)[1::7] = -100
    return [tensor.to(backend.device) for tensor in (x, weight / 4, target, bias)]


def results_of(function, x, weight, target, bias, options, wide=False, frozen=()):
    """Returns the loss and the gradients that are wanted, under a gradient that is not 1."""
    leaves = [(one.double() if wide else one).detach() for one in (x, weight, bias)]
    wanted = [leaf.requires_grad_() for at, leaf in enumerate(leaves) if at not in frozen]
    loss = function(leaves[0], leaves[1], target, linear_bias=leaves[2], **options)
    grad = (torch.arange(loss.numel(), device=loss.device).view(loss.shape) % 5 + 0.75).to(loss.dtype)
    return [loss.detach(), *(torch.autograd.grad(loss, wanted, grad) if wanted else ())]


def assert_as_accurate_as_eager(tensors, options, function=gs.linear_cross_entropy, frozen=()):
    exact = results_of(unfused, *tensors, options, wide=True, frozen=frozen)
    ours, eager = (results_of(one, *tensors, options, frozen=frozen) for one in (function, unfused))
    for result, theirs, wanted in zip(ours, eager, exact, strict=True):
        assert (result.shape, result.dtype) == (theirs.shape, theirs.dtype)
        assert relative_error(result, wanted) <= 1.25 * relative_error(theirs, wanted) + 2e-6


@pytest.mark.parametrize("chunk_tokens", [None, 16])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("extras", [False, True])
def test_the_loss_and_its_gradients(backend, extras, reduction, chunk_tokens):
    tensors, options = head(backend), {"reduction": reduction, "chunk_tokens": chunk_tokens}
    if extras:
        weight = torch.randn(211).abs().to(backend.device)
        options |= {"weight": weight, "label_smoothing": 0.2, "softcap": 5.0, "z_loss": 0.01}
    assert_as_accurate_as_eager(tensors, options)


OPTIONS = {
    "reduction": ["mean", "sum", "none"],
    "chunk_tokens": [None, 1, 20],
    "label_smoothing": [0.0, 0.3, 1.0],
    "softcap": [None, 3.0],
    "z_loss": [0.0, 0.1],
    "weight": [None, torch.arange(11.0, dtype=torch.float64)],
}


def test_every_combination_of_options_is_exact_in_float64(reference):
    x, weight, target, bias = head(reference, (23,), 11, 8, torch.float64)
    for values in itertools.product(*OPTIONS.values()):
        options = dict(zip(OPTIONS, values, strict=True)) | {"ignore_index": 3}
        ours, exact = (
            results_of(function, x, weight, target.clamp(min=3), bias, options)
            for function in (gs.linear_cross_entropy, unfused)
        )
        torch.testing.assert_close(ours, exact, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("chunk_tokens", [None, 16])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_dtypes(backend, dtype, chunk_tokens):
    weight = torch.randn(211).abs().to(backend.device) * 500  # Their products with the headroom leave fp16.
    assert_as_accurate_as_eager(head(backend, dtype=dtype), {"chunk_tokens": chunk_tokens, "weight": weight})


@pytest.mark.parametrize("swap", [False, True])
def test_logits_of_any_size_neither_overflow_nor_vanish(backend, swap):
    """Few tokens make the kernel hold the logits transposed."""
    x, weight, target, bias = head(backend, (8 if swap else 200,), 1100)
    bias[:24], bias[-9:] = -torch.inf, -torch.inf  # As for a padded vocabulary.
    tensors = x * 512, weight, target.clamp(24, 1090), bias - 30000
    logits = gs.linear(tensors[0], weight, tensors[3]).double()
    ours = gs.linear_cross_entropy(*tensors[:3], linear_bias=tensors[3], reduction="none")
    torch.testing.assert_close(ours.double(), F.cross_entropy(logits, tensors[2], reduction="none"), rtol=0, atol=2**-7)


@pytest.mark.parametrize("frozen", [(0,), (1,), (1, 2), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("chunk_tokens", [None, 16])
def test_any_tensor_may_be_frozen(reference, frozen, chunk_tokens):
    assert_as_accurate_as_eager(head(reference), {"chunk_tokens": chunk_tokens}, frozen=frozen)


@pytest.mark.parametrize("format", ["int4", "fp8_block"])
@pytest.mark.parametrize("chunk_tokens", [None, 16])
def test_a_quantised_head(backend, format, chunk_tokens):
    x, weight, target, _ = head(backend, width=128)
    weight, wide = gs.quantize(weight, format), x.double().requires_grad_()
    loss = gs.linear_cross_entropy(x.requires_grad_(), weight, target, chunk_tokens=chunk_tokens)
    exact = unfused(wide, weight.dequantize(torch.float64), target)
    assert relative_error(loss, exact) < 2**-9
    assert relative_error(*torch.autograd.grad(loss + exact, [x, wide])) < 2**-6


@pytest.mark.parametrize("chunk_tokens", [None, 16])
@pytest.mark.parametrize("tokens", [0, 20])
def test_with_every_target_ignored_the_gradients_are_zero(reference, tokens, chunk_tokens):
    x, weight, target, bias = head(reference, (tokens,))
    for reduction, total in (("mean", torch.nan), ("sum", 0.0)):
        options = {"reduction": reduction, "chunk_tokens": chunk_tokens}
        loss, *grads = results_of(gs.linear_cross_entropy, x, weight, target.fill_(-100), bias, options)
        torch.testing.assert_close(loss, torch.tensor(total), equal_nan=True)
        assert not any(grad.any() for grad in grads)


def test_the_weights_gradient_is_rounded_once(backend):
    """Each of 40 chunks adds 7.5, which bf16 could not go on adding past 256."""
    x, weight = torch.full((40, 8), 15.0).bfloat16(), torch.zeros(2, 8).bfloat16()
    x, weight, target = (one.to(backend.device) for one in (x, weight, torch.zeros(40, dtype=torch.long)))
    gs.linear_cross_entropy(x, weight.requires_grad_(), target, reduction="sum", chunk_tokens=1).backward()
    assert weight.grad.tolist() == [[-300.0] * 8, [300.0] * 8]


def test_a_second_backward_pass_gives_the_same_and_a_second_derivative_is_refused(reference):
    x, weight, target, _ = head(reference)
    loss = gs.linear_cross_entropy(x.requires_grad_(), weight, target)
    assert torch.equal(*(torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2)))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, x, create_graph=True)


@pytest.mark.parametrize("stray", [-1, 211, 2**40])
def test_a_target_out_of_range_raises_on_a_cpu(reference, stray):
    x, weight, target, _ = head(reference)
    target[0, 0] = stray
    with pytest.raises(IndexError, match=f"target has {stray}"):
        gs.linear_cross_entropy(x, weight, target)


@pytest.mark.gpu
@pytest.mark.parametrize("stray", [-1, 211, 2**40])
def test_and_gives_nan_on_a_gpu(gpu, stray):
    x, weight, target, bias = head(gpu)
    target[0, 0] = stray
    losses, x_grad, *_ = results_of(gs.linear_cross_entropy, x, weight, target, bias, {"reduction": "none"})
    assert losses.isnan().nonzero().tolist() == x_grad.isnan().any(-1).nonzero().tolist() == [[0, 0]]
    assert gs.linear_cross_entropy(x, weight, target).isnan()


def test_logits_exist_for_one_chunk_and_only_in_16_bits(reference):
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            made = result if isinstance(result, list | tuple) else [result]
            seen.update((tuple(one.shape), one.dtype) for one in made if torch.is_tensor(one) and one.ndim == 2)
            return result

    seen = set()
    with Sizes():
        results_of(gs.linear_cross_entropy, *head(reference, (50,)), {"chunk_tokens": 20})
    logits = {(shape[0], dtype) for shape, dtype in seen if shape[1] >= 211}
    assert logits == {(20, torch.bfloat16), (10, torch.bfloat16)}


def test_under_autocast(reference):
    x, weight, target, bias = head(reference, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        ours = results_of(gs.linear_cross_entropy, x, weight, target, bias, {})
    exact = results_of(unfused, x, weight, target, bias, {}, wide=True)
    assert all(result.dtype == torch.float32 for result in ours)
    assert all(1e-6 < relative_error(result, wanted) < 2**-6 for result, wanted in zip(ours, exact, strict=True))


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"reduction": "max"}, ValueError, "reduction='max' is unknown"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing=1.5 must be from 0 to 1"),
        ({"softcap": 0}, ValueError, "softcap=0 must be"),
        ({"z_loss": float("nan")}, ValueError, "z_loss=nan must be"),
        ({"chunk_tokens": 0}, ValueError, "chunk_tokens=0 must be"),
        ({"ignore_index": 1.0}, TypeError, "ignore_index must be an integer"),
        ({"target": torch.zeros(4, 5)}, TypeError, "target is torch.float32 but holds class indices"),
        ({"target": torch.zeros(5, dtype=torch.long)}, ValueError, r"target has shape \(5,\) and must have \(4,\)"),
        ({"target": [0] * 4}, TypeError, "target must be a tensor, not list"),
        ({"linear_weight": torch.ones(5, 7)}, ValueError, r"linear_weight has shape \(5, 7\)"),
        ({"linear_weight": torch.ones(1, 8).expand(2**24 + 1, 8)}, ValueError, "V from 1 to 2"),
        ({"linear_weight": torch.ones(5, 8).half()}, TypeError, "linear_weight is torch.float16"),
        ({"linear_bias": torch.ones(1)}, ValueError, "linear_bias has shape"),
        ({"weight": torch.ones(5, requires_grad=True)}, ValueError, "weight, of the classes, has no gradient"),
        ({"weight": torch.ones(5, device="meta")}, ValueError, "weight is on meta"),
    ],
)
def test_bad_arguments_are_named(changed, error, message):
    arguments = {"input": torch.ones(4, 8), "linear_weight": torch.ones(5, 8), "target": torch.zeros(4).long()}
    with pytest.raises(error, match=message):
        gs.linear_cross_entropy(**arguments | changed)


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"chunk_tokens": 32, "label_smoothing": 0.1}, marks=pytest.mark.every_case),
        pytest.param({"chunk_tokens": 32, "reduction": "none"}, marks=pytest.mark.every_case),
    ],
    ids=str,
)
@pytest.mark.parametrize("compiler", ["inductor", "gemmsmith"])
def test_it_compiles_whole_with_dynamic_shapes(quick_backend, compiler, options):
    def loss(*tensors, **others):
        return gs.linear_cross_entropy(*tensors, linear_bias=others["linear_bias"], **options)

    if compiler == "gemmsmith":
        compiled = compiled_for(quick_backend, loss, codegen=True, fullgraph=True, dynamic=True)
    else:
        compiled = torch.compile(loss, backend=compiler, fullgraph=True, dynamic=True)
    for tokens in ((3, 15), (2, 19)):
        assert_as_accurate_as_eager(head(quick_backend, tokens), options, compiled)


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("tokens", [1, 5])
def test_inductor_reads_the_logits_of_a_chunk_of_one_token_before_they_are_overwritten(reference, tokens):
    def loss(*tensors, **others):
        return gs.linear_cross_entropy(*tensors, **others, chunk_tokens=4)

    tensors = head(reference, (tokens,), dtype=torch.float64)
    ours = results_of(compiled_for(reference, loss, codegen=True, fullgraph=True), *tensors, {})
    torch.testing.assert_close(ours, results_of(unfused, *tensors, {}))


def shifted(x, weight, target, linear_bias):
    logits = F.linear(x, weight, linear_bias)[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, logits.size(-1)).float(), target[:, 1:].flatten(), label_smoothing=0.1)


def narrow(x, weight, target, linear_bias):
    return F.cross_entropy(F.linear(x, weight, linear_bias).flatten(0, 1), target.view(-1), reduction="none")


def used_twice(x, weight, target, linear_bias):
    logits = F.linear(x, weight, linear_bias).flatten(0, 1).float()
    return F.cross_entropy(logits, target.view(-1)) + logits.square().mean()


def of_some_classes(x, weight, target, linear_bias):
    logits = F.linear(x, weight, linear_bias)[..., :100]
    return F.cross_entropy(logits.reshape(-1, 100).float(), target.view(-1).clamp(max=99))


def changed_meanwhile(x, weight, target, linear_bias):
    hidden, frozen = x * 1, weight.detach()
    logits = F.linear(hidden, frozen, linear_bias).flatten(0, 1).float()
    hidden.zero_()
    return F.cross_entropy(logits, target.view(-1)) + weight.sum() / 64


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize(
    ("function", "fuses"),
    [(shifted, True), (narrow, True), (used_twice, False), (of_some_classes, False), (changed_meanwhile, False)],
)
def test_gs_compile_finds_a_head_that_only_feeds_the_loss(quick_backend, function, fuses):
    tensors = head(quick_backend)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ours = results_of(compiled_for(quick_backend, function, codegen=fuses or None), *tensors, {})
    assert ("gemmsmith::logits_gradient" in {event.name for event in profile.events()}) == fuses
    eager, exact = (results_of(function, *tensors, {}, wide) for wide in (False, True))
    for result, theirs, wanted in zip(ours, eager, exact, strict=True):
        assert result.dtype == theirs.dtype and relative_error(result, wanted) < 2**-6


def plain(x, weight, target, **options):
    return F.cross_entropy(F.linear(x, weight).float(), target, **options)


UNUSUAL = {
    "old reduction": lambda *tensors: plain(*tensors, reduction="elementwise_mean"),
    "changed in place": lambda x, w, t: plain(x, w, t, reduction="none").mul_(2),
    "slice of all classes": lambda x, w, t: F.cross_entropy(F.linear(x, w)[:, :20, ...].float(), t),
    "grad": lambda x, w, t: torch.func.grad(plain)(x.detach(), w.detach(), t),
    "vmap": lambda x, w, t: torch.vmap(plain, (0, None, 0))(x.view(2, 6, -1), w, t.view(2, 6)),
    "jvp": lambda x, w, t: torch.func.jvp(lambda x: plain(x, w.detach(), t), (x.detach(),), (w[:12].detach(),))[1],
}


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.filterwarnings("ignore:reduction='elementwise_mean'", "ignore:`torch.jit.script`")
@pytest.mark.parametrize("name", UNUSUAL)
def test_gs_compile_keeps_the_meaning_of_an_unusual_loss(reference, name):
    x, weight, target, _ = head(reference, (12,), 20)
    ours = compiled_for(reference, UNUSUAL[name], fullgraph=True)(x.requires_grad_(), weight, target)
    assert relative_error(ours, UNUSUAL[name](x.double(), weight.double(), target)) < 2**-6


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("is_masked", [False, True])
def test_gs_compile_puts_no_bound_on_a_dynamic_count_of_tokens(reference, is_masked):
    def loss(x, weight, target):
        rows = (target >= 0).nonzero()[:, 0] if is_masked else slice(None)
        return plain(x[rows], weight, target[rows])

    x, weight, target, _ = head(reference, (8200,), 20)
    for tensor in (x.requires_grad_(), target):
        torch._dynamo.mark_dynamic(tensor, 0, min=2, max=100_000)
    ours, exact = (
        compiled_for(reference, loss, fullgraph=True)(x, weight, target),
        loss(x.double(), weight.double(), target),
    )
    assert relative_error(ours, exact) < 2**-8
    assert relative_error(*(torch.autograd.grad(one, x)[0] for one in (ours, exact))) < 2**-6


def test_the_tokens_losses_may_be_changed_in_place(reference):
    def doubled(function):
        return lambda *tensors, **options: function(*tensors, **options).mul_(2)

    tensors, options = head(reference), {"reduction": "none"}
    ours, exact = (results_of(doubled(one), *tensors, options, wide=True) for one in (gs.linear_cross_entropy, unfused))
    torch.testing.assert_close(ours, exact)


def test_convert_leaves_the_module_able_to_run(reference):
    x, _, target, _ = head(reference)
    module = gs.nn.LinearCrossEntropy(64, 211, dtype=torch.bfloat16)
    before = module(x, target)
    with pytest.raises(ValueError, match=r"ignore=\['linear'\]"):
        gs.nn.convert(module, "fp8_row", "fp8_row")
    assert torch.equal(gs.nn.convert(module, recipe="fp8_block")(x, target), before)


def test_the_module(reference):
    x, _, target, _ = head(reference)
    options = {"weight": torch.rand(211), "softcap": 4.0, "reduction": "sum"}
    module = gs.nn.LinearCrossEntropy(64, 211, bias=True, dtype=torch.bfloat16, **options)
    assert list(module.state_dict()) == ["weight", "linear.weight", "linear.bias"]
    exact = unfused(x.double(), module.linear.weight.double(), target, module.linear.bias.double(), **options)
    for again in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert relative_error(again(x, target), exact) < 2**-10
    module.linear.register_forward_hook(lambda *arguments: arguments[-1] * 2)
    with pytest.raises(TypeError, match="which a fused loss would skip"):
        module(x, target)

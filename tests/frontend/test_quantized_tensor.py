"""A `QuantizedTensor` under PyTorch's own operations: reads get its values, and no write is dropped."""

import copy
import io
import pickle
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gemmsmith as gs
from gemmsmith import QuantizedTensor

MODES = {"plainly": nullcontext, "in inference mode": torch.inference_mode}


def quantized(*shape, format="mxfp4", dtype=torch.bfloat16):
    return gs.quantize(torch.randn(shape, dtype=dtype), format)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_it_is_a_tensor_with_the_dtype_that_was_quantised():
    tensor = quantized(3, 8, 64, dtype=torch.float16)
    assert isinstance(tensor, Tensor) and not isinstance(tensor, nn.Parameter)
    assert (tensor.dtype, tensor.mT.dtype, tensor[0].dtype) == (torch.float16,) * 3
    assert tensor.mT.stride() == tensor.mT.dequantize().stride() == (512, 1, 64)
    assert QuantizedTensor.from_parts(tensor.codes, tensor.scales, "mxfp4").dtype == torch.bfloat16
    assert QuantizedTensor.cat([tensor, quantized(1, 8, 64, dtype=torch.float32)]).dtype == torch.float32


READS = [
    "q.float()", "q.to(torch.float64)", "q.to(torch.ones(1))", "q.int()", "q + 1", "2 * q", "q.sum()", "q == q",
    "torch.cat([q, torch.ones(1, 64)])", "torch.stack([q, q])", "F.embedding(torch.tensor([3, 1]), q)", "q[3]",
    "q[:, 3]", "q[:, 5:9]", "q[::2]", "q[[0, 2]]", "q[q > 0]", "q[None]", "q.view(-1)[7:].sum()", "q.flatten()",
    "q.T.reshape(-1)", "q.T.contiguous()", "q.view(torch.int16)", "q.expand(2, 8, 64)", "q.split(5, 1)[2]",
    "torch.tensor(q.tolist())", "torch.tensor(q[2, 3].item())", "torch.from_numpy(np.array(q.view(torch.int16)))",
    "torch.zeros(8, 64).copy_(q)", "torch.zeros_like(q).add_(1)", "torch.empty_like(q).fill_(2)",
    "torch.addmm(q, q[:, :8], q)", "copy.deepcopy(q[:, 3]).add_(1)", "saved_and_loaded(q[:, 3])",
    "experts[[0], [1]]", "experts[torch.ones(3, 8).bool()]", "experts.permute(1, 0, 2)", "experts[:, 2]",
]  # fmt: skip


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("read", READS)
def test_a_read_gets_the_dequantised_values(read, mode):
    tensors = {"q": quantized(8, 64), "experts": quantized(3, 8, 64)}
    expected = eval(read, globals(), {name: tensor.dequantize(torch.bfloat16) for name, tensor in tensors.items()})
    with MODES[mode]():
        result = eval(read, globals(), tensors)
    assert not isinstance(result, QuantizedTensor)
    assert result.dtype == expected.dtype and torch.equal(result, expected)


def test_a_cast_rounds_once():
    tensor = quantized(8, 64, format="fp8_row")
    assert torch.equal(tensor.float(), tensor.dequantize())
    assert not torch.equal(tensor.float(), tensor.dequantize(torch.bfloat16).float())


def test_printing_shows_the_format_and_the_values():
    tensor = gs.quantize(torch.full((1, 32), 1.5), "mxfp4")
    assert "format='mxfp4'" in repr(tensor) and "1.5000" in repr(tensor) and "1.5000" in f"{tensor[0]}"
    assert "meta" in repr(tensor.to("meta"))


def test_a_gradient_passes_a_read():
    tensor, x = quantized(8, 64), torch.ones(8, 64, dtype=torch.bfloat16, requires_grad=True)
    (x * tensor + x[0] * tensor[0]).sum().backward()
    assert torch.equal(x.grad[1:], tensor.dequantize(torch.bfloat16)[1:])


VIEWS = [
    "q[1]", "q[-1].T", "q[1].t()", "q.mT", "q.transpose(-1, 1)", "q.permute(0, 2, 1)", "q[::2]", "q[...]", "q[1, 2:-1]",
    "q[:, :, 32:]", "q.mT[:, :32]", "q[0][5:2]", "q.select(0, 2)", "q.unbind()[2]", "q.chunk(2, -1)[1]",
    "q.split(3, 1)[2]", "q.split([1, 2])[1]", "torch.narrow(q, 2, -32, 32)", "q.detach()", "q.data", "q.contiguous()",
]  # fmt: skip


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_between_blocks_stays_quantised_and_sees_a_later_copy(view, mode):
    tensor, new = quantized(3, 8, 64), quantized(3, 8, 64)
    with MODES[mode]():
        result = eval(view, globals(), {"q": tensor})
    tensor.copy_(new)
    assert isinstance(result, QuantizedTensor)
    assert torch.equal(result.dequantize(), eval(view, globals(), {"q": new.dequantize()}))


def test_a_tensor_made_in_inference_mode_has_views_outside_it():
    with torch.inference_mode():
        tensor = quantized(8, 64)
    assert torch.equal(tensor.t()[:, 2:4].view(64, 2), tensor.dequantize(torch.bfloat16).T[:, 2:4])


WRITES = [
    "q.mul_(2)", "q += 1", "q **= 2", "q[0] = x[0]", "q[:] = 0", "q[[0, 1]] = 1", "q[q > 0] = 0", "q.data += x",
    "q.data = q.data + x", "q.data.copy_(x)", "q.copy_(x)", "q.T.zero_()", "q.view(-1).zero_()", "q[:, 3].fill_(0)",
    "q.flatten()[0] = 1", "q.reshape(-1).view(4, -1)[1].zero_()", "q.split(3)[0].add_(1)", "q.split(3, 1)[0].add_(1)",
    "q.unbind()[0].zero_()", "q.diagonal().zero_()", "q.view(torch.int16).zero_()", "q.detach().zero_()",
    "q.contiguous().zero_()", "q.bfloat16().zero_()", "q.type_as(x).zero_()", "torch.atleast_3d(q).zero_()",
    "q.as_strided((2,), (1,)).zero_()", "torch.add(x, x, out=q)", "torch.add(x, x, out=q.view(8, 64))",
    "torch.mm(x[:, :8], x, out=q)", "torch.mm(x[:, :8], q, out=q.view(8, 64))", "torch._foreach_add_([q], 1)",
    "nn.init.zeros_(q)", "nn.init.kaiming_uniform_(q)", "nn.init.trunc_normal_(q)", "nn.init.eye_(q)",
    "F.relu(q, inplace=True)", "F.embedding(torch.tensor([1]), q, max_norm=0.1)", "q.t_()", "q.resize_(4)",
    "q.set_(x)", "x.set_(q)", "x.data = q; x + 1", "q[0].data = x[0]", "q.apply_(abs)",
    "q.view(torch.int16).numpy()[0] = 0", "np.asarray(q.view(torch.int16))[0] = 0", "torch.from_dlpack(q)",
    "q.data_ptr()", "q[0].data_ptr()", "q.untyped_storage().data_ptr()",
]  # fmt: skip


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_that_we_lack_raises(write, mode):
    tensor = quantized(8, 64)
    before = tensor.dequantize()
    message = "QuantizedTensor|read-only|invalid python storage"
    with MODES[mode](), pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        exec(write, globals(), {"q": tensor, "x": torch.ones(8, 64, dtype=torch.bfloat16), "np": np, "F": F})
    assert torch.equal(tensor.dequantize(), before)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("write", ["q[1] = new", "q.data[1].copy_(new)", "q.mT[1] = new.T", "q.unbind()[1].copy_(new)"])
def test_a_quantised_tensor_can_be_written_through_a_view(write, mode):
    tensor, new = quantized(3, 8, 64), quantized(8, 64)
    with MODES[mode]():
        exec(write, globals(), {"q": tensor, "new": new})
    assert torch.equal(tensor.dequantize()[1], new.dequantize())


def test_a_copy_between_the_passes_is_noticed_by_autograd():
    weight, x = quantized(8, 64), torch.ones(2, 64, dtype=torch.bfloat16, requires_grad=True)
    result = F.linear(x, weight)
    weight.copy_(quantized(8, 64))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_assigning_data_replaces_the_parts(device):
    parameter, new = nn.Parameter(quantized(8, 64).to(device)), quantized(5, 16, format="fp8", dtype=torch.float16).T
    parameter.data = new
    assert isinstance(parameter, nn.Parameter) and parameter._codes is new._codes
    assert (parameter.format, parameter.shape, parameter.dtype) == ("fp8", (16, 5), torch.float16)
    assert parameter.is_cpu and torch.equal(parameter + 0, new + 0)


def test_it_stays_frozen():
    parameter = nn.Parameter(quantized(8, 64))
    parameter.requires_grad = True
    assert parameter.requires_grad_() is parameter and not parameter.requires_grad


@pytest.mark.parametrize("way", [copy.copy, copy.deepcopy, saved_and_loaded, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("format", ["fp8_row", "mxfp4"])
def test_a_copy_keeps_the_dtype_and_whether_it_is_a_parameter(way, format):
    tensor = quantized(8, 64, format=format, dtype=torch.float16).T
    for original in (tensor, nn.Parameter(tensor)):
        again = way(original)
        assert isinstance(again, nn.Parameter) == (original is not tensor)
        assert (again.format, again.dtype, again.shape) == (format, torch.float16, (64, 8))
        assert torch.equal(again.dequantize(), tensor.dequantize())
    first, second = way([tensor, tensor])
    assert first is second


@pytest.mark.parametrize(("way", "shares"), [(copy.copy, True), (copy.deepcopy, False), (torch.clone, False)])
def test_a_copy_shares_both_parts_or_neither(way, shares):
    old, new = (gs.quantize(size * torch.randn(4, 8), "fp8_row") for size in (1, 100))
    expected = (new if shares else old).dequantize()
    way(old).copy_(new)
    assert torch.equal(old.dequantize(), expected)


PRODUCTS = [
    "q @ x", "x @ q", "x @ q.T", "q @ q.T", "torch.matmul(q, x)", "torch.mm(x, q)", "x.mm(q)", "q.matmul(x)",
    "F.linear(x, q)", "F.linear(x, weight=q)", "q[:, :] @ x", "F.linear(q.view(32, 32), q)",
]  # fmt: skip


@pytest.mark.parametrize("product", PRODUCTS)
def test_pytorch_s_spellings_of_a_product_never_dequantise(product, monkeypatch):
    tensor, x = quantized(32, 32, format="fp8_row"), torch.randn(32, 32).bfloat16()
    expected = eval(product, globals(), {"q": tensor.double(), "x": x.double()})
    if "view" not in product:
        monkeypatch.setattr(QuantizedTensor, "dequantize", None)
    with torch.autocast("cpu", torch.bfloat16):
        result = eval(product, globals(), {"q": tensor, "x": x})
    torch.testing.assert_close(result, expected.bfloat16(), atol=0.06, rtol=0.02)


def test_the_nominal_dtype_does_not_decide_a_product_s():
    tensor = quantized(32, 32, format="fp8_row", dtype=torch.float32)
    assert (tensor @ tensor.T).dtype == torch.bfloat16
    assert (tensor @ torch.ones(32, 2).half()).dtype == torch.float16


def test_nothing_imports_dynamo():
    code = """
import copy, sys, torch, gemmsmith as gs
layer = copy.deepcopy(gs.nn.Linear(32, 8, format="mxfp4")).half()
layer.load_state_dict(layer.state_dict())
gs.quantize(torch.ones(4, 32), "fp8").t()[:, 1].sum()
sys.exit("torch._dynamo" in sys.modules)"""
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path!r}{code}"], check=True)

"""Two operators on plain parts, called as the library calls its own."""

import torch
from torch import Tensor

from gemmsmith.formats import codec
from gemmsmith.formats.table import FORMATS
from gemmsmith.frontend.quantized import Form, QuantizedTensor, parts_of, wrap_parts


def _values(codes, scales, format, transposed):
    return QuantizedTensor(codes, scales, Form(format, transposed, torch.float32)).dequantize()


@torch.library.custom_op("toy::product", mutates_args=())
def _product(x: Tensor, codes: Tensor, scales: Tensor, format: str, transposed: bool) -> Tensor:
    return x @ _values(codes, scales, format, transposed)


@_product.register_fake
def _(x, codes, scales, format, transposed):
    return x.new_empty(x.shape[0], codes.shape[0] if transposed else codes.shape[1] * FORMATS[format].codes_per_byte)


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs[1:3])
    ctx.format, ctx.transposed = inputs[3:]


def _backward(ctx, grad):
    return _product(grad, *ctx.saved_tensors, ctx.format, not ctx.transposed), None, None, None, None


_product.register_autograd(_backward, setup_context=_save)


@torch.library.custom_op("toy::quantize", mutates_args=())
def _quantize(x: Tensor, format: str) -> tuple[Tensor, Tensor]:
    return codec.quantized(x, FORMATS[format], FORMATS[format].code_dtypes[0])


@_quantize.register_fake
def _(x, format):
    row = FORMATS[format]
    codes = x.new_empty((*x.shape[:-1], x.shape[-1] // row.codes_per_byte), dtype=row.code_dtypes[0])
    return codes, codec.empty_scales(row.scales_shape(x.shape), row, x.device)


def product(x, weight):
    form = weight._form
    return torch.ops.toy.product.default(x, *parts_of(weight), form.format, form.transposed)


def quantize(x, format):
    codes, scales = torch.ops.toy.quantize.default(x.detach(), format)
    return wrap_parts(codes, scales, Form(format, False, x.dtype))


# It stands for a product's spelling, whose handler runs inside `__torch_function__`.
QuantizedTensor.implements(torch.kron)(product)


class Model(torch.nn.Module):
    def __init__(self, case, format):
        super().__init__()
        self.case, self.format = case, format
        if case in WITH_WEIGHTS:
            self.weight = torch.nn.Parameter(quantize(torch.randn(64, 64), format), requires_grad=False)
            self.experts = torch.nn.Parameter(quantize(torch.randn(3, 64, 64), format), requires_grad=False)
        if case == "attribute":
            self.held = quantize(torch.randn(64, 64), format)

    def inputs(self, tokens):
        x = torch.randn(tokens, 64)
        return (x, quantize(torch.randn(tokens, 64), self.format)) if "input" in self.case else (x,)

    def forward(self, x, given=None):
        return CASES[self.case](self, x, given)


WITH_WEIGHTS = {
    "parameter": lambda model, x, given: product(x, model.weight),
    "spelling": lambda model, x, given: torch.kron(x, model.weight) + torch.kron(x, model.experts[1].T),
    "transpose": lambda model, x, given: product(x, model.weight.T),
    "expert": lambda model, x, given: product(x, model.experts[1]) + product(x, model.experts.mT[2]),
    "narrow": lambda model, x, given: product(x, model.weight.narrow(1, 32, 32)),
    "made beside a parameter": lambda model, x, given: product(product(x, model.weight), quantize(x, model.format).T),
    "view returned": lambda model, x, given: (x + 1, model.experts[1].T),
    "joined": lambda model, x, given: product(x, QuantizedTensor.cat([model.weight, model.experts[0]]).T),
    "from parts": lambda model, x, given: product(
        x, QuantizedTensor.from_parts(model.experts[0].codes, model.experts[1].scales, model.format)
    ),
    "read": lambda model, x, given: x * model.weight[:, 3] + model.weight.double().sum() + model.weight.dequantize()[0],
}
CASES = WITH_WEIGHTS | {
    "attribute": lambda model, x, given: product(x, model.held) + torch.kron(x, model.held.T),
    "input": lambda model, x, given: product(x.T, given),
    "view of an input": lambda model, x, given: product(x, given.T),
    "made": lambda model, x, given: product(x.T, quantize(x, model.format)),
    "view of one made": lambda model, x, given: product(x.T, quantize(x, model.format).narrow(1, 32, 32)),
    "made by the class": lambda model, x, given: product(
        x.T, QuantizedTensor(*torch.ops.toy.quantize(x.detach(), model.format), Form(model.format))
    ),
    "parts of one made": lambda model, x, given: (
        x + quantize(x, model.format).dequantize(),
        quantize(x, model.format).codes.view(torch.uint8),
        quantize(x, model.format).scales.float(),
    ),
    "returned": lambda model, x, given: (x + 1, quantize(x * 2, model.format)),
}

"""One kernel gives an activation and, from the same fp32 values, its column sums and its absolute maximum."""

import torch
import torch.nn.functional as F

import gemmsmith as gs


def layer(x, weight, bias):
    y = F.gelu(F.linear(x, weight, bias))
    return y, y.float().sum(0), y.abs().amax()


device = "cuda" if torch.cuda.is_available() else "cpu"
inputs = [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in ((200, 128), (384, 128), (384,))]
fused = gs.fuse(layer)

print(gs.explain(fused, *inputs, gpu="h100"))
for result, exact in zip(fused(*inputs), layer(*(tensor.double() for tensor in inputs)), strict=True):
    assert (result - exact).norm() < 2**-8 * exact.norm()

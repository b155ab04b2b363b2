"""Trains a gated MLP in two forward kernels: both projections with the gate, then the output with the residual."""

import torch
import torch.nn.functional as F

import gemmsmith as gs


@gs.fuse
def mlp(x, gate_up, down):
    gate, up = F.linear(x, gate_up).chunk(2, dim=-1)
    return x + F.linear(F.silu(gate) * up, down)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(512, 64, device=device)
target = x + x.abs()
weights = [(torch.randn(shape, device=device) / 16).requires_grad_() for shape in ((256, 64), (64, 128))]
optimiser = torch.optim.Adam(weights, lr=1e-2)

losses = []
for _ in range(60):
    with torch.autocast(device, dtype=torch.bfloat16):
        loss = F.mse_loss(mlp(x, *weights), target)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    losses.append(loss.item())

print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
assert losses[-1] < losses[0] / 4

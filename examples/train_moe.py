"""Trains a small mixture of experts, and its router, to fit a function that differs between clusters of tokens."""

import torch
import torch.nn.functional as F

import gemmsmith as gs

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
experts, top_k, width, inner = 4, 2, 32, 32

cluster = torch.randint(experts, (512,), device=device)
x = torch.randn(experts, width, device=device)[cluster] + torch.randn(512, width, device=device) / 2
target = x * torch.randn(experts, width, device=device)[cluster]

shapes = (experts, width), (experts, 2 * inner, width), (experts, width, inner)
router, gate_up, down = ((torch.randn(shape, device=device) / 8).requires_grad_() for shape in shapes)
optimiser = torch.optim.Adam([router, gate_up, down], lr=1e-2)

losses = []
for _ in range(60):
    with torch.autocast(device, dtype=torch.bfloat16):
        scores, ids = gs.linear(x, router).topk(top_k)
        loss = F.mse_loss(gs.moe(x, gate_up, down, ids, scores.softmax(-1)), target)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    losses.append(loss.item())

print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
assert losses[-1] < losses[0] / 4

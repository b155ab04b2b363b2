"""Trains an MLP whose hidden units and tokens are both divided among the ranks.

torchrun --standalone --nproc-per-node 2 examples/distributed/train_mlp.py
"""

import os

import torch
import torch.distributed as dist

import gemmsmith as gs

has_own_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_own_gpu else torch.device("cpu")
if has_own_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if has_own_gpu else "gloo")
rank, size = dist.get_rank(), dist.get_world_size()

torch.manual_seed(rank)
communicator = gs.distributed.Communicator(chunks=2)
model = torch.nn.Sequential(
    gs.distributed.ColumnParallelLinear(16, 32 * size, group=communicator, activation="relu", device=device),
    gs.distributed.RowParallelLinear(32 * size, 16, group=communicator, device=device),
)
optimiser = torch.optim.Adam(model.parameters(), lr=2e-2)
x = torch.randn(64, 16, device=device)  # This rank's tokens.

losses = []
for _ in range(20):
    loss = (model(x) - x.abs()).square().mean() / size  # The whole loss is the sum of the ranks'.
    optimiser.zero_grad()
    loss.backward()  # Every parameter gets its whole gradient, so nothing is left to reduce.
    optimiser.step()
    losses.append(loss.detach())

losses = torch.stack(losses)
dist.all_reduce(losses)
if rank == 0:
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
assert losses[-1] < losses[0] / 2
dist.destroy_process_group()

"""Trains MLP blocks and a head in FP8, with FSDP2 over tensor parallelism and the fused loss.

torchrun --nproc-per-node 4 examples/distributed/train_sharded.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gemmsmith as gs

WIDTH, CLASSES = 128, 50


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(CLASSES, WIDTH), nn.RMSNorm(WIDTH)
        self.blocks = nn.ModuleList(gs.nn.GatedMLP(WIDTH, 2 * WIDTH) for _ in range(2))
        self.loss = gs.nn.LinearCrossEntropy(WIDTH, CLASSES)

    def forward(self, tokens, targets):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = hidden + block(self.norm(hidden))
        return self.loss(hidden, targets)


has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpus else torch.device("cpu")
dist.init_process_group("nccl" if has_gpus else "gloo", device_id=device if has_gpus else None)
mesh = dist.init_device_mesh(device.type, (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))

torch.manual_seed(0)
model = gs.nn.convert(Model().to(device, torch.bfloat16), recipe="fp8_block", ignore=["loss"])
plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
for block in model.blocks:
    fully_shard(parallelize_module(block, mesh["tensor"], plan), mesh=mesh["data"])
fully_shard(model, mesh=mesh["data"])

optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2, foreach=False), []
torch.manual_seed(mesh["data"].get_local_rank())  # The ranks that share a layer read the same tokens.
for _ in range(8):
    tokens = torch.randint(CLASSES, (128,), device=device)
    losses.append(model(tokens, (tokens + 1) % CLASSES))
    losses[-1].backward()
    optimizer.step()
    optimizer.zero_grad()
if dist.get_rank() == 0:
    print(f"loss {losses[0].item():.2f} -> {losses[-1].item():.2f}")
dist.destroy_process_group()

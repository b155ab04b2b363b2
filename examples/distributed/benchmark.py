"""Checks and times both overlapped products against PyTorch's transfer and product, one after the other.

torchrun --standalone --nproc-per-node 8 examples/distributed/benchmark.py

Each runs by the group's collectives and, on GPUs, over symmetric memory, where on Hopper it overlaps in its kernel.
The default sizes are those of Llama-3-70B's MLP. Each time is the median of five rounds, on the slowest rank.
"""

import argparse
import itertools
import os
import time
from functools import partial

import torch
import torch.distributed as dist

import gemmsmith as gs

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--tokens", type=int, default=8192)
parser.add_argument("--hidden", type=int, default=8192)
parser.add_argument("--intermediate", type=int, default=28672)
parser.add_argument("--chunks", type=int, nargs="+", default=[1, 2, 4])
parser.add_argument("--reserved-sms", type=int)
parser.add_argument("--symmetric-memory", action=argparse.BooleanOptionalAction, help="only that path, or the other")
parser.add_argument("--repeats", type=int, default=10, help="calls in a round")
options = parser.parse_args()

has_own_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_own_gpu else torch.device("cpu")
if has_own_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if has_own_gpu else "gloo")
rank, size = dist.get_rank(), dist.get_world_size()
if options.tokens % size or options.intermediate % size:
    parser.error(f"--tokens and --intermediate must be multiples of the {size} ranks")

paths = sorted({False, has_own_gpu}) if options.symmetric_memory is None else [options.symmetric_memory]

torch.manual_seed(rank)
rows, inner = options.tokens // size, options.intermediate // size
x, gate_up, hidden, down = (
    torch.randn(shape, dtype=torch.bfloat16, device=device)
    for shape in ((rows, options.hidden), (2 * inner, options.hidden), (options.tokens, inner), (options.hidden, inner))
)
# The second names are those of PyTorch 2.11.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def gather_then_multiply():
    whole = x.new_empty(options.tokens, options.hidden)
    all_gather(whole, x)
    return whole @ gate_up.T


def multiply_then_scatter():
    reduce_scatter(shard := torch.empty_like(x), hidden @ down.T)
    return shard


def now():
    if has_own_gpu:
        torch.cuda.synchronize()
    return time.perf_counter()


def microseconds(call):
    call()
    rounds = []
    for _ in range(5):
        dist.barrier()
        start = now()
        for _ in range(options.repeats):
            call()
        rounds.append((now() - start) / options.repeats * 1e6)
    slowest = torch.tensor(rounds, device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.median().item()


def race(name, serial, operands, **settings):
    expected, baseline = serial().float(), microseconds(serial)
    settings |= {"reserved_sms": options.reserved_sms, "check": False}
    for is_symmetric, chunks in itertools.product(paths, options.chunks):
        communicator = gs.distributed.Communicator(chunks=chunks, symmetric_memory=is_symmetric, **settings)
        call = partial(getattr(communicator, name), *operands)
        first, ours = call(), microseconds(call)
        assert (first - expected).norm() < 0.02 * expected.norm(), "a wrong result"
        assert torch.equal(first, call()), "other bits on another run"
        label = name + (", bf16 partial sums" if "partial_dtype" in settings else "")
        if rank == 0:
            path = "symmetric" if is_symmetric else dist.get_backend()
            print(f"{label:42} {path:>9} {chunks:6} {baseline:10.0f} {ours:10.0f} {baseline / ours:8.2f}")


if rank == 0:
    print(f"{size} ranks on {torch.cuda.get_device_name() if has_own_gpu else 'the CPU'}")
    print(f"{'':42} {'path':>9} {'chunks':>6} {'serial µs':>10} {'ours µs':>10} {'speed-up':>8}")
race("all_gather_matmul", gather_then_multiply, (x, gate_up.T))
race("matmul_reduce_scatter", multiply_then_scatter, (hidden, down.T))
race("matmul_reduce_scatter", multiply_then_scatter, (hidden, down.T), partial_dtype=torch.bfloat16)
dist.destroy_process_group()

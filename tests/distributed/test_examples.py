"""The scripts for torchrun, in the processes that are already joined."""

import contextlib
import io
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from tests.distributed.ranks import worlds

EXAMPLES = Path(__file__).parents[2] / "examples" / "distributed"


def printed_by(world, name, arguments=""):
    with (
        mock.patch.dict(os.environ, LOCAL_RANK=str(world.rank), LOCAL_WORLD_SIZE=str(world.size)),
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        mock.patch.object(torch.cuda, "device_count", lambda: 0),
        mock.patch.object(sys, "argv", [name, *arguments.split()]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(EXAMPLES / name))
    return printed.getvalue()


@worlds(4)
def test_the_mlp_trains(world):
    assert printed_by(world, "train_mlp.py").startswith("loss") == (world.rank == 0)


@worlds(4)
def test_the_benchmark_prints_a_row_for_each_case(world):
    table = printed_by(world, "benchmark.py", "--tokens 8 --hidden 8 --intermediate 16 --chunks 2 --repeats 1")
    assert table.count("matmul") == (3 if world.rank == 0 else 0)


@worlds(4)
def test_the_sharded_model_learns_in_fp8(world):
    words = printed_by(world, "train_sharded.py").split()
    assert not words if world.rank else float(words[3]) < float(words[1]) / 2

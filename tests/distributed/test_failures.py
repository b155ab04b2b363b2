import os
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import gemmsmith as gs
from gemmsmith.distributed.communicator import link_of
from tests.distributed import claims
from tests.distributed.ranks import PATIENCE, Ranks, worlds

ONES = torch.ones(6, 32)
LAYER = {
    "x": ONES,
    "gate_up": torch.ones(1, 8, 32),
    "down": torch.ones(1, 32, 4),
    "expert_ids": torch.zeros(6, 2).long(),
    "expert_weights": torch.ones(6, 2),
}


def assert_all_raise(world, function, good, cases):
    """Only the last rank's call is changed. Afterwards the group still works."""
    for change, error, message in cases:
        with pytest.raises(error, match=message):
            function(**good | {"group": world.group} | (change if world.rank == world.size - 1 else {}))
    claims.assert_transfers_are_exact(world, world.communicator())


SHARED_CASES = [
    ({"chunks": 2}, ValueError, "chunks is None on rank 0 and 2 on rank 2"),
    ({"chunks": 0}, ValueError, "chunks must be 1 or more"),
    ({"reserved_sms": 1.5}, TypeError, "reserved_sms must be an integer"),
    ({"check": "yes"}, TypeError, "check must be True or False"),
    ({"bias": torch.ones(5)}, ValueError, "bias has shape"),
    ({"bias": torch.ones(6).half()}, TypeError, "bias is torch.float16"),
    ({"activation": "é" * 5000}, ValueError, "activation='éé"),
    ({"activation": lambda z: z.softmax(-1)}, ValueError, "softmax"),
    ({"alpha": "2"}, TypeError, "alpha must be a real number"),
    ({"out_dtype": torch.int32}, TypeError, "out_dtype must be"),
    ({"out_dtype": "fp7"}, ValueError, "out_dtype='fp7'"),
    ({"schedule": "fast"}, TypeError, "schedule must be"),
    ({"schedule": gs.Schedule(split_k=2)}, ValueError, "schedule is None on rank 0"),
]


@worlds(3)
def test_one_rank_that_is_wrong_makes_all_raise_in_a_gather(world):
    cases = [
        ({"a_shard": ONES[:5]}, ValueError, r"a_shard's shape is \(6, 32\) on rank 0 and \(5, 32\) on rank 2"),
        ({"a_shard": ONES.half(), "b": ONES.T.half()}, ValueError, "a_shard's type"),
        ({"a_shard": gs.quantize(ONES, "fp8")}, ValueError, "a_shard's type"),
        ({"a_shard": claims.leaf(ONES)}, ValueError, "a_shard.requires_grad is False on rank 0"),
        ({"a_shard": gs.quantize(torch.ones(32, 32), "fp8_row").T}, ValueError, "a_shard is a transposed"),
        ({"a_shard": gs.quantize(torch.ones(32, 32), "mxfp8").T}, ValueError, "a_shard is a transposed"),
        ({"a_shard": gs.quantize(ONES[None], "fp8")}, ValueError, "a_shard .* must be a matrix"),
        ({"a_shard": None}, TypeError, "a_shard must be a tensor"),
        ({"a_shard": ONES.int()}, TypeError, "a_shard is torch.int32"),
        ({"a_shard": ONES.to_sparse()}, TypeError, "a_shard must be a dense tensor"),
        ({"a_shard": ONES.to("meta")}, ValueError, "a_shard is on meta"),
        ({"b": ONES}, ValueError, r"b has shape \(6, 32\)"),
        ({"b": ONES.T.half()}, TypeError, "b is torch.float16"),
        ({"return_gathered": 1}, TypeError, "return_gathered"),
    ]
    assert_all_raise(world, gs.distributed.all_gather_matmul, {"a_shard": ONES, "b": ONES.T}, cases + SHARED_CASES)


@worlds(3)
def test_one_rank_that_is_wrong_makes_all_raise_in_a_scatter(world):
    cases = [
        ({"a": ONES[:3]}, ValueError, "a's shape before K"),
        ({"a": ONES[:5]}, ValueError, "3 ranks must divide"),
        ({"b_shard": ONES[:5].T}, ValueError, "b_shard's number of columns is 6 on rank 0 and 5 on rank 2"),
        ({"bias": torch.ones(6)}, ValueError, "bias is None on rank 0"),
        ({"alpha": 2}, ValueError, "alpha is 1.0 on rank 0"),
        ({"activation": "relu"}, ValueError, "activation is None on rank 0"),
    ]
    assert_all_raise(world, gs.distributed.matmul_reduce_scatter, {"a": ONES, "b_shard": ONES.T}, cases + SHARED_CASES)


@worlds(3)
def test_one_rank_that_is_wrong_makes_all_raise_in_moe(world):
    cases = [
        ({"gate_up": torch.ones(2, 8, 32), "down": torch.ones(2, 32, 4)}, ValueError, "gate_up's shape"),
        ({"expert_ids": torch.zeros(6, 1).long(), "expert_weights": torch.ones(6, 1)}, ValueError, "top_k"),
        ({"down": claims.leaf(LAYER["down"])}, ValueError, "requires_grad"),
        ({"expert_ids": torch.zeros(5, 2).long()}, ValueError, "expert_ids has shape"),
        ({"expert_ids": torch.zeros(6, 2)}, TypeError, "expert_ids is torch.float32"),
        ({"down": None}, TypeError, "down must be a tensor"),
        ({"x": ONES[0]}, ValueError, "x has shape"),
        ({"out_dtype": "fp7"}, ValueError, "out_dtype='fp7'"),
    ]
    assert_all_raise(world, gs.distributed.moe, LAYER, cases)


def test_different_calls_raise_and_the_others_learn_who_was_wrong(world):
    communicator = world.communicator()
    with pytest.raises(ValueError, match="the call is all_gather on rank 0 and reduce_scatter on rank 1"):
        (communicator.reduce_scatter if world.rank else communicator.all_gather)(ONES)
    with pytest.raises(TypeError, match="^tensor is torch.int32" if world.rank else "^on rank 1, tensor is"):
        communicator.reduce_scatter(ONES.int() if world.rank else ONES)


def test_bad_settings_are_named(world):
    distributed = gs.distributed
    for call, error, message in (
        (lambda: distributed.Communicator("world"), TypeError, "group must be"),
        (lambda: distributed.Communicator(dist.GroupMember.NON_GROUP_MEMBER), ValueError, "group does not include"),
        (lambda: world.communicator(partial_dtype=torch.int8), TypeError, "partial_dtype"),
        (lambda: distributed.Communicator(world.group, symmetric_memory=True).all_gather(ONES), ValueError, "a GPU"),
        (lambda: distributed.ColumnParallelLinear(4, 5, group=world.group), ValueError, "out_features=5"),
        (lambda: distributed.RowParallelLinear(5, 4, group=world.group), ValueError, "in_features=5"),
        (lambda: distributed.RowParallelLinear.from_linear(ONES), TypeError, "linear must be"),
    ):
        with pytest.raises(error, match=message):
            call()


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_from_linear_refuses_what_it_would_not_copy(world):
    for kind in (gs.distributed.ColumnParallelLinear, gs.distributed.RowParallelLinear):
        for name, setting in (("activation", "relu"), ("activation_format", "fp8_row"), ("recipe", "fp8_block")):
            with pytest.raises(ValueError, match=f"linear has {name}={setting!r}"):
                kind.from_linear(gs.nn.Linear(32, 4, **{name: setting}), group=world.group)
        with pytest.raises(TypeError, match="Doubled, whose own forward"):
            kind.from_linear(Doubled(32, 4), group=world.group)

    torch.manual_seed(0)
    whole = gs.nn.Linear(32, 16, activation="relu")
    column = gs.distributed.ColumnParallelLinear.from_linear(whole, group=world.group, activation="relu")
    torch.testing.assert_close(column(ONES), whole(ONES).repeat(2, 1).chunk(2, 1)[world.group.rank()])


def test_symmetric_memory_is_refused_under_nvshmem(monkeypatch):
    group = SimpleNamespace(rank=lambda: 0, size=lambda: 1)
    monkeypatch.setattr("gemmsmith.distributed.checks.checked_group", lambda _: group)
    communicator, on_gpu = (
        gs.distributed.Communicator(symmetric_memory=True),
        SimpleNamespace(device=torch.device("cuda")),
    )
    monkeypatch.setattr("gemmsmith.internals.symmetric_backend", lambda _: "CUDA")
    assert link_of(communicator, "a", on_gpu)
    monkeypatch.setattr("gemmsmith.internals.symmetric_backend", lambda _: "NVSHMEM")
    with pytest.raises(ValueError, match="NVSHMEM back end"):
        link_of(communicator, "a", on_gpu)


def test_a_group_is_needed(monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    with pytest.raises(ValueError, match="init_process_group"):
        gs.distributed.all_gather_matmul(ONES, ONES.T)


def lose_a_rank(world, exits):
    """A Gloo group is unusable after its first error, so each call gets its own."""
    calls = [
        lambda group: gs.distributed.all_gather_matmul(ONES, ONES.T, group, chunks=2, check=False),
        lambda group: gs.distributed.matmul_reduce_scatter(ONES, ONES.T, group, chunks=2, check=False),
        lambda group: gs.distributed.moe(**LAYER, group=group),
    ]
    groups = [dist.new_group(timeout=PATIENCE) for _ in calls]
    dist.barrier()
    if world.rank == 1:
        return os._exit(1) if exits else world.store.wait(["done"], PATIENCE)
    for call, group in zip(calls, groups, strict=True):
        group.set_timeout(timedelta(seconds=0.3))
        start = time.monotonic()
        with pytest.raises(RuntimeError):
            call(group)
        assert time.monotonic() - start < PATIENCE.total_seconds() / 2
    world.store.set("done", "")


@pytest.mark.parametrize("exits", [True, False], ids=["exits", "hangs"])
def test_a_lost_rank_gives_an_error_within_the_timeout(tmp_path_factory, exits):
    Ranks(2, "cpu", tmp_path_factory).run(lose_a_rank, {"exits": exits}, 2, dying=1)

"""The tile scheduler, built for the host and fed the planner's own grids."""

import collections
import ctypes
import itertools
import random
import subprocess
from pathlib import Path

import pytest

import gemmsmith as gs
from gemmsmith.backends.hopper.arguments import new_arguments
from gemmsmith.backends.hopper.source import KERNEL_FOLDER
from gemmsmith.planning.grid import slots_and_locks
from tests.simulator import COMPILER
from tests.support import meta

pytestmark = pytest.mark.skipif(not COMPILER, reason="needs g++")

Unit = collections.namedtuple("Unit", "batch row column begin end lock index count deferred worker")
KINDS = {None: 0, "last_arrival": 1, "serial": 1, "cluster": 2, "local": 3, "linear": 4, "tree": 4}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    target = tmp_path_factory.mktemp("scheduler") / "scheduler.so"
    source = Path(__file__).with_name("list_units.cpp")
    subprocess.run([COMPILER, "-std=c++20", "-shared", "-fPIC", f"-I{KERNEL_FOLDER}", source, "-o", target], check=True)
    return ctypes.CDLL(target)


def random_plans(reduction):
    draw = random.Random(0)
    for _ in range(120):
        fields = {"raster": draw.choice(["row", "column"]), "swizzle": draw.randint(1, 7), "reduction": reduction}
        if reduction in ("linear", "tree"):
            fields |= {"blocks": draw.randint(1, 40), "whole_waves": draw.choice([None, 0, 1, 50])}
        else:
            fields["split_k"] = splits = draw.randint(3, 14) if reduction else 1
            if reduction in ("cluster", "local"):
                fields["on_chip_splits"] = 3
            elif draw.random() < 0.7:
                fields |= {"distribution": "persistent", "blocks": draw.choice([None, splits * draw.randint(1, 5)])}
            else:
                fields["distribution"] = "tile"
        batches, m, n, k = (
            draw.randint(1, 3),
            draw.randint(1, 400),
            draw.randint(1, 400),
            draw.choice([0, 64, draw.randrange(2000)]),
        )
        schedule = gs.Schedule(tile=(64, 64, 64), cluster=(1, 1), swap=False, **fields)
        yield gs.explain(gs.matmul, meta(batches, m, k), meta(batches, k, n), schedule=schedule, gpu="h100").plans[0]


def units_of(library, plan):
    """In the order in which each worker takes them."""
    grid, rows = new_arguments(plan.gemm, plan)[0].grid, (ctypes.c_uint32 * 9 * 4096)()
    for worker, split in itertools.product(range(grid.workers), range(plan.config.cluster_blocks)):
        count = library.units(KINDS[plan.schedule.reduction], ctypes.byref(grid), worker, split, rows)
        yield from (Unit(*row, worker) for row in rows[:count])


def by_tile(units):
    tiles = collections.defaultdict(list)
    for unit in units:
        tiles[unit[:3]].append(unit)
    return {tile: sorted(parts, key=lambda unit: unit.index) for tile, parts in tiles.items()}


@pytest.mark.parametrize("reduction", list(KINDS))
def test_every_k_step_of_every_tile_is_covered_once_and_in_order(library, reduction):
    for plan in random_plans(reduction):
        grid, tiles = plan.choice.grid, by_tile(units_of(library, plan))
        assert set(tiles) == set(
            itertools.product(range(plan.gemm.batches), range(grid.tile_rows), range(grid.tile_columns))
        )
        for parts in tiles.values():
            assert [step for part in parts for step in range(part.begin, part.end)] == list(range(grid.k_steps))
            assert all(part.deferred < max(1, part.end - part.begin) for part in parts)
            assert len({(part.lock, part.count) for part in parts}) == 1
            blocks = plan.config.cluster_blocks
            assert [part.index for part in parts] == sorted(list(range(parts[0].count)) * blocks)


@pytest.mark.parametrize("reduction", ["serial", "linear"])
def test_a_worker_waits_only_for_the_ticket_before_its_own(library, reduction):
    waits = 0
    for plan in random_plans(reduction):
        for parts in by_tile(units_of(library, plan)).values():
            assert all(later.worker == earlier.worker + 1 for earlier, later in itertools.pairwise(parts))
            waits += len(parts) - 1
    assert waits > 100


@pytest.mark.parametrize("reduction", ["last_arrival", "serial", "linear", "tree"])
def test_peers_share_no_slot_and_fit_the_workspace(library, reduction):
    for plan in random_plans(reduction):
        shared = [parts for parts in by_tile(units_of(library, plan)).values() if len(parts) > 1]
        slots = locks = [parts[0].lock for parts in shared]
        if reduction in ("last_arrival", "tree"):
            slots = [library.slot(reduction == "tree", *unit[5:8]) for parts in shared for unit in parts]
        for used, room in zip((slots, locks), slots_and_locks(plan.schedule.reduction, plan.choice.grid), strict=True):
            assert len(set(used)) == len(used)
            assert all(number < room for number in used)


def test_stream_k_shares_differ_by_at_most_one_step(library):
    for plan in random_plans("linear"):
        if plan.schedule.whole_waves == 0:
            steps = dict.fromkeys(range(plan.schedule.blocks), 0)
            for unit in units_of(library, plan):
                steps[unit.worker] += unit.end - unit.begin
            assert max(steps.values()) - min(steps.values()) <= 1


@pytest.mark.parametrize("tiles", [50, 100, 150, 250])
def test_stream_k_workers_keep_to_a_few_depths_at_a_time(library, tiles):
    schedule = gs.Schedule(tile=(64, 64, 64), cluster=(1, 1), reduction="tree", blocks=132, whole_waves=0)
    (plan,) = gs.explain(
        gs.matmul, meta(640, 64000), meta(64000, tiles // 10 * 64), schedule=schedule, gpu="h100"
    ).plans
    walks = collections.defaultdict(list)
    for unit in units_of(library, plan):
        first = unit.begin + unit.deferred
        walks[unit.worker] += [*range(first, unit.end), *range(unit.begin, first)]
    assert len(walks) == 132
    assert max(len(set(depths)) for depths in zip(*walks.values(), strict=False)) <= 8


@pytest.mark.parametrize("count", range(1, 34))
def test_a_tree_has_logarithmic_depth_and_a_counter_for_each_node(library, count):
    node, children, depth = (ctypes.c_uint32 * 3)(), collections.defaultdict(set), (count - 1).bit_length()
    for index, level in itertools.product(range(count), range(depth)):
        library.tree_node(100, index, count, 2**level, node)
        subtree, sibling, lock = node
        if sibling < count:
            children[lock].add((level, subtree))
    assert sorted(children) == list(range(101, 100 + count))
    assert all(len(pair) == 2 for pair in children.values())

import errno
import json
import os
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.api import tune
from gemmsmith.cli import main
from gemmsmith.planning.plan import Mode
from gemmsmith.runtime import trial
from gemmsmith.runtime import tuning as store
from tests.support import assert_same, ends, exact, h100_plan, meta, needs_nvrtc

WINNER = gs.Schedule(tile=(64, 32, 128), split_k=1)


def in_a_new_process():
    store._tables.clear(), store._warned.clear()


def record(m):
    store.record(h100_plan(m, 1280, 1024, schedule=WINNER), gs.Schedule(), Mode(), 1.0, 2.0)


def is_tuned(m, **options):
    return "tuned" in str(h100_plan(m, 1280, 1024, **options))


@pytest.fixture(params=["interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
def tunable(request, monkeypatch):
    if request.param == "interpreted":
        monkeypatch.setattr(tune, "CANDIDATES", 3)
        monkeypatch.setattr(backends.Kernel, "compile", lambda kernel: None)
    return request.getfixturevalue(request.param)


def test_the_fastest_right_plan_wins_and_later_calls_take_it(tunable, monkeypatch):
    a, b = tunable.operands(40, 72, 300)
    out, bound, timed = tunable.poisoned((40, 72)), [], []
    gs.matmul(a, b, out=out).fill_(7)
    bind, times = backends.bind, trial.Trial.times

    def second_is_wrong(plan, *rest):
        bound.append(plan.schedule)
        return (lambda *_: None) if len(bound) == 2 else bind(plan, *rest)

    def last_is_fastest(self, plans):
        timed.extend(plan.schedule for plan in plans)
        assert all(time > 0 for time in times(self, plans))
        return [100.0 - 5 * index for index in range(len(plans))]

    monkeypatch.setattr(backends, "bind", second_is_wrong)
    monkeypatch.setattr(trial.Trial, "times", last_is_fastest)
    state = torch.get_rng_state()
    winner = gs.tune(gs.matmul, a, b, out=out)
    assert (out == 7).all() and torch.equal(state, torch.get_rng_state())
    assert winner == timed[-1] != timed[0] and bound[1] not in timed
    bound.append(None)
    assert_same(gs.matmul(a, b, out=out), exact(a, b))
    assert bound[-1] == winner
    in_a_new_process()
    assert gs.explain(gs.matmul, a, b, out=out).plans[0].schedule == winner


@pytest.mark.parametrize("kind", ["ragged", "list", "moe", "quantised"])
def test_every_kind_of_call_is_tuned_with_no_candidate_found_wrong(tunable, kind, caplog, monkeypatch):
    monkeypatch.setattr(tune, "CANDIDATES", 3)
    x, weights = tunable.integers(20, 128), tunable.integers(2, 128, 128)
    op, args, kwargs = {
        "ragged": (gs.grouped_matmul, (x, weights), {"offsets": ends(tunable, 3, 9), "bias": x[:2], "alpha": 2.0}),
        "list": (gs.grouped_matmul, ([x, x[:3, 1:]], [weights[0], weights[1, 1:]]), {}),
        "moe": (gs.moe, (x, weights, weights[..., :64], ends(tunable, *[0] * 20)[:, None], x[:, :1]), {}),
        "quantised": (gs.linear, (x, gs.quantize(weights[0], "mxfp4")), {"out_dtype": "mxfp8"}),
    }[kind]
    winner, plans = gs.tune(op, *args, **kwargs), gs.explain(op, *args, **kwargs).plans
    assert winner in [plan.schedule for plan in plans] and all("tuned" in str(plan) for plan in plans)
    assert "other results" not in caplog.text


def test_a_winner_is_for_its_own_problem_and_never_overrides_a_mode_or_a_schedule():
    record(96)
    assert is_tuned(96) and not is_tuned(97) and not is_tuned(96, schedule=gs.Schedule(stages=3))
    for mode in (gs.batch_invariant, lambda: gs.reserve_sms(8)):
        with mode():
            assert not is_tuned(96)


@pytest.mark.no_launch
def test_tuning_under_batch_invariance_changes_nothing(tunable):
    a, b = tunable.operands(40, 72, 300)
    with gs.batch_invariant():
        assert gs.tune(gs.matmul, a, b) == gs.explain(gs.matmul, a, b).plans[0].schedule
    assert not store.path().exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_of_version_1_in_the_manual_is_read(encoding):
    (text,) = re.findall(r"```json\n(.*?)```", (Path(__file__).parents[2] / "docs/tuning.md").read_text(), re.DOTALL)
    store.path().parent.mkdir(exist_ok=True)
    store.path().write_text(text, encoding, newline="\r\n")
    assert is_tuned(96) and h100_plan(96, 1280, 1024).schedule.tile == (64, 32, 128)


def test_a_winner_that_cannot_run_is_passed_over():
    record(96)
    store.path().write_text(store.path().read_text().replace("tile=(64, 32, 128)", "tile=(1, 1, 1)"))
    in_a_new_process()
    assert not is_tuned(96)


def test_an_edited_winner_is_read_whatever_its_spaces_and_a_misspelt_one_is_named():
    record(96)
    text = store.path().read_text()
    store.path().write_text(text.replace("(64, 32, 128)", r"(64,\u00a032,\n128) "))
    in_a_new_process()
    assert is_tuned(96)
    store.path().write_text(text.replace("split_k=", "splits="))
    in_a_new_process()
    with pytest.warns(UserWarning, match="tuning file .* no field 'splits'"):
        assert not is_tuned(96)


def test_writers_at_once_lose_nothing():
    """Each opens the lock file itself, as a process would."""
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(record, range(100, 140)))
    in_a_new_process()
    assert all(map(is_tuned, range(100, 140)))
    assert json.loads(store.path().read_text())["version"] == 1


@pytest.mark.parametrize(
    "text", ['{"version": 2, "gpus": {}}', '{"version": 1, "gp', "", "[]", '{"version": 1, "gpus": {"a": {"b": 1}}}']
)
def test_a_damaged_or_newer_file_gives_one_warning_and_is_kept(text):
    store.path().parent.mkdir(exist_ok=True)
    store.path().write_text(text)
    with warnings.catch_warnings(record=True, action="always") as seen:
        assert not is_tuned(96)
        record(96), record(97)
    assert len(seen) == 1 and "tuning file" in str(seen[0].message)
    assert is_tuned(96) and store.path().read_text() == text


def test_a_file_that_cannot_be_written_gives_a_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GEMMSMITH_TUNING_FILE", str(tmp_path / "file" / "tuning.json"))
    with pytest.warns(UserWarning, match="cannot be written"):
        record(96)
    assert is_tuned(96)


def assert_one_warning_and_no_change(message):
    before = {file: file.read_bytes() for file in store.path().parent.iterdir()}
    in_a_new_process()
    with pytest.warns(UserWarning, match=message) as seen:
        record(97), record(98)
    assert len(seen) == 1 and is_tuned(96) and is_tuned(98) and not store.is_saved()
    assert {file: file.read_bytes() for file in store.path().parent.iterdir()} == before


@pytest.fixture
def own_file(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_TUNING_FILE", str(tmp_path / "tuning.json"))
    record(96)
    return store.path()


def test_a_read_only_file_is_left_alone_even_by_root(own_file):
    own_file.chmod(0o444)
    own_file.with_suffix(".json.lock").unlink(missing_ok=True)
    assert_one_warning_and_no_change("it is read-only")


@pytest.mark.parametrize("admits_it", [True, False])
def test_a_file_on_a_read_only_mount_is_left_alone(own_file, admits_it, monkeypatch):
    """There even the removal of a missing file fails. A network mount may claim that it can be written."""

    def refuse(*arguments, **keywords):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(os, "access", lambda *_: not admits_it)
    for method in ("write_text", "replace", "unlink"):
        monkeypatch.setattr(Path, method, refuse)
    assert_one_warning_and_no_change("(?i)read-only")


def test_a_shared_file_keeps_its_permissions(own_file):
    own_file.chmod(0o660)
    record(97)
    assert own_file.stat().st_mode & 0o777 == 0o660 and store.is_saved()


def test_meta_tensors_cannot_be_tuned():
    with pytest.raises(ValueError, match="use explain"):
        gs.tune(gs.matmul, meta(8, 8), meta(8, 8))


def test_the_command_warms_the_cache_and_logs_each_compile(native, tmp_path, monkeypatch, caplog):
    if native.name == "triton":
        pytest.skip("Triton has a cache of its own")
    needs_nvrtc()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: native.device == "cuda")
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    (tmp_path / "shapes.csv").write_text("M;N;K\n24;1000;520\n")
    with caplog.at_level("INFO", "gemmsmith"):
        assert (
            main(["tune", "--shapes", str(tmp_path / "shapes.csv"), "--dtype", "fp16", "--schedule", "stages=3"]) == 0
        )
    assert len(list(tmp_path.glob("*.kernel"))) == caplog.text.count("compiled") > 0
    assert store.path().exists() == (native.device == "cuda")

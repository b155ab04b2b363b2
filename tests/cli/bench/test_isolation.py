import os
from functools import partial

from gemmsmith.backends import disk_cache
from gemmsmith.cli.bench import isolation


def test_a_cold_cache_is_another_process_with_a_folder_that_is_then_removed():
    before = dict(os.environ)
    folder = isolation.from_a_cold_cache(partial(os.getenv, "GEMMSMITH_CACHE_DIR"))
    assert "gemmsmith-bench-" in folder and not os.path.exists(folder)
    assert dict(os.environ) == before


def test_only_finished_kernels_count_as_compiled(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    disk_cache.write("finished", b"code")
    with disk_cache.compiling("unfinished"):
        assert [path.stem for path in isolation.cached_kernels()] == ["finished"]

"""The project as it is shipped: the wheel, the import, the layers and the examples in the docs."""

import doctest
import importlib
import os
import re
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from tests.support import no_launch

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "gemmsmith"
MANUAL = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in MANUAL if "```python" in page.read_text()]


def test_the_wheel_is_pure_and_works_outside_the_checkout(tmp_path):
    pytest.importorskip("hatchling")
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT],
        check=True,
        capture_output=True,
    )
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    shipped = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*") if path.suffix in (".cu", ".cuh", ".typed")]
    assert all((tmp_path / "site/gemmsmith" / path).exists() for path in shipped)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output(
        [sys.executable, "-m", "gemmsmith", "doctor"], cwd=tmp_path, env=environment, text=True
    )
    assert "self-test  passed" in printed


def test_importing_is_light_and_leaves_cuda_alone():
    script = (
        "import sys, torch; before = set(sys.modules); import gemmsmith\n"
        "gemmsmith.matmul(torch.ones(2, 2), torch.ones(2, 2))\n"
        "assert not torch.cuda.is_initialized(); print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(ROOT / "src")}, text=True
    )
    assert not re.findall(r"(?<![\w.])(?:cuda\.bindings|triton|rich|matplotlib|sympy|torch\._dynamo)\b", loaded)
    assert not re.findall(r"\bgemmsmith\.(?:nn|distributed|compat|cli)\b", loaded)


@pytest.mark.parametrize(
    "name",
    [
        "nn.conversion",
        "nn.report",
        "nn",
        "api.dense",
        "api.grouped",
        "api.moe",
        "api.quantize",
        "api.fuse",
        "api.explain",
        "runtime.settings",
        "api.tune",
        "api.warm",
        "planning.schedule",
    ],
)
def test_docstring_examples(name):
    results = doctest.testmod(importlib.import_module(f"gemmsmith.{name}"), extraglobs={"torch": torch})
    assert results.attempted and not results.failed


@pytest.mark.parametrize(
    "page",
    [page if "is_available" in page.read_text() else no_launch(page) for page in PAGES],
    ids=lambda page: page.name,
)
def test_the_examples_in_the_docs_run(page, native, monkeypatch, tmp_path):
    """A page that never asks for a GPU only plans, or runs on the CPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: native.device == "cuda")
    if "Qwen/" in page.read_text():
        monkeypatch.chdir(tmp_path)
        importlib.import_module("tests.compat.checkpoints.stand_ins").write_stand_ins(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(example, names)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_the_examples_run(path, native, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: native.device == "cuda")
    runpy.run_path(str(path))


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """Returns the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_every_relative_link_in_the_manual_resolves(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert not broken


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_code_fences_and_tables_are_whole(page):
    """Wrapping a page's lines can join a fence to its code, or cut a table's row."""
    fences = [line for line in page.read_text().splitlines() if "```" in line]
    assert len(fences) % 2 == 0 and all(re.fullmatch(r" *```\w*", line) for line in fences)
    for table in re.findall(r"(?:^\|.*\n)+", prose_of(page), re.MULTILINE):
        header, rule, *rows = table.replace(r"\|", "").splitlines()
        assert set(rule) <= set("|-: "), header
        assert not [row for row in (rule, *rows) if row.count("|") != header.count("|") or not row.endswith("|")]


def test_the_readme_lists_every_page_and_the_sources_name_no_other():
    pages = {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}
    assert set(re.findall(r"docs/[\w-]+\.md", (ROOT / "README.md").read_text())) == pages
    sources = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    assert set(re.findall(r"docs/[\w-]+\.md", sources)) <= pages

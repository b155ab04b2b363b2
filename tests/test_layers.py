"""Imports point one way, and PyTorch's private names stand in one file."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import gemmsmith

SOURCE = Path(gemmsmith.__file__).parents[1]
LAYERS = ["internals", "formats", "ir", "passes", "planning", "backends", "runtime", "frontend", "api"]
LAYERS += ["gemmsmith", "nn", "distributed", "compat", "cli", "__main__"]  # The first has the public names.
TREES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in SOURCE.glob("gemmsmith/**/*.py")
}
# The only imports that may point upwards or close a cycle. Each runs at a first use, and not when its file loads.
LAZY = {
    ("gemmsmith", f"gemmsmith.{name}")
    for name in ("nn", "distributed", "distributed.overlapping", "compat.transformers.saving")
}
LAZY |= {("gemmsmith.backends", f"gemmsmith.backends.{name}.backend") for name in ("hopper", "triton")}


def name_pattern(node, module):
    """Returns a regular expression for the names that an expression may give. What it cannot read may be anything."""
    if isinstance(node, ast.Constant):
        return ".*" if node.value.startswith(".") else re.escape(node.value)
    if isinstance(node, ast.JoinedStr):
        return "".join(
            re.escape(part.value) if isinstance(part, ast.Constant) else name_pattern(part.value, module)
            for part in node.values
        )
    return re.escape(module) if ast.unparse(node) == "__name__" else ".*"


def imports(module, tree):
    """Yields every module of ours that a statement or a call may import, inside a function too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            pattern = name_pattern(node.args[0], module)
            yield from (name for name in TREES if re.fullmatch(pattern, name))
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in TREES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for name in (f"{node.module}.{alias.name}" for alias in node.names if node.module in TREES):
                yield name if name in TREES else node.module


IMPORTS = {
    module: {name for name in imports(module, tree) if (module, name) not in LAZY} for module, tree in TREES.items()
}


@pytest.mark.parametrize(
    "call",
    [
        "import_module('gemmsmith.compat')",
        "importlib.import_module(f'gemmsmith.{name}')",
        "import_module('..compat', __name__)",
        "__import__(name)",
    ],
)
def test_an_import_by_name_counts(call):
    assert "gemmsmith.compat" in imports("gemmsmith.nn", ast.parse(call))


def test_every_lazy_import_still_exists():
    assert all(name in imports(module, TREES[module]) for module, name in LAZY)


def test_a_folder_imports_only_those_below_it():
    def height(module):
        return LAYERS.index(module.split(".")[min(1, module.count("."))])

    assert not [(module, name) for module, names in IMPORTS.items() for name in names if height(name) > height(module)]


def test_no_imports_form_a_cycle_even_inside_a_folder():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(TREES) > 100


@pytest.mark.parametrize(
    ("folder", "pattern"),
    [
        ("planning", r"gemmsmith\.backends"),
        ("api.(dense|grouped|moe|quantize|fuse|epilogues)", r"gemmsmith\.(backends|planning\.(?!schedule))"),
        ("frontend(?!.inductor)", r"gemmsmith\.(backends|planning\.(?!schedule))"),
        ("frontend.inductor", r"gemmsmith\.(backends\.(hopper|triton)|planning\.(?!schedule|gpus))"),
        ("(nn|distributed|compat)", r"gemmsmith\.backends"),
    ],
)
def test_a_folder_does_not_know_what_it_need_not(folder, pattern):
    modules = [module for module in IMPORTS if re.match(rf"gemmsmith\.{folder}", module)]
    assert modules and not [(module, name) for module in modules for name in IMPORTS[module] if re.match(pattern, name)]


def test_only_one_file_names_anything_private_to_pytorch():
    found = set()
    for module, tree in TREES.items():
        for node in ast.walk(tree) if module != "gemmsmith.internals" else ():
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
            found |= {
                (module, name) for name in names if re.match(r"(torch|Tensor|F|nn|dist)(\.\w+)*\._[A-Za-z]", name)
            }
    assert not found

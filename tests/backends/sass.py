"""Reads Hopper's machine code, with the disassembler that comes with Triton."""

import re
import subprocess
from pathlib import Path
from tempfile import NamedTemporaryFile

import pytest

LINE = re.compile(r"^(?P<label>\.L_\w+):|^\s*/\*[0-9a-f]{4,}\*/\s+(?P<guard>@\S+ )?(?P<text>[^;]*?) ?;", re.MULTILINE)
WIDTHS = {r"\.128|LDSM.*\.4": 4, r"\.64|\.WIDE|LDSM.*\.2|CS2R$": 2}


def disassembled(cubin):
    program = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/nvdisasm"
    with NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        return subprocess.check_output([program, "-c", file.name], text=True, stderr=subprocess.DEVNULL)


def _written(text):
    found = re.match(r"(\S+) R(\d+)", text) or re.match(r"((?:LOP3|SHFL|ATOM)\S*) P\w, R(\d+)", text)
    if not found:
        return set()
    width = next((width for pattern, width in WIDTHS.items() if re.search(pattern, found[1])), 1)
    return set(range(int(found[2]), int(found[2]) + width))


def _after(text, groups):
    """Each group is the registers that its wgmmas read their first operand from. The last is still open."""
    if found := re.match(r"\wGMMA\S* R\w+, (?:R(\d+))?", text):
        registers = range(int(found[1]), int(found[1]) + 4) if found[1] else ()
        return (*groups[-8:-1], groups[-1].union(registers), *[frozenset()] * ("gsb0" in text))
    if found := re.match(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", text):
        return groups[-1 - int(found[1], 16) :]
    return groups


def overwritten_operands(code):
    """The instructions that, on some path, write a register which a wgmma in flight may not have read yet."""
    lines = list(LINE.finditer(code))
    labels = {line["label"]: place for place, line in enumerate(lines)}
    starts = [(place + 1, _after(line["text"] or "", (frozenset(),))) for place, line in enumerate(lines)]
    paths, seen, found = starts, set(), set()
    while paths:
        place, groups = state = paths.pop()
        if state in seen or not any(groups):
            continue
        seen.add(state)
        text = lines[place]["text"] or ""
        if any(_written(text) & group for group in groups):
            found.add(text)
        if target := re.match(r"BRA.*`\((\S+)\)", text):
            paths.append((labels[target[1]], groups))
        if lines[place]["guard"] or not re.match(r"BRA `|EXIT|BPT|RET", text):
            paths.append((place + 1, _after(text, groups)))
    return sorted(found)

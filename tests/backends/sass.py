"""Reads Hopper's machine code, with the disassembler that comes with Triton."""

import re
import subprocess
from pathlib import Path
from tempfile import NamedTemporaryFile

import pytest

LINE = re.compile(r"^(?P<label>\.L_\w+):|^\s*/\*[0-9a-f]{4,}\*/\s+(?P<guard>@\S+ )?(?P<text>[^;]*?) ?;", re.MULTILINE)
WGMMA = re.compile(r"\wGMMA\.64x(?P<columns>\d+)x\d+\.?(?P<type>\w*)\S* R(?P<sums>\w+), (?:R(?P<operand>\d+))?")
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


def _uses(text):
    """Pairs of "read" or "write" and a register. Wgmmas may share accumulators, so theirs do not count."""
    if WGMMA.match(text):
        return set()
    named = {int(number) for number in re.findall(r"\bR(\d+)", text)}
    return {("read", register) for register in named} | {("write", register) for register in _written(text)}


def _after(text, groups):
    """Each group is the uses of registers that must wait for its wgmmas. The last is still open."""
    if found := WGMMA.match(text):
        count = int(found["columns"]) // (4 if found["type"] == "F16" else 2)
        sums = range(int(found["sums"]), int(found["sums"]) + count) if found["sums"] != "Z" else ()
        operand = range(int(found["operand"]), int(found["operand"]) + 4) if found["operand"] else ()
        uses = {("read", register) for register in sums} | {("write", register) for register in (*sums, *operand)}
        return (*groups[-8:-1], groups[-1] | uses, *[frozenset()] * ("gsb0" in text))
    if found := re.match(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", text):
        return groups[-1 - int(found[1], 16) :]
    return groups


def races_with_wgmmas(code):
    """The instructions that, on some path, touch the sums of a wgmma in flight or overwrite its operand."""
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
        if any(_uses(text) & group for group in groups):
            found.add(text)
        if target := re.match(r"BRA.*`\((\S+)\)", text):
            paths.append((labels[target[1]], groups))
        if lines[place]["guard"] or not re.match(r"BRA `|EXIT|BPT|RET", text):
            paths.append((place + 1, _after(text, groups)))
    return sorted(found)

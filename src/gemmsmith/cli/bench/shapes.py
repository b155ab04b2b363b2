"""Reads shapes as people write them: on the command line, or in a CSV file as a spreadsheet saves it."""

import codecs
import csv
import re
import unicodedata
from pathlib import Path

from gemmsmith.cli.bench.cases import LAYOUTS, Case

_SIZES = ("m", "n", "k")
_SEPARATORS = ",;\t|: "
_LARGEST = 2**31 - 1
_COMMENT = re.compile(r"\s*#(?![A-Z0-9/]+[!?]|N/A|#+[,;\t])")  # A spreadsheet's error cell is not one.
_WHOLE_NUMBER = re.compile(r"\+?(\d+)([.,]0{1,2})?|(\d{1,3}(?:[,.' _]\d{3})+)(\.0{1,2})?", re.ASCII)


def parse_shape(text: str) -> Case:
    """Parses `MxNxK`, with an optional layout as in `4096x4096x1024:NT`."""
    match = re.fullmatch(r"(\d+)[x×](\d+)[x×](\d+)(?::(\w+))?", text, re.IGNORECASE)
    if not match:
        raise ValueError(f"{text!r} is not a shape such as 4096x4096x1024 or 4096x4096x1024:NT")
    return _case(dict(zip((*_SIZES, "layout"), match.groups(""), strict=True)))


def read_shapes(path: Path) -> list[Case]:
    """Reads the columns M, N, K and optionally layout, in that order unless a header names them."""
    lines = [(number, line) for number, line in enumerate(_text(path).splitlines(), 1) if not _COMMENT.match(line)]
    start, separator, columns = _find_table(path, lines)
    cases = []
    for number, line in lines[start:]:
        cells = _cells(line, separator)
        if not any(cells) or _names(cells) == columns:
            continue
        try:
            if any(cells[len(columns) :]):
                raise ValueError(f"it has {len(cells)} values for {len(columns)} columns")
            cases.append(_case(dict(zip(columns, cells, strict=False))))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not cases:
        raise ValueError(f"{path} has no rows of M, N and K")
    return cases


def _text(path: Path) -> str:
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    return unicodedata.normalize("NFKC", text).replace("\ufeff", "").replace("\x1a", "")


def _cells(line: str, separator: str) -> list[str]:
    line = " ".join(line.split()) if separator == " " else line
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        cells = [line]  # Reported by the caller as a row that cannot be read.
    return [cell.strip().strip("'") for cell in cells]


def _names(cells: list[str]) -> list[str]:
    return [cell.lower() for cell in cells]


def _find_table(path: Path, lines: list[tuple[int, str]]) -> tuple[int, str, list[str]]:
    """Returns the index of the first row after any title and header, the separator, and the columns' names."""
    readings = [
        (index, separator, _names(_cells(line, separator)))
        for index, (_, line) in enumerate(lines)
        for separator in _SEPARATORS
    ]
    for index, separator, names in readings:
        if set(_SIZES) <= set(names):
            if any(names.count(name) > 1 for name in (*_SIZES, "layout")):
                raise ValueError(f"{path}, line {lines[index][0]}: the header names a column twice")
            return index + 1, separator, names
    for index, separator, cells in readings:
        if len(missing := set(_SIZES) - set(cells)) == 1:
            raise ValueError(f"{path}, line {lines[index][0]}: the header has no column {missing.pop().upper()}")
        # A title may hold a number, but a line that starts with one, or is mostly numbers, is a row.
        numbers = [bool(_WHOLE_NUMBER.fullmatch(cell)) for cell in cells[:3]]
        if len(cells) > 1 and (numbers[0] or sum(numbers) > 1):
            return index, separator, [*_SIZES, "layout"]
    raise ValueError(f"{path} has no header that names M, N and K, and no row of three numbers")


def _case(cells: dict[str, str]) -> Case:
    m, n, k = (_size(name.upper(), cells.get(name, "")) for name in _SIZES)
    layout = cells.get("layout", "").upper() or "TN"
    if layout not in LAYOUTS:
        raise ValueError(f"the layout is {cells['layout']!r} and must be one of {', '.join(LAYOUTS)}")
    return Case(m, n, k, layout)


def _size(name: str, text: str) -> int:
    """Parses a whole size. `4.096` and `4,096` can only be thousands; `128.000` is ambiguous, and is refused."""
    match = _WHOLE_NUMBER.fullmatch(text)
    if re.fullmatch(r"\d{1,3}\.000", text):
        raise ValueError(f"{name} is {text!r}, which may or may not mean thousands; write it with digits alone")
    size = int(re.sub(r"\D", "", match[1] or match[3])) if match else 0
    if not 1 <= size <= _LARGEST:
        raise ValueError(
            f"{name} is {repr(text) if text else 'missing'} and must be a whole number from 1 to {_LARGEST}"
        )
    return size

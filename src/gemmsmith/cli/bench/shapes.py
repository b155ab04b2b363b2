"""Reads shapes as people write them: on the command line, or in a CSV file as a spreadsheet saves it.

A line that could mean two things is refused by its number, because a benchmark of the wrong shape looks like any other.
"""

import csv
import re
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from gemmsmith.cli.bench.cases import LAYOUTS, Case

_SIZES = ("m", "n", "k")
_COLUMNS = (*_SIZES, "layout")
_SEPARATORS = ",;\t|: "
_LARGEST = 2**31 - 1

_SHAPE = re.compile(r"(\d+)[x×](\d+)[x×](\d+)(?::(\w+))?", re.IGNORECASE)
_COMMENT = re.compile(r"\s*#(?![A-Z0-9/]+[!?]|N/A|#+[,;\t])")  # A spreadsheet's error cell is not one.
_LINE = re.compile(r'#.*\n|(?:(?<![^\n,;\t|])"(?:[^"]|"")*"(?=[\n,;\t|])|.)*\n')  # A quoted cell may hold line ends.
_REMARK = re.compile(r"\s*[(\[]([^\d()\[\]]*)[)\]]")  # With a number it might be a factor, as in `M (x1000)`.
_SUMMARY = re.compile(r"((.* )?(sub)?totals?|sum|average|mean)\W*", re.IGNORECASE)
_PLAIN = re.compile(r"\+?(\d+)(?:[.,]0*)?", re.ASCII)
_GROUPED = re.compile(r"\+?([1-9]\d{0,2}([,.'’ _])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0+)?", re.ASCII)
_SCIENTIFIC = re.compile(r"\+?\d+([.,]\d*)?e[+-]?\d{1,3}", re.ASCII | re.IGNORECASE)


class _Line(NamedTuple):
    number: int
    text: str

    @property
    def is_comment(self) -> bool:
        return bool(_COMMENT.match(self.text))

    def cells(self, separator: str) -> list[str]:
        text = " ".join(self.text.split()) if separator == " " else self.text
        try:
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
        except csv.Error:
            cells = [text]  # Reported by the caller as a row that cannot be read.
        return [cell.strip().strip("'") for cell in cells]

    def names(self, separator: str) -> list[str]:
        """Reads the line as a header, in which `M (tokens)` and `tokens (M)` are M unless a column is plainly so."""
        text = self.text.lower().lstrip("# ")
        if separator == " ":
            text = _REMARK.sub(lambda remark: f"({remark[1].replace(' ', '')})", text)
        cells = _Line(self.number, text).cells(separator)
        wanted = set(_COLUMNS) - set(cells)
        return [min(wanted & {part.strip(" *") for part in _REMARK.split(cell)}, default=cell) for cell in cells]


def parse_shape(text: str) -> Case:
    """Parses `MxNxK`, with an optional layout as in `4096x4096x1024:NT`."""
    if not (match := _SHAPE.fullmatch(text)):
        raise ValueError(f"{text!r} is not a shape such as 4096x4096x1024 or 4096x4096x1024:NT")
    return _case(dict(zip(_COLUMNS, match.groups(""), strict=True)))


def read_shapes(path: Path) -> list[Case]:
    """Reads the columns M, N, K and optionally layout, in that order unless a header names them."""
    lines = list(_lines(path))
    start, separator, columns = _named_table(path, lines) or _bare_table(path, lines)
    cases: list[Case] = []
    for line in lines[start:]:
        cells = line.cells(separator)
        if not re.search(r"[^\s,;|:=+`\"'-]", line.text) or line.names(separator) == columns:
            continue
        if line.is_comment:
            if columns[0] in _COLUMNS or sum(map(_is_number, cells[1:])) < len(_SIZES):
                continue
            if not re.match(r"#\d+\D", cells[0]):  # `#1 qkv` is a name, and `#qkv` is likely a row that was put aside.
                note = f"skipped as a comment; if {cells[0]!r} is a name, put it in double quotes"
                print(f"gemmsmith: {path}, line {line.number}: {note}", file=sys.stderr)
                continue
        with _blaming(path, line):
            cases.append(_row(cells, columns, separator, cases))
    if not cases:
        raise ValueError(f"{path} has no rows of M, N and K")
    return cases


@contextmanager
def _blaming(path: Path, line: _Line) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}, line {line.number}: {error}") from None


def _lines(path: Path) -> Iterator[_Line]:
    from charset_normalizer import from_path

    # Only digits and separators matter, and a guess among all code pages could take them into its letters.
    text = str(from_path(path, cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"], threshold=100).best())
    if text.count("\0") > 2:  # A stray one in a name does no harm.
        raise ValueError(f"{path} is not text; save it as CSV, in UTF-8")
    # Wide digits and odd spaces become plain ones, but the 2¹² of category No must not become 212.
    text = "".join(c if unicodedata.category(c) == "No" else unicodedata.normalize("NFKC", c) for c in text)
    number = 1
    for line in _LINE.findall(re.sub("\r\n?", "\n", re.sub("[\ufeff\u200b\x1a]", "", text)) + "\n"):
        yield _Line(number, line[:-1].replace("\n", " "))
        number += line.count("\n")


def _named_table(path: Path, lines: list[_Line]) -> tuple[int, str, list[str]] | None:
    """Returns the index of the line after the header, the separator and the columns' names, if there is a header."""
    for index, line in enumerate(lines):
        for separator in _SEPARATORS:
            if not set(_SIZES) <= set(names := line.names(separator)):
                continue
            if line.is_comment:  # NumPy writes a header so. It counts directly above a row that fits it.
                below = next((own for own in lines[index + 1 :] if own.text.strip() and not own.is_comment), line)
                cells = dict(zip(names, below.cells(separator), strict=False))
                if not all(_is_number(cells.get(name, "")) for name in _SIZES):
                    continue
                if any(_is_row(own, separator) for own in lines[:index]):
                    continue
                names += ["layout"] * ("layout" not in names)
            with _blaming(path, line):
                if any(names.count(name) > 1 for name in _COLUMNS):
                    raise ValueError("the header names a column twice")
            for above in lines[:index]:
                with _blaming(path, above):
                    if _is_row(above, separator) or (_SHAPE.match(above.text) and not above.is_comment):
                        raise ValueError(f"this row is above the header, on line {line.number}; move it below")
            return index + 1, separator, names
    return None


def _bare_table(path: Path, lines: list[_Line]) -> tuple[int, str, list[str]]:
    """As `_named_table`, for a file with no header. Nothing above its rows may look like one."""
    for index, line in enumerate(lines):
        for separator in () if line.is_comment else _SEPARATORS:
            with _blaming(path, line):
                if len(missing := set(_SIZES) - set(line.names(separator))) == 1:
                    raise ValueError(f"the header has no column {missing.pop().upper()}")
            # A title may hold a number, but a line that starts with one, or is mostly numbers, is a row.
            cells = line.cells(separator)
            if len(cells) > 1 and (_is_number(cells[0]) or sum(map(_is_number, cells[:3])) > 1):
                for above in lines[:index]:
                    with _blaming(path, above):
                        _check_title(above, separator, len(list(filter(None, cells))))
                return index, separator, list(_COLUMNS)
    raise ValueError(f"{path} has no header that names M, N and K, and no row of three numbers")


def _check_title(line: _Line, separator: str, width: int) -> None:
    """Refuses a line that may give another order than M, N, K, or that has as many parts as a row."""
    letters = re.findall(r"(?<![a-wyz\d])[mnk](?![a-wyz\d])", line.text.lower())  # An x may join them.
    suspect = set(letters) == set(_SIZES) and tuple(dict.fromkeys(letters)) != _SIZES
    if not line.is_comment:
        suspect |= bool(_SHAPE.match(line.text)) or len(re.split(r"\s{2,}", line.text.strip())) > 2
        for own in {separator, *",;\t|"}:
            cells = list(filter(None, line.cells(own)))
            is_prose = any(map(_is_number, cells)) or len(cells) not in (3, width)
            suspect |= len(cells) > 2 and (own == separator != " " or not is_prose)
    if suspect:
        raise ValueError(
            f"{line.text.strip()!r} is neither a row nor a header that names M, N and K; "
            "put a header such as M,N,K above the rows"
        )


def _is_number(cell: str) -> bool:
    return any(form.fullmatch(cell) for form in (_PLAIN, _GROUPED, _SCIENTIFIC))


def _is_row(line: _Line, separator: str) -> bool:
    return not line.is_comment and sum(map(_is_number, line.cells(separator))) >= len(_SIZES)


def _row(cells: list[str], columns: list[str], separator: str, above: list[Case]) -> Case:
    if any(cells[len(columns) :]):
        raise ValueError(f"it has {len(cells)} values for {len(columns)} columns")
    named = dict(zip(columns, cells, strict=False))
    for name, (left, cell) in zip(columns[1:], pairwise(cells), strict=False):
        if separator in ", " and name in _SIZES and re.fullmatch(r"[1-9]\d{0,2} 0\d\d", f"{left} {cell}"):
            raise ValueError(f"'{left}{separator}{cell}' may be one number or two; write it with digits alone")
    if "layout" not in columns and (stray := set(cells) & set(LAYOUTS) - {"TN"}):
        raise ValueError(f"{stray.pop()!r} looks like a layout; name its column layout")
    label = next(filter(None, cells), "")
    if _SUMMARY.fullmatch(label) or _is_sum(case := _case(named, ".," if separator == ";" else "."), above):
        raise ValueError("it looks like a summary of other rows; delete it, or give the shape on the command line")
    return case


def _is_sum(case: Case, above: list[Case]) -> bool:
    """A sweep of one shape's multiples, such as cubes of 1024, 2048 and 3072, adds up by chance."""
    if len(above) < 2 or case.m <= above[-1].m or case.n <= above[-1].n or case.k <= above[-1].k:
        return False
    sums = tuple(sum(getattr(own, name) for own in above) for name in _SIZES)
    return sums == (case.m, case.n, case.k) and any(
        a.m * b.n != a.n * b.m or a.m * b.k != a.k * b.m for a, b in pairwise(above)
    )


def _case(cells: dict[str, str], decimal_marks: str = ".") -> Case:
    m, n, k = (_size(name.upper(), cells.get(name, ""), decimal_marks) for name in _SIZES)
    layout = cells.get("layout", "").upper() or "TN"
    if layout not in LAYOUTS:
        raise ValueError(f"the layout is {cells['layout']!r} and must be one of {', '.join(LAYOUTS)}")
    return Case(m, n, k, layout)


def _size(name: str, text: str, decimal_marks: str) -> int:
    """Parses a whole size. `4.096` can only be thousands, but `128.000` is ambiguous, and `4.10E+03` may be 4096."""
    if re.fullmatch(rf"\+?\d{{1,3}}[{decimal_marks}]000", text):
        raise ValueError(f"{name} is {text!r}, which may or may not mean thousands; write it with digits alone")
    size = Decimal(0)
    if match := _GROUPED.fullmatch(text) or _PLAIN.fullmatch(text):
        size = Decimal(re.sub(r"\D", "", match[1]))
    elif _SCIENTIFIC.fullmatch(text) and int((size := Decimal(text.replace(",", "."))).as_tuple().exponent) > 0:
        raise ValueError(f"{name} is {text!r}, which may have been rounded; write all its digits")
    if not 1 <= size <= _LARGEST or size != int(size):
        raise ValueError(
            f"{name} is {repr(text) if text else 'missing'} and must be a whole number from 1 to {_LARGEST}"
        )
    return int(size)

"""Arithmetic on a number or an array of them, so that one piece of code weighs a single kernel or thousands.

Integers stay exact. Arrays hold float64, which divides several times faster than int64.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

Numbers = Any  # A number, or an array with a row for each kernel and a column for each size.

_ARRAY = np.ndarray


def larger(a: Numbers, b: Numbers) -> Numbers:
    return np.maximum(a, b) if type(a) is _ARRAY or type(b) is _ARRAY else a if a > b else b


def smaller(a: Numbers, b: Numbers) -> Numbers:
    return np.minimum(a, b) if type(a) is _ARRAY or type(b) is _ARRAY else a if a < b else b


def where(condition: Numbers, a: Numbers, b: Numbers) -> Numbers:
    return np.where(condition, a, b) if type(condition) is _ARRAY else a if condition else b


def floor_div(a: Numbers, b: Numbers) -> Numbers:
    return np.floor(a / b) if type(a) is _ARRAY or type(b) is _ARRAY else int(a // b)


def ceil_div(a: Numbers, b: Numbers) -> Numbers:
    return np.ceil(a / b) if type(a) is _ARRAY or type(b) is _ARRAY else int(-(-a // b))


def nearest(a: Numbers) -> Numbers:
    return np.rint(a) if type(a) is _ARRAY else round(a)


def bit_length(a: Numbers) -> Numbers:
    return np.frexp(a)[1] if type(a) is _ARRAY else a.bit_length()


def pick(table: Sequence[int], index: Numbers) -> Numbers:
    return np.array(table, float)[index.astype(int)] if type(index) is _ARRAY else table[index]


def anywhere(condition: Numbers) -> bool:
    return bool(condition.any() if type(condition) is _ARRAY else condition)


def distinct(*values: Numbers) -> Iterable[Numbers]:
    """Drops each value that equals an earlier one throughout."""
    if _ARRAY not in map(type, values):
        return dict.fromkeys(values)
    return [value for place, value in enumerate(values) if all(anywhere(value != old) for old in values[:place])]

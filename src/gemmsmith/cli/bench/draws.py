"""Draws a suite's shapes afresh, so that a figure can come from shapes to which nothing was fitted.

A draw is a pure function of the suite and the seed. It uses only `Random.random`, whose sequence Python promises to
keep, and each range has a generator of its own, so a new range changes no other's shapes.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple, TypeVar

import torch

from gemmsmith.cli.bench.cases import LAYOUTS, Case
from gemmsmith.cli.bench.general import DTYPE_NAMES, GeneralCase
from gemmsmith.cli.bench.quantized import BackwardCase, QuantizedCase
from gemmsmith.cli.bench.workload import Workload

_TRAINING_LAYOUTS = ("TN", "TT", "NT")  # Of the forward product, the input's gradient and the weight's.
_HEADLINE = 42  # Shapes in a range whose 5th percentile is quoted. Each layout of training gets as many.
_OTHER = 10
_LARGE_WEIGHT = 2**24  # Values.
_FOUR_LAYOUTS = 44  # As _HEADLINE, where each of four layouts gets as many.
_MOST_BYTES = 10**9  # Of a general case's operands and result.
_MOST_FLOPS = 10**12

Shape = tuple[int, int, int]
Option = TypeVar("Option")


class Sizes(NamedTuple):
    """The multiples of `step` from `least` to `most`."""

    least: int
    most: int
    step: int = 1

    def at(self, share: float) -> int:
        """Returns the size that lies this share of the way up, on a logarithmic scale."""
        first, past = self.least // self.step, self.most // self.step + 1
        return self.step * min(int(first * (past / first) ** share), past - 1)


class Range(NamedTuple):
    """A part of a suite. One that has a name is also summed up by itself."""

    name: str
    shape_count: int
    m: Sizes
    n: Sizes
    k: Sizes
    layouts: tuple[str, ...] = ("TN",)  # They take turns.
    formats: tuple[str | None, str] | None = None  # Of the input and of the weight.
    admits: Callable[[int], bool] = lambda weight_values: True
    backward: bool = False

    def shapes(self, generator: random.Random) -> Iterator[Shape]:
        while True:
            m, n, k = (sizes.at(generator.random()) for sizes in (self.m, self.n, self.k))
            if self.admits(n * k):
                yield m, n, k

    def cases(self, generator: random.Random) -> Iterator[Workload]:
        for shape, layout in islice(zip(self.shapes(generator), cycle(self.layouts)), self.shape_count):
            kind = BackwardCase if self.backward else QuantizedCase
            yield kind(*shape, *self.formats, self.name) if self.formats else Case(*shape, layout)


class GeneralRange(NamedTuple):
    """A part of a suite of general cases, in all four layouts. Each tuple's options get equal shares of its cases.

    A case's kind is settled before its sizes, so that the limits on bytes and operations change no share.
    """

    name: str
    shape_count: int
    m: Sizes
    n: Sizes
    k: Sizes
    dtype: torch.dtype = torch.float32
    tf32: bool = False
    batches: tuple[tuple[Sizes, str], ...] = ((Sizes(1, 1), ""),)  # Each with the operand that is broadcast.
    slices: tuple[tuple[bool, bool], ...] = ((False, False),)  # Whether the offset is odd, and whether the pitch is.
    vector_share: float = 0  # Of the operands that could be 1-D.

    def cases(self, generator: random.Random) -> Iterator[Workload]:
        kinds = [_dealt(options, self.shape_count, generator) for options in (self.batches, self.slices)]
        for layout, (batches, broadcast), (odd_offset, odd_pitch) in zip(cycle(LAYOUTS), *kinds):
            kind = GeneralCase(
                1, 1, 1, layout, self.dtype, kind=self.name, broadcast=broadcast,
                odd_offset=odd_offset, odd_pitch=odd_pitch, tf32=self.tf32,
            )  # fmt: skip
            case = self._sized(kind, batches, generator)
            yield replace(case, vectors=self._vectors(case, generator))

    def _sized(self, kind: GeneralCase, batches: Sizes, generator: random.Random) -> GeneralCase:
        while True:
            m, n, k, count = (sizes.at(generator.random()) for sizes in (self.m, self.n, self.k, batches))
            case = replace(kind, m=m, n=n, k=k, batches=count)
            if case.bytes <= _MOST_BYTES and case.flops <= _MOST_FLOPS:
                return case

    def _vectors(self, case: GeneralCase, generator: random.Random) -> str:
        unbatched = "ab" if case.batches == 1 else case.broadcast
        sides = [side for side, size in (("a", case.m), ("b", case.n)) if size == 1 and side in unbatched]
        return "".join(side for side in sides if generator.random() < self.vector_share)


def _dealt(options: Sequence[Option], count: int, generator: random.Random) -> list[Option]:
    """Returns equal shares of the options, in random order."""
    return sorted(islice(cycle(options), count), key=lambda _: generator.random())


def _fp8(name: str, count: int, m: Sizes, x_format: str, weight_format: str) -> Range:
    widths = Sizes(2048, 16384, 128)
    return Range(name, count, m, widths, widths, formats=(x_format, weight_format))


def _weights(format: str, name: str, count: int, m: Sizes) -> Range:
    widths = Sizes(1024, 32768, 128)
    return Range(f"{format}, {name}", count, m, widths, widths, formats=(None, format))


def _four_bit_weights(format: str) -> tuple[Range, ...]:
    few_rows = partial(_weights, format, m=Sizes(1, 16))
    return (
        few_rows("M ≤ 16, 16M values or more", _HEADLINE)._replace(admits=lambda values: values >= _LARGE_WEIGHT),
        few_rows("M ≤ 16, under 16M values", _OTHER)._replace(admits=lambda values: values < _LARGE_WEIGHT),
        _weights(format, "16 < M < 256", 2 * _OTHER, Sizes(17, 255)),
        _weights(format, "M ≥ 256", _HEADLINE, Sizes(256, 8192)),
    )


def _eight_bit_products(x_format: str, weight_format: str) -> Range:
    name = f"{x_format} by {weight_format}, M ≥ 1024"
    return _weights(weight_format, "", _HEADLINE, Sizes(1024, 8192))._replace(
        name=name, formats=(x_format, weight_format)
    )


def _for_weights(format: str, *products: Range) -> tuple[Range, ...]:
    """Every weight has 16M values or more."""
    few, many = ("M ≤ 16", _HEADLINE, Sizes(1, 16)), ("M ≥ 256", 2 * _OTHER, Sizes(256, 8192))
    ranges = [_weights(format, *rows) for rows in (few, ("M = 64", 2 * _OTHER, Sizes(64, 64)), many)]
    ranges.append(
        _weights(format, "M = 4096, with the input's gradient", _OTHER, Sizes(4096, 4096))._replace(backward=True)
    )
    return tuple(one._replace(admits=lambda values: values >= _LARGE_WEIGHT) for one in (*ranges, *products))


def _dense(m: Sizes, n: Sizes, k: Sizes | None = None, layouts: tuple[str, ...] = ("TN",)) -> tuple[Range, ...]:
    return (Range("", _HEADLINE, m, n, k or n, layouts),)


def _fp32(name: str, m: Sizes, least_width: int = 768, tf32: bool = False) -> GeneralRange:
    widths = Sizes(least_width, 8192, 128)
    return GeneralRange(name, _FOUR_LAYOUTS, m, widths, widths, tf32=tf32)


def _tiny(dtype: torch.dtype) -> GeneralRange:
    sizes = Sizes(1, 32)
    batches = tuple((Sizes(1000, 1_000_000), broadcast) for broadcast in ("a", "b", *[""] * 6))
    return GeneralRange(DTYPE_NAMES[dtype], 48, sizes, sizes, sizes, dtype, batches=batches)


def _survey(dtype: torch.dtype, count: int) -> GeneralRange:
    sizes, single, whole = Sizes(1, 65536), (Sizes(1, 1), ""), (False, False)
    batches = tuple(one for side in ("", "a", "", "b") for one in (single, single, (Sizes(2, 4096), side)))
    slices = tuple(one for odd in ((True, False), (False, True), (True, True)) for one in (whole, whole, odd, whole))
    return GeneralRange(
        DTYPE_NAMES[dtype], count, sizes, sizes, sizes, dtype, batches=batches, slices=slices, vector_share=0.5
    )


RANGES: dict[str, tuple[Range | GeneralRange, ...]] = {
    "large": _dense(Sizes(2048, 32768, 128), Sizes(1024, 20480, 128), layouts=_TRAINING_LAYOUTS),
    "medium": _dense(Sizes(129, 2047), Sizes(2048, 16384, 128)),
    "decode": _dense(Sizes(1, 128), Sizes(1024, 32768, 128)),
    "deep": _dense(Sizes(32, 1024, 8), Sizes(32, 1024, 8), Sizes(2048, 131072, 128), _TRAINING_LAYOUTS),
    "fp8": (
        _fp8("block scales, M ≥ 1024", _HEADLINE, Sizes(1024, 8192), "fp8_group", "fp8_block"),
        _fp8("block scales, M < 1024", 2 * _OTHER, Sizes(16, 1023), "fp8_group", "fp8_block"),
        _fp8("a scale for each row", _OTHER, Sizes(16, 8192), "fp8_row", "fp8_row"),
        _fp8("a scale for the matrix", _OTHER, Sizes(16, 8192), "fp8", "fp8"),
    ),
    "mxfp4": (*_four_bit_weights("mxfp4"), _weights("fp8_block", "M ≤ 16", _OTHER, Sizes(1, 16))),
    "int4": _for_weights("int4", _eight_bit_products("fp8_row", "int4")),
    "nvfp4": _for_weights("nvfp4"),
    "int8": _for_weights("int8", _eight_bit_products("int8", "int8")),
    "fp32": (_fp32("M, N, K ≥ 1024", Sizes(1024, 8192), 1024), _fp32("M from 1 to 1023", Sizes(1, 1023))),
    "tf32": (_fp32("", Sizes(1, 8192), tf32=True),),
    "tiny": (_tiny(torch.bfloat16), _tiny(torch.float32)),
    "survey": (_survey(torch.bfloat16, 168), _survey(torch.float16, 164), _survey(torch.float32, 168)),
}


def drawn(suite: str, seed: int) -> tuple[Workload, ...]:
    """Returns the cases of one of the suites in RANGES.

    >>> str(drawn("medium", 0)[0])
    '174x7168x14208 TN'
    """
    return tuple(case for part in RANGES[suite] for case in part.cases(random.Random(f"{suite} {part.name} {seed}")))

"""The kernels and launches of a `Route`.

With few choices, one launch has a block for each expert read them all. With many, they are cut into *spans*: one
launch makes a histogram of each span, and a second scans the histograms and gives each span's choices their rows.
"""

from ctypes import Array, c_uint32
from functools import lru_cache

import torch

from gemmsmith.backends.hopper.planning.geometry import WARP
from gemmsmith.backends.hopper.source import Source, small_source
from gemmsmith.backends.naming import kernel_name
from gemmsmith.ir.kernels import Route
from gemmsmith.planning.plan import Launch

_THREADS = 512
_FEW_CHOICES = 8 * _THREADS  # What a block has in flight at once.
_SHORTEST_SPAN, _MOST_SPANS = 4 * _THREADS, 64  # Every block reads the histograms of all spans.
_MOST_GROUPS = 1024  # Of a histogram: the experts, and one for none.
# No size may depend on the node, because the driver keeps one limit for each kernel.
_SHARED_BYTES = {
    "route": 8 * _THREADS // WARP + 4 * _THREADS,
    "histogram": 4 * _MOST_GROUPS,
    "scatter": 4 * (3 + _THREADS // WARP) * _MOST_GROUPS,
}


def spans_of(node: Route) -> int:
    choices = node.tokens * node.top_k
    has_histograms = choices > _FEW_CHOICES and node.experts < _MOST_GROUPS
    return min(-(-choices // _SHORTEST_SPAN), _MOST_SPANS) if has_histograms else 1


def launches_of(node: Route) -> list[Launch]:
    spans = spans_of(node)
    grids = {"histogram": spans, "scatter": spans} if spans > 1 else {"route": node.experts + 1}
    return [Launch(name, blocks, _THREADS, 1, _SHARED_BYTES[name]) for name, blocks in grids.items()]


def numbers_of(node: Route) -> "Array[c_uint32]":
    """Returns the numbers of `Arguments` in routing/sorting.cuh. A span has whole turns of every warp."""
    choices, spans = node.tokens * node.top_k, spans_of(node)
    span_length = -(-choices // (spans * _THREADS)) * _THREADS
    return (c_uint32 * 7)(choices, node.top_k, node.experts, node.multiple, node.rows, spans, span_length)


def sources_of(node: Route) -> list[Source]:
    return [_source(launch.name, node.ids_dtype, node.dtype) for launch in launches_of(node)]


@lru_cache(maxsize=64)
def _source(name: str, ids: torch.dtype, weights: torch.dtype) -> Source:
    return small_source(
        f"routing/{name}.cu", kernel_name("route", weights, None if name == "route" else name), {"TYPE": weights},
        THREADS=_THREADS, ID_BYTES=ids.itemsize, MOST_GROUPS=_MOST_GROUPS, SHARED_BYTES=_SHARED_BYTES[name],
    )  # fmt: skip

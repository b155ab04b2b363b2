"""The limit of a grid, which also keeps each 32-bit argument of a kernel from wrapping.

It is checked while a call is planned and bound, so before any of its kernels is launched.
"""

import math

from gemmsmith.ir.kernels import Combine, Dequantize, Reduce, Rotary, Route, SmallKernel
from gemmsmith.planning.schedule import ScheduleError

INDEX_LIMIT = 2**31

_BLOCK_COLUMNS = 128  # No back end gives a block of a small kernel less of a row than this.
_REDUCED_COLUMNS = 32
_COPY_BLOCK_BYTES = 4096
_ACTIONS = {Combine: "summing the experts into", Dequantize: "dequantising"}


def too_many_blocks(what: str, blocks: int) -> ScheduleError:
    return ScheduleError(f"{what} counts as {blocks:,} blocks, past the limit of 2^31 - 1 blocks; split the call")


def _check(what: str, blocks: int) -> None:
    if blocks >= INDEX_LIMIT:
        raise too_many_blocks(what, blocks)


def check_copy(side: str, nbytes: int) -> None:
    _check(f"the padded copy of {side}", -(-nbytes // _COPY_BLOCK_BYTES))


def check_small_kernel(node: SmallKernel) -> None:
    """Counts the most blocks that any back end would take, so that all of them refuse the same calls."""
    if isinstance(node, Route):
        if node.rows + node.multiple > INDEX_LIMIT:
            raise ScheduleError(f"routing makes {node.rows:,} rows, past the limit of 2^31 - 1 rows; split the call")
        return _check(f"routing to {node.experts:,} experts", node.experts + 1)
    if isinstance(node, Reduce):
        return _check(f"reducing shape {node.shape}", node.shape[0] * -(-node.shape[2] // _REDUCED_COLUMNS))
    if isinstance(node, Rotary):
        return _check(f"rotating heads of shape {node.shape}", math.prod(node.shape))
    shape = (node.tokens, node.columns) if isinstance(node, Combine) else node.shape
    what = f"{_ACTIONS.get(type(node), 'quantising')} shape {tuple(shape)}"
    _check(what, math.prod(shape[:-1]) * -(-shape[-1] // _BLOCK_COLUMNS))

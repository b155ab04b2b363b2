"""`Exchange`: how a product's rows pass between ranks while its kernel runs.

The rows are cut into `chunks` equal *pieces* for each rank. A kernel takes the pieces in *turns*. Copy engines move
them, and the two sides meet in a tensor of int32 *signals*, which is zero at the launch.
"""

from typing import NamedTuple

import torch

SIGNALS, OUTBOX, INBOX = "signals", "outbox", "inbox"
SUM_RANKS = "sum_ranks"  # The pointwise operation at which a scatter adds up the ranks' values.

# Partial sums travel in row-major squares of this side, one square after another along the rows. Threads of any tile
# then move whole sectors, so ranks may have different plans.
SQUARE = 8


class Exchange(NamedTuple):
    """A gather takes this rank's pieces first, and a scatter takes them last. The other ranks follow in a ring.

    A gather loads a piece once its flag is set. A scatter stores the piece of turn t in slot t of the outbox, and
    counts its squares. That piece belongs in slot t of its owner's inbox, whose flag t then says so.
    """

    kind: str  # "gather" or "scatter".
    ranks: int
    rank: int
    chunks: int
    timeout_ms: int  # Of each wait.
    partial_dtype: torch.dtype = torch.float32

    @property
    def scatters(self) -> bool:
        return self.kind == "scatter"

    @property
    def names(self) -> tuple[str, ...]:
        """The tensors that a launch takes for it, which are also a program's last inputs."""
        return (SIGNALS, OUTBOX, INBOX) if self.scatters else (SIGNALS,)

    @property
    def pieces(self) -> int:
        return self.ranks * self.chunks

    @property
    def foreign_turns(self) -> range:
        """The turns of the other ranks' pieces."""
        return range(self.pieces - self.chunks) if self.scatters else range(self.chunks, self.pieces)

    def piece_at(self, turn: int) -> int:
        return ((self.rank + self.scatters) * self.chunks + turn) % self.pieces

    @property
    def signal_count(self) -> int:
        """There is a flag for each turn, then a count for each, and then the counter that deals tickets."""
        return 2 * self.pieces + 1

    def count_at(self, turn: int) -> int:
        return self.pieces + turn

    @staticmethod
    def squares(rows: int, columns: int) -> int:
        return -(-rows // SQUARE) * -(-columns // SQUARE)

    def slot_bytes(self, rows: int, columns: int) -> int:
        return self.squares(rows, columns) * SQUARE**2 * self.partial_dtype.itemsize

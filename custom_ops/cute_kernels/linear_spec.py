"""What a build of the product kernel fixes, and the shared memory that follows from it."""

import math
from typing import NamedTuple

CHUNK = 64
"""The values of the inner dimension in one stage."""
ROW_BYTES = 2 * CHUNK
BARRIER_BYTES = 1024


class Spec(NamedTuple):
    """A block's tile of the output."""

    rows: int
    columns: int
    splits: int
    """Blocks that share a tile's inner dimension."""
    normed: bool
    gated: bool
    gelu: bool = False
    """The gate's activation, in its tanh form. Otherwise that is SiLU."""
    adds: bool = False
    """Whether the result is added to `out`."""

    @property
    def parts(self) -> int:
        """Tiles of the weight in a stage: the gate's and the up projection's, or the only one."""
        return 2 if self.gated else 1

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.parts * self.columns) * ROW_BYTES

    @property
    def multiplying_warps(self) -> int:
        return 4 * math.ceil(self.rows / 64)

    @property
    def finishing_threads(self) -> int:
        """Those of the warps that have rows of the tile."""
        return 32 * math.ceil(self.rows / 16)

    @property
    def own_groups(self) -> int:
        """The groups of 8 columns that a block finishes."""
        return self.columns // (8 * self.splits)

    @property
    def inbox_bytes(self) -> int:
        vectors = self.parts * self.own_groups + self.normed
        return 0 if self.splits == 1 else self.splits * vectors * self.finishing_threads * 16

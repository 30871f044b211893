"""What a build of the attention kernel fixes, and how a call is divided among blocks."""

import math
from typing import NamedTuple

TILE = 16
"""The keys that a warp takes at a time."""
# The tiles that each warp takes before one more block is worth the merge between blocks.
TILES_BEFORE_SPLIT = 4
# Blocks that merge their results count their arrivals, each set of them at one of this many counters.
COUNTERS_PER_LAUNCH = 256
_QUADS = 8


class Spec(NamedTuple):
    head_size: int
    group: int
    """Query heads to a KV head."""
    bundle: int
    """Neighbouring rows that one block serves: 1, 2, 4 or 8."""
    paged: bool
    dependent_launch: bool

    @property
    def queries(self) -> int:
        """The rows of the MMA tile that are used. Query `i` is head `i // bundle` of the bundle's row `i % bundle`."""
        return self.bundle * self.group

    @property
    def queries_per_lane(self) -> int:
        """A lane serves query `quad`, and `quad + 8` if there is one. Both are of the same row."""
        return math.ceil(self.queries / _QUADS)

    @property
    def is_folded(self) -> bool:
        """Whether the tile's lower rows hold the second half of each head, which halves the registers it takes."""
        return most_queries(self.head_size) == _QUADS

    @property
    def max_warps(self) -> int:
        """What a multiprocessor has registers for."""
        return 16 if self.head_size == 64 else 8

    @property
    def record_bytes(self) -> int:
        """One query's partial result in fp32: weighted values, the maximum score, the sum of weights, padding."""
        return 4 * (self.head_size + 4)


def most_queries(head_size: int) -> int:
    """In an MMA tile."""
    return _QUADS if head_size == 256 else 2 * _QUADS


def bundle_size(rows: int, kv_heads: int, group: int, head_size: int, capacity: int, processors: int) -> int:
    """As many rows as fill an MMA tile and leave enough blocks. Long rows can make up for too few by splitting."""
    fewest_blocks = processors * (1.9 if capacity <= 1024 else 0.45)
    sizes = (size for size in (8, 4, 2) if rows % size == 0 and size * group <= most_queries(head_size))
    return next((size for size in sizes if rows // size * kv_heads >= fewest_blocks), 1)


def plan(spec: Spec, blocks: int, capacity: int, processors: int) -> tuple[int, int]:
    """Warps a block, and blocks a KV head of a bundle. All blocks should run at once, where they can."""
    keys = capacity * spec.bundle
    # Short rows have no use for all the registers, and the engine's products start early in those that are left.
    useful = spec.max_warps if keys > 1024 else 8 if spec.paged else 12
    warps = min(max(spec.max_warps // math.ceil(blocks / processors), 2), useful)
    wanted = math.ceil(keys / (TILES_BEFORE_SPLIT * warps * TILE))
    return warps, max(min(min(processors, COUNTERS_PER_LAUNCH) // blocks, wanted, 16), 1)

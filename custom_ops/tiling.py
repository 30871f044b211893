"""The shapes at which the CuteDSL product was measured to beat cuBLAS, and how it divides each among blocks.

Neighbouring kernels overlap and compete for shared memory, so no formula predicts the best tiling.
`python -m bench.tune_products` times whole layers, and writes `tilings.json`.
"""

import functools
import json
from pathlib import Path
from typing import Literal, NamedTuple

Kind = Literal["normed", "gated", "added"]
TABLE_PATH = Path(__file__).with_name("tilings.json")
# The H100 SXM and the H200.
MEASURED_PROCESSORS = 132


class Tiling(NamedTuple):
    rows: int
    columns: int
    splits: int
    """Blocks that share a tile's inner dimension."""
    stages: int
    """Chunks in shared memory, from 2 to 63."""
    ahead: int = 0
    """Further chunks of the weight to fetch into L2 while the kernel before still runs."""


@functools.cache
def table() -> dict[str, dict[str, list[int] | None]]:
    """By product, and then by the most rows that an entry serves, in rising order."""
    return json.loads(TABLE_PATH.read_text())


def name(kind: Kind, columns: int, inner: int) -> str:
    return f"{kind} {columns}x{inner}"


def choose(kind: Kind, rows: int, columns: int, inner: int) -> Tiling | None:
    """None where cuBLAS was faster, or nothing was measured."""
    entries = table().get(name(kind, columns, inner), {})
    entry = next((entry for most_rows, entry in entries.items() if rows <= int(most_rows)), None)
    return Tiling(*entry) if entry else None

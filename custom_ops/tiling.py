"""How the CuteDSL product divides a shape among blocks, or that cuBLAS is faster.

A rule serves any shape on any card. Its constants were fitted to timings of whole layers. Neighbouring kernels overlap
and compete for shared memory, which no rule predicts, so for a few models a search has found tilings that are up to a
tenth faster. `python -m bench.tune_products` writes those to `tilings.json`.
"""

import functools
import itertools
import json
import math
from pathlib import Path
from typing import Literal, NamedTuple

from .cute_kernels.linear_spec import CHUNK, Spec

Kind = Literal["normed", "gated", "added"]
TABLE_PATH = Path(__file__).with_name("tilings.json")
# The H100 SXM and the H200.
MEASURED_PROCESSORS = 132

_COLUMNS, _SPLITS = (16, 32, 48, 64, 80, 96, 128, 160), (1, 2, 4, 8)
_MOST_WEIGHT_ROWS, _MOST_INBOX_BYTES, _MOST_STAGES = 192, 70_000, 63
# A longer ring gains nothing, and two blocks of the second size share a multiprocessor.
_BLOCK_BYTES, _SMALL_BLOCK_BYTES = 200 << 10, 111 << 10
# Past 128 rows, arithmetic bounds a large product, and cuBLAS does that better. Fusing SwiGLU makes up for more.
_MOST_MULTIPLY_ADDS = {"normed": 1.3e9, "added": 1.3e9, "gated": 6.5e9}


class Tiling(NamedTuple):
    spec: Spec
    stages: int
    """Chunks in shared memory."""


@functools.cache
def table() -> dict[str, dict[str, list[int] | None]]:
    """By product, and then by the most rows that an entry serves, in rising order: a tile and its stages.

    An empty entry is left to the rule.
    """
    return json.loads(TABLE_PATH.read_text())


def name(kind: Kind, columns: int, inner: int) -> str:
    return f"{kind} {columns}x{inner}"


@functools.cache
def choose(kind: Kind, rows: int, columns: int, inner: int, processors: int) -> Tiling | None:
    """None where cuBLAS should run. A gated product's `columns` are those of its result."""
    entries = table().get(name(kind, columns, inner), {}) if processors == MEASURED_PROCESSORS else {}
    if entry := next((entry for most_rows, entry in entries.items() if rows <= int(most_rows)), None):
        return Tiling(_spec(kind, *entry[:3]), entry[3])
    multiply_adds = math.ceil(rows / 128) * 128 * columns * inner * (2 if kind == "gated" else 1)
    if columns % 8 or rows > 512 or (rows > 128 and multiply_adds > _MOST_MULTIPLY_ADDS[kind]):
        return None
    return ranked(kind, rows, columns, inner, processors)[0]


def ranked(kind: Kind, rows: int, columns: int, inner: int, processors: int) -> list[Tiling]:
    """From the fastest by the rule."""
    # Every further height is more builds before a first rollout.
    heights = (8,) if rows <= 8 else (32,) if rows <= 32 else (32, 64) if rows <= 64 else (64, 128)
    specs = (_spec(kind, *tile) for tile in itertools.product(heights, _COLUMNS, _SPLITS))
    tilings = [_with_stages(spec, inner) for spec in specs if _can_run(spec, inner)]
    return sorted(tilings, key=lambda tiling: _cost(tiling, rows, columns, inner, processors))


def _spec(kind: Kind, rows: int, columns: int, splits: int) -> Spec:
    return Spec(rows, columns, splits, normed=kind != "added", gated=kind == "gated", adds=kind == "added")


def _can_run(spec: Spec, inner: int) -> bool:
    fits = spec.parts * spec.columns <= _MOST_WEIGHT_ROWS and spec.inbox_bytes < _MOST_INBOX_BYTES
    return fits and spec.columns % (8 * spec.splits) == 0 and (spec.splits == 1 or inner >= 2 * CHUNK * spec.splits)


def _chunks(spec: Spec, inner: int) -> int:
    return math.ceil(inner / (CHUNK * spec.splits))


def _with_stages(spec: Spec, inner: int) -> Tiling:
    room = (_BLOCK_BYTES - spec.inbox_bytes) // spec.stage_bytes
    return Tiling(spec, max(min(room, _chunks(spec, inner), _MOST_STAGES), 2))


def _cost(tiling: Tiling, rows: int, columns: int, inner: int, processors: int) -> tuple[bool, float]:
    """Whether the blocks are too many to start at once; then the time, in units of loading a weight row's chunk."""
    spec, chunks = tiling.spec, _chunks(tiling.spec, inner)
    weight_rows = spec.parts * spec.columns
    blocks = math.ceil(rows / spec.rows) * math.ceil(columns / spec.columns) * spec.splits
    # Large clusters leave some multiprocessors unused.
    blocks_each = math.ceil(blocks / (processors if spec.splits < 4 else processors / 1.1))
    is_small = tiling.stages * spec.stage_bytes + spec.inbox_bytes <= _SMALL_BLOCK_BYTES
    waves = math.ceil(blocks_each / 2) if is_small else blocks_each

    loading = blocks_each * (chunks * (weight_rows + 0.75 * spec.rows) + spec.inbox_bytes / 24)
    waiting = waves * (500 + 68 * chunks)
    traffic_in_l2 = 0.55 * chunks * (weight_rows + spec.rows) * blocks / processors
    # The next kernel can't load its weights ahead beside a large block.
    crowding = 0 if is_small else 540 * min(blocks / processors, 1)
    return blocks > 2 * processors, loading + waiting + traffic_in_l2 + crowding

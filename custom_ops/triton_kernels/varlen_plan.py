"""How the work of `varlen_attention` is dealt out: tables with a row for each tile, the longest work first."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# A tile of keys is split between programs if it has more than this share of all the work on keys. Every completion
# of a group reads its prompt, so a prompt's tile would otherwise still be running long after the others.
LARGEST_SHARE = 1 / 256
# But no piece is cut shorter than this many queries, since each piece writes its sums to memory.
SHORTEST_PIECE = 256


class Tiling(NamedTuple):
    held: int
    """The tokens whose results a program holds."""
    streamed: int
    """The tokens that it meets at each turn of its loop."""
    warps: int
    stages: int


class Tilings(NamedTuple):
    forward: Tiling
    query_grad: Tiling
    key_grad: Tiling


# By the head's size, rounded up. Hopper has 227 KB of shared memory for a program, and some other cards have 99.
HOPPER = {
    64: Tilings(Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    128: Tilings(Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 3)),
    256: Tilings(Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 2), Tiling(32, 32, 8, 2)),
}
OTHERS = {
    64: Tilings(Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 3)),
    128: Tilings(Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 2), Tiling(64, 32, 8, 2)),
    256: Tilings(Tiling(32, 32, 4, 2), Tiling(32, 32, 8, 1), Tiling(32, 32, 8, 1)),
}


class Plan(NamedTuple):
    """The tables are int32, with five columns."""

    tilings: Tilings
    forward: Tensor
    """A tile's first query, its segment's start and stop, and its prefix's start and stop."""
    query_grad: Tensor
    key_grad: Tensor
    """A tile's start and stop, those of the queries of one piece of its work, and a slot for its sums or -1."""
    splits: Tensor
    """For each tile in several pieces: its start and stop, those of its slots, and 0."""
    positions: Tensor
    """Each token's place in its sequence."""
    slots: int


def plan_for(segments: Tensor, kv_heads: int, size: int, window: int, device: torch.device) -> Plan:
    return _plan(segments.numpy().tobytes(), kv_heads, size, window, device)


def tilings_for(size: int, device: torch.device) -> Tilings:
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    return (HOPPER if is_hopper else OTHERS)[max(1 << (size - 1).bit_length(), 64)]


@functools.lru_cache(maxsize=4)
def _plan(segments: bytes, kv_heads: int, size: int, window: int, device: torch.device) -> Plan:
    """All the layers of a kind share one, forward and backward."""
    lengths, is_completion = np.frombuffer(segments, np.int64).reshape(-1, 2).T
    stops, is_prompt = lengths.cumsum(), is_completion == 0
    starts, groups, prompts = stops - lengths, is_prompt.cumsum() - 1, np.flatnonzero(is_prompt)
    prefix_starts = starts[prompts][groups]
    prefix_stops = np.where(is_prompt, starts, stops[prompts][groups])
    # A prompt's completions come right after it, so the queries that read any segment are one run.
    reader_stops = np.where(is_prompt, np.append(starts[prompts[1:]], stops[-1])[groups], stops)

    tilings, bounds = tilings_for(size, device), np.stack([starts, stops, prefix_starts, prefix_stops], axis=1)
    tables = [_query_tiles(bounds, tiling.held) for tiling in (tilings.forward, tilings.query_grad)]
    tables += _key_tiles(starts, stops, reader_stops, tilings.key_grad, kv_heads, window)
    owners, places = _enumerate(lengths)
    parts = [*tables, places + (prefix_stops - prefix_starts)[owners]]

    joined = torch.from_numpy(np.concatenate([part.ravel() for part in parts]).astype(np.int32))
    if device.type == "cuda":
        joined = joined.pin_memory().to(device, non_blocking=True)
    *flat_tables, positions = joined.split([part.size for part in parts])
    forward, query_grad, key_grad, splits = (table.view(len(table) // 5, 5) for table in flat_tables)
    return Plan(tilings, forward, query_grad, key_grad, splits, positions, slots=int((tables[2][:, 4] >= 0).sum()))


def _query_tiles(bounds: np.ndarray, held: int) -> np.ndarray:
    owners, places = _enumerate(-(-(bounds[:, 1] - bounds[:, 0]) // held))
    bounds, offsets = bounds[owners], places * held
    keys = offsets + bounds[:, 3] - bounds[:, 2]
    return np.column_stack([bounds[:, 0] + offsets, bounds])[np.argsort(-keys, kind="stable")]


def _key_tiles(
    starts: np.ndarray, stops: np.ndarray, reader_stops: np.ndarray, tiling: Tiling, kv_heads: int, window: int
) -> list[np.ndarray]:
    owners, places = _enumerate(-(-(stops - starts) // tiling.held))
    key_starts, stops, query_stops = starts[owners] + places * tiling.held, stops[owners], reader_stops[owners]
    key_stops = np.minimum(key_starts + tiling.held, stops)
    if window:
        reach = key_stops - 1 + window
        query_stops = np.where(reach <= stops, reach, query_stops)

    turns = -(-(query_stops - key_starts) // tiling.streamed)
    most_turns = max(int(turns.sum() * kv_heads * LARGEST_SHARE), -(-SHORTEST_PIECE // tiling.streamed))
    counts = -(-turns // most_turns)
    tiles, pieces = _enumerate(counts)
    first, last = (
        key_starts[tiles] + turns[tiles] * edge // counts[tiles] * tiling.streamed for edge in (pieces, pieces + 1)
    )
    last = np.minimum(last, query_stops[tiles])
    slot_counts = np.where(counts > 1, counts, 0)
    slot_starts = slot_counts.cumsum() - slot_counts
    slots = np.where(counts[tiles] > 1, slot_starts[tiles] + pieces, -1)
    work = np.column_stack([key_starts[tiles], key_stops[tiles], first, last, slots])
    splits = np.column_stack([key_starts, key_stops, slot_starts, slot_starts + slot_counts, 0 * counts])
    return [work[np.argsort(first - last, kind="stable")], splits[counts > 1]]


def _enumerate(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For items in runs of these lengths: the run of each, and its place in that run."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]

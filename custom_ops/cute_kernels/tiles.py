"""The tiles of keys that a bundle of rows attends to, numbered so that warps can take them in turn.

A row leads all its tiles but those that it has in common with the row before. It attends to those when their leader
does, so they are read once. Each quad of lanes holds one row's numbers, and the others ask for them by shuffles.

A batch's last rows are often idle, and bundles of those alone would leave multiprocessors with no work. So each bundle
takes an equal run of the busy rows, and is filled up from the rest.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute, select_

from ..cute_kernels import ptx  # CuteDSL 4.3 fails on `from . import`.
from ..reference.attention import PAGE_SIZE
from .attention_spec import TILE, Spec

Tile = tuple[Int32, Int32, Any, Any]
"""Its entry in the page table or the mask, which may still be on its way; its first slot; whether its key with this
lane's number is in its leader's range; and whether this lane's row attends to it."""


class Places(NamedTuple):
    """Where rows are in the cache."""

    cache: cute.Tensor
    index: Any
    """The page table, or the mask, or None."""
    shared_pages: Any
    first: Any
    slot: cute.Tensor


class Members(NamedTuple):
    """A bundle's rows: `busy` neighbours from `first_row` on, and then the others, which lie `gap` rows further."""

    first_row: Int32
    busy: Int32
    gap: Int32

    def row(self, member: Int32) -> Int32:
        return self.first_row + member + Int32(select_(member < self.busy, Int32(0), self.gap))


class RowTiles:
    """Of a bundle of one row, whose tiles are numbered from slot 0."""

    def __init__(self, spec: Spec, places: Places) -> None:
        self.spec, self.cache, self.index = spec, places.cache, places.index
        self.lane, (bundle, self.kv_head, _) = cute.arch.lane_idx(), cute.arch.block_idx()
        self.member = (self.lane >> 2) & (spec.bundle - 1)
        self.members = self._members(bundle, places.slot)
        self.row = self.members.row(self.member)
        self.capacity = places.index.shape[1] * PAGE_SIZE if spec.paged else places.cache.shape[2]

        slot = _load(places.slot, self.row, kind=Int64)
        self.overflows = slot >= Int64(self.capacity)
        self.oldest = _load(places.first, self.row) if spec.paged else Int32(0)
        self.newest = Int32(select_(self.overflows | (slot < 0), Int32(-1), Int32(slot)))
        """-1 if the row is idle, or past the cache."""
        self.end = self.count = ptx.divide(self.newest + TILE, TILE)[0]
        """The number after that of the row's last tile, and the same for the whole bundle."""

    def look_up(self, number: Int32) -> Tile:
        return self._look_up(self.row, number * TILE, self.oldest, self.newest, cutlass.Boolean(True))

    def locate(self, tile: Tile) -> tuple[Int64, Any]:
        """Its bytes from the start of either cache, and whether its key with this lane's number is live."""
        entry, start, in_range, _ = tile
        if self.spec.paged:
            return self._offset(entry, ptx.divide(start, PAGE_SIZE)[1]), in_range
        return self._offset(self.row, start), in_range & (entry != 0)

    def locate_newest(self) -> Int64:
        slot = cutlass.max(self.newest, 0)
        if not self.spec.paged:
            return self._offset(self.row, slot)
        page, slot = ptx.divide(slot, PAGE_SIZE)
        return self._offset(_load(self.index, self.row, page), slot)

    def of_any_row(self, is_true: Any) -> Any:
        return is_true if self.spec.bundle == 1 else cute.arch.vote_ballot_sync(is_true) != 0

    def _members(self, bundle: Int32, slot: cute.Tensor) -> Members:
        return Members(bundle, Int32(1), Int32(0))

    def _offset(self, row_or_page: Int32, slot: Int32) -> Int64:
        return ptx.address(self.cache, row_or_page, self.kv_head, slot) - ptx.address(self.cache)

    def _look_up(self, row: Int32, start: Int32, oldest: Int32, newest: Int32, attends: Any) -> Tile:
        slot, last, entry = start + self.lane, self.capacity - 1, Int32(1)
        in_range, start = (self.lane < TILE) & (slot >= oldest) & (slot <= newest), cutlass.min(start, last)
        if self.spec.paged:
            entry = _load(self.index, row, ptx.divide(start, PAGE_SIZE)[0])
        elif self.index is not None:
            entry = ptx.load_byte(ptx.address(self.index, row, cutlass.min(slot, last)))
        return entry, start, in_range, attends


class BundleTiles(RowTiles):
    """Those that the first row leads come first, then those of the second, and so on."""

    def __init__(self, spec: Spec, places: Places) -> None:
        super().__init__(spec, places)
        shared = _load(places.shared_pages, self.row) * (PAGE_SIZE // TILE)
        oldest_before, newest_before = (_from_row_before(x, 1) for x in (self.oldest, self.newest))
        # A common tile has the same live keys for both rows, and neither writes to it.
        follows = (self.member > 0) & (self.member != self.members.busy) & (self.oldest == oldest_before)
        whole = _tile_of(cutlass.min(self.newest, newest_before))
        self.common = Int32(select_(follows, cutlass.min(shared, whole), Int32(0)))

        end_tile = self.end
        self.end = end_tile - cutlass.max(self.common, _tile_of(cutlass.min(self.oldest, self.newest)))
        for rows in (1, 2, 4)[: spec.bundle.bit_length() - 1]:
            self.end += Int32(select_(self.member >= rows, _from_row_before(self.end, rows), Int32(0)))
        self.count, self.number_to_tile = _from_row(self.end, spec.bundle - 1), end_tile - self.end

    def look_up(self, number: Int32) -> Tile:
        all_but_the_last_row = (1 << 4 * (self.spec.bundle - 1)) - 1
        leader = ptx.count_bits(cute.arch.vote_ballot_sync(number >= self.end) & all_but_the_last_row) >> 2
        leaders = self.row, self.number_to_tile, self.oldest, self.newest
        row, to_tile, oldest, newest = (_from_row(x, leader) for x in leaders)
        tile = number + to_tile
        # The rows after the leader attend, up to the first that does not have the tile in common.
        apart = (cute.arch.vote_ballot_sync(tile >= self.common) >> 4) >> (4 * leader)
        up_to_here = (Int32(1) << (4 * cutlass.max(self.member - leader, 0))) - 1
        attends = (self.member >= leader) & (apart & up_to_here == 0)
        return self._look_up(row, tile * TILE, oldest, newest, attends)

    def _members(self, bundle: Int32, slot: cute.Tensor) -> Members:
        """Any `busy` gives each row to one bundle, so it is enough to guess it from a few rows."""
        bundles, all_members = cute.arch.grid_dim()[0], (1 << (4 * self.spec.bundle - 1)) - 1
        are_busy = cute.arch.vote_ballot_sync(_load(slot, self.member * bundles, kind=Int64) >= 0) & all_members
        busy = (ptx.highest_bit(are_busy | 1) >> 2) + 1
        first_row, first_other = bundle * busy, bundles * busy + bundle * (self.spec.bundle - busy)
        return Members(first_row, busy, first_other - (first_row + busy))


def tiles_of(spec: Spec, places: Places) -> RowTiles:
    return (RowTiles if spec.bundle == 1 else BundleTiles)(spec, places)


def _load(tensor: cute.Tensor, *index: Int32, kind: Any = Int32) -> Any:
    return ptx.load(ptx.address(tensor, *index), 1, kind, ".cg")[0]


def _tile_of(slot: Int32) -> Int32:
    return ptx.divide(cutlass.max(slot, 0), TILE)[0]


def _from_row(x: Int32, member: Any) -> Int32:
    return ptx.shuffle("idx", x, 4 * member)


def _from_row_before(x: Int32, rows: int) -> Int32:
    return ptx.shuffle("up", x, 4 * rows)

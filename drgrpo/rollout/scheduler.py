"""Which sequences run, and in which pages of the cache. It knows nothing of models or devices.

A sequence waits, then runs as a row of the batch, and may be paused with its pages once its turn has ended. Pages are
granted a burst ahead. When they run out, they are taken from the paused, then from the waiting, and then from the
youngest rows, which wait again and are prefilled anew. Pages that have slid out of their table's window are freed.
A hybrid's states are held and given up together with the pages.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from custom_ops import PAGE_SIZE

from ..trajectory import SamplingParams
from .capacity import Capacity
from .pages import SPARE_PAGE, PagePool, first_slot, pages_for, prompt_pages
from .sequence import Request, Sequence
from .states import EMPTY_STATE, StatePool, prompt_owner

# Prompts are prefilled ahead up to this many tokens, since a token costs more in a small batch.
PREFILL_TOKENS = 4096


class Rows(NamedTuple):
    """One entry for each running sequence, all int64. The device holds the same fields."""

    token: np.ndarray
    """To be decoded next."""
    slot: np.ndarray
    """Where its keys and values go, or -1 once the row has ended."""
    first_slot: np.ndarray
    last_slot: np.ndarray
    stream: np.ndarray
    min_position: np.ndarray
    state_index: np.ndarray


class Prefill(NamedTuple):
    """Tokens to put in the cache, after the `start` that are there."""

    tokens: np.ndarray
    start: int
    first_slot: int
    pages: np.ndarray
    """[places, tables]"""
    source: int = EMPTY_STATE
    state: int = EMPTY_STATE
    """It starts as a copy of `source`, and takes in the tokens. There may be none."""


class _Held(NamedTuple):
    pages: np.ndarray
    stored: int
    """How many of the sequence's tokens they hold."""


class Scheduler:
    def __init__(self, capacity: Capacity, burst: int, windows: Collection[float] = (math.inf,)) -> None:
        self._capacity, self._burst, self._tables = capacity, burst, len(windows)
        self._longest = capacity.row_pages * PAGE_SIZE
        self._windows = np.array([min(window, self._longest) for window in windows], np.int64)
        self._pool = PagePool(capacity.pages * self._tables)
        self._states = StatePool(capacity.states) if capacity.states else None
        self._prompts: dict[Request, np.ndarray] = {}
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._held: dict[Sequence, _Held] = {}
        self.paused: dict[Sequence, np.ndarray] = {}

        # A row each: its sequence, or None once that is stopped; its column of `Rows`; and its pages.
        self.running = np.empty(0, object)
        self.state = np.empty((len(Rows._fields), 0), np.int64)
        self.table = np.empty((0, capacity.row_pages, self._tables), np.int64)
        self.carried = np.empty(0, np.int64)
        """The rows of the burst before that are still here. New rows follow them."""
        self.params: SamplingParams | None = None
        """Those of all the rows. A sequence with others waits for the batch to empty."""

    @property
    def rows(self) -> Rows:
        return Rows(*self.state)

    @property
    def is_empty(self) -> bool:
        return not (self._waiting or self.paused or self.running.any())

    def add(self, sequences: Iterable[Sequence]) -> None:
        """Queue those that are not here yet."""
        running = set(self.running)
        self._waiting.update((sequence, None) for sequence in sequences if sequence not in running)

    def resume(self, sequence: Sequence, stored: int) -> None:
        """A paused sequence goes first, because it holds pages as it waits."""
        if self._states and sequence not in self._states:
            stored = len(sequence.request.prompt) - 1 if sequence.has_siblings else 0
        self._held[sequence] = _Held(self.paused.pop(sequence), stored)
        self._queue_first(sequence)

    def stop(self, sequence: Sequence, pause: bool) -> None:
        """End a sequence, wherever it is. A burst that is under way may go on with its row, to no effect."""
        self._waiting.pop(sequence, None)
        if sequence in self._held:
            self._release(self._held.pop(sequence).pages, sequence)
        for row in np.flatnonzero(self.running == sequence).tolist():
            self._pause(row)
        if not pause and sequence in self.paused:
            self._release(self.paused.pop(sequence), sequence)
        elif self._states and sequence in self.paused and not sequence.ends_with_eos:
            # Its state has run past the stop string and can't be wound back. It keeps only what siblings share.
            shared = prompt_pages(sequence) if sequence.has_siblings else 0
            self.paused[sequence], own = np.split(self.paused[sequence], [shared])
            self._release(own, sequence)

    def retire(self) -> None:
        """After a burst, take out the rows that ended in it or were stopped."""
        self.carried = np.arange(len(self.running))
        ended = (self.rows.slot < 0) | ~self.running.astype(bool)
        for row in np.flatnonzero(ended).tolist():
            if self.running[row] and self.running[row].request.keeps_cache:
                self._pause(row)
        if ended.any():
            self._release(self.table[ended], *self.running[ended])
            self._keep_rows(~ended)
        if self._windows.min() < self._longest:
            behind = self._pages_behind()
            self._release(self.table[behind])
            self.table[behind] = SPARE_PAGE

    def schedule(self) -> list[Prefill]:
        """Give the rows their pages for a burst, start what else fits, and return what to prefill first."""
        prefills: list[Prefill] = []
        if self._is_short_of_pages():
            # Nothing starts, so a row that is set aside has its last burst recorded before it is read again.
            while self._is_short_of_pages():
                self._evict()
        else:
            self._admit(prefills)
            while self._waiting and not len(self.running):
                self._evict()
                self._admit(prefills)
        missing = self._missing_pages(self._burst)
        self.table[missing] = self._take(int(missing.sum()))
        return prefills

    def _missing_pages(self, steps: int) -> np.ndarray:
        """The places in the table that the rows reach in so many steps, and that have no page yet."""
        last_page = np.minimum(self.rows.slot + steps - 1, self.rows.last_slot) // PAGE_SIZE
        places = np.arange(self.table.shape[1])
        is_reached = (places >= self.rows.slot[:, None] // PAGE_SIZE) & (places <= last_page[:, None])
        # A place gets its page in every table at once.
        return (self.table[..., 0] == SPARE_PAGE) & is_reached

    def _pages_behind(self) -> np.ndarray:
        """The pages in the tables that no row reads again, even one that a stop string ended a burst ago."""
        oldest = self.rows.slot[:, None, None] - self._burst - self._windows
        return (np.arange(self.table.shape[1])[:, None] < oldest // PAGE_SIZE) & (self.table != SPARE_PAGE)

    @property
    def _free(self) -> int:
        """How many places could still be given a page in every table."""
        return self._pool.free // self._tables

    def _take(self, places: int) -> np.ndarray:
        return self._pool.take(places * self._tables).reshape(places, self._tables)

    def _is_short_of_pages(self) -> bool:
        return self._missing_pages(self._burst).sum() > self._free

    def _evict(self) -> None:
        if self.paused:
            sequence, pages = self.paused.popitem()
            self._release(pages, sequence)
        elif self._held:
            sequence, held = self._held.popitem()
            self._release(held.pages, sequence)
        else:
            self._queue_first(self.running[-1])
            self._release(self.table[-1], self.running[-1])
            self._keep_rows(slice(-1))

    def _admit(self, prefills: list[Prefill]) -> None:
        """Start waiting sequences in order, as long as every row could still grow by a page after this burst."""
        if not self._waiting:
            return
        if not len(self.running):
            self.params = next(iter(self._waiting)).request.params
        ahead = self._burst + PAGE_SIZE
        room = self._free - int(self._missing_pages(ahead).sum())
        started = []
        for sequence in list(itertools.islice(self._waiting, self._capacity.rows - len(self.running))):
            params = sequence.request.params
            needed = pages_for(sequence, min(sequence.length + ahead, sequence.max_length)) - self._pages_of(sequence)
            if needed > room or not (params is self.params or params == self.params):
                break
            if self._states and self._states.needed_by(sequence) > self._states.free:
                break
            room -= max(needed, 0)
            del self._waiting[sequence]
            started.append((sequence, self._fill_cache(sequence, prefills)))
        if started:
            self._add_rows(started)
        if prefills:
            self._prefill_ahead(room, prefills)

    def _pages_of(self, sequence: Sequence) -> int:
        """How many it holds, or can share."""
        return len(self._held[sequence].pages if sequence in self._held else self._prompts.get(sequence.request, ()))

    def _hold_prompt(self, sequence: Sequence, prefills: list[Prefill]) -> None:
        if sequence in self._held:
            return
        request = sequence.request
        if (pages := self._prompts.get(request)) is not None:
            self._pool.share(pages)
        elif len(pages := self._take(prompt_pages(sequence))):
            self._prompts[request] = pages
            state = self._states.take(prompt_owner(sequence)) if self._states else EMPTY_STATE
            prefills.append(Prefill(request.prompt[:-1], 0, first_slot(sequence), pages, EMPTY_STATE, state))
        self._held[sequence] = _Held(pages, len(request.prompt) - 1)

    def _fill_cache(self, sequence: Sequence, prefills: list[Prefill]) -> np.ndarray:
        """Pages that will hold all its tokens but the last."""
        self._hold_prompt(sequence, prefills)
        pages, stored = self._held.pop(sequence)
        source = state = EMPTY_STATE
        if self._states:
            source = self._states.of(sequence if sequence in self._states else sequence.request)
            state = self._states.take(sequence)
        if stored < sequence.length - 1 or source != state:
            more = max(pages_for(sequence, sequence.length) - len(pages), 0)
            pages = np.concatenate((pages, self._take(more)))
            tokens = sequence.tokens[stored : sequence.length - 1]
            prefills.append(Prefill(tokens, stored, first_slot(sequence), pages, source, state))
        return pages

    def _prefill_ahead(self, room: int, prefills: list[Prefill]) -> None:
        room = min(room, PREFILL_TOKENS // PAGE_SIZE, self._capacity.pages // 4)
        for sequence in self._waiting:
            room -= max(prompt_pages(sequence) - self._pages_of(sequence), 0)
            if room < 0:
                return
            # Rows have the first claim on states.
            if self._states and self._states.free <= self._capacity.rows - len(self.running):
                return
            self._hold_prompt(sequence, prefills)

    def _add_rows(self, started: list[tuple[Sequence, np.ndarray]]) -> None:
        table, state = np.full((len(started), *self.table.shape[1:]), SPARE_PAGE), []
        for row, (sequence, pages) in enumerate(started):
            table[row, : len(pages)] = pages
            first, last = first_slot(sequence), sequence.length - 1
            slots = first + last, first, first + sequence.max_length - 2
            state_index = self._states.of(sequence) if self._states else EMPTY_STATE
            state.append((sequence.tokens[last], *slots, sequence.stream, sequence.min_position, state_index))
        self.running = np.concatenate((self.running, np.array([sequence for sequence, _ in started], object)))
        self.state = np.concatenate((self.state, np.array(state).T), axis=1)
        self.table = np.concatenate((self.table, table))

    def _keep_rows(self, kept: np.ndarray | slice) -> None:
        self.running, self.state, self.table = self.running[kept], self.state[:, kept], self.table[kept]
        self.carried = self.carried[kept]

    def _pause(self, row: int) -> None:
        # Places that a window has left stay, so that the other pages keep theirs.
        last = np.flatnonzero(self.table[row, :, 0] != SPARE_PAGE)[-1]
        self.paused[self.running[row]] = self.table[row, : last + 1].copy()
        self.running[row], self.table[row] = None, SPARE_PAGE

    def _queue_first(self, sequence: Sequence) -> None:
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)

    def _release(self, pages: np.ndarray, *sequences: Sequence) -> None:
        """Also the states of these sequences, and of the prompts that nobody holds whole any more."""
        self._pool.release(pages)
        # The first of a prompt's pages to be freed is at the start of the narrowest window's table.
        references, before, first = self._pool.references, self._prompts, (0, int(self._windows.argmin()))
        self._prompts = {request: shared for request, shared in before.items() if references[shared[first]]}
        if self._states:
            self._states.release(*sequences, *(request for request in before if request not in self._prompts))

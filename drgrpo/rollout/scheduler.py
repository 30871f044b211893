"""Which completions run, and in which pages of the cache. It knows nothing of models or devices.

A row's page table lists its prompt's pages, which the whole group shares, and then its own. The prompt is padded on the
left to end at a page's end, so that no shared page is ever written by a row. A completion gets all the pages that it
could need as it starts, and so is never interrupted.
"""

from typing import NamedTuple

import numpy as np

from custom_ops import PAGE_SIZE

from .capacity import Capacity, pages_for, shared_pages
from .request import Request

# Prompts are prefilled ahead up to this many tokens, since a token costs more in a small batch.
PREFILL_TOKENS = 4096
# No row is given this page. Padding is written there.
SPARE_PAGE = 0


class Rows(NamedTuple):
    """One entry for each running completion, all int64. The device holds the same fields."""

    token: np.ndarray
    """To be decoded next."""
    slot: np.ndarray
    """Where its keys and values go."""
    first_slot: np.ndarray
    last_slot: np.ndarray
    stream: np.ndarray


class Prefill(NamedTuple):
    tokens: list[int]
    pages: list[int]
    """They end where the tokens do."""


class Scheduler:
    def __init__(self, request: Request, capacity: Capacity) -> None:
        self._request, self._capacity = request, capacity
        self._shared_needs, self._own_needs = shared_pages(request), pages_for(request.limits)
        self._free_pages = list(range(capacity.pages, SPARE_PAGE, -1))
        self._prompt_pages: dict[int, list[int]] = {}
        self._own_pages: dict[int, list[int]] = {}
        self._unfinished = [request.n] * len(request.prompts)
        self._next_completion = self._next_prompt = 0

        self.completions = np.empty(0, np.int64)
        self.state = np.empty((len(Rows._fields), 0), np.int64)
        self.table = np.empty((0, (self._shared_needs.repeat(request.n) + self._own_needs).max()), np.int64)

    @property
    def rows(self) -> Rows:
        return Rows(*self.state)

    @property
    def is_done(self) -> bool:
        return not len(self.completions) and self._next_completion == len(self._own_needs)

    def admit(self) -> list[Prefill]:
        """Start waiting completions in order while there is room, and return the prompts to prefill first."""
        first_completion, first_prompt = self._next_completion, self._next_prompt
        end = min(first_completion + self._capacity.rows - len(self.completions), len(self._own_needs))
        for completion in range(first_completion, end):
            is_new_prompt = completion // self._request.n == self._next_prompt
            shared = self._shared_needs[self._next_prompt] if is_new_prompt else 0
            if shared + self._own_needs[completion] > len(self._free_pages):
                break
            if is_new_prompt:
                self._place_next_prompt()
            self._own_pages[completion] = self._take(self._own_needs[completion])
            self._next_completion += 1
        if self._next_completion > first_completion:
            self._add_rows(range(first_completion, self._next_completion))
        if self._next_prompt > first_prompt:
            self._place_prompts_ahead()
        placed = [p for p in range(first_prompt, self._next_prompt) if self._prompt_pages[p]]
        return [Prefill(self._request.prompts[p][:-1], self._prompt_pages[p]) for p in placed]

    def retire(self, ended: np.ndarray) -> None:
        """Drop the rows where `ended` is true, and take back their pages."""
        for completion in self.completions[ended].tolist():
            prompt = completion // self._request.n
            self._free_pages += self._own_pages.pop(completion)
            self._unfinished[prompt] -= 1
            if not self._unfinished[prompt]:
                self._free_pages += self._prompt_pages.pop(prompt)
        self.completions, self.state, self.table = self.completions[~ended], self.state[:, ~ended], self.table[~ended]

    def _take(self, count: int) -> list[int]:
        return [self._free_pages.pop() for _ in range(count)]

    def _place_next_prompt(self) -> None:
        self._prompt_pages[self._next_prompt] = self._take(self._shared_needs[self._next_prompt])
        self._next_prompt += 1

    def _place_prompts_ahead(self) -> None:
        # What is held for waiting prompts must leave room for any one row, or nothing could ever run.
        room = min(PREFILL_TOKENS // PAGE_SIZE, self._capacity.pages // 4, self._capacity.pages - self.table.shape[1])
        room = min(room, len(self._free_pages))
        while self._next_prompt < len(self._shared_needs) and self._shared_needs[self._next_prompt] <= room:
            room -= self._shared_needs[self._next_prompt]
            self._place_next_prompt()

    def _add_rows(self, completions: range) -> None:
        request, new = self._request, np.array(completions)
        table = np.full((len(new), self.table.shape[1]), SPARE_PAGE)
        for row, completion in enumerate(completions):
            pages = self._prompt_pages[completion // request.n] + self._own_pages[completion]
            table[row, : len(pages)] = pages
        prompts = [request.prompts[completion // request.n] for completion in completions]
        slot = self._shared_needs[new // request.n] * PAGE_SIZE
        rows = Rows(
            token=np.array([prompt[-1] for prompt in prompts]),
            slot=slot,
            first_slot=slot - [len(prompt) - 1 for prompt in prompts],
            last_slot=slot + request.limits[new] - 1,
            stream=request.streams[new],
        )
        self.completions = np.concatenate((self.completions, new))
        self.state = np.concatenate((self.state, np.stack(rows)), axis=1)
        self.table = np.concatenate((self.table, table))

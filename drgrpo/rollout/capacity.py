"""How much cache and how many rows some sequences could use, and how much of that a memory budget allows."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch

from custom_ops import PAGE_SIZE, backlog_shape

from ..models.spec import Shape
from ..utils.errors import BudgetError
from .layout import layout_of
from .pages import pages_for, prompt_pages
from .sequence import Sequence

# The numbers of rows that get a CUDA graph. Past the last, a token gets no cheaper.
BATCH_SIZES = (8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024)
# Its own, and its prompt's.
_STATES_OF_ONE_ROW = 2


class Costs(NamedTuple):
    """In bytes."""

    row: int
    page: int
    state: int = 0
    """Of all the recurrent layers, if the model has any."""


class Capacity(NamedTuple):
    rows: int = 0
    pages: int = 0
    """For each of the model's page tables. They draw on one pool."""
    row_pages: int = 0
    """The pages of the longest row, its prompt's included."""
    states: int = 0
    """Of a hybrid: one for each row, and for each prompt that rows share."""

    @classmethod
    def wanted_by(cls, sequences: Collection[Sequence], has_states: bool = False) -> "Capacity":
        """Enough that every row can reach its limit, rounded up so that similar work wants the same."""
        one_of_each = {sequence.request: sequence for sequence in sequences}
        shared = {request: prompt_pages(sequence) for request, sequence in one_of_each.items()}
        whole = [pages_for(sequence, sequence.max_length) for sequence in sequences]
        own = [pages - shared[sequence.request] for pages, sequence in zip(whole, sequences, strict=True)]
        rows = _batch_size(len(own))
        pages = sum(sorted(shared.values())[-rows:]) + sum(sorted(own)[-rows:])
        states = rows + _batch_size(sum(each.has_siblings for each in one_of_each.values())) if has_states else 0
        return cls(rows, pages, max(whole), states).rounded()

    @classmethod
    def for_groups(cls, prompts: int, n: int, prompt_length: int, new_tokens: int, has_states: bool) -> "Capacity":
        """The most that `n` sequences of each of some prompts fill. Once `rounded`, the most that they want."""
        shared, own = -(-(prompt_length - 1) // PAGE_SIZE), -(-new_tokens // PAGE_SIZE)
        rows = _batch_size(prompts * n)
        pages = min(prompts, rows) * shared + min(prompts * n, rows) * own
        return cls(rows, pages, shared + own, rows + _batch_size(prompts) if has_states else 0)

    @property
    def tokens(self) -> int:
        return self.pages * PAGE_SIZE

    def rounded(self) -> "Capacity":
        step = 1 << max(self.pages.bit_length() - 3, 5)
        return self._replace(pages=-(-self.pages // step) * step)

    def union(self, other: "Capacity") -> "Capacity":
        return Capacity(*map(max, self, other))

    def bytes(self, costs: Costs) -> int:
        """With the spare page and the empty state."""
        return self.rows * costs.row + (self.pages + 1) * costs.page + (self.states + 1) * costs.state

    def least_bytes(self, costs: Costs) -> int:
        return Capacity(1, self.row_pages, states=_STATES_OF_ONE_ROW).bytes(costs)

    def within(self, budget: int, costs: Costs) -> "Capacity":
        """Pages give way before rows do, since most rows end long before their limit."""
        least = self.least_bytes(costs)
        if budget < least:
            raise BudgetError(
                f"the memory budget of {budget:,} bytes is too small for one row, which needs {least:,}. "
                "Raise memory_budget or free some memory, or lower max_new_tokens."
            )
        # A row that has not two pages to itself would only be set aside, and a large state would idle with it.
        page_bytes = max(2 * costs.page, min(self.pages * costs.page // self.rows, costs.state))
        state_bytes = -(-self.states * costs.state // self.rows)
        rows = min(self.rows, 1 + (budget - least) // (costs.row + page_bytes + state_bytes))
        states = min(self.states, _STATES_OF_ONE_ROW + (rows - 1) * self.states // self.rows)
        pages = min(self.pages, (budget - Capacity(rows, states=states).bytes(costs)) // costs.page)
        # Rounded up where it costs nothing, so that slightly longer rows need no new graphs.
        return Capacity(rows, pages, max(1 << (self.row_pages - 1).bit_length(), 16), states)

    def can_do_for(self, wanted: "Capacity") -> bool:
        """Whether its longest row fits, and at least half of the rest."""
        has_half = 2 * self.rows >= wanted.rows and 2 * self.pages >= wanted.pages and 2 * self.states >= wanted.states
        return has_half and min(self.pages, self.row_pages) >= wanted.row_pages


def costs_of(shape: Shape, dtype: torch.dtype) -> Costs:
    logits_and_activations = shape.vocabulary + _activations(shape)
    # And a byte an id, for whether the row has seen it.
    row = logits_and_activations * dtype.itemsize + shape.vocabulary
    layout = layout_of(shape)
    keys_and_values = 2 * len(layout.windows) * sum(x.kv_heads * x.head_size for x in set(layout.stores.values()))
    histories = sum(math.prod(recurrence.history) for recurrence in shape.recurrences) * dtype.itemsize
    floats = sum(math.prod(x.state) + math.prod(backlog_shape(*x.state)) for x in shape.recurrences)
    states = floats * state_dtype(dtype).itemsize
    return Costs(row=row, page=keys_and_values * PAGE_SIZE * dtype.itemsize, state=histories + states)


def prefill_bytes(shape: Shape, dtype: torch.dtype, tokens: int) -> int:
    """About what a batch of so many takes while it runs."""
    return tokens * _activations(shape) * dtype.itemsize


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """A state is rounded again at every token, which half precision would not survive."""
    return torch.promote_types(dtype, torch.float32)


def _activations(shape: Shape) -> int:
    """About the most values that a token has at once."""
    return 3 * max(layer.mlp for layer in shape.layers) + 8 * shape.hidden


def _batch_size(count: int) -> int:
    return next((size for size in BATCH_SIZES if size >= count), BATCH_SIZES[-1])

"""Prompts and extensions go into the cache in packed batches, of which a CUDA graph for each size takes any rows."""

import functools
from collections.abc import Iterator

import numpy as np
import torch

from ..utils.cuda_graphs import Work
from ..utils.transfers import upload
from .capacity import Capacity
from .decoder import Decoder, Packed
from .scheduler import PREFILL_TOKENS, Prefill

# A batch is padded to a multiple of this many tokens.
_STEP = 1024
_ROWS = 128
# States are copied through a temporary one, which this many keep small.
_COPIES = 64


class Prefiller:
    def __init__(self, decoder: Decoder, capacity: Capacity, tables: int) -> None:
        self._decoder, self._device = decoder, decoder.rope.device
        self._sizes = range(_STEP, min(capacity.tokens + _STEP - 1, PREFILL_TOKENS) + 1, _STEP)
        shapes = (2, self._sizes[-1]), (5, _ROWS), (tables, _ROWS, capacity.row_pages)
        self._inputs = [torch.zeros(shape, dtype=torch.int64, device=self._device) for shape in shapes]
        self.replays: dict[int, Work] = {}

    def steps(self, decoder: Decoder) -> dict[int, Work]:
        """What to record as `replays`, from the smallest batch to the largest."""
        return {size: functools.partial(decoder.prefill, self._packed(size, _ROWS)) for size in self._sizes}

    def run(self, prefills: list[Prefill]) -> None:
        prompts, extensions = [x for x in prefills if not x.start], [x for x in prefills if x.start]
        # Prompts come first, since an extension may start from the state that one of them leaves.
        for some in (prompts, extensions):
            self._copy_states(some)
            for batch in _batches(some, self._sizes[-1]):
                self._run_batch(batch)

    def _copy_states(self, prefills: list[Prefill]) -> None:
        copies = [(prefill.source, prefill.state) for prefill in prefills if prefill.source != prefill.state]
        for start in range(0, len(copies), _COPIES):
            self._decoder.copy_states(*upload(np.array(copies[start : start + _COPIES]).T, self._device))

    def _run_batch(self, batch: list[Prefill]) -> None:
        by_token, by_row, table = (np.zeros(x.shape, np.int64) for x in self._inputs)
        count = 0
        for row, prefill in enumerate(batch):
            length = len(prefill.tokens)
            by_token[:, count : count + length] = prefill.tokens, prefill.start + np.arange(length)
            by_row[:, row] = prefill.first_slot, prefill.first_slot + prefill.start, count, length, prefill.state
            table[:, row, : len(prefill.pages)] = prefill.pages.T
            count += length
        for target, values in zip(self._inputs, (by_token, by_row, table[:, : len(batch)]), strict=True):
            target[:, : values.shape[1]] = upload(values, self._device)
        if self.replays:
            self.replays[next(size for size in self._sizes if size >= count)]()
        else:
            self._decoder.prefill(self._packed(count, len(batch)))

    def _packed(self, tokens: int, rows: int) -> Packed:
        by_token, by_row, table = self._inputs
        ids, positions = by_token[:, :tokens]
        first_slot, slot, starts, lengths, state_index = by_row[:, :rows]
        return Packed(ids, positions, table[:, :rows], first_slot, slot, starts, lengths, state_index)


def _batches(prefills: list[Prefill], tokens: int) -> Iterator[list[Prefill]]:
    """A prefill that does not fit in one batch goes on in the next."""
    batch, room = list[Prefill](), tokens
    for rest in prefills:
        while len(rest.tokens):
            batch.append(rest._replace(tokens=rest.tokens[:room]))
            taken = len(batch[-1].tokens)
            rest, room = rest._replace(tokens=rest.tokens[taken:], start=rest.start + taken), room - taken
            if not room or len(batch) == _ROWS:
                yield batch
                batch, room = [], tokens
    if batch:
        yield batch

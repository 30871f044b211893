"""Tokens go into the cache in padded batches. Launching a small batch's kernels takes longer than running them."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from custom_ops import PAGE_SIZE

from ..utils import cuda_graphs
from ..utils.memory import unreserved_bytes
from ..utils.transfers import upload
from .capacity import Capacity, prefill_costs_of
from .decoder import Decoder, Past
from .pages import SPARE_PAGE
from .scheduler import PREFILL_TOKENS, Prefill
from .states import EMPTY_STATE

# So these get a CUDA graph: prompts up to each length, in batches of each number of tokens.
_LENGTHS, _TOKENS = (128, 256, 512), (1024, 2048, PREFILL_TOKENS)
# So do extensions up to each of these lengths. Most runs have none, so only shapes that have turned up are recorded.
_EXTENSION_LENGTHS = (32, 64, *_LENGTHS)
# States are copied through a temporary one, which this many keep small.
_COPIES = 64

BatchShape = tuple[int, int]
"""Prompts, and their padded length."""


class Prefiller:
    def __init__(self, decoder: Decoder, capacity: Capacity) -> None:
        self._decoder, self._device = decoder, decoder.rope.device
        self.replays: dict[BatchShape, Callable[[], None]] = {}
        self._inputs = {
            (tokens // length, length): torch.full((3, tokens // length, length), SPARE_PAGE, device=self._device)
            for tokens in _TOKENS
            for length in _LENGTHS
            if length <= len(decoder.rope) and tokens <= max(2 * capacity.pages * PAGE_SIZE, _TOKENS[0])
        }
        self._extension_graphs: dict[tuple[int, ...], tuple[list[Tensor], cuda_graphs.Work]] = {}
        self._unrecorded: dict[tuple[int, ...], list[Tensor]] = {}
        self._has_states = capacity.states > 0
        self._state_indices = {
            batch: torch.full(batch[:1], EMPTY_STATE, device=self._device) for batch in self._inputs if self._has_states
        }

    def steps(self, decoder: Decoder) -> dict[BatchShape, Callable[[], None]]:
        """What to record as `replays`, from the smallest batch to the largest."""
        return {
            batch: functools.partial(decoder.prefill, tokens, pages, offsets, self._state_indices.get(batch))
            for batch, (tokens, pages, offsets) in self._inputs.items()
        }

    def run(self, prefills: list[Prefill]) -> None:
        """Those of like length go together, so that little is spent on padding."""
        prefills = sorted(prefills, key=lambda prefill: -len(prefill.tokens))
        # Prompts come first, since an extension may follow one of them.
        self._run_prompts(self._copy_states([prefill for prefill in prefills if not prefill.start]))
        self._run_extensions(self._copy_states([prefill for prefill in prefills if prefill.start]))

    def record_extensions(self) -> None:
        """For when the engine is at rest. In mid-episode, a tool that uses the GPU could break a recording."""
        for shape in sorted(self._unrecorded, key=math.prod, reverse=True):
            inputs = self._unrecorded.pop(shape)
            if self._has_room_for_a_graph():
                self._extension_graphs[shape] = inputs, self._pool.record(functools.partial(self._extend, *inputs))

    def _copy_states(self, prefills: list[Prefill]) -> list[Prefill]:
        """Give each the state that it starts from, and return those that have tokens to add to it."""
        copies = [(prefill.source, prefill.state) for prefill in prefills if prefill.source != prefill.state]
        for start in range(0, len(copies), _COPIES):
            self._decoder.copy_states(*upload(np.array(copies[start : start + _COPIES]).T, self._device))
        return [prefill for prefill in prefills if len(prefill.tokens)]

    def _state_index(self, prefills: list[Prefill]) -> Tensor | None:
        return upload(np.array([prefill.state for prefill in prefills]), self._device) if self._has_states else None

    def _run_prompts(self, prompts: list[Prefill]) -> None:
        while prompts:
            longest = len(prompts[0].tokens)
            if fitting := [batch for batch in self.replays if batch[1] >= longest]:
                length = min(length for _, length in fitting)
                counts = [count for count, padded in fitting if padded == length]
                count = next((count for count in counts if count >= len(prompts)), counts[-1])
                packed = _packed(prompts[:count], (count, length))
                self._inputs[count, length][:] = upload(packed, self._device)
                if (state_index := self._state_index(prompts[:count])) is not None:
                    self._state_indices[count, length][: len(state_index)] = state_index
                self.replays[count, length]()
            else:
                count = min(max(2 * PREFILL_TOKENS // longest, 1), len(prompts))
                packed = _packed(prompts[:count], (count, longest))
                tokens, pages, offsets = upload(packed, self._device)
                self._decoder.prefill(tokens, pages, offsets, self._state_index(prompts[:count]))
            prompts = prompts[count:]

    def _run_extensions(self, extensions: list[Prefill]) -> None:
        while extensions:
            length, width = len(extensions[0].tokens), max(len(extension.pages) for extension in extensions)
            count = min(2 * PREFILL_TOKENS // length, len(extensions))
            if has_graph := bool(self.replays) and length <= _EXTENSION_LENGTHS[-1]:
                length = next(padded for padded in _EXTENSION_LENGTHS if padded >= length)
                count = next((tokens for tokens in _TOKENS if tokens >= count * length), _TOKENS[-1]) // length
                step = 1 << max(width.bit_length() - 2, 3)
                width = -(-width // step) * step
            # Each reads a copy of its pages, so those are bounded too.
            count = max(min(count, 8 * PREFILL_TOKENS // (width * PAGE_SIZE)), 1)
            arrays = _extension_inputs(extensions[:count], (count, length), width)
            inputs, extensions = [upload(x, self._device) for x in arrays], extensions[count:]
            if graph := self._extension_graphs.get((count, length, width)):
                torch._foreach_copy_(graph[0], inputs)
                graph[1]()
                continue
            self._extend(*inputs)
            if has_graph:
                self._unrecorded[count, length, width] = inputs

    def _extend(self, packed: Tensor, state_index: Tensor, *past: Tensor) -> None:
        tokens, pages, offsets = packed
        self._decoder.prefill(tokens, pages, offsets, state_index if self._has_states else None, Past(*past))

    def _has_room_for_a_graph(self) -> bool:
        """A graph keeps its memory. So there must be enough for the largest, and twice that left for other work."""
        largest = prefill_costs_of(self._decoder.shape, self._decoder.rope.dtype).bytes(
            PREFILL_TOKENS, 8 * PREFILL_TOKENS
        )
        return self._device.type != "cuda" or unreserved_bytes(self._device) >= 3 * largest

    @functools.cached_property
    def _pool(self) -> cuda_graphs.Pool:
        return cuda_graphs.Pool()


def _extension_inputs(extensions: list[Prefill], batch: BatchShape, width: int) -> list[np.ndarray]:
    """The packed tokens, each row's state, and the fields of `Past`. A spare row reads and writes the spare page."""
    count, length = batch
    states, table = np.full(count, EMPTY_STATE), np.full((count, width), SPARE_PAGE)
    first_slots, positions = np.zeros(count, np.int64), np.zeros(batch, np.int64)
    for row, extension in enumerate(extensions):
        states[row], first_slots[row] = extension.state, extension.first_slot
        table[row, : len(extension.pages)] = extension.pages
        # Padding repeats the last position, so that it sees no slot that is not written.
        positions[row] = extension.start + np.arange(length).clip(max=len(extension.tokens) - 1)
    return [_packed(extensions, batch), states, table, first_slots, positions]


def _packed(prefills: list[Prefill], batch: BatchShape) -> np.ndarray:
    """Each token, its page and its place in that page."""
    tokens, pages, offsets = packed = np.full((3, *batch), SPARE_PAGE)
    for row, prefill in enumerate(prefills):
        length = len(prefill.tokens)
        slots = prefill.first_slot + prefill.start + np.arange(length)
        tokens[row, :length] = prefill.tokens
        pages[row, :length], offsets[row, :length] = prefill.pages[slots // PAGE_SIZE], slots % PAGE_SIZE
    return packed

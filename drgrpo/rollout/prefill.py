"""Prompts go into the cache in padded batches. Launching a small batch's kernels takes longer than running them."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from custom_ops import PAGE_SIZE

from .capacity import Capacity
from .decoder import Decoder
from .scheduler import PREFILL_TOKENS, SPARE_PAGE, Prefill

# So these get a CUDA graph: prompts up to each length, in batches of each number of tokens.
_LENGTHS, _TOKENS = (128, 256, 512), (1024, 2048, PREFILL_TOKENS)

Batch = tuple[int, int]
"""Prompts, and their padded length."""


class Prefiller:
    def __init__(self, decoder: Decoder, capacity: Capacity) -> None:
        self._decoder = decoder
        self.replays: dict[Batch, Callable[[], None]] = {}
        self._inputs = {
            (tokens // length, length): torch.full(
                (3, tokens // length, length), SPARE_PAGE, device=decoder.rope.device
            )
            for tokens in _TOKENS
            for length in _LENGTHS
            if length <= len(decoder.rope) and tokens <= max(2 * capacity.pages * PAGE_SIZE, _TOKENS[0])
        }

    def steps(self) -> dict[Batch, Callable[[], None]]:
        """What to record as `replays`, from the smallest batch to the largest."""
        return {batch: functools.partial(self._decoder.prefill, *inputs) for batch, inputs in self._inputs.items()}

    def run(self, prompts: list[Prefill]) -> None:
        """Prompts of like length go together, so that little is spent on padding."""
        prompts = sorted(prompts, key=lambda prompt: -len(prompt.tokens))
        while prompts:
            longest = len(prompts[0].tokens)
            if fitting := [batch for batch in self.replays if batch[1] >= longest]:
                length = min(length for _, length in fitting)
                counts = [count for count, padded in fitting if padded == length]
                count = next((count for count in counts if count >= len(prompts)), counts[-1])
                self._inputs[count, length].copy_(_packed(prompts[:count], (count, length)), non_blocking=True)
                self.replays[count, length]()
            else:
                count = min(max(2 * PREFILL_TOKENS // longest, 1), len(prompts))
                packed = _packed(prompts[:count], (count, longest))
                self._decoder.prefill(*packed.to(self._decoder.rope.device, non_blocking=True))
            prompts = prompts[count:]


def _packed(prompts: list[Prefill], batch: Batch) -> torch.Tensor:
    """Each token, its page and its place in that page."""
    tokens, pages, offsets = packed = np.full((3, *batch), SPARE_PAGE)
    for row, prompt in enumerate(prompts):
        length = len(prompt.tokens)
        from_end, offsets[row, :length] = np.divmod(np.arange(-length, 0), PAGE_SIZE)
        tokens[row, :length], pages[row, :length] = prompt.tokens, np.array(prompt.pages)[from_end]
    return torch.from_numpy(packed)

"""Log-probabilities of any number of rows, and their gradient, within the memory there is."""

import gc
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from custom_ops.backends import leave_fast_path, triton_or_torch

from ..config import Config
from ..utils.memory import free_bytes
from .batch import Batch, split
from .forward import PackedDecoder, why_not_packable
from .head import ChunkedScorer, LossOf, has_plain_head
from .metrics import UpdateWarning
from .optimizer import MasterOptimizer
from .packed import PackedScorer
from .padded import PaddedChunkedScorer, PaddedScorer

Scorer = PackedScorer | PaddedChunkedScorer | PaddedScorer
Scores = tuple[Tensor, Tensor]
"""The log-probability of each target, and the entropy of the distribution that it came from."""

# Past this many tokens a GPU's products are at full speed, and more would only take memory.
_ENOUGH_TOKENS = 9216
# Small models wait on launches at that size, so they may go on to fill this much.
_SMALL_MEMORY = 2 << 30
# Not taken from free memory, because the order of a sum decides its last bits and a resumed run must repeat them.
_CPU_MEMORY = 3 << 30
_USABLE_SHARE = 0.85


class Policy:
    """A model's scores, a micro-batch at a time."""

    def __init__(self, model: Any, config: Config, optimizer: MasterOptimizer) -> None:
        self._device, self._optimizer = model.device, optimizer
        self._budget = config.micro_batch_tokens
        self._ceiling: int | None = None
        self._scorer: Scorer = PaddedScorer(model, config.gradient_checkpointing)
        if config.implementation == "stock":
            return
        if reason := why_not_packable(model):
            is_chunked = has_plain_head(model)
            leave_fast_path(f"{reason}, so the update runs on padded rows" + " with whole logits" * (not is_chunked))
            if is_chunked:
                self._scorer = PaddedChunkedScorer(model, config.gradient_checkpointing, optimizer)
            return
        compiled = bool(config.compile_layers)
        if compiled and self._device.type == "cuda" and triton_or_torch(self._device) == "torch":
            compiled = False
        decoder = PackedDecoder(model, compiled, config.gradient_checkpointing, optimizer)
        self._scorer = PackedScorer(decoder, optimizer)

    def score(self, batch: Batch) -> Scores:
        """With no gradient."""
        return self._in_micro_batches(batch, lambda scorer, part: scorer.score(part))

    def differentiate(self, batch: Batch, loss_of: LossOf) -> Scores:
        """Leave the loss's gradient in the optimizer. `loss_of` gets spans of the whole batch's targets."""

        def backward(scorer: Scorer, part: Batch) -> Scores:
            offset = part.target_span.start
            with torch.enable_grad():
                scores = scorer.backward(part, lambda at, x: loss_of(slice(offset + at.start, offset + at.stop), x))
            self._optimizer.collect_gradients()
            return scores

        return self._in_micro_batches(batch, backward, reset=self._optimizer.zero_gradients)

    def rehearse(self, trains: bool) -> None:
        """Call each kernel that a pass will, for `builds.rehearsing`. What it adds to the gradients means nothing."""
        if isinstance(self._scorer, ChunkedScorer):
            self._scorer.rehearse(trains)

    def _in_micro_batches(
        self,
        batch: Batch,
        run: Callable[[Scorer, Batch], Scores],
        reset: Callable[[], None] = lambda: None,
    ) -> Scores:
        """Out of memory, all of it starts again: the failed part may have added some of its gradient already."""
        scorer = self._scorer
        logprobs, entropy = torch.empty(2, len(batch.sampled_logprobs), device=self._device)
        while True:
            reset()
            try:
                for part in split(batch, self._plan(scorer), scorer.cost):
                    logprobs[part.target_span], entropy[part.target_span] = run(scorer, part)
                return logprobs, entropy
            except torch.OutOfMemoryError as error:
                if len(part) == 1:
                    raise torch.OutOfMemoryError(
                        f"One row of {part.rows['length'][0]} tokens does not fit in memory: set "
                        "gradient_checkpointing or lora_rank, or lower max_completion_length."
                    ) from error
            # Outside the handler, whose traceback holds the activations.
            self._ceiling = scorer.cost(part) // 2
            message = f"drgrpo: out of memory, so micro-batches now hold at most {self._ceiling} tokens."
            warnings.warn(message, UpdateWarning, stacklevel=2)
            gc.collect()
            torch.cuda.empty_cache()

    def _plan(self, scorer: Scorer) -> int:
        """The tokens of a micro-batch."""
        if self._budget is not None:
            budget = self._budget
        elif self._device.type == "cuda":
            useful = max(_ENOUGH_TOKENS, scorer.tokens_within(_SMALL_MEMORY))
            budget = min(useful, scorer.tokens_within(int(free_bytes(self._device) * _USABLE_SHARE)))
        else:
            budget = scorer.tokens_within(_CPU_MEMORY)
        return budget if self._ceiling is None else min(budget, self._ceiling)

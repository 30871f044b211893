"""Log-probabilities of any number of rows, and their gradient, within the memory there is."""

import functools
import gc
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from custom_ops.backends import leave_fast_path, triton_or_torch

from ..config import Config
from ..utils import memory
from ..utils.errors import UsageError
from .batch import Batch, split
from .footprint import MicroBatches, Passes
from .forward import PackedDecoder, decoder_blocks, why_not_packable
from .head import ChunkedScorer, LossOf, has_plain_head
from .makeup import Makeup
from .metrics import UpdateWarning
from .optimizer import MasterOptimizer
from .packed import PackedScorer
from .padded import PaddedChunkedScorer, PaddedScorer

Scorer = PackedScorer | PaddedChunkedScorer | PaddedScorer
Scores = tuple[Tensor, Tensor]
"""The log-probability of each target, and the entropy of the distribution that it came from."""

# Not taken from free memory, because the order of a sum decides its last bits and a resumed run must repeat them.
_CPU_MEMORY = 3 << 30


class Policy:
    """A model's scores, a micro-batch at a time."""

    def __init__(self, model: Any, config: Config, optimizer: MasterOptimizer) -> None:
        self._model, self._config, self._device, self._optimizer = model, config, model.device, optimizer
        self._ceiling: int | None = None
        self._choose_scorer()

    def score(self, batch: Batch) -> Scores:
        """With no gradient."""
        return self._in_micro_batches(batch, lambda part, _: self._scorer.score(part), trains=False)

    def differentiate(self, batch: Batch, loss_of: LossOf) -> Scores:
        """Leave the loss's gradient in the optimizer. `loss_of` gets spans of the whole batch's targets."""

        def backward(part: Batch, recomputes: bool) -> Scores:
            offset = part.target_span.start

            def loss_of_part(span: slice, logprobs: Tensor) -> Tensor:
                return loss_of(slice(offset + span.start, offset + span.stop), logprobs)

            with torch.enable_grad():
                scores = self._scorer.backward(part, loss_of_part, recomputes)
            self._optimizer.collect_gradients()
            return scores

        return self._in_micro_batches(batch, backward, trains=True)

    def rehearse(self, trains: bool) -> None:
        """Call each kernel that a pass will, for `builds.rehearsing`. What it adds to the gradients means nothing."""
        if isinstance(self._scorer, ChunkedScorer):
            with torch.autocast(self._device.type, enabled=False):
                self._scorer.rehearse(trains)

    def _choose_scorer(self) -> None:
        self._scorer, self._makeup = _scorer_of(self._model, self._config, self._optimizer), Makeup(self._model)
        sizes = self._model, self._config, self._optimizer.dtype, self._device
        if isinstance(self._scorer, PackedScorer):
            self._passes = Passes.packed(*sizes)
        else:
            self._passes = Passes.padded(*sizes, is_chunked=isinstance(self._scorer, ChunkedScorer))

    def _in_micro_batches(self, batch: Batch, run: Callable[[Batch, bool], Scores], trains: bool) -> Scores:
        """Out of memory, all of it starts again: the failed part may have added some of its gradient already."""
        logprobs, entropy = torch.empty(2, len(batch.sampled_logprobs), device=self._device)
        while True:
            if trains:
                self._optimizer.zero_gradients()
            if self._makeup.has_changed:
                self._choose_scorer()
            plan = self._plan(batch, trains)
            try:
                # The working weights set the precision, whatever the caller's autocast.
                with torch.autocast(self._device.type, enabled=False):
                    for part in split(batch, functools.partial(self._fits, plan)):
                        logprobs[part.target_span], entropy[part.target_span] = run(part, plan.recomputes)
                return logprobs, entropy
            except torch.OutOfMemoryError as error:
                if len(part) == 1 and (plan.recomputes or not trains or not self._passes.recomputing):
                    raise torch.OutOfMemoryError(
                        f"One row of {part.rows['length'][0]} tokens does not fit in memory: lower "
                        "max_completion_length or max_prompt_length, or free some of the GPU's memory."
                    ) from error
            # Outside the handler, whose traceback holds the activations.
            warnings.warn(f"drgrpo: out of memory, so {self._shrink(part)}.", UpdateWarning, stacklevel=2)
            gc.collect()
            torch.cuda.empty_cache()

    def _plan(self, batch: Batch, trains: bool) -> MicroBatches:
        free = memory.gpu_free_bytes(self._device)
        if free is None or not len(batch):
            plan = self._passes.within(_CPU_MEMORY)
        else:
            plan = self._passes.on_a_gpu(free, int(batch.rows["length"].max()), self._scorer.cost(batch), trains)
        return plan if self._ceiling is None else plan._replace(tokens=min(plan.tokens, self._ceiling))

    def _fits(self, plan: MicroBatches, part: Batch) -> bool:
        return plan.hold(self._scorer.cost(part), len(part))

    def _shrink(self, failed: Batch) -> str:
        """For the rest of the run. Returns what was given up."""
        if len(failed) == 1:
            self._passes = self._passes.always_recomputing()
            return "activations are now recomputed"
        self._ceiling = self._scorer.cost(failed) // 2
        return f"micro-batches now hold at most {self._ceiling} tokens"


def _scorer_of(model: Any, config: Config, optimizer: MasterOptimizer) -> Scorer:
    if config.gradient_checkpointing and not decoder_blocks(model):
        raise UsageError(f"{type(model).__name__} has no layers to checkpoint: turn gradient_checkpointing off.")
    if config.implementation == "stock":
        return PaddedScorer(model)
    if reason := why_not_packable(model):
        is_chunked = has_plain_head(model)
        leave_fast_path(f"{reason}, so the update runs on padded rows" + " with whole logits" * (not is_chunked))
        return PaddedChunkedScorer(model, optimizer) if is_chunked else PaddedScorer(model)
    compiled = bool(config.compile_layers)
    if compiled and model.device.type == "cuda" and triton_or_torch(model.device) == "torch":
        compiled = False
    return PackedScorer(PackedDecoder(model, compiled, optimizer), optimizer)

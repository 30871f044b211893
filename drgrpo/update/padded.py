"""The plain way to score: padded rows through the model's own forward pass."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function
from torch.utils.checkpoint import checkpoint

from ..models.wrappers import causal_lm
from .batch import Batch, padded_tokens
from .forward import decoder_blocks
from .head import ChunkedScorer, LossOf
from .optimizer import MasterOptimizer


class Padding(NamedTuple):
    """A micro-batch, padded on the right. That moves no position, and no real token attends to it."""

    ids: Tensor
    mask: Tensor
    row_of: Tensor
    column_of: Tensor
    """With `row_of`, the place of each target."""
    first_column: int
    """Of any target."""

    @classmethod
    def of(cls, batch: Batch) -> "Padding":
        starts, lengths = batch.rows["start"][:, None], batch.rows["length"][:, None]
        columns = np.arange(lengths.max())
        places, real = starts + np.minimum(columns, lengths - 1), columns < lengths
        target_rows, target_columns = np.nonzero(real & batch.is_target[places])
        on_host = places, real, target_rows, target_columns
        read, mask, row_of, column_of = (torch.from_numpy(x).to(batch.tokens.device) for x in on_host)
        return cls(batch.tokens[read], mask, row_of, column_of, int(target_columns.min()))

    @property
    def targets(self) -> Tensor:
        return self.ids[self.row_of, self.column_of]

    def predictors(self, outputs: Tensor) -> Tensor:
        """Counted from the end, which a model's outputs share with the ids they predict."""
        return outputs[self.row_of, self.column_of - self.ids.shape[1] + outputs.shape[1]]


class PaddedModel:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._trims_logits = "logits_to_keep" in inspect.signature(causal_lm(model).forward).parameters

    def logits(self, rows: Padding, recomputes: bool) -> Tensor:
        inputs = {"input_ids": rows.ids[:, :-1], "attention_mask": rows.mask[:, :-1].long()}
        trim = {"logits_to_keep": rows.ids.shape[1] - rows.first_column} if self._trims_logits else {}
        with _checkpointing(decoder_blocks(self._model) if recomputes else ()):
            return self._model(**inputs, use_cache=False, **trim).logits


class PaddedScorer:
    """With whole logits, and so right for any causal language model. It serves `implementation="stock"` too."""

    cost = staticmethod(padded_tokens)

    def __init__(self, model: Any) -> None:
        self._model = PaddedModel(model)

    @torch.no_grad()
    def score(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The log-probability and the entropy at every target, in order."""
        return self._score(batch, recomputes=False)

    def backward(self, batch: Batch, loss_of: LossOf, recomputes: bool) -> tuple[Tensor, Tensor]:
        """Add the loss's gradient to the weights'. Returns what `score` does."""
        with record_function("drgrpo.scoring"):
            logprobs, entropy = self._score(batch, recomputes)
        with record_function("drgrpo.backward"):
            loss_of(slice(0, len(logprobs)), logprobs).backward()
        return logprobs.detach(), entropy

    def _score(self, batch: Batch, recomputes: bool) -> tuple[Tensor, Tensor]:
        rows = Padding.of(batch)
        distribution = (rows.predictors(self._model.logits(rows, recomputes)).float() / batch.temperature).log_softmax(
            -1
        )
        entropy = torch.special.entr(distribution.detach().exp()).sum(-1)
        return distribution.gather(-1, rows.targets[:, None]).squeeze(-1), entropy


class PaddedChunkedScorer(ChunkedScorer):
    """Without whole logits, for a model that `has_plain_head`."""

    cost = staticmethod(padded_tokens)

    def __init__(self, model: Any, sums: MasterOptimizer) -> None:
        super().__init__(model.get_output_embeddings(), sums)
        self._model = PaddedModel(model)

    def _forward(self, batch: Batch, recomputes: bool) -> tuple[Tensor, Tensor]:
        rows, taken = Padding.of(batch), list[Tensor]()

        def take(_head: Any, inputs: tuple[Tensor]) -> Tensor:
            """The head is left one position, whose logits nobody reads."""
            taken.append(inputs[0])
            return inputs[0][:, :1].detach()

        with self._head.register_forward_pre_hook(take):
            self._model.logits(rows, recomputes)
        return rows.predictors(taken[0]).to(self._head.weight.dtype), rows.targets


@contextlib.contextmanager
def _checkpointing(blocks: Sequence[Any]) -> Iterator[None]:
    """transformers' own switch works only in training mode, which would turn dropout on."""
    overrides = [vars(block).get("forward") for block in blocks]
    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    try:
        yield
    finally:
        for block, override in zip(blocks, overrides, strict=True):
            del block.forward
            if override is not None:
                block.forward = override

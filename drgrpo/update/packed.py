"""The fast way to score: no padding, each prompt once, and logits a chunk at a time."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..utils.transfers import upload
from .batch import Batch, packed_tokens
from .forward import PackedDecoder
from .head import ChunkedScorer
from .optimizer import MasterOptimizer
from .varlen import Segment, runs


class PackedScorer(ChunkedScorer):
    """Gives the results of `PaddedScorer`."""

    cost = staticmethod(packed_tokens)

    def __init__(self, decoder: PackedDecoder, sums: MasterOptimizer) -> None:
        super().__init__(decoder.head, sums)
        self.decoder = decoder

    def rehearse(self, trains: bool) -> None:
        super().rehearse(trains)
        self.decoder.rehearse(trains)

    def _forward(self, batch: Batch, recomputes: bool) -> tuple[Tensor, Tensor]:
        packing = pack(batch)
        places = upload(np.concatenate([packing.read, packing.targets]), batch.tokens.device)
        ids, targets = batch.tokens[places].split([len(packing.read), len(packing.targets)])
        return self.decoder(self._embed(ids), packing.segments, packing.predictors, recomputes), targets

    def _embed(self, ids: Tensor) -> Tensor:
        """Adds the gradient to the rows that were read. Autograd would build one of the whole table for each pass."""
        table, scale = self.decoder.embedding, self.decoder.embedding_scale
        if (type(table) is not nn.Embedding and scale is None) or not torch.is_grad_enabled():
            return table(ids)
        embedded = nn.Embedding.forward(table, ids).detach().requires_grad_()
        if (total := self._sums.gradient_of(table.weight)) is not None:

            def add_rows(gradient: Tensor) -> None:
                if table.padding_idx is not None:
                    gradient = gradient.masked_fill((ids == table.padding_idx)[:, None], 0)
                total.index_add_(0, ids, gradient.float())

            embedded.register_hook(add_rows)
        # Not a leaf, like the input of every other layer, so that compiled layers share one graph.
        return embedded.clone() if scale is None else embedded * scale.to(embedded.dtype)


class Packing(NamedTuple):
    read: np.ndarray
    """The packed run, as places in the batch's tokens."""
    segments: list[Segment]
    targets: np.ndarray
    """Their places in the batch's tokens."""
    predictors: np.ndarray
    """For each target, the place in the packed run that predicts it."""


def pack(batch: Batch) -> Packing:
    read: list[range] = []
    segments: list[Segment] = []
    completions: list[range] = []
    predictors: list[range] = []

    def append(tokens: range, prefix: range = range(0)) -> range:
        start = segments[-1].own.stop if segments else 0
        places = range(start, start + len(tokens))
        if places:
            read.append(tokens)
            segments.append(Segment(places, prefix))
        return places

    rows = batch.rows[["start", "prompt_length", "length"]].tolist()
    for (start, prompt_length, length), opens_group in zip(rows, batch.opens_group, strict=True):
        if opens_group:
            prompt = append(range(start, start + prompt_length))
        completions.append(range(start + prompt_length, start + length))
        predictors += prompt[-1:], append(completions[-1][:-1], prompt)
    if len(segments) == 1:
        # A size of 1 would be compiled apart. Nothing reads this token.
        append(read[0][:1])
    after_prompts = runs(completions)
    is_target = batch.is_target[after_prompts]
    return Packing(runs(read), segments, after_prompts[is_target], runs(predictors)[is_target])

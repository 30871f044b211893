"""Scores from the head's input, a chunk of logits at a time, and whether a model's logits are its head's alone."""

import abc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from custom_ops import logprob

from ..models.checks import has_learned_prompt, why_intercepted
from ..models.wrappers import causal_lm, forward_is_stock
from .batch import Batch
from .optimizer import MasterOptimizer

LossOf = Callable[[slice, Tensor], Tensor]
"""The loss of a span of a micro-batch's targets, given their log-probabilities."""


class ChunkedScorer(abc.ABC):
    def __init__(self, head: nn.Linear, sums: MasterOptimizer) -> None:
        self._head, self._sums = head, sums

    @abc.abstractmethod
    def _forward(self, batch: Batch, recomputes: bool) -> tuple[Tensor, Tensor]:
        """The hidden state that predicts each target, and the targets."""

    def rehearse(self, trains: bool) -> None:
        """Call the kernels of a pass, on one token and with no effect."""
        head = self._head.weight
        hidden, targets = head.new_zeros(1, head.shape[1]), head.new_zeros(1, dtype=torch.int64)
        logprob.backpropagate_logprobs(hidden, head, targets, 1.0, lambda _, logprobs: logprobs, None)

    @torch.no_grad()
    def score(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The log-probability and the entropy at every target, in order."""
        hidden, targets = self._forward(batch, recomputes=False)
        return logprob.token_logprobs(hidden, self._head.weight, targets, batch.temperature)

    def backward(self, batch: Batch, loss_of: LossOf, recomputes: bool) -> tuple[Tensor, Tensor]:
        """Add the loss's gradient to the weights'. Returns what `score` does."""

        @torch.enable_grad()
        def grad_of(span: slice, logprobs: Tensor) -> Tensor:
            logprobs = logprobs.detach().requires_grad_()
            return torch.autograd.grad(loss_of(span, logprobs), logprobs)[0]

        with record_function("drgrpo.scoring"):
            hidden, targets = self._forward(batch, recomputes)
        with record_function("drgrpo.backward"):
            head = self._head.weight
            logprobs, entropy, hidden_gradient = logprob.backpropagate_logprobs(
                hidden, head, targets, batch.temperature, grad_of, self._sums.gradient_of(head)
            )
            if hidden.requires_grad:  # Not if only the head trains.
                hidden.backward(hidden_gradient)
        return logprobs, entropy


@torch.no_grad()
def has_plain_head(model: Any) -> bool:
    """Whether the logits are one product with the head's weight, and nothing caps, scales or masks them after it.

    No configuration says so for every model. So the head's result is replaced once, to see if it comes out as it is.
    """
    head = model.get_output_embeddings()
    is_product = type(head) is nn.Linear and head.bias is None and type(head.weight) is nn.Parameter
    if not is_product or why_intercepted(head, is_whole_model=False) or has_learned_prompt(model):
        return False
    # Compiled code would not see a hook come and go.
    base = causal_lm(model)
    if hasattr(model, "_orig_mod") or base._compiled_call_impl or not forward_is_stock(base):
        return False
    planted: list[Tensor] = []

    def plant(_head: nn.Module, _inputs: Any, logits: Tensor) -> Tensor:
        planted.append(torch.linspace(-1000, 1000, logits.shape[-1]).to(logits).expand_as(logits))
        return planted[-1].clone()

    ids = torch.zeros(1, 2, dtype=torch.int64, device=model.device)
    with head.register_forward_hook(plant):
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    return len(planted) == 1 and logits.shape[:2] == ids.shape and logits.float().equal(planted[0].float())

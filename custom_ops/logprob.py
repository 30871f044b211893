"""From hidden states and the output weight to each token's log-probability and entropy.

Logits exist for one chunk of tokens at a time, in a scratch buffer of bounded size. The products are cuBLAS's, and
Triton reduces the rows and turns them into their own gradient.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import backends
from .accumulate import add_product
from .arguments import check

# Each chunk reads and writes the whole float32 weight gradient, which takes a GPU thousands of tokens to hide.
GPU_SCRATCH_BYTES = 1280 << 20
CPU_SCRATCH_BYTES = 128 << 20


@torch.library.custom_op("drgrpo::token_logprobs", mutates_args=())
def token_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The log-probability of each target under `softmax(hidden @ weight.T / temperature)`, and that one's entropy.

    hidden: [tokens, size]. weight: [vocabulary, size], of the same dtype.
    targets: int64 [tokens]. For one outside the vocabulary, plain PyTorch raises and Triton gives NaN.
    Both results are float32 [tokens]. The entropy is for logging, and has no gradient.
    """
    _check(hidden, weight, targets, temperature)
    kernels, targets = backends.triton_or_reference("logprob", hidden.device), targets.contiguous()
    logprobs, entropy = _empty_scores(hidden)
    for span, logits in _logit_chunks(hidden, weight):
        logprobs[span], entropy[span], _ = kernels.score_rows(logits, targets[span], temperature)
    return logprobs, entropy


@torch.no_grad()
def backpropagate_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    temperature: float,
    grad_of: Callable[[slice, Tensor], Tensor],
    weight_gradient: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`token_logprobs` and its backward pass at once, for a loss that is a sum over tokens.

    That takes three products where the two passes take four, since the logits are not computed again.
    grad_of: from a span of tokens and their log-probabilities, to the loss's derivative in each.
    weight_gradient: the float32 sum that the weight's gradient is added to, or None for a frozen weight.
    Returns the log-probabilities, the entropies and the gradient of `hidden`.
    """
    _check(hidden, weight, targets, temperature)
    kernels, targets = backends.triton_or_reference("logprob", hidden.device), targets.contiguous()
    logprobs, entropy = _empty_scores(hidden)
    hidden_gradient = hidden.new_empty(hidden.shape)
    for span, logits in _logit_chunks(hidden, weight):
        scores, entropy[span], logsumexp = kernels.score_rows(logits, targets[span], temperature)
        logprobs[span] = scores
        grad = grad_of(span, scores).contiguous()
        kernels.differentiate_rows(logits, targets[span], logsumexp, grad, temperature)
        torch.mm(logits, weight, out=hidden_gradient[span])
        if weight_gradient is not None:
            add_product(weight_gradient, logits.T, hidden[span])
    return logprobs, entropy, hidden_gradient


@torch.library.custom_op("drgrpo::token_logprobs_backward", mutates_args=())
def token_logprobs_backward(
    grad: Tensor, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, weight_is_trained: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of `hidden` and of `weight`. The second is empty unless `weight_is_trained`."""
    total = weight.new_zeros(weight.shape, dtype=torch.float32) if weight_is_trained else None
    *_, hidden_gradient = backpropagate_logprobs(
        hidden, weight, targets, temperature, lambda span, _: grad[span], total
    )
    return hidden_gradient, weight.new_empty(0) if total is None else total.to(weight.dtype)


@token_logprobs.register_fake
def _(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    _check(hidden, weight, targets, temperature)
    return _empty_scores(hidden)


@token_logprobs_backward.register_fake
def _(
    grad: Tensor, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, weight_is_trained: bool
) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), weight.new_empty(weight.shape if weight_is_trained else 0)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.temperature = inputs
    ctx.save_for_backward(*tensors)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    trained = ctx.needs_input_grad[1]
    hidden_gradient, weight_gradient = token_logprobs_backward(grad, *ctx.saved_tensors, ctx.temperature, trained)
    return hidden_gradient, weight_gradient if trained else None, None, None


token_logprobs.register_autograd(_backward, setup_context=_remember)


def _logit_chunks(hidden: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Spans of about equal length with their logits, which the next span's overwrite."""
    tokens, vocabulary = len(hidden), len(weight)
    if not tokens:
        return
    most = max((GPU_SCRATCH_BYTES if hidden.is_cuda else CPU_SCRATCH_BYTES) // (vocabulary * hidden.itemsize), 1)
    chunks = -(-tokens // most)
    scratch = hidden.new_empty(-(-tokens // chunks), vocabulary)
    for start in range(0, tokens, len(scratch)):
        span = slice(start, min(start + len(scratch), tokens))
        yield span, torch.mm(hidden[span], weight.T, out=scratch[: span.stop - start])


def _empty_scores(hidden: Tensor) -> tuple[Tensor, Tensor]:
    tokens = hidden.shape[0]
    return hidden.new_empty(tokens, dtype=torch.float32), hidden.new_empty(tokens, dtype=torch.float32)


def _check(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> None:
    if hidden.ndim != 2 or not temperature > 0:
        raise ValueError(
            f"hidden must be [tokens, size] and temperature positive, not {list(hidden.shape)} and {temperature}"
        )
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[1] or weight.dtype != hidden.dtype:
        raise ValueError(
            f"weight must be {hidden.dtype} [vocabulary, {hidden.shape[1]}], not {weight.dtype} {list(weight.shape)}"
        )
    check("targets", targets, torch.int64, (hidden.shape[0],))

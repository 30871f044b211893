"""The end of a decode step: drawing each row's next token, and moving the row on or stopping it."""

import torch
from torch import Tensor

from . import backends
from .arguments import check, check_contiguous


@torch.library.custom_op("drgrpo::sample", mutates_args=())
def sample(logits: Tensor, settings: Tensor, streams: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """One token for each row of `logits` [rows, vocabulary], and its fp32 log-probability.

    settings: float32 (temperature, top_p, top_k), on the device so that one CUDA graph serves them all. Top-k (0 is
        off) comes before top-p, and both keep every token tied with the last. Temperature 0 is greedy.
    streams, positions: int64 [rows]. A row's random numbers depend on these two alone.

    The log-probability is after temperature (1 if greedy) and before top-k and top-p, as training scores it.
    """
    rows, _ = logits.shape
    check("settings", settings, torch.float32, (3,))
    check("streams", streams, torch.int64, (rows,))
    check("positions", positions, torch.int64, (rows,))
    return backends.triton_or_reference("sampling", logits.device).sample(logits, settings, streams, positions)


@sample.register_fake
def _(logits: Tensor, settings: Tensor, streams: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    return streams.new_empty(logits.shape[0]), settings.new_empty(logits.shape[0])


@torch.library.custom_op("drgrpo::advance", mutates_args=("token", "slot", "count", "tokens", "logprobs"))
def advance(
    sampled: Tensor,
    logprob: Tensor,
    is_stop: Tensor,
    last_slot: Tensor,
    token: Tensor,
    slot: Tensor,
    count: Tensor,
    tokens: Tensor,
    logprobs: Tensor,
) -> None:
    """Append what `sample` gave to `tokens` and `logprobs` [rows, room] at `count`, and make it the next `token`.

    A row then moves on a slot, or idles (slot -1) after `last_slot` or a token that `is_stop` (bool [vocabulary]).
    Idle rows are left as they are.
    """
    rows, room = tokens.shape
    integers = {"sampled": sampled, "last_slot": last_slot, "token": token, "slot": slot, "count": count}
    for name, x in integers.items():
        check(name, x, torch.int64, (rows,))
    check("logprob", logprob, torch.float32, (rows,))
    check("logprobs", logprobs, torch.float32, (rows, room))
    check_contiguous(**integers, logprob=logprob, is_stop=is_stop, tokens=tokens, logprobs=logprobs)
    implementation = backends.triton_or_reference("sampling", tokens.device)
    implementation.advance(sampled, logprob, is_stop, last_slot, token, slot, count, tokens, logprobs)


@advance.register_fake
def _(*_: Tensor) -> None:
    return None

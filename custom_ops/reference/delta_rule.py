"""The gated delta rule a chunk of tokens at a time, so that autograd keeps a state a chunk and not a token."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .recurrent import unit, widened

_CHUNK = 64


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, initial: Tensor | None, lengths: list[int]
) -> tuple[Tensor, Tensor]:
    dtype, (_, heads, value_size), key_size = v.dtype, v.shape, k.shape[2]
    q, k = (unit(widened(x)).repeat_interleave(heads // x.shape[1], dim=1) for x in (q, k))
    inputs = q * key_size**-0.5, k, widened(v), widened(log_decay[..., None]), widened(beta[..., None])
    # [runs, heads, tokens, size]. Padding neither decays a state nor writes to it.
    padded = [pad_sequence(list(x.split(lengths)), batch_first=True).transpose(1, 2) for x in inputs]
    state = k.new_zeros(len(lengths), heads, key_size, value_size) if initial is None else initial
    results = []
    for chunk in zip(*(x.split(_CHUNK, dim=2) for x in padded), strict=True):
        result, state = _advance(state, *chunk)
        results.append(result)
    by_run = torch.cat(results, dim=2).transpose(1, 2)
    return torch.cat([run[:length] for run, length in zip(by_run, lengths, strict=True)]).to(dtype), state


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """What a token writes depends on what earlier ones wrote, which makes a triangular system."""
    log_kept = log_decay.cumsum(2)
    is_later = torch.ones(k.shape[2], k.shape[2], dtype=torch.bool, device=k.device).triu(1)
    kept, kept_between = log_kept.exp(), (log_kept - log_kept.mT).masked_fill(is_later, -torch.inf).exp()
    overlaps, errors = beta * (k @ k.mT) * kept_between, beta * (v - kept * (k @ state))
    writes = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    result = kept * (q @ state) + (q @ k.mT * kept_between) @ writes
    return result, kept[:, :, -1:] * state + (k.mT * kept_between[:, :, -1:]) @ writes

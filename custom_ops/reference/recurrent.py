"""The steps of a recurrent layer, a token at a time, computed in fp32 and rounded once."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

# Under the root of a head's squared length, as in the published models.
UNIT_EPS = 1e-6


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def silu_slope(x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return sigmoid * (1 + x * (1 - sigmoid))


def unit(heads: Tensor) -> Tensor:
    return heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + UNIT_EPS)


def _busy_rows(index: Tensor, lengths: Tensor, starts: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
    """For each step in turn, the states of the rows that have a token for it, and where those tokens are."""
    if starts is None:
        lengths, starts = lengths.clamp(max=1), torch.arange(len(index), device=index.device)
    for step in range(int(lengths.max())):
        is_busy = step < lengths
        yield index[is_busy], starts[is_busy] + step


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    histories: Tensor,
    index: Tensor,
    lengths: Tensor,
    starts: Tensor | None,
    gated: bool,
) -> Tensor:
    if gated:
        input_gate, output_gate, x = x.chunk(3, dim=1)
        x = input_gate * x
    out = x.new_zeros(x.shape)
    for own, tokens in _busy_rows(index, lengths, starts):
        inputs = torch.cat((histories[own], x[tokens, None]), dim=1)
        total = (widened(inputs) * weight.T).sum(1) + (0 if bias is None else bias)
        histories[own] = inputs[:, 1:]
        out[tokens] = (total * output_gate[tokens] if gated else F.silu(total)).to(out.dtype)
    return out


def gated_delta(
    qkv: Tensor,
    gates: Tensor,
    log_rate: Tensor,
    step_bias: Tensor,
    states: Tensor,
    _backlogs: Tensor,
    index: Tensor,
    lengths: Tensor,
    starts: Tensor | None,
) -> Tensor:
    _, heads, value_size, key_size = states.shape
    qk, v = widened(qkv).tensor_split([-heads * value_size], dim=1)
    qk, v = unit(qk.unflatten(1, (2, -1, key_size))), v.unflatten(1, (heads, value_size, 1))
    q, k = qk.repeat_interleave(heads // qk.shape[2], dim=2).unsqueeze(-1).unbind(1)
    b, a = widened(gates).chunk(2, dim=1)
    decay = torch.exp(-widened(log_rate).exp() * F.softplus(a + step_bias))[..., None, None]
    beta = b.sigmoid()[..., None, None]

    out = qkv.new_zeros(v.shape[:-1])
    for own, tokens in _busy_rows(index, lengths, starts):
        state, key = states[own] * decay[tokens], k[tokens]
        state += beta[tokens] * (v[tokens] - state @ key) * key.mT
        states[own] = state
        out[tokens] = ((state @ q[tokens])[..., 0] * key_size**-0.5).to(out.dtype)
    return out

"""The steps of a recurrent layer, a token at a time, computed in fp32 and rounded once."""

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


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, histories: Tensor, index: Tensor, lengths: Tensor, gated: bool
) -> Tensor:
    tokens, taps = x.shape[1], weight.shape[1]
    lengths = lengths.clamp(0, tokens)
    if gated:
        input_gate, output_gate, x = x.chunk(3, dim=2)
        x = input_gate * x
    inputs = torch.cat((histories[index], x), dim=1)
    total = (widened(inputs).unfold(1, taps, 1) * weight).sum(3) + (0 if bias is None else bias)
    out = total * output_gate if gated else F.silu(total)

    busy = lengths.nonzero()
    histories[index[busy[:, 0]]] = inputs[busy, lengths[busy] + torch.arange(taps - 1, device=x.device)]
    is_real = torch.arange(tokens, device=x.device) < lengths[:, None]
    return out.where(is_real[:, :, None], 0).to(x.dtype).contiguous()


def gated_delta(
    qkv: Tensor, gates: Tensor, log_rate: Tensor, step_bias: Tensor, states: Tensor, index: Tensor, lengths: Tensor
) -> Tensor:
    _, heads, value_size, key_size = states.shape
    qk, v = widened(qkv).tensor_split([-heads * value_size], dim=2)
    qk, v = unit(qk.unflatten(2, (2, -1, key_size))), v.unflatten(2, (heads, value_size, 1))
    q, k = qk.repeat_interleave(heads // qk.shape[3], dim=3).unsqueeze(-1).unbind(2)
    b, a = widened(gates).chunk(2, dim=2)
    decay = torch.exp(-widened(log_rate).exp() * F.softplus(a + step_bias))[..., None, None]
    beta = b.sigmoid()[..., None, None]

    out = qkv.new_zeros(v.shape[:-1])
    for token in range(min(qkv.shape[1], int(lengths.max()))):
        busy = (token < lengths).nonzero()[:, 0]
        state, key = states[index[busy]] * decay[busy, token], k[busy, token]
        state += beta[busy, token] * (v[busy, token] - state @ key) * key.mT
        states[index[busy]] = state
        out[busy, token] = ((state @ q[busy, token])[..., 0] * key_size**-0.5).to(out.dtype)
    return out

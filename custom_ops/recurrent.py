"""The steps of a recurrent layer, for one token a row or many. For inference only.

A row finds its state through `index`, and no two rows that are busy have the same. Only the first `lengths` of its
tokens are real, or all of them if that is more. The others give 0, and a row with none touches no state.
"""

import torch
from torch import Tensor

from . import backends
from .arguments import check, check_contiguous


@torch.library.custom_op("drgrpo::causal_conv", mutates_args=("histories",))
def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, histories: Tensor, index: Tensor, lengths: Tensor, gated: bool
) -> Tensor:
    """A causal convolution of each channel by itself, and then SiLU.

    x: [rows, tokens, channels]. If `gated` it is three times as wide, as b, c and u, and the result is c * conv(b * u).
    weight: [channels, taps], the oldest token's first.
    histories: [states, taps - 1, channels]: the inputs before `x`, which its last ones replace.
    index, lengths: int64 [rows].
    """
    channels, taps = weight.shape
    if taps < 2:
        raise ValueError(f"a convolution needs at least 2 taps, not {taps}")
    _check_rows(x, index, lengths)
    check("x", x, None, (*x.shape[:2], channels * (3 if gated else 1)))
    check("histories", histories, x.dtype, (len(histories), taps - 1, channels))
    check_contiguous(histories=histories)
    if bias is not None:
        check("bias", bias, None, (channels,))
    kernels = backends.triton_or_reference("recurrent", x.device)
    return kernels.causal_conv(x, weight, bias, histories, index, lengths, gated)


@torch.library.custom_op("drgrpo::gated_delta", mutates_args=("states",))
def gated_delta(
    qkv: Tensor, gates: Tensor, log_rate: Tensor, step_bias: Tensor, states: Tensor, index: Tensor, lengths: Tensor
) -> Tensor:
    """The gated delta rule: a head's state S decays, learns to map k to v, and gives S q.

        S *= exp(-exp(log_rate) * softplus(a + step_bias));  S += sigmoid(b) * outer(v - S k, k)

    qkv: [rows, tokens, the heads of q, k and v]. q and k are brought to unit length, and q then divided by the root of
        its size. They may have fewer heads than v, each of which serves several neighbours.
    gates: [rows, tokens, 2 * heads], b and then a.
    log_rate, step_bias: [heads].
    states: [states, heads, value size, key size], in float32 or wider.
    index, lengths: int64 [rows].
    The result is [rows, tokens, heads, value size].
    """
    _, heads, value_size, key_size = states.shape
    _check_rows(qkv, index, lengths)
    key_heads, rest = divmod(qkv.shape[2] - heads * value_size, 2 * key_size)
    if rest or key_heads < 1 or heads % key_heads:
        raise ValueError(f"{qkv.shape[2]} columns are not q, k and v for states of {list(states.shape[1:])}")
    check("gates", gates, None, (*qkv.shape[:2], 2 * heads))
    check("log_rate", log_rate, None, (heads,))
    check("step_bias", step_bias, None, (heads,))
    check("states", states, torch.promote_types(qkv.dtype, torch.float32), states.shape)
    check_contiguous(states=states)
    kernels = backends.triton_or_reference("recurrent", qkv.device)
    return kernels.gated_delta(qkv, gates, log_rate, step_bias, states, index, lengths)


@causal_conv.register_fake
def _(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:2], weight.shape[0])


@gated_delta.register_fake
def _(qkv: Tensor, gates: Tensor, log_rate: Tensor, step_bias: Tensor, states: Tensor, *_: Tensor) -> Tensor:
    return qkv.new_empty(*qkv.shape[:2], *states.shape[1:3])


def _check_rows(x: Tensor, index: Tensor, lengths: Tensor) -> None:
    if x.ndim != 3:
        raise ValueError(f"the input must be [rows, tokens, columns], not {list(x.shape)}")
    check("index", index, torch.int64, (len(x),))
    check("lengths", lengths, torch.int64, (len(x),))

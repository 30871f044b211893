"""The steps of a recurrent layer, for one token a row or many. For inference only.

A row finds its state through `index`, and no two rows that are busy have the same. Its `lengths` tokens begin at
`starts`. Without `starts` each row has one token, which is real if its length is positive. Tokens that are not real or
of no row give 0, and a row with none touches no state.
"""

import torch
from torch import Tensor

from . import backends
from .arguments import check, check_contiguous


@torch.library.custom_op("drgrpo::causal_conv", mutates_args=("histories",))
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
    """A causal convolution of each channel by itself, and then SiLU.

    x: [tokens, channels]. If `gated` it is three times as wide, as b, c and u, and the result is c * conv(b * u).
    weight: [channels, taps], the oldest token's first.
    histories: [states, taps - 1, channels]: the inputs before `x`, which its last ones replace.
    index, lengths, starts: int64 [rows].
    """
    channels, taps = weight.shape
    if taps < 2:
        raise ValueError(f"a convolution needs at least 2 taps, not {taps}")
    _check_rows(x, index, lengths, starts)
    check("x", x, None, (len(x), channels * (3 if gated else 1)))
    check("histories", histories, x.dtype, (len(histories), taps - 1, channels))
    check_contiguous(histories=histories)
    if bias is not None:
        check("bias", bias, None, (channels,))
    kernels = backends.triton_or_reference("recurrent", x.device)
    return kernels.causal_conv(x, weight, bias, histories, index, lengths, starts, gated)


@torch.library.custom_op("drgrpo::gated_delta", mutates_args=("states", "backlogs"))
def gated_delta(
    qkv: Tensor,
    gates: Tensor,
    log_rate: Tensor,
    step_bias: Tensor,
    states: Tensor,
    backlogs: Tensor,
    index: Tensor,
    lengths: Tensor,
    starts: Tensor | None,
) -> Tensor:
    """The gated delta rule: a head's state S decays, learns to map k to v, and gives S q.

        S *= exp(-exp(log_rate) * softplus(a + step_bias));  S += sigmoid(b) * outer(v - S k, k)

    qkv: [tokens, the heads of q, k and v]. q and k are brought to unit length, and q then divided by the root of
        its size. They may have fewer heads than v, each of which serves several neighbours.
    gates: [tokens, 2 * heads], b and then a.
    log_rate, step_bias: [heads].
    states: [states, heads, value size, key size], in float32 or wider.
    backlogs: [states, *backlog_shape], zeros at first and copied with the states. A back end may leave a few tokens'
        updates there. After a call with `starts`, the states of its busy rows lack none.
    index, lengths, starts: int64 [rows].
    The result is [tokens, heads, value size].
    """
    _, heads, value_size, key_size = states.shape
    _check_rows(qkv, index, lengths, starts)
    key_heads, rest = divmod(qkv.shape[1] - heads * value_size, 2 * key_size)
    if rest or key_heads < 1 or heads % key_heads:
        raise ValueError(f"{qkv.shape[1]} columns are not q, k and v for states of {list(states.shape[1:])}")
    check("gates", gates, None, (len(qkv), 2 * heads))
    check("log_rate", log_rate, None, (heads,))
    check("step_bias", step_bias, None, (heads,))
    check("states", states, torch.promote_types(qkv.dtype, torch.float32), states.shape)
    check("backlogs", backlogs, states.dtype, (len(states), *backlog_shape(heads, value_size, key_size)))
    check_contiguous(states=states, backlogs=backlogs)
    kernels = backends.triton_or_reference("recurrent", qkv.device)
    return kernels.gated_delta(qkv, gates, log_rate, step_bias, states, backlogs, index, lengths, starts)


def backlog_shape(heads: int, value_size: int, key_size: int) -> tuple[int, int, int]:
    """For each head, three tokens' updates, and a row for their decays and their count."""
    return heads, 4, max(key_size + value_size, 4)


@causal_conv.register_fake
def _(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


@gated_delta.register_fake
def _(qkv: Tensor, gates: Tensor, log_rate: Tensor, step_bias: Tensor, states: Tensor, *_: object) -> Tensor:
    return qkv.new_empty(qkv.shape[0], *states.shape[1:3])


def _check_rows(x: Tensor, index: Tensor, lengths: Tensor, starts: Tensor | None) -> None:
    if x.ndim != 2:
        raise ValueError(f"the input must be [tokens, columns], not {list(x.shape)}")
    rows = len(x if starts is None else starts)
    for name, by_row in (("index", index), ("lengths", lengths), ("starts", starts)):
        if by_row is not None:
            check(name, by_row, torch.int64, (rows,))

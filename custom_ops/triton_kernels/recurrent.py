"""The steps of a recurrent layer: a short convolution, and the gated delta rule.

The convolution has a program for a block of a row's channels. In decoding, latency bounds it.

Each row of a head's state, a dimension of v, evolves by itself. So a warp holds a few of them in registers through all
of a row's tokens, and sums along k with no shared memory. The state is read once and written once, which bounds
decoding. Prefill is bound by the latency of a token after a token.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..reference.recurrent import UNIT_EPS
from .launching import await_previous_kernel, launch

# The floats of a state that one program holds, and its warps.
STATE_TILE, STATE_WARPS = 2048, 1


@triton.jit
def _span(row: tl.tensor, lengths: tl.tensor, starts: tl.tensor) -> tl.tuple:
    """A row's first token, how many are real, and how many results it must write."""
    start, length = row, tl.load(lengths + row)
    width = length
    if starts is None:
        length, width = tl.minimum(length, 1), 1
    else:
        start = tl.load(starts + row)
    return start, length, width


@triton.jit
def _conv_inputs(
    x: tl.tensor,
    history: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    is_channel: tl.tensor,
    token_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """Negative tokens come from the history, whose end `history` is."""
    is_new, is_old = is_channel & (tokens >= 0) & (tokens < length), is_channel & (tokens < 0) & (length > 0)
    new = tl.load(x + tokens * token_stride, is_new, other=0.0)
    if GATED:
        ungated = tl.load(x + tokens * token_stride + 2 * CHANNELS, is_new, other=0.0)
        # Rounded as the history will be.
        new = (new.to(tl.float32) * ungated.to(tl.float32)).to(x.dtype.element_ty)
    return tl.where(tokens < 0, tl.load(history + tokens * CHANNELS, is_old, other=0.0), new)


@triton.jit
def causal_conv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    histories: tl.tensor,
    index: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    token_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    KEPT: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    row, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    is_channel = channels < CHANNELS
    await_previous_kernel(DEPENDENT)
    first, length, width = _span(row, lengths, starts)
    own = x + first * token_stride + channels
    history = histories + (tl.load(index + row) + 1) * (TAPS - 1) * CHANNELS + channels

    start = tl.zeros([], tl.int64)
    while start < width:
        tokens, total = start + tl.arange(0, TOKENS)[:, None], tl.zeros([TOKENS, BLOCK], tl.float32)
        if bias is not None:
            total += tl.load(bias + channels, is_channel, other=0.0).to(tl.float32)
        for tap in tl.static_range(TAPS):
            read = tokens + (tap + 1 - TAPS)
            inputs = _conv_inputs(own, history, read, length, is_channel, token_stride, CHANNELS, GATED)
            total += inputs.to(tl.float32) * tl.load(weight + channels * TAPS + tap, is_channel).to(tl.float32)
        is_real = is_channel & (tokens < length)
        if GATED:
            total *= tl.load(own + tokens * token_stride + CHANNELS, is_real, other=0.0).to(tl.float32)
        else:
            total *= tl.sigmoid(total)
        result = tl.where(is_real, total, 0.0)
        tl.store(out + (first + tokens) * CHANNELS + channels, result, is_channel & (tokens < width))
        start += TOKENS

    places = tl.arange(0, KEPT)[:, None] + (1 - TAPS)
    newest = _conv_inputs(own, history, length + places, length, is_channel, token_stride, CHANNELS, GATED)
    # Another thread may have yet to read what this one replaces.
    tl.debug_barrier()
    tl.store(history + places * CHANNELS, newest, is_channel & (places < 0) & (length > 0))


@triton.jit
def _unit(head: tl.tensor, is_dim: tl.tensor, EPS: tl.constexpr) -> tl.tensor:
    values = tl.load(head, is_dim, other=0.0).to(tl.float32)
    return values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) + EPS)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """1 + exp(x) may round away most of exp(x), which the ratio puts back."""
    small = tl.exp(-tl.abs(x))
    kept = tl.maximum((1.0 + small) - 1.0, 2.0**-23)
    return tl.maximum(x, 0.0) + tl.log(1.0 + kept) * (small / kept)


@triton.jit
def gated_delta_kernel(
    qkv: tl.tensor,
    gates: tl.tensor,
    log_rate: tl.tensor,
    step_bias: tl.tensor,
    states: tl.tensor,
    index: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    EPS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    head, row = tl.program_id(1), tl.program_id(2).to(tl.int64)
    value_dims, key_dims = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[:, None], tl.arange(0, KEYS)[None, :]
    is_value, is_key = value_dims < VALUE_SIZE, key_dims < KEY_SIZE
    q_columns, v_columns = head // (HEADS // KEY_HEADS) * KEY_SIZE + key_dims, head * VALUE_SIZE + value_dims
    await_previous_kernel(DEPENDENT)
    first, length, width = _span(row, lengths, starts)
    stored = states + (tl.load(index + row) * HEADS * VALUE_SIZE + v_columns) * KEY_SIZE + key_dims
    is_stored = is_value & is_key & (length > 0)
    state = tl.load(stored, is_stored, other=0.0)
    rate, bias = tl.exp(tl.load(log_rate + head).to(tl.float32)), tl.load(step_bias + head).to(tl.float32)

    token = tl.zeros([], tl.int64)
    while token < length:
        inputs = qkv + (first + token) * (2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE)
        own_gates = gates + (first + token) * gate_stride + head
        v = tl.load(inputs + 2 * KEY_HEADS * KEY_SIZE + v_columns, is_value, other=0.0).to(tl.float32)
        b, a = tl.load(own_gates).to(tl.float32), tl.load(own_gates + HEADS).to(tl.float32)
        q, k = _unit(inputs + q_columns, is_key, EPS), _unit(inputs + KEY_HEADS * KEY_SIZE + q_columns, is_key, EPS)
        state *= tl.exp(-rate * _softplus(a + bias))
        state += tl.sigmoid(b) * (v - tl.sum(state * k, 1, keep_dims=True)) * k
        result = tl.sum(state * q, 1, keep_dims=True) * KEY_SIZE**-0.5
        tl.store(out + (first + token) * HEADS * VALUE_SIZE + v_columns, result, is_value)
        token += 1
    tl.store(stored, state, is_stored)
    tl.store(out + first * HEADS * VALUE_SIZE + v_columns, 0.0, is_value & (length < width))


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
    x, (channels, taps) = x if x.stride(1) == 1 else x.contiguous(), weight.shape
    out, (tokens, block) = _new_result(x, starts, channels), (1, 512) if starts is None else (16, 128)
    launch(
        causal_conv_kernel,
        (len(index), triton.cdiv(channels, block)),
        x,
        weight.contiguous(),
        None if bias is None else bias.contiguous(),
        histories,
        index.contiguous(),
        lengths.contiguous(),
        None if starts is None else starts.contiguous(),
        out,
        x.stride(0),
        CHANNELS=channels,
        TAPS=taps,
        GATED=gated,
        BLOCK=block,
        TOKENS=tokens,
        KEPT=triton.next_power_of_2(taps - 1),
    )
    return out


def gated_delta(
    qkv: Tensor,
    gates: Tensor,
    log_rate: Tensor,
    step_bias: Tensor,
    states: Tensor,
    index: Tensor,
    lengths: Tensor,
    starts: Tensor | None,
) -> Tensor:
    gates, (_, heads, value_size, key_size) = gates if gates.stride(1) == 1 else gates.contiguous(), states.shape
    out, keys = _new_result(qkv, starts, heads, value_size), triton.next_power_of_2(key_size)
    values = min(max(STATE_TILE // keys, 1), triton.next_power_of_2(value_size))
    launch(
        gated_delta_kernel,
        (triton.cdiv(value_size, values), heads, len(index)),
        qkv.contiguous(),
        gates,
        log_rate.contiguous(),
        step_bias.contiguous(),
        states,
        index.contiguous(),
        lengths.contiguous(),
        None if starts is None else starts.contiguous(),
        out,
        gates.stride(0),
        HEADS=heads,
        KEY_HEADS=(qkv.shape[1] - heads * value_size) // (2 * key_size),
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        KEYS=keys,
        VALUES=values,
        EPS=UNIT_EPS,
        num_warps=STATE_WARPS,
    )
    return out


def _new_result(x: Tensor, starts: Tensor | None, *shape: int) -> Tensor:
    """In decoding the kernel writes all of it, which saves a launch."""
    return (x.new_empty if starts is None else x.new_zeros)(len(x), *shape)

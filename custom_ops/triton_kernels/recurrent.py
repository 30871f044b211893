"""The steps of a recurrent layer: a short convolution, and the gated delta rule.

The convolution has a program for a block of a row's channels. In decoding, latency bounds it.

Each row of a head's state, a dimension of v, evolves by itself. So a warp holds a few of them in registers through all
of a row's tokens, and sums along k by itself. Prefill is bound by the latency of a token after a token.

Decoding is bound by moving the state, so only every fourth token writes it. Each of the others leaves its key, its
change to the values and its decay in the head's backlog, from which the next ones catch up in registers. All of a
head's programs write the same key and decay, into an entry that none of them uses until the next launch. Each keeps
its own count of entries.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..reference.recurrent import UNIT_EPS
from .launching import await_previous_kernel, launch

# The floats of a state that one program holds, in its one warp.
STATE_TILE = 2048
# With keys in runs of so many, a row of the state falls to eight threads, and a sum along it takes three shuffles.
_RUN = 32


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
def _along_keys(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(x, 1, keep_dims=True), 3, keep_dims=True)


@triton.jit
def _unit(head: tl.tensor, is_dim: tl.tensor, EPS: tl.constexpr) -> tl.tensor:
    values = tl.load(head, is_dim, other=0.0).to(tl.float32)
    return values * tl.rsqrt(_along_keys(values * values) + EPS)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """1 + exp(x) may round away most of exp(x), which the ratio puts back."""
    small = tl.exp(-tl.abs(x))
    kept = tl.maximum((1.0 + small) - 1.0, 2.0**-23)
    return tl.maximum(x, 0.0) + tl.log(1.0 + kept) * (small / kept)


@triton.jit
def _token(places: tl.tuple, is_key: tl.tensor, is_value: tl.tensor, rule: tl.tuple, EPS: tl.constexpr) -> tl.tuple:
    """Its q, k, v, decay and beta."""
    q, k, v, b, a = places
    rate, bias = rule
    decay = tl.exp(-rate * _softplus(tl.load(a).to(tl.float32) + bias))
    values, beta = tl.load(v, is_value, other=0.0).to(tl.float32), tl.sigmoid(tl.load(b).to(tl.float32))
    return _unit(q, is_key, EPS), _unit(k, is_key, EPS), values, decay, beta


@triton.jit
def _learn(state: tl.tensor, token: tl.tuple) -> tl.tuple:
    """The new state, its change to the values, and the result."""
    q, k, v, decay, beta = token
    state *= decay
    change = beta * (v - _along_keys(state * k))
    state = tl.fma(change, k, state)
    return state, change, _along_keys(state * q)


@triton.jit
def _caught_up(
    stored: tl.tensor,
    backlog: tl.tuple,
    count: tl.tensor,
    is_key: tl.tensor,
    is_value: tl.tensor,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> tl.tensor:
    """Every entry is loaded, so that no load waits for the count."""
    keys, changes, decays = backlog
    due, kept = tl.tuple([]), 1.0
    for entry in tl.static_range(ENTRIES - 1, -1, -1):
        change = tl.where(entry < count, kept * tl.load(changes + entry * WIDTH, is_value, other=0.0), 0.0)
        due += (change, tl.load(keys + entry * WIDTH, is_key, other=0.0))
        kept *= tl.where(entry < count, tl.load(decays + entry), 1.0)
    # Triton lays the work out for the last load, and the keys' layout would spread a row over the whole warp.
    state = kept * tl.load(stored, is_key & is_value, other=0.0, eviction_policy="evict_first")
    for entry in tl.static_range(ENTRIES):
        state = tl.fma(due[2 * entry], due[2 * entry + 1], state)
    return state


@triton.jit
def gated_delta_kernel(
    qkv: tl.tensor,
    gates: tl.tensor,
    log_rate: tl.tensor,
    step_bias: tl.tensor,
    states: tl.tensor,
    backlogs: tl.tensor,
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
    RUN: tl.constexpr,
    VALUES: tl.constexpr,
    ENTRIES: tl.constexpr,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    block, head, row = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    # Threads that a run leaves over go to the first axis or the third, by Triton's version. So both are of values.
    value_dims = block * VALUES + 4 * tl.arange(0, VALUES // 4)[:, None, None, None] + tl.arange(0, 4)[:, None]
    key_dims = RUN * tl.arange(0, KEYS // RUN)[None, :, None, None] + tl.arange(0, RUN)
    is_value, is_key = value_dims < VALUE_SIZE, key_dims < KEY_SIZE
    q_columns, v_columns = head // (HEADS // KEY_HEADS) * KEY_SIZE + key_dims, head * VALUE_SIZE + value_dims
    K_START: tl.constexpr = KEY_HEADS * KEY_SIZE
    COLUMNS: tl.constexpr = 2 * K_START + HEADS * VALUE_SIZE
    await_previous_kernel(DEPENDENT)
    first, length, width = _span(row, lengths, starts)
    results = out + first * HEADS * VALUE_SIZE + v_columns
    if length <= 0:
        tl.store(results, 0.0, is_value & (width > 0))
        return

    inputs, b = qkv + first * COLUMNS, gates + first * gate_stride + head
    q, k, v = inputs + q_columns, inputs + K_START + q_columns, inputs + 2 * K_START + v_columns
    rule = tl.exp(tl.load(log_rate + head).to(tl.float32)), tl.load(step_bias + head).to(tl.float32)
    own = tl.load(index + row) * HEADS + head
    stored = states + own * VALUE_SIZE * KEY_SIZE + (value_dims * KEY_SIZE + key_dims)
    entries = backlogs + own * (ENTRIES + 1) * WIDTH
    keys, changes, decays = entries + key_dims, entries + KEY_SIZE + value_dims, entries + ENTRIES * WIDTH
    count = tl.load(decays + ENTRIES + block).to(tl.int32)

    token = _token((q, k, v, b, b + HEADS), is_key, is_value, rule, EPS)
    state = _caught_up(stored, (keys, changes, decays), count, is_key, is_value, WIDTH, ENTRIES)
    state, change, result = _learn(state, token)
    tl.store(results, result * KEY_SIZE**-0.5, is_value)
    if starts is None:
        if count < ENTRIES:
            tl.store(keys + count * WIDTH, token[1], is_key)
            tl.store(changes + count * WIDTH, change, is_value)
            tl.store(decays + count, token[3])
            tl.store(decays + ENTRIES + block, count + 1)
            return
    else:
        step = tl.full([], 1, tl.int64)
        while step < length:
            on, own_b = step * COLUMNS, b + step * gate_stride
            token = _token((q + on, k + on, v + on, own_b, own_b + HEADS), is_key, is_value, rule, EPS)
            state, change, result = _learn(state, token)
            tl.store(results + step * HEADS * VALUE_SIZE, result * KEY_SIZE**-0.5, is_value)
            step += 1
    tl.store(stored, state, is_key & is_value)
    tl.store(decays + ENTRIES + block, 0.0)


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
    backlogs: Tensor,
    index: Tensor,
    lengths: Tensor,
    starts: Tensor | None,
) -> Tensor:
    gates, (_, heads, value_size, key_size) = gates if gates.stride(1) == 1 else gates.contiguous(), states.shape
    out, keys = _new_result(qkv, starts, heads, value_size), triton.next_power_of_2(key_size)
    values = max(min(STATE_TILE // keys, triton.next_power_of_2(value_size)), 4)
    launch(
        gated_delta_kernel,
        (triton.cdiv(value_size, values), heads, len(index)),
        qkv.contiguous(),
        gates,
        log_rate.contiguous(),
        step_bias.contiguous(),
        states,
        backlogs,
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
        RUN=min(keys, _RUN) if starts is None else keys,
        VALUES=values,
        ENTRIES=backlogs.shape[2] - 1,
        WIDTH=backlogs.shape[3],
        EPS=UNIT_EPS,
        # With a second warp, one could store the count before the other had loaded it.
        num_warps=1,
    )
    return out


def _new_result(x: Tensor, starts: Tensor | None, *shape: int) -> Tensor:
    """In decoding the kernel writes all of it, which saves a launch."""
    return (x.new_empty if starts is None else x.new_zeros)(len(x), *shape)

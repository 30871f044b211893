"""A short convolution over packed tokens, and its gradients.

A program takes a block of channels, with all the taps in its registers. Forward, it takes one token. Backward, one
kernel takes a run of tokens to the gradients of their sums, and adds up the weight's on the way. A second gathers a
token's gradient from those that read it, of which a prompt's last tokens have many. Nothing is added atomically.
Memory bounds all three: a token is read once a tap, but from L2 after the first.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import await_previous_kernel, launch

_BLOCK = 1024
# The tokens in a row of partial sums of the weight's gradient.
_RUN = 32


@triton.jit
def _window(
    x: tl.tensor,
    sources: tl.tensor,
    channels: tl.tensor,
    taps: tl.tensor,
    stride: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    rows = tl.load(sources + taps, taps < TAPS, other=-1)
    places, inside = x + rows * stride + channels, (rows >= 0) & (channels < CHANNELS)
    window = tl.load(places, inside, other=0.0).to(tl.float32)
    if GATED:
        # Rounded as in decoding.
        window *= tl.load(places + 2 * CHANNELS, inside, other=0.0).to(tl.float32)
        window = window.to(x.dtype.element_ty).to(tl.float32)
    return window


@triton.jit
def packed_conv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    sources: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    TAPS_BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    taps, is_channel = tl.arange(0, TAPS_BLOCK)[:, None], channels < CHANNELS
    await_previous_kernel(DEPENDENT)
    weights = tl.load(weight + taps * CHANNELS + channels, is_channel & (taps < TAPS), other=0.0).to(tl.float32)
    window = _window(x, sources + token * TAPS, channels, taps, stride, CHANNELS, TAPS, GATED)
    total = tl.sum(window * weights, 0, keep_dims=True)
    if bias is not None:
        total += tl.load(bias + channels, is_channel).to(tl.float32)
    if GATED:
        own = tl.load(sources + (token + 1) * TAPS - 1)
        total *= tl.load(x + own * stride + CHANNELS + channels, is_channel).to(tl.float32)
    else:
        total *= tl.sigmoid(total)
    tl.store(out + token * CHANNELS + channels, total, is_channel)


@triton.jit(do_not_specialize=["tokens"])
def conv_total_grad_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    sources: tl.tensor,
    total_grad: tl.tensor,
    x_grad: tl.tensor,
    partial_sums: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    TAPS_BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    run, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    taps, is_channel = tl.arange(0, TAPS_BLOCK)[:, None], channels < CHANNELS
    await_previous_kernel(DEPENDENT)
    weights = tl.load(weight + taps * CHANNELS + channels, is_channel & (taps < TAPS), other=0.0).to(tl.float32)
    weight_grad, bias_grad = tl.zeros([TAPS_BLOCK, BLOCK], tl.float32), tl.zeros([1, BLOCK], tl.float32)
    token, end = run * RUN, tl.minimum((run + 1) * RUN, tokens)
    while token < end:
        own_grad = tl.load(grad + token * CHANNELS + channels, is_channel, other=0.0).to(tl.float32)
        window = _window(x, sources + token * TAPS, channels, taps, stride, CHANNELS, TAPS, GATED)
        total = tl.sum(window * weights, 0, keep_dims=True)
        if bias is not None:
            total += tl.load(bias + channels, is_channel, other=0.0).to(tl.float32)
        if GATED:
            own = tl.load(sources + (token + 1) * TAPS - 1)
            tl.store(x_grad + (3 * own + 1) * CHANNELS + channels, own_grad * total, is_channel)
            own_grad *= tl.load(x + own * stride + CHANNELS + channels, is_channel, other=0.0).to(tl.float32)
        else:
            sigmoid = tl.sigmoid(total)
            own_grad *= sigmoid * (1.0 + total * (1.0 - sigmoid))
        tl.store(total_grad + token * CHANNELS + channels, own_grad, is_channel)
        weight_grad += own_grad * window
        bias_grad += own_grad
        token += 1
    sums = partial_sums + run * (TAPS + 1) * CHANNELS + channels
    tl.store(sums + taps * CHANNELS, weight_grad, is_channel & (taps < TAPS))
    tl.store(sums + TAPS * CHANNELS, bias_grad, is_channel)


@triton.jit
def conv_input_grad_kernel(
    total_grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    readers: tl.tensor,
    starts: tl.tensor,
    x_grad: tl.tensor,
    stride: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    TAPS_BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    is_channel, result = channels < CHANNELS, tl.zeros([1, BLOCK], tl.float32)
    await_previous_kernel(DEPENDENT)
    start, end = tl.load(starts + token), tl.load(starts + token + 1)
    while start < end:
        entries = start + tl.arange(0, TAPS_BLOCK)[:, None]
        places, inside = tl.load(readers + entries, entries < end, other=0), (entries < end) & is_channel
        grads = tl.load(total_grad + places // TAPS * CHANNELS + channels, inside, other=0.0).to(tl.float32)
        weights = tl.load(weight + places % TAPS * CHANNELS + channels, inside, other=0.0).to(tl.float32)
        result += tl.sum(grads * weights, 0, keep_dims=True)
        start += TAPS_BLOCK
    if GATED:
        own, own_grad = x + token * stride + channels, x_grad + 3 * token * CHANNELS + channels
        tl.store(own_grad, result * tl.load(own + 2 * CHANNELS, is_channel).to(tl.float32), is_channel)
        tl.store(own_grad + 2 * CHANNELS, result * tl.load(own, is_channel).to(tl.float32), is_channel)
    else:
        tl.store(x_grad + token * CHANNELS + channels, result, is_channel)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, sources: Tensor, gated: bool) -> Tensor:
    x, by_tap, bias, sources = _laid_out(x, weight, bias, sources)
    out, grid = x.new_empty(len(x), len(weight)), (len(x), triton.cdiv(len(weight), _BLOCK))
    launch(packed_conv_kernel, grid, x, by_tap, bias, sources, out, x.stride(0), **_sizes(weight, gated))
    return out


def convolve_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sources: Tensor,
    readers: Tensor,
    starts: Tensor,
    gated: bool,
) -> tuple[Tensor, Tensor]:
    x, by_tap, bias, sources = _laid_out(x, weight, bias, sources)
    tokens, (channels, taps), sizes = len(x), weight.shape, _sizes(weight, gated)
    runs, blocks = triton.cdiv(tokens, _RUN), triton.cdiv(channels, _BLOCK)
    total_grad, x_grad = x.new_empty(tokens, channels), x.new_empty(x.shape)
    partial_sums = x.new_empty(runs, taps + 1, channels, dtype=torch.float32)
    tensors = grad.contiguous(), x, by_tap, bias, sources, total_grad, x_grad, partial_sums
    launch(conv_total_grad_kernel, (runs, blocks), *tensors, x.stride(0), tokens, **sizes, RUN=_RUN)
    tables = readers.contiguous(), starts.contiguous()
    launch(conv_input_grad_kernel, (tokens, blocks), total_grad, x, by_tap, *tables, x_grad, x.stride(0), **sizes)
    return x_grad, partial_sums.sum(0).T.contiguous()


def _laid_out(
    x: Tensor, weight: Tensor, bias: Tensor | None, sources: Tensor
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """With each tap's weights side by side, as the channels are."""
    x = x if x.stride(1) == 1 else x.contiguous()
    return x, weight.T.contiguous(), None if bias is None else bias.contiguous(), sources.contiguous()


def _sizes(weight: Tensor, gated: bool) -> dict[str, Any]:
    channels, taps = weight.shape
    taps_block = triton.next_power_of_2(taps)
    return {"CHANNELS": channels, "TAPS": taps, "GATED": gated, "BLOCK": _BLOCK, "TAPS_BLOCK": taps_block}

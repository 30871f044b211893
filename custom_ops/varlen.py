"""Causal attention over a packed run of prompts and completions, in which a group's prompt occurs once."""

from typing import Any

import torch
from torch import Tensor

from . import backends
from .arguments import check, check_contiguous

LARGEST_HEAD = 256


def has_varlen_kernel(device: torch.device, dtype: torch.dtype, size: int) -> bool:
    """Whether Triton serves such heads there."""
    is_taken = dtype in (torch.bfloat16, torch.float16) and size % 8 == 0 and size <= LARGEST_HEAD
    return is_taken and backends.has_kernels(device)


@torch.library.custom_op("drgrpo::varlen_attention", mutates_args=())
def varlen_attention(
    qkv: Tensor, segments: Tensor, heads: int, size: int, scale: float, window: int
) -> tuple[Tensor, Tensor]:
    """The result [tokens, heads * size], and for the backward pass the float32 log2-sum-exp [heads, tokens].

    qkv: [tokens, (heads + 2 * KV heads) * size]. On a GPU it is in half precision.
    segments: int64 [segments, 2], on the CPU. Each has a length, then 0 for a prompt or 1 for a completion. A
        completion attends to the last prompt before it, and to itself.
    window: how many tokens a token attends to, itself included, or 0 for all.
    """
    _check(qkv, segments, heads, size, window)
    return backends.triton_or_reference("varlen", qkv.device).attend(qkv, segments, heads, size, scale, window)


@torch.library.custom_op("drgrpo::varlen_attention_backward", mutates_args=())
def varlen_attention_backward(
    grad: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    qkv: Tensor,
    segments: Tensor,
    heads: int,
    size: int,
    scale: float,
    window: int,
) -> Tensor:
    """The gradient of `qkv`, from that of `out`. It is the same bit for bit at every call."""
    _check(qkv, segments, heads, size, window)
    check("out", out, qkv.dtype, (len(qkv), heads * size))
    check("grad", grad, qkv.dtype, out.shape)
    check("logsumexp", logsumexp, torch.promote_types(qkv.dtype, torch.float32), (heads, len(qkv)))
    check_contiguous(out=out, logsumexp=logsumexp)
    kernels = backends.triton_or_reference("varlen", qkv.device)
    return kernels.attend_backward(grad.contiguous(), out, logsumexp, qkv, segments, heads, size, scale, window)


@varlen_attention.register_fake
def _(qkv: Tensor, segments: Tensor, heads: int, size: int, scale: float, window: int) -> tuple[Tensor, Tensor]:
    tokens, wide = qkv.shape[0], torch.promote_types(qkv.dtype, torch.float32)
    return qkv.new_empty((tokens, heads * size)), qkv.new_empty((heads, tokens), dtype=wide)


@varlen_attention_backward.register_fake
def _(grad: Tensor, out: Tensor, logsumexp: Tensor, qkv: Tensor, *_: object) -> Tensor:
    return torch.empty_like(qkv)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    qkv, segments, *ctx.settings = inputs
    ctx.save_for_backward(*output, qkv, segments)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return varlen_attention_backward(grad, *ctx.saved_tensors, *ctx.settings), None, None, None, None, None


varlen_attention.register_autograd(_backward, setup_context=_remember)


def _check(qkv: Tensor, segments: Tensor, heads: int, size: int, window: int) -> None:
    kv_heads, rest = divmod(qkv.shape[-1] - heads * size, 2 * size)
    if qkv.ndim != 2 or rest or kv_heads < 1 or heads % kv_heads:
        raise ValueError(f"qkv must be [tokens, ({heads} + 2 * KV heads) * {size}], not {list(qkv.shape)}")
    check_contiguous(qkv=qkv)
    if backends.has_kernels(qkv.device) and not has_varlen_kernel(qkv.device, qkv.dtype, size):
        raise ValueError(f"heads must be in half precision, of a multiple of 8 up to {LARGEST_HEAD}, on a GPU")
    check("segments", segments, torch.int64, (len(segments), 2))
    lengths, is_completion = segments.numpy().T
    if not len(segments) or lengths.min() < 1 or lengths.sum() != len(qkv) or is_completion[0]:
        raise ValueError(f"segments must begin with a prompt and cover {len(qkv)} tokens, and none may be empty")
    if window < 0:
        raise ValueError(f"window must not be negative, and is {window}")

"""`varlen_attention` in plain PyTorch: a segment at a time, with all its scores at once."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .layers import _widened


def attend(qkv: Tensor, segments: Tensor, heads: int, size: int, scale: float, window: int) -> tuple[Tensor, Tensor]:
    query, key, value = _by_head(_widened(qkv), heads, size)
    out, logsumexp = query.new_empty(query.shape), query.new_empty(heads, len(qkv))
    for own, seen, visible in _spans(segments, window, qkv.device):
        scores = _scores(query[own], key[seen], visible, scale)
        logsumexp[:, own] = scores.logsumexp(-1).flatten(0, 1) / math.log(2)
        out[own] = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), value[seen])
    return out.flatten(1).to(qkv.dtype), logsumexp


def attend_backward(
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
    query, key, value = _by_head(_widened(qkv), heads, size)
    qkv_grad, grad = query.new_zeros(qkv.shape), _widened(grad).view(query.shape)
    query_grad, key_grad, value_grad = _by_head(qkv_grad, heads, size)
    for own, seen, visible in _spans(segments, window, qkv.device):
        weights = _scores(query[own], key[seen], visible, scale).softmax(-1)
        weights_grad = torch.einsum("qhgd,khd->hgqk", grad[own], value[seen])
        scores_grad = scale * weights * (weights_grad - (weights * weights_grad).sum(-1, keepdim=True))
        query_grad[own] = torch.einsum("hgqk,khd->qhgd", scores_grad, key[seen])
        key_grad[seen] += torch.einsum("hgqk,qhgd->khd", scores_grad, query[own])
        value_grad[seen] += torch.einsum("hgqk,qhgd->khd", weights, grad[own])
    return qkv_grad.to(qkv.dtype)


def _by_head(qkv: Tensor, heads: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """q as [tokens, KV heads, query heads of each, size], and k and v as [tokens, KV heads, size]."""
    kv_heads = (qkv.shape[1] // size - heads) // 2
    query, key, value = qkv.unflatten(1, (-1, size)).split([heads, kv_heads, kv_heads], dim=1)
    return query.unflatten(1, (kv_heads, -1)), key, value


def _scores(query: Tensor, key: Tensor, visible: Tensor, scale: float) -> Tensor:
    return (scale * torch.einsum("qhgd,khd->hgqk", query, key)).masked_fill(~visible, -math.inf)


def _spans(segments: Tensor, window: int, device: torch.device) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each segment: its places, those of its keys, and which keys each of its queries sees."""
    start, prompt = 0, torch.arange(0, device=device)
    for length, is_completion in segments.tolist():
        seen = torch.arange(start, start + length, device=device)
        if is_completion:
            seen = torch.cat([prompt, seen])
        else:
            prompt = seen
        positions = torch.arange(len(seen), device=device)
        distances = positions[-length:, None] - positions
        yield slice(start, start + length), seen, (distances >= 0) & (distances < (window or len(seen)))
        start += length

"""Attention over a packed run of prompts and completions, in which each prompt occurs once.

A segment is a prompt or a completion. One softmax sees a completion's prompt and its own tokens, so the prompt's
gradient is the sum over its group.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from custom_ops import varlen_attention

from ..models.spec import LayerSpec
from ..utils.transfers import upload

AttentionBackward = Callable[[Tensor, Tensor], Tensor]
"""From the result's gradient and `qkv` to the gradient of `qkv`."""


class Attention(NamedTuple):
    """A layer's, as `varlen_attention` takes it."""

    heads: int
    size: int
    scale: float
    window: int
    """0 for none."""

    @classmethod
    def of(cls, spec: LayerSpec) -> "Attention":
        heads, _, size = spec.heads
        # Not the window that the layer hands to its attention function: the model's mask is what counts.
        return cls(
            heads, size, float(spec.module.self_attn.scaling), 0 if spec.window == math.inf else int(spec.window)
        )


@dataclass(frozen=True)
class Segment:
    own: range
    """Its places in the packed run."""
    prefix: range = range(0)
    """The places of the tokens that come before it."""

    def keys(self) -> np.ndarray:
        return runs([self.prefix, self.own])


def runs(ranges: Sequence[range]) -> np.ndarray:
    """Their numbers, one range after another."""
    starts, counts = np.array([(each.start, len(each)) for each in ranges]).T
    return np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """With every size marked as one that compiled code must not fix."""
    return varying(upload(values, device), *range(values.ndim))


def varying(tensor: Tensor, *dimensions: int) -> Tensor:
    torch._dynamo.maybe_mark_dynamic(tensor, dimensions)
    return tensor


class VarlenLayout:
    """For the kernels of `varlen_attention`, which read a prompt in place. Its completions must come right after it."""

    def __init__(self, segments: Sequence[Segment], kernels: ModuleType) -> None:
        self._kernels = kernels
        self.segments = varying(torch.tensor([(len(x.own), int(bool(x.prefix))) for x in segments], device="cpu"), 0)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        """Under autograd. All are [tokens, heads, size]."""
        qkv = torch.cat([query, key, value], dim=1).flatten(1)
        return varlen_attention(qkv, self.segments, *attention)[0].view(query.shape)

    def forward(self, qkv: Tensor, attention: Attention, keeps: bool) -> tuple[Tensor, AttentionBackward]:
        """Outside autograd. Each token's heads of q, k and v are one row, and so are those of the result."""
        kernels, segments = self._kernels, self.segments
        out, logsumexp = kernels.attend(qkv, segments, *attention)
        return out, lambda grad, qkv: kernels.attend_backward(grad, out, logsumexp, qkv, segments, *attention)


class MaskedLayout:
    """For SDPA, anywhere: segments are padded to one length inside the attention, and only there."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        query_counts = np.array([len(segment.own) for segment in segments])
        prefix_counts = np.array([len(segment.prefix) for segment in segments])
        queries, keys = np.arange(_width(query_counts)), np.arange(_width(query_counts + prefix_counts))
        # Padding repeats real tokens. Causality hides such keys from real queries, and such queries are dropped.
        self.queries = to_device(np.stack([np.resize(segment.own, len(queries)) for segment in segments]), device)
        self.keys = to_device(np.stack([np.resize(segment.keys(), len(keys)) for segment in segments]), device)
        # Clipped, so that a window leaves even a query that is padding some key.
        positions = (queries[:, None] + prefix_counts[:, None, None]).clip(max=len(keys) - 1)
        self.visible, self.positions = to_device(keys <= positions, device), to_device(positions[:, :, 0], device)
        self.real = to_device(np.flatnonzero(queries < query_counts[:, None]), device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        visible = self.visible
        if attention.window:
            keys = torch.arange(visible.shape[2], device=visible.device)
            visible = visible & (keys > self.positions[:, :, None] - attention.window)
        # A GPU's masked kernel does not take fewer KV heads.
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        query, key, value = (
            gather(x, places.flatten()).unflatten(0, places.shape).transpose(1, 2)
            for x, places in ((query, self.queries), (key, self.keys), (value, self.keys))
        )
        attended = F.scaled_dot_product_attention(query, key, value, visible[:, None], scale=attention.scale)
        return attended.transpose(1, 2).flatten(0, 1).index_select(0, self.real)

    def forward(self, qkv: Tensor, attention: Attention, keeps: bool) -> tuple[Tensor, AttentionBackward]:
        kv_heads = (qkv.shape[1] // attention.size - attention.heads) // 2
        leaf = qkv.detach().requires_grad_(keeps)
        with torch.enable_grad():
            query, key, value = leaf.unflatten(1, (-1, attention.size)).split([attention.heads, kv_heads, kv_heads], 1)
            out = self.attend(query, key, value, attention).flatten(1)
        return out.detach(), lambda grad, _: torch.autograd.grad(out, leaf, grad)[0].contiguous()


Layout = VarlenLayout | MaskedLayout


def gather(values: Tensor, places: Tensor) -> Tensor:
    """Through float32, in which the backward pass then sums over repeated places."""
    return values.float().index_select(0, places).to(values.dtype)


def _width(counts: Sequence[int] | np.ndarray) -> int:
    """Sizes of 1, and masks that are not aligned, would each be compiled apart."""
    return -(-int(max(counts)) // 8) * 8

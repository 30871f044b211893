"""RoPE, the cache write and attention for one new token a row."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .layers import rms_norm

PAGE_SIZE = 32


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on `x` [..., heads, size], pairing each dimension with the one half a head away."""
    low, high = x.chunk(2, dim=-1)
    return (x * cos.unsqueeze(-2) + torch.cat((-high, low), dim=-1) * sin.unsqueeze(-2)).to(x.dtype)


def _attend(q: Tensor, keys: Tensor, values: Tensor, live: Tensor, scale: float) -> Tensor:
    """A dead slot must not hold NaN, which a weight of 0 does not cancel."""
    grouped, keys, values = q.unflatten(1, (keys.shape[1], -1)), keys.to(q.dtype), values.to(q.dtype)
    out = F.scaled_dot_product_attention(grouped, keys, values, attn_mask=live[:, None, None], scale=scale)
    return out.flatten(1, 2).contiguous()


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot: Tensor,
    mask: Tensor | None,
    scale: float,
) -> Tensor:
    rows, _, length, _ = k_cache.shape
    if slot.is_cpu and not 0 <= slot < length:
        raise IndexError(f"the write slot is {int(slot)}, but the cache holds {length} tokens")
    k_cache.index_copy_(2, slot.view(1).long(), rotate(k, cos, sin).unsqueeze(2).to(k_cache.dtype))
    v_cache.index_copy_(2, slot.view(1).long(), v.unsqueeze(2).to(v_cache.dtype))
    # Reading the slot would make a GPU wait.
    end = int(slot) + 1 if slot.is_cpu else length
    live = (torch.arange(end, device=q.device) <= slot).expand(rows, end)
    live = live if mask is None else live & mask[:, :end]
    keys, values = (cache[:, :, :end].where(live[:, None, :, None], 0) for cache in (k_cache, v_cache))
    return _attend(rotate(q, cos, sin), keys, values, live, scale)


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    first: Tensor,
    slot: Tensor,
    scale: float,
    shared_pages: Tensor | None = None,
    gains: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    """`shared_pages` changes no result."""
    if gains is not None:
        q, k = rms_norm(torch.cat((q, k), 1), gains, eps).split(q.shape[1], 1)
    busy = (slot >= 0).nonzero()[:, 0]
    page, offset = page_table[busy, slot[busy] // PAGE_SIZE], slot[busy] % PAGE_SIZE
    k_pages[page, :, offset] = rotate(k, cos, sin)[busy]
    v_pages[page, :, offset] = v[busy]

    # In the place of a dead slot, the row's newest is read again.
    first, newest = first[:, None], slot.clamp(min=0)[:, None]
    slots = first + torch.arange(max(int((newest - first).max()), 0) + 1, device=q.device)
    live, slots = slots <= newest, slots.minimum(newest)
    kv_heads, size = k.shape[1:]
    heads = torch.arange(kv_heads, device=q.device)[:, None]
    places = (page_table.gather(1, slots // PAGE_SIZE)[:, None] * kv_heads + heads) * PAGE_SIZE
    places += slots[:, None] % PAGE_SIZE
    keys, values = (F.embedding(places, pages.reshape(-1, size)) for pages in (k_pages, v_pages))
    return _attend(rotate(q, cos, sin), keys, values, live, scale).where(slot[:, None, None] >= 0, 0)

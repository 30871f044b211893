"""RoPE, the cache write and attention for packed tokens, a row at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import PAGE_SIZE, rotate
from .layers import rms_norm


def attention(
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
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    window: int,
    gains: Tensor | None,
    eps: float,
) -> Tensor:
    qk = torch.cat((q, k), 1)
    q, k = rotate(qk if gains is None else rms_norm(qk, gains, eps), cos, sin).split(q.shape[1], 1)
    reads = []
    for row, (oldest, new, start, length) in enumerate(torch.stack((first, slot, starts, lengths), 1).tolist()):
        if length:
            slots = torch.arange(max(oldest, new - window + 1), new + length, device=q.device)
            pages, offsets, own = page_table[row, slots // PAGE_SIZE], slots % PAGE_SIZE, slice(start, start + length)
            written = pages[-length:], slice(None), offsets[-length:]
            k_pages[written], v_pages[written] = k[own], v[own]
            reads.append((own, slots, pages, offsets))

    out = q.new_zeros(q.shape)
    for own, slots, pages, offsets in reads:
        distances = slots[own.start - own.stop :, None] - slots
        read = q[own], k_pages[pages, :, offsets], v_pages[pages, :, offsets]
        queries, keys, values = (x.transpose(0, 1)[None] for x in read)
        is_seen = (distances >= 0) & (distances < window)
        attended = F.scaled_dot_product_attention(queries, keys, values, is_seen, scale=scale, enable_gqa=True)
        out[own] = attended[0].transpose(0, 1)
    return out

"""Decode attention: RoPE on q and k, the cache write and attention, in one launch."""

import torch
from torch import Tensor

from . import backends
from .reference import attention as reference

PAGE_SIZE = 32


@torch.library.custom_op("drgrpo::decode_attention", mutates_args=("k_cache", "v_cache"))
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
    """Rotate `q` and `k`, write `k` and `v` at `slot`, and attend over slots 0 to `slot`.

    q: [rows, heads, size]; the result has its shape and dtype.
    k, v: [rows, kv_heads, size].
    cos, sin: [rows or 1, size], of any float dtype.
    k_cache, v_cache: [rows, kv_heads, length, size].
    slot: one int64. Outside the cache it writes nothing: the CPU raises, and a GPU gives NaN.
    mask: bool [rows or 1, length], true where a slot is attended to. A row with no such slot gives 0.
    """
    return reference.decode_attention(q, k, v, cos, sin, k_cache, v_cache, slot, mask, scale)


@decode_attention.register_fake
def _(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape)

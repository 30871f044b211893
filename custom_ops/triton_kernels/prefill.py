"""Attention for packed tokens on the engine's pages: one kernel stores their keys and values, and the next attends.

A program takes one head of a tile of one row's tokens. It finds that tile from the rows' lengths, so one CUDA graph
serves any rows. Attention walks the row's pages with an fp32 online softmax. The layer's products dwarf both kernels.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from ..reference.attention import PAGE_SIZE
from .launching import await_previous_kernel, launch

_PAGE = tl.constexpr(PAGE_SIZE)
# A tile of queries and two each of keys and values then fit in any card's shared memory.
_TILE_BYTES = 16 << 10


@triton.jit
def _find_tile(lengths: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """This program's row, which is past the last if it has none, and how many of the row's tokens precede its tile."""
    every = tl.arange(0, ROWS)
    tiles = tl.cdiv(tl.load(lengths + every, every < rows, other=0).to(tl.int32), TILE)
    is_before = tl.cumsum(tiles, 0) <= tl.program_id(0)
    return tl.sum(is_before.to(tl.int32), 0), (tl.program_id(0) - tl.sum(tl.where(is_before, tiles, 0), 0)) * TILE


@triton.jit
def _rotated(
    heads: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gains: tl.tensor,
    head: tl.tensor,
    eps: tl.tensor,
    dims: tl.tensor,
    inside: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """[tokens, dimensions], after any norm, in float32."""
    partners = (dims + SIZE // 2) % SIZE
    own = tl.load(heads + dims, inside, other=0.0).to(tl.float32)
    partner = tl.load(heads + partners, inside, other=0.0).to(tl.float32)
    if gains is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + eps)
        own *= factor * tl.load(gains + head * SIZE + dims, dims < SIZE).to(tl.float32)
        partner *= factor * tl.load(gains + head * SIZE + partners, dims < SIZE).to(tl.float32)
    cosines, sines = tl.load(cos + dims, inside).to(tl.float32), tl.load(sin + dims, inside).to(tl.float32)
    return tl.where(inside, own * cosines + tl.where(dims < SIZE // 2, -partner, partner) * sines, 0.0)


@triton.jit
def _places(
    table: tl.tensor, slots: tl.tensor, live: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """[slots, 1]: how many values precede that head of each in a cache."""
    pages = tl.load(table + slots // _PAGE, live, other=0)
    return (((pages * HEADS + head) * _PAGE + slots % _PAGE) * SIZE)[:, None]


@triton.jit(do_not_specialize=["rows", "width"])
def store_kernel(
    k: tl.tensor,
    v: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    k_pages: tl.tensor,
    v_pages: tl.tensor,
    page_table: tl.tensor,
    slot: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_previous_kernel(DEPENDENT)
    row, before = _find_tile(lengths, rows, ROWS, TILE)
    if row < rows:
        head, own, dims = tl.program_id(1), before + tl.arange(0, TILE), tl.arange(0, DIMS)[None, :]
        tokens, is_real = (tl.load(starts + row) + own)[:, None], own < tl.load(lengths + row)
        inside, angles = is_real[:, None] & (dims < SIZE), tokens * SIZE
        heads = k + tokens * k_stride + head * SIZE
        keys = _rotated(heads, cos + angles, sin + angles, gains, HEADS + head, eps, dims, inside, SIZE)
        places = _places(page_table + row * width, tl.load(slot + row) + own, is_real, head, KV_HEADS, SIZE) + dims
        tl.store(k_pages + places, keys, inside)
        tl.store(v_pages + places, tl.load(v + tokens * v_stride + head * SIZE + dims, inside), inside)


@triton.jit(do_not_specialize=["window", "rows", "width"])
def prefill_kernel(
    q: tl.tensor,
    out: tl.tensor,
    q_stride: tl.tensor,
    first: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    k_pages: tl.tensor,
    v_pages: tl.tensor,
    page_table: tl.tensor,
    slot: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_previous_kernel(DEPENDENT)
    row, before = _find_tile(lengths, rows, ROWS, TILE)
    if row < rows:
        head, own, dims = tl.program_id(1), before + tl.arange(0, TILE), tl.arange(0, DIMS)[None, :]
        length, new = tl.load(lengths + row).to(tl.int32), tl.load(slot + row).to(tl.int32)
        tokens = (tl.load(starts + row) + own)[:, None]
        inside, angles = (own < length)[:, None] & (dims < SIZE), tokens * SIZE
        heads = q + tokens * q_stride + head * SIZE
        queries = _rotated(heads, cos + angles, sin + angles, gains, head, eps, dims, inside, SIZE)
        queries = queries.to(q.dtype.element_ty)

        oldest = tl.maximum(tl.load(first + row).to(tl.int32), new + before - window + 1)
        end = new + tl.minimum(before + TILE, length)
        peak, total = tl.full([TILE], -3.0e38, tl.float32), tl.zeros([TILE], tl.float32)
        weighted = tl.zeros([TILE, DIMS], tl.float32)
        for start in tl.range(oldest, end, TILE, num_stages=2):
            slots = start + tl.arange(0, TILE)
            places = _places(page_table + row * width, slots, slots < end, head // (HEADS // KV_HEADS), KV_HEADS, SIZE)
            # A slot that is not written may hold NaN, which a weight of 0 would not cancel.
            is_written = (slots < end)[:, None] & (dims < SIZE)
            keys = tl.load(k_pages + places + dims, is_written, other=0.0)
            values = tl.load(v_pages + places + dims, is_written, other=0.0)

            distances = (new + own)[:, None] - slots[None, :]
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
            scores = tl.where((distances >= 0) & (distances < window), scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            decay, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee")
        result = weighted / tl.where(total == 0, 1.0, total)[:, None]
        tl.store(out + (tokens * HEADS + head) * SIZE + dims, result, inside)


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
    q, k, v = (x if x[0].is_contiguous() else x.contiguous() for x in (q, k, v))
    (tokens, heads, size), kv_heads, (rows, width) = q.shape, k.shape[1], page_table.shape
    dims = max(triton.next_power_of_2(size), 16)
    tile = min(max(_TILE_BYTES // (dims * q.itemsize), 16), 64)
    sizes = {"HEADS": heads, "KV_HEADS": kv_heads, "SIZE": size, "DIMS": dims, "TILE": tile}
    sizes["ROWS"] = triton.next_power_of_2(rows)
    rope = cos.contiguous(), sin.contiguous(), None if gains is None else gains.contiguous(), eps
    common = *rope, k_pages, v_pages, *(x.contiguous() for x in (page_table, slot, starts, lengths)), rows, width
    # Each row's last tile may be all but empty.
    tiles, out = tokens // tile + rows, q.new_zeros(q.shape)
    launch(store_kernel, (tiles, kv_heads), k, v, k.stride(0), v.stride(0), *common, **sizes)
    reach = first.contiguous(), scale * math.log2(math.e), window
    launch(prefill_kernel, (tiles, heads), q, out, q.stride(0), *reach, *common, **sizes)
    return out

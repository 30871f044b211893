"""`varlen_attention` and its gradient, by FlashAttention's online softmax, with a prompt's keys read where they lie.

Forward, and for the queries' gradient, a program holds a tile of one head's queries and streams the keys of its prefix
and of its own segment. For the keys' and values' gradients it holds a tile of one KV head and streams the queries of
all that head's query heads. `varlen_plan.py` splits the longest of those, and a last kernel adds their pieces in order,
so nothing is added atomically. Tensor cores and `exp2` bound the speed, and only tiles on an edge pay for a mask.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .builds import launch
from .varlen_plan import Tiling, plan_for

LOG2_E = tl.constexpr(math.log2(math.e))
_TABLES = ["tiles", "positions"]


@triton.jit
def _tile(x: tl.tensor, start: tl.tensor, ROWS: tl.constexpr, STRIDE: tl.constexpr, DIMS: tl.constexpr) -> tl.tensor:
    return x + start.to(tl.int64) * STRIDE + (tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, DIMS)[None, :])


@triton.jit
def _load(pointers: tl.tensor, rows: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The first `rows` of a tile, or all if that is None, with zeros around them."""
    inside = tl.arange(0, pointers.shape[1])[None, :] < SIZE
    if rows is not None:
        inside = inside & (tl.arange(0, pointers.shape[0])[:, None] < rows)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def _store(pointers: tl.tensor, values: tl.tensor, rows: tl.tensor, SIZE: tl.constexpr) -> None:
    inside = (tl.arange(0, pointers.shape[0])[:, None] < rows) & (tl.arange(0, pointers.shape[1])[None, :] < SIZE)
    tl.store(pointers, values, inside)


@triton.jit
def _row(tiles: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    row = tiles + 5 * index
    return tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4)


@triton.jit
def _key_runs(
    tile: tl.tuple, HELD: tl.constexpr, STREAMED: tl.constexpr, WINDOW: tl.constexpr, MASKED: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The keys that need a mask, or those that don't: a start and a count of turns in the prefix, then the segment."""
    first, start, stop, prefix_start, prefix_stop = tile
    prefix_turns, own_turns = (prefix_stop - prefix_start) // STREAMED, (first - start) // STREAMED
    if MASKED:
        if WINDOW:
            prefix_start = tl.maximum(prefix_start, tl.minimum(prefix_stop + first - start - WINDOW + 1, prefix_stop))
            start = tl.maximum(start, first - WINDOW + 1)
        else:
            prefix_start, start = prefix_start + prefix_turns * STREAMED, start + own_turns * STREAMED
        prefix_turns = tl.cdiv(prefix_stop - prefix_start, STREAMED)
        own_turns = tl.cdiv(tl.minimum(first + HELD, stop) - start, STREAMED)
    return prefix_start, prefix_turns, start, own_turns


@triton.jit
def _meet_keys(
    query: tl.tensor,
    keys: tl.tensor,
    tile: tl.tuple,
    runs: tl.tuple,
    turn: tl.tensor,
    STRIDE: tl.constexpr,
    TO_VALUES: tl.constexpr,
    SIZE: tl.constexpr,
    STREAMED: tl.constexpr,
    WINDOW: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """One turn's keys and values, their products with the queries, and which of those count."""
    first, start, stop, _, prefix_stop = tile
    prefix_from, prefix_turns, own_from, _ = runs
    in_prefix = turn < prefix_turns
    at = tl.where(in_prefix, prefix_from, own_from - prefix_turns * STREAMED) + turn * STREAMED
    pointers = _tile(keys, at, STREAMED, STRIDE, query.shape[1])
    if MASKED:
        count, columns = tl.where(in_prefix, prefix_stop, stop) - at, tl.arange(0, STREAMED)[None, :]
        key, value = _load(pointers, count, SIZE), _load(pointers + TO_VALUES, count, SIZE)
        # The group's earlier completions lie between the prefix and the segment, and are no part of the sequence.
        ahead = first - at - tl.where(in_prefix, start - prefix_stop, 0) + tl.arange(0, query.shape[0])[:, None]
        visible = columns <= tl.minimum(ahead, count - 1)
        if WINDOW:
            visible = visible & (columns > ahead - WINDOW)
        products = tl.where(visible, tl.dot(query, tl.trans(key)), -float("inf"))
    else:
        key, value = _load(pointers, None, SIZE), _load(pointers + TO_VALUES, None, SIZE)
        products = tl.dot(query, tl.trans(key))
    return key, value, products


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=_TABLES)
def varlen_kernel(
    qkv: tl.tensor,
    out: tl.tensor,
    logsumexp: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    WINDOW: tl.constexpr,
    HELD: tl.constexpr,
    STREAMED: tl.constexpr,
) -> None:
    STRIDE: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    tile, head = _row(tiles, tl.program_id(0) // HEADS), tl.program_id(0) % HEADS
    first, count, bits = tile[0], tile[2] - tile[0], scale * LOG2_E
    query = _load(_tile(qkv + head * SIZE, first, HELD, STRIDE, DIMS), count, SIZE)
    keys = qkv + (HEADS + head // (HEADS // KV_HEADS)) * SIZE

    # Finite, so that a row which a window hides a whole turn from stays at 0.
    peak, total = tl.full((HELD,), -1e30, tl.float32), tl.zeros((HELD,), tl.float32)
    result = tl.zeros((HELD, DIMS), tl.float32)
    for MASKED in tl.static_range(1 if WINDOW else 0, 2):
        runs = _key_runs(tile, HELD, STREAMED, WINDOW, MASKED)
        for turn in range(runs[1] + runs[3]):
            met = _meet_keys(query, keys, tile, runs, turn, STRIDE, KV_HEADS * SIZE, SIZE, STREAMED, WINDOW, MASKED)
            new_peak = tl.maximum(peak, tl.max(met[2], 1) * bits)
            weights, decay = tl.exp2(met[2] * bits - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            result = tl.dot(weights.to(query.dtype), met[1], result * decay[:, None])

    rows = tl.arange(0, HELD)
    total = tl.where(rows < count, total, 1.0)
    _store(_tile(out + head * SIZE, first, HELD, HEADS * SIZE, DIMS), result * (1 / total)[:, None], count, SIZE)
    tl.store(logsumexp + head * tokens + first + rows, peak + tl.log2(total), rows < count)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=_TABLES)
def query_grad_kernel(
    qkv: tl.tensor,
    qkv_grad: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    logsumexp: tl.tensor,
    statistics: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    WINDOW: tl.constexpr,
    HELD: tl.constexpr,
    STREAMED: tl.constexpr,
) -> None:
    """Also leaves `statistics` for the keys' kernel: a query's log-sum-exp, and its result's product with `grad`."""
    STRIDE: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    tile, head = _row(tiles, tl.program_id(0) // HEADS), tl.program_id(0) % HEADS
    first, count, bits, rows = tile[0], tile[2] - tile[0], scale * LOG2_E, tl.arange(0, HELD)
    query = _load(_tile(qkv + head * SIZE, first, HELD, STRIDE, DIMS), count, SIZE)
    keys = qkv + (HEADS + head // (HEADS // KV_HEADS)) * SIZE
    upstream = _load(_tile(grad + head * SIZE, first, HELD, HEADS * SIZE, DIMS), count, SIZE)
    attended = _load(_tile(out + head * SIZE, first, HELD, HEADS * SIZE, DIMS), count, SIZE)
    delta = tl.sum(upstream.to(tl.float32) * attended.to(tl.float32), 1)
    log_total = tl.load(logsumexp + head * tokens + first + rows, rows < count, other=0.0)
    _store(_tile(statistics, head * tokens + first, HELD, 2, 2), tl.join(log_total, delta), count, 2)

    result = tl.zeros((HELD, DIMS), tl.float32)
    for MASKED in tl.static_range(1 if WINDOW else 0, 2):
        runs = _key_runs(tile, HELD, STREAMED, WINDOW, MASKED)
        for turn in range(runs[1] + runs[3]):
            met = _meet_keys(query, keys, tile, runs, turn, STRIDE, KV_HEADS * SIZE, SIZE, STREAMED, WINDOW, MASKED)
            weights = tl.exp2(met[2] * bits - log_total[:, None])
            scores_grad = weights * (tl.dot(upstream, tl.trans(met[1])) - delta[:, None])
            result = tl.dot(scores_grad.to(query.dtype), met[0], result)
    _store(_tile(qkv_grad + head * SIZE, first, HELD, STRIDE, DIMS), result * scale, count, SIZE)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=_TABLES)
def key_grad_kernel(
    qkv: tl.tensor,
    qkv_grad: tl.tensor,
    grad: tl.tensor,
    statistics: tl.tensor,
    pieces: tl.tensor,
    positions: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    WINDOW: tl.constexpr,
    HELD: tl.constexpr,
    STREAMED: tl.constexpr,
) -> None:
    STRIDE: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    GROUP: tl.constexpr = HEADS // KV_HEADS
    first, stop, query_start, query_stop, slot = _row(tiles, tl.program_id(0) // KV_HEADS)
    kv_head, count, bits = tl.program_id(0) % KV_HEADS, stop - first, scale * LOG2_E
    keys = _tile(qkv + (HEADS + kv_head) * SIZE, first, HELD, STRIDE, DIMS)
    key, value = _load(keys, count, SIZE), _load(keys + KV_HEADS * SIZE, count, SIZE)
    rows, columns = tl.arange(0, HELD)[:, None], tl.arange(0, STREAMED)
    if WINDOW:
        reach = tl.load(positions + first) + rows + WINDOW

    turns = tl.cdiv(query_stop - query_start, STREAMED)
    masked_turns = turns if WINDOW else tl.minimum(tl.cdiv(tl.maximum(stop - query_start, 0), STREAMED), turns)
    key_grad, value_grad = tl.zeros((HELD, DIMS), tl.float32), tl.zeros((HELD, DIMS), tl.float32)
    for MASKED in tl.static_range(1 if WINDOW else 0, 2):
        # One loop over both turns and heads, so that its loads stay ahead from one head to the next.
        for step in range(0 if MASKED else masked_turns * GROUP, (masked_turns if MASKED else turns) * GROUP):
            at, head = query_start + step // GROUP * STREAMED, kv_head * GROUP + step % GROUP
            # A query past the stop is all zeros, as is its gradient, so it adds nothing.
            left = query_stop - at
            query = _load(_tile(qkv + head * SIZE, at, STREAMED, STRIDE, DIMS), left, SIZE)
            upstream = _load(_tile(grad + head * SIZE, at, STREAMED, HEADS * SIZE, DIMS), left, SIZE)
            log_total, delta = tl.split(_load(_tile(statistics, head * tokens + at, STREAMED, 2, 2), left, 2))
            exponents = tl.dot(key, tl.trans(query)) * bits - log_total[None, :]
            if MASKED:
                visible = first - at + rows <= columns[None, :]
                if WINDOW:
                    visible = visible & (tl.load(positions + at + columns, columns < left, other=0)[None, :] < reach)
                exponents = tl.where(visible, exponents, -float("inf"))
            weights = tl.exp2(exponents)
            value_grad = tl.dot(weights.to(key.dtype), upstream, value_grad)
            scores_grad = weights * (tl.dot(value, tl.trans(upstream)) - delta[None, :])
            key_grad = tl.dot(scores_grad.to(key.dtype), query, key_grad)

    if slot < 0:
        grads = _tile(qkv_grad + (HEADS + kv_head) * SIZE, first, HELD, STRIDE, DIMS)
        _store(grads, key_grad * scale, count, SIZE)
        _store(grads + KV_HEADS * SIZE, value_grad, count, SIZE)
    else:
        sums = _tile(pieces + kv_head * SIZE, slot * HELD, HELD, 2 * KV_HEADS * SIZE, DIMS)
        _store(sums, key_grad * scale, count, SIZE)
        _store(sums + KV_HEADS * SIZE, value_grad, count, SIZE)


@triton.jit(do_not_specialize_on_alignment=_TABLES)
def add_pieces_kernel(
    pieces: tl.tensor,
    qkv_grad: tl.tensor,
    tiles: tl.tensor,
    QUERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    HELD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one token's gradients of k and v, which are `WIDTH` values after the `QUERIES` of q."""
    first, stop, first_slot, slot_stop, _ = _row(tiles, tl.program_id(0) // HELD)
    row, dims = tl.program_id(0).to(tl.int64) % HELD, tl.arange(0, BLOCK)
    if first + row < stop:
        total = tl.zeros((BLOCK,), tl.float32)
        for slot in range(first_slot, slot_stop):
            total += tl.load(pieces + (slot * HELD + row) * WIDTH + dims, dims < WIDTH, other=0.0)
        tl.store(qkv_grad + (first + row) * (QUERIES + WIDTH) + QUERIES + dims, total, dims < WIDTH)


def attend(qkv: Tensor, segments: Tensor, heads: int, size: int, scale: float, window: int) -> tuple[Tensor, Tensor]:
    tokens, kv_heads, shared = _sizes(qkv, heads, size, scale, window)
    plan = plan_for(segments, kv_heads, size, window, qkv.device)
    out, logsumexp = qkv.new_empty((tokens, heads * size)), qkv.new_empty((heads, tokens), dtype=torch.float32)
    _launch(varlen_kernel, plan.forward, heads, plan.tilings.forward, (qkv, out, logsumexp), shared)
    return out, logsumexp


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
    _, kv_heads, shared = _sizes(qkv, heads, size, scale, window)
    plan = plan_for(segments, kv_heads, size, window, qkv.device)
    qkv_grad, statistics = torch.empty_like(qkv), logsumexp.new_empty((*logsumexp.shape, 2))
    for_queries = qkv, qkv_grad, grad, out, logsumexp, statistics
    _launch(query_grad_kernel, plan.query_grad, heads, plan.tilings.query_grad, for_queries, shared)

    held, width = plan.tilings.key_grad.held, 2 * kv_heads * size
    pieces = logsumexp.new_empty((plan.slots * held, width))
    for_keys = qkv, qkv_grad, grad, statistics, pieces, plan.positions
    _launch(key_grad_kernel, plan.key_grad, kv_heads, plan.tilings.key_grad, for_keys, shared)
    constants = heads * size, width, held, 1 << (width - 1).bit_length()
    launch(add_pieces_kernel, (plan.splits.shape[0] * held,), pieces, qkv_grad, plan.splits, *constants)
    return qkv_grad


def _sizes(qkv: Tensor, heads: int, size: int, scale: float, window: int) -> tuple[int, int, tuple[float, ...]]:
    """The tokens, the KV heads, and what each kernel takes from `tokens` to `WINDOW`."""
    tokens, width = qkv.shape
    kv_heads, dims = (width // size - heads) // 2, max(1 << (size - 1).bit_length(), 16)
    return tokens, kv_heads, (tokens, scale, heads, kv_heads, size, dims, window)


def _launch(
    kernel: object, tiles: Tensor, heads: int, tiling: Tiling, tensors: tuple[Tensor, ...], shared: tuple[float, ...]
) -> None:
    held, streamed, warps, stages = tiling
    grid = (tiles.shape[0] * heads,)
    launch(kernel, grid, *tensors, tiles, *shared, held, streamed, num_warps=warps, num_stages=stages)

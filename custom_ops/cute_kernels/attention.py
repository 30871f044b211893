"""RoPE, the cache write and attention for one new token a row, over a dense or a paged cache.

A block serves one KV head of a bundle of neighbouring rows. Their query heads are the rows of one MMA tile, so each
cached byte is read once, even where the rows share a prompt. Warps take tiles of keys in turn, each with its own fp32
online softmax, and merge through shared memory at the end. When rows are few, several blocks share a head's keys, and
the last to finish merges their results.

Reading K and V bounds the speed. They go from global memory straight into MMA operands, 16 bytes a load: a product
does not mind the order of the dimension it sums over, so each lane keeps whatever adjacent values it loaded.
"""

import itertools
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Float32, Int32, Int64, const_expr, cute, range_constexpr, select_

from ..cute_kernels import ptx, rope  # CuteDSL 4.3 fails on `from . import`.
from ..reference.attention import PAGE_SIZE
from .attention_spec import COUNTERS_PER_LAUNCH, TILE, TILES_BEFORE_SPLIT, Spec, bundle_size, plan
from .compiler import aligned, architecture, launch, multiprocessors
from .softmax import Softmax, Words
from .tiles import Places, tiles_of

# Launches take these in turn, so that two on different streams do not share any.
_COUNTERS = 1 << 18
_first_counters = itertools.cycle(range(0, _COUNTERS, COUNTERS_PER_LAUNCH))

Floats = list[Float32]


class Token(NamedTuple):
    """Each row's new one."""

    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    cos: cute.Tensor
    sin: cute.Tensor
    gains: Any
    eps: Float32


class Block:
    """One block's work. Making it waits for the kernel before."""

    def __init__(self, spec: Spec, token: Token, places: Places, v_cache: cute.Tensor, scale: Float32) -> None:
        self.spec, self.token, self.k_cache, self.v_cache = spec, token, places.cache, v_cache
        thread, self.warps = cute.arch.thread_idx()[0], cute.arch.block_dim()[0] >> 5
        self.bundle, self.kv_head, self.split = cute.arch.block_idx()
        self.warp, self.quad, self.place = cute.arch.make_warp_uniform(thread >> 5), (thread >> 2) & 7, thread & 3
        self.first_number = self.split * self.warps + self.warp

        if spec.dependent_launch:
            ptx.let_next_kernel_start()
        # The engine's blocks have few warps and start early, so they fetch ahead. With more warps that only slows the
        # loads. The kernel before may still be running, so what is read here is no more than a hint.
        if spec.paged:
            hint = tiles_of(spec, places)
            self.prefetch(*hint.locate(hint.look_up(self.first_number)))
        if spec.dependent_launch:
            ptx.await_previous_kernel()
        self.tiles, self.softmax = tiles_of(spec, places), Softmax(spec, scale, token.q.element_type)

    @cute.jit
    def run(self, out: cute.Tensor, partials: cute.Tensor, first_counter: Int32) -> None:
        spec, number = self.spec, self.first_number
        tile = self.tiles.look_up(number)
        queries, *new_token = self.load_token()

        # Short rows leave some of their blocks idle.
        full_blocks = ptx.divide(cutlass.max(self.tiles.count - 1, 0), TILES_BEFORE_SPLIT * self.warps)[0]
        splits = cutlass.min(full_blocks + 1, cute.arch.grid_dim()[2])
        stride = splits * self.warps
        if self.split < splits:
            # The warp that will read a new token writes it, so no other has to wait.
            is_reader = (self.tiles.newest >= 0) & (ptx.divide(self.tiles.end - 1, stride)[1] == number)
            if self.tiles.of_any_row(is_reader):
                at = self.tiles.locate_newest() + self.place * 16
                if is_reader & (self.quad < spec.bundle):
                    self.store_token(at, *new_token)
                cute.arch.sync_warp()

            while number < self.tiles.count:
                number += stride
                (offset, live), attends = self.tiles.locate(tile), tile[3]
                # A tile ahead, so that a tile's loads never wait for the mask or the page table.
                tile = self.tiles.look_up(number)
                live_bits = cute.arch.vote_ballot_sync(live)
                if live_bits != 0:
                    keys, values = self.load_tile(offset, live_bits)
                    if const_expr(spec.paged or spec.is_folded):
                        ptx.issue_loads()
                    # Larger heads keep enough loads under way without it, and then it only takes bandwidth.
                    if const_expr(spec.paged and spec.head_size == 64):
                        self.prefetch(*self.tiles.locate(tile))
                        ptx.issue_loads()
                    seen_bits = live_bits
                    if const_expr(spec.bundle > 1):
                        seen_bits = Int32(select_(attends, live_bits, Int32(0)))
                    self.softmax.attend(queries, keys, values, seen_bits)
            self.finish(out, partials, splits, first_counter)

    def load_token(self) -> tuple[Any, ...]:
        """Of this lane's row: the queries as MMA operands, one for every 16 dimensions; then k, v, cos and sin."""
        spec, token, row = self.spec, self.token, self.tiles.row

        def load(tensor: cute.Tensor, *index: Int32) -> Floats:
            return rope.load_head(tensor, index, self.place, spec.head_size)

        def normed(tensor: cute.Tensor, head: Int32, heads_before: Any) -> Floats:
            x = load(tensor, row, head)
            return x if token.gains is None else rope.normed(x, load(token.gains, heads_before + head), token.eps)

        cos, sin = load(token.cos, row), load(token.sin, row)
        key, value = normed(token.k, self.kv_head, token.q.shape[1]), load(token.v, row, self.kv_head)
        halves = []
        for half in range(spec.queries_per_lane):
            # Spare rows of the tile repeat the last head.
            head = cutlass.min(ptx.divide(self.quad + 8 * half, spec.bundle)[0], spec.group - 1)
            query = normed(token.q, self.kv_head * spec.group + head, 0)
            halves.append(rope.rotate(query, cos, sin, token.q.element_type))
        if spec.is_folded:
            halves = [halves[0][: len(halves[0]) // 2], halves[0][len(halves[0]) // 2 :]]
        upper, lower, *_ = *halves, [Int32(0)] * len(halves[0])
        queries = [[upper[i], lower[i], upper[i + 1], lower[i + 1]] for i in range(0, len(upper), 2)]
        return queries, key, value, cos, sin

    def store_token(self, at: Int64, key: Floats, value: Floats, cos: Floats, sin: Floats) -> None:
        dtype = self.token.k.element_type
        rope.store_head(ptx.address(self.k_cache) + at, rope.rotate(key, cos, sin, dtype))
        rope.store_head(ptx.address(self.v_cache) + at, ptx.pack_all(value, dtype))

    @cute.jit
    def prefetch(self, offset: Int64, live: cutlass.Boolean) -> None:
        if live:
            for line in range_constexpr(self.spec.head_size // 64):
                at = offset + (cute.arch.lane_idx() * (self.spec.head_size * 2) + line * 128)
                ptx.prefetch(ptx.address(self.k_cache) + at)
                ptx.prefetch(ptx.address(self.v_cache) + at)

    def load_tile(self, offset: Int64, live_bits: Int32) -> tuple[Words, Words]:
        """A lane's words of K, for key `quad` of every 8, and of V, for keys `2 * place` and the next of every 8."""
        row_bytes, quad, place = self.spec.head_size * 2, self.quad, self.place
        # A dead slot may hold NaN, which a weight of 0 would not cancel. A live one is read in its place.
        stand_in = ptx.highest_bit(live_bits)

        def load_row(cache: cute.Tensor, key: Int32, column: Int32, step: int) -> list[Int32]:
            key = Int32(select_((live_bits >> key) & 1 != 0, key, stand_in))
            at = ptx.address(cache) + offset + (key * row_bytes + column * 16)
            parts = [ptx.load(at + part, hint=".L1::no_allocate") for part in range(0, row_bytes, step)]
            return [word for part in parts for word in part]

        eights = range(0, TILE, 8)
        keys = [load_row(self.k_cache, eight + quad, place, 64) for eight in eights]
        values = [load_row(self.v_cache, eight + 2 * place + i, quad, 128) for eight in eights for i in (0, 1)]
        return keys, values

    @cute.jit
    def finish(self, out: cute.Tensor, partials: cute.Tensor, splits: Int32, first_counter: Int32) -> None:
        spec, shared = self.spec, Int32(cute.arch.get_dyn_smem(Float32, alignment=16).toint())
        self.softmax.share(shared + self.warp * (spec.queries * spec.record_bytes))
        overflows = cute.arch.vote_ballot_sync(self.tiles.overflows)
        cute.arch.barrier()
        result, row_of = ptx.address(out, Int32(0), self.kv_head * spec.group), self.tiles.members.row
        if splits == 1:
            self.softmax.merge(shared, self.warps, result, row_of, overflows)
        else:
            own = ptx.address(partials, self.bundle, self.kv_head, self.split)
            self.softmax.merge(shared, self.warps, own, None, overflows)
            if self.finishes_last(shared, first_counter + self.bundle * partials.shape[1] + self.kv_head, splits):
                self.softmax.merge(ptx.address(partials, self.bundle, self.kv_head), splits, result, row_of, overflows)

    @cute.jit
    def finishes_last(self, scratch: Int32, counter: Int32, blocks: Int32) -> cutlass.Boolean:
        cute.arch.barrier()
        if cute.arch.thread_idx()[0] == 0:
            ptx.store(scratch, [ptx.count_arrival(_COUNTERS, counter, blocks)])
        cute.arch.barrier()
        return ptx.load(scratch, 1)[0] == blocks - 1


class DecodeAttention:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        cos: cute.Tensor,
        sin: cute.Tensor,
        gains: cute.Tensor | None,
        eps: Float32,
        k_cache: cute.Tensor,
        v_cache: cute.Tensor,
        index: cute.Tensor | None,
        shared_pages: cute.Tensor | None,
        first: cute.Tensor | None,
        slot: cute.Tensor,
        out: cute.Tensor,
        partials: cute.Tensor,
        scale: Float32,
        warps: Int32,
        first_counter: Int32,
        stream: Any,
    ) -> None:
        """`index` is the page table or the mask. `partials` is [bundles, KV heads, splits, records]."""
        token, places = (q, k, v, cos, sin, gains, eps), (k_cache, index, shared_pages, first, slot)
        self.decode_attention(*token, *places, v_cache, out, partials, scale, first_counter).launch(
            grid=partials.shape[:3],
            block=(warps * 32, 1, 1),
            max_number_threads=(self.spec.max_warps * 32, 1, 1),
            min_blocks_per_mp=1,
            smem=warps * (self.spec.queries * self.spec.record_bytes),
            stream=stream,
            use_pdl=self.spec.dependent_launch,
        )

    @cute.kernel
    def decode_attention(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        cos: cute.Tensor,
        sin: cute.Tensor,
        gains: cute.Tensor | None,
        eps: Float32,
        k_cache: cute.Tensor,
        index: cute.Tensor | None,
        shared_pages: cute.Tensor | None,
        first: cute.Tensor | None,
        slot: cute.Tensor,
        v_cache: cute.Tensor,
        out: cute.Tensor,
        partials: cute.Tensor,
        scale: Float32,
        first_counter: Int32,
    ) -> None:
        token, places = Token(q, k, v, cos, sin, gains, eps), Places(k_cache, index, shared_pages, first, slot)
        Block(self.spec, token, places, v_cache, scale).run(out, partials, first_counter)


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    index: torch.Tensor | None,
    first: torch.Tensor | None,
    slot: torch.Tensor,
    scale: float,
    shared_pages: torch.Tensor | None,
    gains: torch.Tensor | None,
    eps: float,
) -> torch.Tensor:
    """Paged if `first` is given, and then `index` is the page table. Every tensor but the caches has all its rows."""
    capacity = k_cache.shape[2] if first is None or index is None else index.shape[1] * PAGE_SIZE
    (rows, heads, size), kv_heads, processors = q.shape, k.shape[1], multiprocessors(q.device)
    group = heads // kv_heads
    bundle = 1 if shared_pages is None else bundle_size(rows, kv_heads, group, size, capacity, processors)
    spec = Spec(size, group, bundle, paged=first is not None, dependent_launch=architecture(q.device) >= 90)
    warps, splits = plan(spec, rows // bundle * kv_heads, capacity, processors)
    out = q.new_empty(q.shape)
    partials = q.new_empty(rows // bundle, kv_heads, splits, spec.queries * spec.record_bytes, dtype=torch.uint8)
    token = *map(aligned, (q, k, v, cos, sin)), None if gains is None else aligned(gains), float(eps)
    tensors = k_cache, v_cache, index, shared_pages, first, slot, out, partials
    launch(DecodeAttention, spec, *token, *tensors, float(scale), warps, next(_first_counters))
    return out

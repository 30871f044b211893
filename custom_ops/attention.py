"""Decode attention: RoPE on q and k, the cache write and attention, in one launch."""

import torch
from torch import Tensor

from . import backends
from .arguments import check, is_aligned
from .cute_kernels.attention_spec import most_queries
from .reference import attention as reference
from .reference.attention import PAGE_SIZE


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
    slot: one int64. Past the cache it writes nothing: the CPU raises, and a GPU's kernels give NaN.
    mask: bool [rows or 1, length], true where a slot is attended to. A row with no such slot gives 0.
    """
    rows, length = q.shape[0], k_cache.shape[2]
    check_heads(q, k, v, cos, sin, k_cache, v_cache, (rows, length), scale)
    check("slot", slot.view(-1), torch.int64, (1,))
    if mask is not None:
        check("mask", mask, torch.bool, (rows, length), (1, length))
    index = None if mask is None else mask.view(torch.uint8).expand(rows, length)
    out = _launch(q, k, v, cos, sin, k_cache, v_cache, index, None, slot.view(1).expand(rows), scale)
    return reference.decode_attention(q, k, v, cos, sin, k_cache, v_cache, slot, mask, scale) if out is None else out


@torch.library.custom_op("drgrpo::paged_attention", mutates_args=("k_pages", "v_pages"))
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
    """`decode_attention` for rows of different lengths, which may share pages that none of them writes.

    k_pages, v_pages: [pages, kv_heads, PAGE_SIZE, size].
    page_table: int64 [rows, width]. A row's slot s is in page `page_table[row, s // PAGE_SIZE]`, which must exist.
    first, slot: int64 [rows]. A row writes at `slot` and attends from `first` to it. At -1 it idles and gives 0.
    shared_pages: int64 [rows]: how many leading pages a row has in common with the row before, or fewer. Neighbours
        then read those once between them.
    gains: [heads + kv_heads, size], for an RMSNorm with `eps` on each head of `q` and then of `k`, before RoPE.
    """
    rows = q.shape[0]
    check_heads(q, k, v, cos, sin, k_pages, v_pages, (k_pages.shape[0], PAGE_SIZE), scale, gains)
    check("page_table", page_table, torch.int64, (rows, page_table.shape[-1]))
    check("first", first, torch.int64, (rows,))
    check("slot", slot, torch.int64, (rows,))
    if shared_pages is not None:
        check("shared_pages", shared_pages, torch.int64, (rows,))
    arguments = q, k, v, cos, sin, k_pages, v_pages, page_table, first, slot, scale, shared_pages, gains, eps
    out = _launch(*arguments)
    return reference.paged_attention(*arguments) if out is None else out


def _like_q(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape)


decode_attention.register_fake(_like_q)
paged_attention.register_fake(_like_q)


def attention_backend(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, k_cache: Tensor, v_cache: Tensor
) -> backends.Backend:
    size, group = q.shape[2], q.shape[1] // k.shape[1]
    dtypes = {x.dtype for x in (q, k, v, k_cache, v_cache)}
    if dtypes not in ({torch.bfloat16}, {torch.float16}) or torch.float64 in (cos.dtype, sin.dtype):
        refusal = f"all bfloat16 or all float16, not {' with '.join(sorted(map(str, dtypes)))}"
    elif size not in (64, 128, 256):
        refusal = f"head sizes 64, 128 and 256, not {size}"
    elif group > most_queries(size):
        refusal = f"up to {most_queries(size)} query heads of {size} for each KV head, not {group}"
    elif not all(is_aligned(x) and x.stride() == (*k_cache.stride()[:2], size, 1) for x in (k_cache, v_cache)):
        refusal = "caches whose slots are contiguous"
    else:
        refusal = None
    return backends.cute_or_next(q.device, refusal and f"the CuteDSL attention kernel takes {refusal}")


def _launch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    index: Tensor | None,
    first: Tensor | None,
    slot: Tensor,
    scale: float,
    shared_pages: Tensor | None = None,
    gains: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor | None:
    """None if no kernel takes the call. With `first` it is paged, and `index` is the page table, not the mask."""
    backend = attention_backend(q, k, v, cos, sin, k_cache, v_cache)
    cos, sin = (x.expand(q.shape[0], -1) for x in (cos, sin))
    arguments = v, cos, sin, k_cache, v_cache, index, first, slot, scale
    if backend == "cute":
        from .cute_kernels import attention as cute

        try:
            return cute.attention(q, k, *arguments, shared_pages, gains, eps)
        except backends.BuildError as error:
            backend = backends.after_cute(q.device, str(error))
    if backend == "triton":
        from .triton_kernels import attention as triton
        from .triton_kernels.layers import rms_norm

        if gains is not None:
            q, k = rms_norm(torch.cat((q, k), 1), gains, eps).split(q.shape[1], 1)
        return triton.attention(q, k, *arguments)
    return None


def check_heads(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    extent: tuple[int, int],
    scale: float,
    gains: Tensor | None = None,
) -> None:
    """The kernels trust these shapes, so a wrong one would be a write out of bounds."""
    (rows, heads, size), kv_heads = q.shape, k.shape[1]
    if heads % kv_heads or size % 2 or scale <= 0:
        raise ValueError(
            "attention needs a whole number of query heads for each KV head, an even head size and a positive scale,"
            f" not {heads} for {kv_heads}, {size} and {scale}"
        )
    for name, x in (("k", k), ("v", v)):
        check(name, x, None, (rows, kv_heads, size))
    for name, x in (("cos", cos), ("sin", sin)):
        check(name, x, None, (rows, size), (1, size))
    for name, x in (("the key cache", k_cache), ("the value cache", v_cache)):
        check(name, x, None, (extent[0], kv_heads, extent[1], size))
    if gains is not None:
        check("gains", gains, q.dtype, (heads + kv_heads, size))

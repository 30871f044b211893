"""Attention for many new tokens a row, on the engine's pages. For inference only."""

import torch
from torch import Tensor

from . import backends
from .arguments import check, check_contiguous
from .attention import check_heads
from .reference.attention import PAGE_SIZE


@torch.library.custom_op("drgrpo::prefill_attention", mutates_args=("k_pages", "v_pages"))
def prefill_attention(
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
    """As `paged_attention`, where `q` to `sin` have a line for each token, and the rows' tokens are packed.

    starts, lengths: int64 [rows]: where a row's tokens are. Those of no row give 0.
    slot: int64 [rows]: where its first token goes. A row may read what another writes in this call.
    window: how many slots a token attends to at most, its own included.
    """
    rows = len(page_table)
    check_heads(q, k, v, cos, sin, k_pages, v_pages, (len(k_pages), PAGE_SIZE), scale, gains)
    check_contiguous(k_pages=k_pages, v_pages=v_pages)
    check("page_table", page_table, torch.int64, (rows, page_table.shape[-1]))
    for name, x in (("first", first), ("slot", slot), ("starts", starts), ("lengths", lengths)):
        check(name, x, torch.int64, (rows,))
    if window < 1:
        raise ValueError(f"a window must hold at least one slot, not {window}")
    cos, sin = (x.expand(len(q), -1) for x in (cos, sin))
    places = page_table, first, slot, starts, lengths
    kernels = backends.triton_or_reference("prefill", q.device)
    return kernels.attention(q, k, v, cos, sin, k_pages, v_pages, *places, scale, window, gains, eps)


@prefill_attention.register_fake
def _(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape)

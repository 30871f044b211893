"""Inputs for the ops, and the rule that their results are held to."""

from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from custom_ops import PAGE_SIZE
from custom_ops.tiling import Tiling, _spec

ON_GPU = torch.cuda.is_available()
# Where Triton's kernels run: on a GPU, or else in its interpreter, which has no bfloat16.
KERNEL_DEVICE = "cuda" if ON_GPU else "cpu"
BFLOAT16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)


def assert_within_twice(result, plain, exact):
    """`result` is at most twice as far from `exact` as `plain`, which is PyTorch's in the same precision."""
    error, allowed = ((x.double() - exact.double()).norm() for x in (result, plain))
    # In fp32 both errors are a few roundings, and PyTorch's may be none.
    assert error <= 2 * allowed + 2e-6 * exact.double().norm()


def widened(arguments, dtype=torch.float64):
    """A copy, with its floats in `dtype`, or as they are if that is None."""
    copies = [x.clone() if isinstance(x, Tensor) else x for x in arguments]
    return type(arguments)(
        *(x.to(dtype or x.dtype) if isinstance(x, Tensor) and x.is_floating_point() else x for x in copies)
    )


class Dense(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    cos: Tensor
    sin: Tensor
    k_cache: Tensor
    v_cache: Tensor
    slot: Tensor
    mask: Tensor | None
    scale: float


class Paged(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    cos: Tensor
    sin: Tensor
    k_cache: Tensor
    v_cache: Tensor
    page_table: Tensor
    first: Tensor
    slot: Tensor
    scale: float
    shared_pages: Tensor | None = None
    gains: Tensor | None = None
    eps: float = 0.0


class Prefill(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    cos: Tensor
    sin: Tensor
    k_cache: Tensor
    v_cache: Tensor
    page_table: Tensor
    first: Tensor
    slot: Tensor
    starts: Tensor
    lengths: Tensor
    scale: float
    window: int
    gains: Tensor | None
    eps: float


def _new_token(rows, group, size, dtype, device):
    """Two KV heads. q, k and v are views of one product, as they are in a model."""
    q, k, v = torch.randn(rows, 2 * group + 4, size, device=device).to(dtype).split((2 * group, 2, 2), dim=1)
    # Two unrelated halves and a length other than 1: no RoPE scaling is more general.
    angles = 6.3 * torch.rand(rows, size, device=device)
    return q, k, v, (1.1 * angles.cos()).to(dtype), (1.1 * angles.sin()).to(dtype)


def dense_case(rows=3, group=7, size=64, length=80, slot=70, dtype=torch.float32, device="cpu", masked=True):
    """Left padding and holes. Every slot that is not attended to holds NaN."""
    torch.manual_seed(0)
    index = torch.arange(length, device=device)
    mask = (index >= torch.randint(slot + 1, (rows, 1), device=device)) & (
        torch.rand(rows, length, device=device) > 0.2
    )
    mask[:, slot] = True
    dead = (index >= slot) | (~mask & masked)
    caches = [torch.randn(rows, 2, length, size, device=device).to(dtype) for _ in range(2)]
    caches = [cache.masked_fill(dead[:, None, :, None], torch.nan) for cache in caches]
    token = _new_token(rows, group, size, dtype, device)
    return Dense(*token, *caches, torch.tensor(slot, device=device), mask if masked else None, size**-0.5)


def paged_case(rows=4, group=7, size=64, width=4, dtype=torch.float32, device="cpu"):
    """All rows share their first page, the other pages are shuffled, and the last row is idle."""
    torch.manual_seed(0)
    table = 1 + torch.randperm(rows * width, device=device).view(rows, width)
    table[:, 0] = 0
    first = torch.randint(PAGE_SIZE, (rows,), device=device)
    slot = torch.randint(PAGE_SIZE, width * PAGE_SIZE, (rows,), device=device)
    slot[0], slot[1], slot[-1] = PAGE_SIZE, width * PAGE_SIZE - 1, -1
    first[1] = slot[1] - 36  # A sliding window.
    dead = torch.zeros(rows * width + 1, PAGE_SIZE, dtype=torch.bool, device=device)
    dead[table[:, 1:]] = (torch.arange(width * PAGE_SIZE, device=device) >= slot[:, None]).view(rows, width, -1)[:, 1:]
    caches = [torch.randn(len(dead), 2, PAGE_SIZE, size, device=device).to(dtype) for _ in range(2)]
    caches = [cache.masked_fill(dead[:, None, :, None], torch.nan) for cache in caches]
    return Paged(*_new_token(rows, group, size, dtype, device), *caches, table, first, slot, size**-0.5)


def grouped_case(rows=16, group=2, size=128, width=6, dtype=torch.float32, device="cpu"):
    """Runs of rows of any length, each with a prompt of its own, and with norms of q and k.

    Some rows are idle, some have a window, some share more of the prompt than others, and some understate it.
    """
    torch.manual_seed(0)
    run = (torch.rand(rows) < 0.2).cumsum(0)
    prompt_pages, first = torch.randint(width, (rows + 1,))[run], torch.randint(PAGE_SIZE, (rows + 1,))[run]
    prompt_pages = (prompt_pages - (torch.rand(rows) < 0.1).long()).clamp(min=0)
    pages = torch.randperm((2 * rows + 1) * width).view(-1, width)
    table = pages[rows + run].where(torch.arange(width) < prompt_pages[:, None], pages[:rows])
    slot = (PAGE_SIZE * (prompt_pages + torch.rand(rows) * (width - prompt_pages))).long().maximum(first)
    first = first.where(torch.rand(rows) > 0.1, (slot - 70).maximum(first))
    slot[torch.rand(rows) < 0.1] = -1
    shared = (table != table.roll(1, 0)).long().argmax(1) // (1 + (torch.rand(rows) < 0.1))

    slots = torch.arange(width * PAGE_SIZE).expand(rows, -1)
    is_read = (slots >= first[:, None]) & (slots < slot[:, None])
    dead = torch.ones(pages.numel(), PAGE_SIZE, dtype=torch.bool)
    dead[table.repeat_interleave(PAGE_SIZE, 1)[is_read], slots[is_read] % PAGE_SIZE] = False
    caches = [torch.randn(len(dead), 2, PAGE_SIZE, size, device=device).to(dtype) for _ in range(2)]
    caches = [cache.masked_fill(dead.to(device)[:, None, :, None], torch.nan) for cache in caches]
    table, first, slot, shared = (x.to(device) for x in (table, first, slot, shared))
    gains = (1 + torch.randn(2 * group + 2, size, device=device) / 4).to(dtype)
    token = _new_token(rows, group, size, dtype, device)
    return Paged(*token, *caches, table, first, slot, size**-0.5, shared, gains, 0.1)


def prefill_case(group=2, size=64, window=1000, normed=True, dtype=torch.float32, device="cpu"):
    """A prompt, an idle row, a row that extends that prompt, and one token on a long past. Some tokens are no row's."""
    torch.manual_seed(0)
    table = torch.randperm(20, device=device).view(4, 5)
    table[2, :3] = table[0, :3]
    places = [[29, 0, 29, 3], [29, 0, 96, 159], [0, 0, 70, 105], [67, 0, 35, 1]]
    caches = [torch.full((20, 2, PAGE_SIZE, size), torch.nan, dtype=dtype, device=device) for _ in range(2)]
    past = torch.arange(max(3, 160 - window), 159, device=device)
    for cache in caches:
        cache[table[3, past // PAGE_SIZE], :, past % PAGE_SIZE] = torch.randn(len(past), 2, size).to(cache)
    gains = (1 + torch.randn(2 * group + 2, size, device=device) / 4).to(dtype) if normed else None
    token = _new_token(108, group, size, dtype, device)
    return Prefill(*token, *caches, table, *torch.tensor(places, device=device), size**-0.5, window, gains, 0.1)


def tiled_as(tile):
    """In the place of a product's own choice, with a ring so short that it wraps."""
    return lambda kind, *_: Tiling(_spec(kind, *tile), stages=2)


def sampling_case(logits, temperature=1.0, top_p=1.0, top_k=0, min_p=0.0, penalty=1.0, min_position=0):
    """Every third token has been seen, and every fifth is a stop token."""
    rows, ids = (torch.arange(size, device=logits.device) for size in logits.shape)
    settings = torch.tensor([temperature, top_p, top_k, min_p, penalty], dtype=torch.float32, device=logits.device)
    seen = (ids % 3 == 0).repeat(len(rows), 1)
    return logits, settings, rows * 7919 - 5, rows % 11, seen, ids % 5 == 0, torch.full_like(rows, min_position)


def advance_case(device="cpu"):
    """Rows that go on, reach their last slot, draw a stop token, and idle."""

    def tensor(*values):
        return torch.tensor(values, device=device)

    drawn = tensor(5, 6, 2, 7), tensor(-0.5, -1.5, -2.5, -3.5), torch.arange(10, device=device) == 2
    state = tensor(40, 33, 40, 40), tensor(1, 1, 1, 1), tensor(32, 33, 34, -1), tensor(0, 1, 2, 1)
    results = torch.zeros(4, 3, dtype=torch.long, device=device), torch.zeros(4, 3, device=device)
    return *drawn, *state, *results, torch.zeros(4, 10, dtype=torch.bool, device=device)

"""Adds a gradient to its float32 sum. Across dtypes, PyTorch's own addition reaches half the memory rate."""

import torch
from torch import Tensor

from . import backends
from .arguments import check, check_contiguous


@torch.library.custom_op("drgrpo::accumulate", mutates_args=("total",))
def accumulate(total: Tensor, addend: Tensor) -> None:
    """`total += addend`, for a contiguous float32 `total` and an `addend` of its shape in any precision."""
    check("total", total, torch.float32, addend.shape)
    check_contiguous(total=total)
    backends.triton_or_reference("accumulate", total.device).accumulate(total, addend)


@accumulate.register_fake
def _(total: Tensor, addend: Tensor) -> None:
    return None

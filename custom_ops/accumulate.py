"""Adds a gradient to its float32 sum."""

import torch
from torch import Tensor

from . import backends
from .arguments import check, check_contiguous


@torch.library.custom_op("drgrpo::accumulate", mutates_args=("total",))
def accumulate(total: Tensor, addend: Tensor) -> None:
    """`total += addend`, for a contiguous float32 `total` and an `addend` of its shape in any precision.

    Across dtypes, PyTorch's own addition reaches half the memory rate.
    """
    check("total", total, torch.float32, addend.shape)
    check_contiguous(total=total)
    backends.triton_or_reference("accumulate", total.device).accumulate(total, addend)


@accumulate.register_fake
def _(total: Tensor, addend: Tensor) -> None:
    return None


def add_product(total: Tensor, left: Tensor, right: Tensor, alpha: float = 1, beta: float = 1) -> None:
    """`total = beta * total + alpha * left @ right`. The product is never rounded to its factors' precision."""
    if total.is_cuda and total.dtype != left.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, alpha=alpha, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta, alpha=alpha)

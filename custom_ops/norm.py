"""RMSNorm where no product takes it in: before 4-bit weights, after a block, and before the head. For inference."""

import torch
from torch import Tensor

from . import backends
from .arguments import check, check_contiguous


@torch.library.custom_op("drgrpo::rms_norm", mutates_args=())
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm over the last dimension. x: [rows, size] or [rows, heads, size]; weight: the shape of one row."""
    check("weight", weight, None, x.shape[1:])
    return backends.triton_or_reference("layers", x.device).rms_norm(x, weight, eps)


@rms_norm.register_fake
def _(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("drgrpo::add_rms_norm", mutates_args=("residual",))
def add_rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor) -> None:
    """Add the RMSNorm of `x` to a contiguous `residual`, in place."""
    check("weight", weight, None, x.shape[1:])
    check("residual", residual, x.dtype, x.shape)
    check_contiguous(residual=residual)
    backends.triton_or_reference("layers", x.device).add_rms_norm(x, weight, eps, residual)


@add_rms_norm.register_fake
def _(x: Tensor, weight: Tensor, eps: float, residual: Tensor) -> None:
    return None

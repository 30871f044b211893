"""RMSNorm where no product takes it in: on each head of q and k, and before the head. For inference only."""

import torch
from torch import Tensor

from . import backends
from .arguments import check


@torch.library.custom_op("drgrpo::rms_norm", mutates_args=())
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm over the last dimension. x: [rows, size] or [rows, heads, size]; weight: the shape of one row."""
    check("weight", weight, None, x.shape[1:])
    return backends.triton_or_reference("layers", x.device).rms_norm(x, weight, eps)


@rms_norm.register_fake
def _(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x.new_empty(x.shape)

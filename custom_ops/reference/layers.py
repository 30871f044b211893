"""What stands between a layer's matrix products, computed in fp32 and rounded once."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (F.rms_norm(_widened(x), x.shape[-1:], eps=eps) * weight).to(x.dtype).contiguous()


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(residual.add_(x), weight, eps)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = _widened(gate_up).chunk(2, dim=-1)
    return (F.silu(gate) * up).to(gate_up.dtype).contiguous()

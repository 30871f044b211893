"""What stands between a layer's matrix products, computed in fp32 and rounded once."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    normed = F.rms_norm(_widened(x), x.shape[-1:], eps=eps)
    return (normed if weight is None else normed * weight).to(x.dtype).contiguous()


def add_rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor) -> None:
    residual += rms_norm(_widened(x), weight, eps)


def swiglu(gate_up: Tensor, gelu: bool = False) -> Tensor:
    gate, up = _widened(gate_up).chunk(2, dim=-1)
    return ((F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)) * up).to(gate_up.dtype).contiguous()

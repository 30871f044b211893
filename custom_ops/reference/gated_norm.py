"""The gated RMSNorm after the delta rule and its gradients, computed in fp32 and rounded once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .layers import rms_norm
from .recurrent import silu_slope, widened


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (rms_norm(widened(x), weight, eps) * F.silu(widened(gate))).to(x.dtype).contiguous()


def gated_norm_backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, (grad, x, gate) = x.dtype, map(widened, (grad, x, gate))
    scale = torch.rsqrt(x.square().mean(2, keepdim=True) + eps)
    normed, ungated_grad = x * scale, grad * F.silu(gate)
    normed_grad = ungated_grad * weight
    x_grad = scale * (normed_grad - normed * (normed_grad * normed).mean(2, keepdim=True))
    gate_grad = grad * normed * weight * silu_slope(gate)
    return x_grad.to(dtype).contiguous(), gate_grad.to(dtype).contiguous(), (ungated_grad * normed).sum((0, 1))

"""A short convolution over packed tokens and its gradients, computed in fp32 and rounded once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .recurrent import silu_slope, widened


def _windows_and_total(
    x: Tensor, weight: Tensor, bias: Tensor | None, sources: Tensor, gated: bool
) -> tuple[Tensor, Tensor]:
    if gated:
        b, _, u = x.chunk(3, dim=1)
        x = b * u
    # -1 reads the row of zeros at the end.
    windows = F.pad(widened(x), (0, 0, 0, 1))[sources]
    return windows, (windows * weight.T).sum(1) + (0 if bias is None else bias)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, sources: Tensor, gated: bool) -> Tensor:
    _, total = _windows_and_total(x, weight, bias, sources, gated)
    return (total * x.chunk(3, dim=1)[1][sources[:, -1]] if gated else F.silu(total)).to(x.dtype).contiguous()


def convolve_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sources: Tensor,
    readers: Tensor,
    starts: Tensor,
    gated: bool,
) -> tuple[Tensor, Tensor]:
    (windows, total), own = _windows_and_total(x, weight, bias, sources, gated), sources[:, -1]
    total_grad = widened(grad) * (x.chunk(3, dim=1)[1][own] if gated else silu_slope(total))
    sums = torch.cat(((total_grad[:, None] * windows).sum(0), total_grad.sum(0, keepdim=True))).T.contiguous()
    x_grad = total.new_zeros(len(x) + 1, len(weight))
    x_grad = x_grad.index_add_(0, sources.flatten() % len(x_grad), (total_grad[:, None] * weight.T).flatten(0, 1))[:-1]
    if gated:
        b, _, u = x.chunk(3, dim=1)
        x_grad = torch.cat((x_grad * u, (grad * total)[own.argsort()], x_grad * b), dim=1)
    return x_grad.to(x.dtype, copy=True), sums

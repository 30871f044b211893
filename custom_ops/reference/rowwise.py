"""The row-wise steps of a layer in training, computed in float32 and rounded once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .layers import _widened


def offset_rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return _normed(_widened(x), weight, eps, offset).to(x.dtype)


def offset_rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, residual_grad: Tensor | None, eps: float, offset: float
) -> tuple[Tensor, Tensor, Tensor]:
    x_grad, normed, weight_grad = _through_norm(_widened(grad), _widened(x), weight, eps, offset)
    if residual_grad is not None:
        x_grad += residual_grad
    return x_grad.to(x.dtype), normed.to(x.dtype), weight_grad


def norm_rope(
    qkv: Tensor, rope: list[Tensor], weights: list[Tensor], heads: int, size: int, eps: float, offset: float
) -> Tensor:
    result = _widened(qkv).clone()
    for index, part in enumerate(_queries_and_keys(result, heads, size)):
        if weights:
            part.copy_(_normed(part, weights[index], eps, offset))
        if rope:
            _rotate(part, rope, direction=1)
    return result.to(qkv.dtype)


def norm_rope_backward(
    grad: Tensor,
    qkv: Tensor,
    rope: list[Tensor],
    weights: list[Tensor],
    heads: int,
    size: int,
    eps: float,
    offset: float,
) -> list[Tensor]:
    result, weight_grads = _widened(grad), []
    for index, part in enumerate(_queries_and_keys(result, heads, size)):
        if rope:
            _rotate(part, rope, direction=-1)
        if weights:
            x = _widened(_queries_and_keys(qkv, heads, size)[index])
            x_grad, _, weight_grad = _through_norm(part, x, weights[index], eps, offset)
            part.copy_(x_grad)
            weight_grads.append(weight_grad)
    grad.copy_(result)
    return weight_grads


def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return _activated(_widened(gate), activation).mul_(up).to(gate.dtype)


def gated_activation_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> None:
    wide_gate, wide_grad = _widened(gate), _widened(grad)
    activated, activated_grad = _activated(wide_gate, activation), wide_grad * up
    if activation == "silu":
        gate.copy_(torch.ops.aten.silu_backward(activated_grad, wide_gate))
    else:
        gate.copy_(torch.ops.aten.gelu_backward(activated_grad, wide_gate, approximate="tanh"))
    result = activated * up
    torch.mul(wide_grad, activated, out=up)
    grad.copy_(result)


def _activated(gate: Tensor, activation: str) -> Tensor:
    return F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()


def _normed(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return (x * _inverse_rms(x, eps)).mul_(_widened(weight) + offset)


def _through_norm(grad: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of `x`, the norm's result, and the weight's gradient as one row."""
    inverse_rms, gains = _inverse_rms(x, eps), _widened(weight) + offset
    unit, unit_grad = x * inverse_rms, grad * gains
    weight_grad = (grad * unit).flatten(0, -2).sum(0, keepdim=True)
    along_unit = (unit_grad * unit).mean(-1, keepdim=True)
    return unit_grad.addcmul_(unit, along_unit, value=-1).mul_(inverse_rms), unit.mul_(gains), weight_grad


def _queries_and_keys(qkv: Tensor, heads: int, size: int) -> tuple[Tensor, Tensor]:
    by_head = qkv.unflatten(1, (-1, size))
    return by_head[:, :heads], by_head[:, heads : (by_head.shape[1] + heads) // 2]


def _rotate(x: Tensor, rope: list[Tensor], direction: int) -> None:
    half = rope[0].shape[1] // 2
    cos, sin = (table[:, None, :half] for table in rope)
    first, second = x[..., :half], x[..., half : 2 * half]
    new_first = (first * cos).addcmul_(second, sin, value=-direction)
    second.mul_(cos).addcmul_(first, sin, value=direction)
    first.copy_(new_first)

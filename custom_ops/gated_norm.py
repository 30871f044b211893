"""The gated RMSNorm after the delta rule, for decoding and for training."""

from typing import Any

import torch
from torch import Tensor

from . import backends
from .arguments import check


@torch.library.custom_op("drgrpo::gated_norm", mutates_args=())
def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The RMSNorm of each head of `x` [tokens, heads, size], times silu(gate). `weight` [size] serves all heads."""
    _check(x, gate, weight)
    return backends.triton_or_reference("gated_norm", x.device).gated_norm(x, gate, weight, eps)


@torch.library.custom_op("drgrpo::gated_norm_backward", mutates_args=())
def gated_norm_backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x` and `gate`, and in float32 that of `weight`."""
    _check(x, gate, weight)
    check("grad", grad, x.dtype, x.shape)
    return backends.triton_or_reference("gated_norm", x.device).gated_norm_backward(grad, x, gate, weight, eps)


@gated_norm.register_fake
def _(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@gated_norm_backward.register_fake
def _(grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    wide = torch.promote_types(x.dtype, torch.float32)
    return x.new_empty(x.shape), x.new_empty(x.shape), x.new_empty(weight.shape, dtype=wide)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.eps = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *gated_norm_backward(grad, *ctx.saved_tensors, ctx.eps), None


gated_norm.register_autograd(_backward, setup_context=_remember)


def _check(x: Tensor, gate: Tensor, weight: Tensor) -> None:
    check("gate", gate, x.dtype, x.shape)
    check("weight", weight, None, x.shape[2:])

"""What stands between a layer's matrix products: RMSNorm, with the residual sum, and SwiGLU. For inference only."""

from types import ModuleType

import torch
from torch import Tensor

from . import backends
from .arguments import check, check_contiguous


def _implementation(x: Tensor) -> ModuleType:
    return backends.triton_or_reference("layers", x.device)


@torch.library.custom_op("drgrpo::rms_norm", mutates_args=())
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm over the last dimension. x: [rows, size] or [rows, heads, size]; weight: the shape of one row."""
    check("weight", weight, None, x.shape[1:])
    return _implementation(x).rms_norm(x, weight, eps)


@torch.library.custom_op("drgrpo::add_rms_norm", mutates_args=("residual",))
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Add `x` [rows, size] to a contiguous `residual` in place, and return the RMSNorm of the sum."""
    check("residual", residual, x.dtype, x.shape)
    check("weight", weight, None, x.shape[1:])
    check_contiguous(residual=residual)
    return _implementation(x).add_rms_norm(x, residual, weight, eps)


@torch.library.custom_op("drgrpo::swiglu", mutates_args=())
def swiglu(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, from the two side by side in [rows, 2 x size]."""
    check("gate_up", gate_up, None, (gate_up.shape[0], gate_up.shape[-1] // 2 * 2))
    return _implementation(gate_up).swiglu(gate_up)


def _like_x(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


rms_norm.register_fake(_like_x)
add_rms_norm.register_fake(_like_x)


@swiglu.register_fake
def _(gate_up: Tensor) -> Tensor:
    return gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)

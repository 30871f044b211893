"""What stands between a layer's products in training, forward and backward.

A weight's gradient is returned as rows of float32 partial sums, whose number is the back end's choice. The update's
own layers call the back end directly: on a slow host, an op's dispatch and checks take longer than its kernel.
"""

import torch
from torch import Tensor

from . import backends
from .arguments import check, check_contiguous


@torch.library.custom_op("drgrpo::offset_rms_norm", mutates_args=())
def offset_rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """RMSNorm of x [tokens, size], with the gains `offset + weight`."""
    _check_norm(x, weight)
    return backends.triton_or_reference("rowwise", x.device).offset_rms_norm(x, weight, eps, offset)


@torch.library.custom_op("drgrpo::offset_rms_norm_backward", mutates_args=())
def offset_rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, residual_grad: Tensor | None, eps: float, offset: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of `x` plus `residual_grad`, the norm's result again, and the weight's gradient."""
    _check_norm(x, weight)
    _check_like(x, grad=grad, residual_grad=x if residual_grad is None else residual_grad)
    kernels = backends.triton_or_reference("rowwise", x.device)
    return kernels.offset_rms_norm_backward(grad, x, weight, residual_grad, eps, offset)


@torch.library.custom_op("drgrpo::norm_rope", mutates_args=())
def norm_rope(
    qkv: Tensor, rope: list[Tensor], weights: list[Tensor], heads: int, size: int, eps: float, offset: float
) -> Tensor:
    """Each head of q and k through its RMSNorm and then RoPE, and v as it is.

    qkv: [tokens, (heads + 2 * KV heads) * size].
    rope: transformers' cosines and sines, each [tokens, turning], for a head's first `turning` dimensions; or empty.
    weights: of q's norm and of k's, each [size]; or empty.
    """
    _check_heads(qkv, rope, weights, heads, size)
    return backends.triton_or_reference("rowwise", qkv.device).norm_rope(qkv, rope, weights, heads, size, eps, offset)


@torch.library.custom_op("drgrpo::norm_rope_backward", mutates_args=("grad",))
def norm_rope_backward(
    grad: Tensor,
    qkv: Tensor,
    rope: list[Tensor],
    weights: list[Tensor],
    heads: int,
    size: int,
    eps: float,
    offset: float,
) -> tuple[Tensor, Tensor]:
    """Turns `grad` into the gradient of `qkv`, which only the norms read. Returns those of `weights`, or no rows."""
    _check_heads(qkv, rope, weights, heads, size)
    _check_like(qkv, grad=grad)
    kernels = backends.triton_or_reference("rowwise", qkv.device)
    partial_sums = kernels.norm_rope_backward(grad, qkv, rope, weights, heads, size, eps, offset)
    q_rows, k_rows = partial_sums or [qkv.new_empty((0, size), dtype=torch.float32)] * 2
    # An op's results may not share memory.
    return q_rows.clone(), k_rows.clone()


@torch.library.custom_op("drgrpo::gated_activation", mutates_args=())
def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up`, for "silu" or "gelu_tanh". Both are [tokens, size], and may be halves of one tensor."""
    _check_gate(gate, up, activation)
    return backends.triton_or_reference("rowwise", gate.device).gated_activation(gate, up, activation)


@torch.library.custom_op("drgrpo::gated_activation_backward", mutates_args=("grad", "gate", "up"))
def gated_activation_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> None:
    """Overwrites `gate` and `up` with their gradients, and `grad` with the forward result."""
    _check_gate(gate, up, activation)
    _check_like(gate, grad=grad)
    backends.triton_or_reference("rowwise", gate.device).gated_activation_backward(grad, gate, up, activation)


@offset_rms_norm.register_fake
@norm_rope.register_fake
@gated_activation.register_fake
def _like_first(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@offset_rms_norm_backward.register_fake
def _(grad: Tensor, x: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x), _fake_partial_sums(x, x.shape[1])


@norm_rope_backward.register_fake
def _(
    grad: Tensor, qkv: Tensor, rope: list[Tensor], weights: list[Tensor], heads: int, size: int, *_: object
) -> tuple[Tensor, Tensor]:
    return _fake_partial_sums(qkv, size), _fake_partial_sums(qkv, size)


@gated_activation_backward.register_fake
def _(*_: object) -> None:
    return None


def _fake_partial_sums(like: Tensor, size: int) -> Tensor:
    return like.new_empty((torch.library.get_ctx().new_dynamic_size(), size), dtype=torch.float32)


def _check_like(model: Tensor, **tensors: Tensor) -> None:
    for name, x in tensors.items():
        check(name, x, model.dtype, model.shape)
    check_contiguous(**tensors)


def _check_norm(x: Tensor, weight: Tensor) -> None:
    check("weight", weight, None, x.shape[-1:])
    check("x", x, None, (len(x), len(weight)))
    check_contiguous(x=x, weight=weight)


def _check_heads(qkv: Tensor, rope: list[Tensor], weights: list[Tensor], heads: int, size: int) -> None:
    if qkv.ndim != 2 or size % 2 or qkv.shape[1] <= heads * size or (qkv.shape[1] - heads * size) % (2 * size):
        raise ValueError(f"qkv must be [tokens, ({heads} + 2 * KV heads) * {size}], not {list(qkv.shape)}")
    if len(rope) not in (0, 2) or len(weights) not in (0, 2):
        raise ValueError("rope and weights must each hold two tensors or none")
    check_contiguous(qkv=qkv)
    for table in rope:
        check("rope", table, None, (len(qkv), min(rope[0].shape[-1], size) // 2 * 2))
        check_contiguous(rope=table)
    for weight in weights:
        check("weights", weight, weights[0].dtype, (size,))
        check_contiguous(weights=weight)


def _check_gate(gate: Tensor, up: Tensor, activation: str) -> None:
    check("up", up, gate.dtype, gate.shape)
    if gate.ndim != 2 or gate.stride(1) != 1 or gate.stride() != up.stride():
        raise ValueError(f"gate and up must have contiguous rows, equally far apart, not {gate.stride(), up.stride()}")
    if activation not in ("silu", "gelu_tanh"):
        raise ValueError(f"activation must be silu or gelu_tanh, not {activation!r}")

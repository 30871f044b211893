"""The gated RMSNorm after the delta rule, and its gradients: a program for a few heads of a token.

Latency bounds it in decoding, and memory in training.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import await_previous_kernel, launch


@triton.jit
def gated_norm_kernel(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    heads = tl.program_id(1) * HEADS_BLOCK + tl.arange(0, HEADS_BLOCK)[:, None]
    inside, in_token = (heads < HEADS) & (dims < SIZE), heads * SIZE + dims
    await_previous_kernel(DEPENDENT)
    values = tl.load(x + token * HEADS * SIZE + in_token, inside, other=0.0).to(tl.float32)
    gates = tl.load(gate + token * gate_stride + in_token, inside, other=0.0).to(tl.float32)
    gains = tl.load(weight + dims, dims < SIZE, other=0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + eps) * gains
    tl.store(out + token * HEADS * SIZE + in_token, normed * gates * tl.sigmoid(gates), inside)


@triton.jit
def gated_norm_backward_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    x_grad: tl.tensor,
    gate_grad: tl.tensor,
    partial_sums: tl.tensor,
    gate_stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    heads = tl.program_id(1) * HEADS_BLOCK + tl.arange(0, HEADS_BLOCK)[:, None]
    inside, own = (heads < HEADS) & (dims < SIZE), (token * HEADS + heads) * SIZE + dims
    await_previous_kernel(DEPENDENT)
    grads, values = tl.load(grad + own, inside, other=0.0).to(tl.float32), tl.load(x + own, inside, other=0.0)
    gates = tl.load(gate + token * gate_stride + heads * SIZE + dims, inside, other=0.0).to(tl.float32)
    values, gains = values.to(tl.float32), tl.load(weight + dims, dims < SIZE, other=0.0).to(tl.float32)
    scale, sigmoid = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + eps), tl.sigmoid(gates)
    normed, ungated_grad = values * scale, grads * gates * sigmoid
    normed_grad = ungated_grad * gains
    along_normed = tl.sum(normed_grad * normed, 1, keep_dims=True) / SIZE
    tl.store(x_grad + own, scale * (normed_grad - normed * along_normed), inside)
    tl.store(gate_grad + own, grads * normed * gains * sigmoid * (1.0 + gates * (1.0 - sigmoid)), inside)
    sums = partial_sums + (token * tl.num_programs(1) + tl.program_id(1)) * SIZE + dims
    tl.store(sums, tl.sum(ungated_grad * normed, 0, keep_dims=True), dims < SIZE)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    gate = gate if gate[:1].is_contiguous() else gate.contiguous()
    out, (grid, sizes) = x.new_empty(x.shape), _norm_tiling(x)
    launch(gated_norm_kernel, grid, x.contiguous(), gate, weight.contiguous(), out, gate.stride(0), eps, **sizes)
    return out


def gated_norm_backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    gate = gate if gate[:1].is_contiguous() else gate.contiguous()
    grid, sizes = _norm_tiling(x)
    results = x.new_empty(x.shape), x.new_empty(x.shape), x.new_empty(*grid, len(weight), dtype=torch.float32)
    inputs = grad.contiguous(), x.contiguous(), gate, weight.contiguous()
    launch(gated_norm_backward_kernel, grid, *inputs, *results, gate.stride(0), eps, **sizes)
    return results[0], results[1], results[2].sum((0, 1))


def _norm_tiling(x: Tensor) -> tuple[tuple[int, int], dict[str, Any]]:
    tokens, heads, size = x.shape
    block = triton.next_power_of_2(size)
    together = min(max(1024 // block, 1), triton.next_power_of_2(heads))
    sizes = {"HEADS": heads, "SIZE": size, "HEADS_BLOCK": together, "BLOCK": block}
    return (tokens, triton.cdiv(heads, together)), sizes

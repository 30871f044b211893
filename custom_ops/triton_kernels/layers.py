"""RMSNorm, a program for a vector or a few heads, and SwiGLU, a program for every 1,024 values.

In decoding, latency bounds both.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import await_previous_kernel, launch

# GELU in its tanh form is, like SiLU, the gate times a sigmoid.
_GELU_SCALE = tl.constexpr(math.sqrt(8 / math.pi))


@triton.jit
def rms_norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    row_stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    ADDS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    heads = tl.program_id(1) * HEADS_BLOCK + tl.arange(0, HEADS_BLOCK)[:, None]
    inside, in_row = (heads < HEADS) & (dims < SIZE), heads * SIZE + dims
    await_previous_kernel(DEPENDENT)
    gains = 1.0
    if weight is not None:
        gains = tl.load(weight + in_row, inside).to(tl.float32)
    values = tl.load(x + row * row_stride + in_row, inside, other=0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + eps) * gains
    if ADDS:
        normed += tl.load(out + row * HEADS * SIZE + in_row, inside)
    tl.store(out + row * HEADS * SIZE + in_row, normed, inside)


@triton.jit
def swiglu_kernel(
    gate_up: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    GELU: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    row, dims = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_previous_kernel(DEPENDENT)
    gate = tl.load(gate_up + 2 * row * SIZE + dims, dims < SIZE).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * SIZE + dims, dims < SIZE).to(tl.float32)
    logit = _GELU_SCALE * gate * (1 + 0.044715 * gate * gate) if GELU else gate
    tl.store(out + row * SIZE + dims, gate * tl.sigmoid(logit) * up, dims < SIZE)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    _normalize(x, weight, eps, out, adds=False)
    return out


def add_rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor) -> None:
    _normalize(x, weight, eps, residual, adds=True)


def _normalize(x: Tensor, weight: Tensor | None, eps: float, out: Tensor, adds: bool) -> None:
    if not x[:1].is_contiguous():
        x = x.contiguous()
    size = x.shape[-1]
    heads, block = x.shape[1:-1].numel(), triton.next_power_of_2(size)
    together = min(max(1024 // block, 1), triton.next_power_of_2(heads))
    arguments = x, None if weight is None else weight.contiguous(), out, x.stride(0), eps
    grid, warps = (len(x), triton.cdiv(heads, together)), min(max(together * block // 256, 1), 16)
    sizes = {"HEADS": heads, "SIZE": size, "HEADS_BLOCK": together, "BLOCK": block}
    launch(rms_norm_kernel, grid, *arguments, **sizes, ADDS=adds, num_warps=warps)


def swiglu(gate_up: Tensor, gelu: bool = False) -> Tensor:
    rows, size = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, size)
    launch(swiglu_kernel, (rows, triton.cdiv(size, 1024)), gate_up.contiguous(), out, SIZE=size, BLOCK=1024, GELU=gelu)
    return out

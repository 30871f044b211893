"""The row-wise steps of a layer in training: RMSNorm, the norms and RoPE of q and k, and the gated activation.

A program takes a few rows of a norm, one head of a few rows for RoPE, or 2,048 values of the activation. Memory bounds
them all, so a backward kernel recomputes the forward result from what it reads anyway. A program leaves its share of a
norm's weight gradient in a row of its own, so nothing is added atomically.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .builds import launch

# The values that a program holds at once.
NORM_TILE, ROPE_TILE, ACTIVATION_TILE = 4096, 2048, 2048
# The rows that a program of the norm's backward pass takes in all.
NORM_ROWS = 16


@triton.jit(do_not_specialize=["tokens"])
def norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, dims = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside, places = (rows < tokens) & (dims < SIZE), rows * SIZE + dims
    gains = tl.load(weight + dims, dims < SIZE, other=0.0).to(tl.float32) + offset
    values = tl.load(x + places, inside, other=0.0).to(tl.float32)
    tl.store(out + places, values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + eps) * gains, inside)


@triton.jit(do_not_specialize=["tokens"])
def norm_backward_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    residual_grad: tl.tensor,
    x_grad: tl.tensor,
    normed: tl.tensor,
    weight_grads: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALL_ROWS: tl.constexpr,
) -> None:
    program, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    gains = tl.load(weight + dims, dims < SIZE, other=0.0).to(tl.float32) + offset
    weight_grad = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, ALL_ROWS, ROWS):
        rows = program * ALL_ROWS + start + tl.arange(0, ROWS)[:, None]
        inside, places = (rows < tokens) & (dims < SIZE), rows * SIZE + dims
        values = tl.load(x + places, inside, other=0.0).to(tl.float32)
        upstream = tl.load(grad + places, inside, other=0.0).to(tl.float32)
        result = tl.zeros((ROWS, BLOCK), tl.float32)
        if residual_grad is not None:
            result = tl.load(residual_grad + places, inside, other=0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + eps)
        unit, unit_grad = tl.where(inside, values * inverse_rms, 0.0), upstream * gains
        result += (unit_grad - unit * (tl.sum(unit_grad * unit, 1, keep_dims=True) / SIZE)) * inverse_rms
        tl.store(x_grad + places, result, inside)
        tl.store(normed + places, unit * gains, inside)
        weight_grad += upstream * unit
    tl.store(weight_grads + program * SIZE + dims, tl.sum(weight_grad, 0, keep_dims=True), dims < SIZE)


@triton.jit
def _partners(pairs: tl.tensor, SIZE: tl.constexpr, TURNING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The two dimensions of each pair. Those that RoPE leaves alone are paired too, and turned by no angle."""
    first, second = pairs, pairs + SIZE // 2
    if TURNING > 0 and TURNING < SIZE:
        first = tl.where(pairs < TURNING // 2, pairs, pairs + TURNING // 2)
        second = tl.where(pairs < TURNING // 2, pairs + TURNING // 2, second)
    return first, second


@triton.jit
def _load_pairs(x: tl.tensor, first: tl.tensor, second: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(x + first, inside, other=0.0).to(tl.float32), tl.load(x + second, inside, other=0.0).to(tl.float32)


@triton.jit
def _load_angles(
    cos: tl.tensor, sin: tl.tensor, rows: tl.tensor, pairs: tl.tensor, tokens: tl.tensor, TURNING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    places, turns = rows * TURNING + pairs, (rows < tokens) & (pairs < TURNING // 2)
    return tl.load(cos + places, turns, other=1.0).to(tl.float32), tl.load(sin + places, turns, other=0.0).to(
        tl.float32
    )


@triton.jit(do_not_specialize=["tokens"])
def rope_kernel(
    qkv: tl.tensor,
    out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TURNING: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    ALL_HEADS: tl.constexpr = HEADS + 2 * KV_HEADS
    block, head = tl.program_id(0) // ALL_HEADS, tl.program_id(0) % ALL_HEADS
    rows, pairs = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PAIRS)[None, :]
    first, second = _partners(pairs, SIZE, TURNING)
    inside, starts = (rows < tokens) & (pairs < SIZE // 2), (rows * ALL_HEADS + head) * SIZE
    a, b = _load_pairs(qkv + starts, first, second, inside)
    if head < HEADS + KV_HEADS:
        if q_weight is not None:
            weight = q_weight if head < HEADS else k_weight
            a_weight, b_weight = _load_pairs(weight, first, second, pairs < SIZE // 2)
            inverse_rms = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / SIZE + eps)
            a, b = a * inverse_rms * (a_weight + offset), b * inverse_rms * (b_weight + offset)
        if cos is not None:
            cosines, sines = _load_angles(cos, sin, rows, pairs, tokens, TURNING)
            a, b = a * cosines - b * sines, b * cosines + a * sines
    tl.store(out + starts + first, a, inside)
    tl.store(out + starts + second, b, inside)


@triton.jit(do_not_specialize=["tokens"])
def rope_backward_kernel(
    grad: tl.tensor,
    qkv: tl.tensor,
    weight_grads: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TURNING: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    block, head = tl.program_id(0) // (HEADS + KV_HEADS), tl.program_id(0) % (HEADS + KV_HEADS)
    rows, pairs = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PAIRS)[None, :]
    first, second = _partners(pairs, SIZE, TURNING)
    inside, starts = (rows < tokens) & (pairs < SIZE // 2), (rows * (HEADS + 2 * KV_HEADS) + head) * SIZE
    a_grad, b_grad = _load_pairs(grad + starts, first, second, inside)
    if cos is not None:
        cosines, sines = _load_angles(cos, sin, rows, pairs, tokens, TURNING)
        a_grad, b_grad = a_grad * cosines + b_grad * sines, b_grad * cosines - a_grad * sines
    if q_weight is not None:
        a, b = _load_pairs(qkv + starts, first, second, inside)
        inverse_rms = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / SIZE + eps)
        a, b = tl.where(inside, a * inverse_rms, 0.0), tl.where(inside, b * inverse_rms, 0.0)
        weight_grads += (head * tl.cdiv(tokens, ROWS) + block) * SIZE
        tl.store(weight_grads + first, tl.sum(a_grad * a, 0, keep_dims=True), pairs < SIZE // 2)
        tl.store(weight_grads + second, tl.sum(b_grad * b, 0, keep_dims=True), pairs < SIZE // 2)
        weight = q_weight if head < HEADS else k_weight
        a_weight, b_weight = _load_pairs(weight, first, second, pairs < SIZE // 2)
        a_grad, b_grad = a_grad * (a_weight + offset), b_grad * (b_weight + offset)
        along_unit = tl.sum(a_grad * a + b_grad * b, 1, keep_dims=True) / SIZE
        a_grad, b_grad = (a_grad - a * along_unit) * inverse_rms, (b_grad - b * along_unit) * inverse_rms
    tl.store(grad + starts + first, a_grad, inside)
    tl.store(grad + starts + second, b_grad, inside)


@triton.jit
def _sigmoid_and_slope(gate: tl.tensor, GELU: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Both activations are `gate * sigmoid(f(gate))`. This gives that sigmoid, and the slope of `f`."""
    argument, slope = gate, 1.0
    if GELU:
        twice_root = 1.5957691216057308  # 2 * sqrt(2 / pi)
        argument = twice_root * gate * (1 + 0.044715 * gate * gate)
        slope = twice_root * (1 + 3 * 0.044715 * gate * gate)
    return tl.sigmoid(argument), slope


@triton.jit(do_not_specialize=["tokens"])
def activation_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Backward, `out` comes in as its own gradient, and `gate` and `up` go out as theirs."""
    BLOCKS: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    rows = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    dims = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, places = (rows < tokens) & (dims < SIZE), rows * STRIDE + dims
    gates = tl.load(gate + places, inside, other=0.0).to(tl.float32)
    ups = tl.load(up + places, inside, other=0.0).to(tl.float32)
    sigmoid, slope = _sigmoid_and_slope(gates, GELU)
    if BACKWARD:
        grad = tl.load(out + rows * SIZE + dims, inside, other=0.0).to(tl.float32)
        tl.store(gate + places, grad * ups * sigmoid * (1 + gates * (1 - sigmoid) * slope), inside)
        tl.store(up + places, grad * gates * sigmoid, inside)
    tl.store(out + rows * SIZE + dims, gates * sigmoid * ups, inside)


def offset_rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    (tokens, size), out = x.shape, torch.empty_like(x)
    rows, block = _norm_tile(size)
    launch(norm_kernel, (-(-tokens // rows),), x, weight, out, tokens, eps, offset, size, rows, block, num_warps=8)
    return out


def offset_rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, residual_grad: Tensor | None, eps: float, offset: float
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, size = x.shape
    programs = -(-tokens // NORM_ROWS)
    results = torch.empty_like(x), torch.empty_like(x), x.new_empty((programs, size), dtype=torch.float32)
    arguments = grad, x, weight, residual_grad, *results, tokens, eps, offset
    launch(norm_backward_kernel, (programs,), *arguments, size, *_norm_tile(size), NORM_ROWS, num_warps=8)
    return results


def norm_rope(
    qkv: Tensor, rope: list[Tensor], weights: list[Tensor], heads: int, size: int, eps: float, offset: float
) -> Tensor:
    out = torch.empty_like(qkv)
    blocks, kv_heads, arguments = _rope_arguments(qkv, rope, weights, heads, size, eps, offset)
    launch(rope_kernel, (blocks * (heads + 2 * kv_heads),), qkv, out, *arguments)
    return out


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
    blocks, kv_heads, arguments = _rope_arguments(qkv, rope, weights, heads, size, eps, offset)
    programs = blocks * (heads + kv_heads)
    weight_grads = qkv.new_empty((programs, size), dtype=torch.float32) if weights else None
    launch(rope_backward_kernel, (programs,), grad, qkv, weight_grads, *arguments)
    return [] if weight_grads is None else [weight_grads[: blocks * heads], weight_grads[blocks * heads :]]


def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    out = gate.new_empty(gate.shape)
    _activate(gate, up, out, activation, backward=False)
    return out


def gated_activation_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> None:
    _activate(gate, up, grad, activation, backward=True)


def _activate(gate: Tensor, up: Tensor, out: Tensor, activation: str, backward: bool) -> None:
    (tokens, size), block = gate.shape, 256
    rows = ACTIVATION_TILE // block
    constants = size, gate.stride(0), activation == "gelu_tanh", rows, block, backward
    launch(activation_kernel, (-(-tokens // rows) * -(-size // block),), gate, up, out, tokens, *constants)


def _norm_tile(size: int) -> tuple[int, int]:
    block = 1 << (size - 1).bit_length()
    return min(max(NORM_TILE // block, 1), NORM_ROWS), block


def _rope_arguments(
    qkv: Tensor, rope: list[Tensor], weights: list[Tensor], heads: int, size: int, eps: float, offset: float
) -> tuple[int, int, tuple[object, ...]]:
    """The blocks of rows, the KV heads, and what both kernels take from `cos` on."""
    tokens, width = qkv.shape
    kv_heads, pairs = (width // size - heads) // 2, 1 << (size // 2 - 1).bit_length()
    rows, turning = max(ROPE_TILE // (2 * pairs), 1), rope[0].shape[1] if rope else 0
    tensors = *(rope or (None, None)), *(weights or (None, None))
    return -(-tokens // rows), kv_heads, (*tensors, tokens, eps, offset, heads, kv_heads, size, turning, rows, pairs)

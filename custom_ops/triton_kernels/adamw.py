"""`adamw_step` for all the tensors in one launch, which finds them through a table of their addresses.

A program takes 2,048 values of one tensor. Memory bounds it: 16 bytes are read for a value, and 14 written, or 18
if the gradient is clipped.
"""

import functools
import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backends import leave_fast_path
from ..reference import adamw as reference
from .builds import launch

BLOCK = 2048


@triton.jit
def _address(entry: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(entry).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def _one_minus_power(log_beta: tl.tensor, step: tl.tensor) -> tl.tensor:
    """By its series where the subtraction would cancel most of the digits."""
    x = log_beta * step
    return tl.where(x > -0.1, -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5)))), 1 - tl.exp(x))


@triton.jit
def _apply(row: tl.tensor, places: tl.tensor, inside: tl.tensor, factors: tl.tuple, COPY: tl.constexpr) -> None:
    inverse_divisor, rest1, rest2, step_size, inverse_root, eps, shrink = factors
    masters, grads = _address(row, tl.float32) + places, _address(row + 1, tl.float32) + places
    means, squares = _address(row + 2, tl.float32) + places, _address(row + 3, tl.float32) + places
    master, grad = tl.load(masters, inside), tl.load(grads, inside) * inverse_divisor
    mean, square = tl.load(means, inside), tl.load(squares, inside)
    mean += rest1 * (grad - mean)
    square += rest2 * (grad * grad - square)
    master -= shrink * master + step_size * mean / (tl.sqrt_rn(square) * inverse_root + eps)
    if inverse_divisor != 1:
        tl.store(grads, grad, inside)
    tl.store(masters, master, inside)
    tl.store(means, mean, inside)
    tl.store(squares, square, inside)
    if COPY is not None:
        tl.store(_address(row + 4, COPY) + places, master, inside)


@triton.jit
def adamw_kernel(
    table: tl.tensor,
    owners: tl.tensor,
    divisor: tl.tensor,
    skip: tl.tensor,
    rate: tl.tensor,
    rest1: tl.tensor,
    rest2: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
    eps: tl.tensor,
    shrink: tl.tensor,
    COPY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row of `table` has the addresses of master, grad, mean, square, copy and step, a size and a first program."""
    row = table + 8 * tl.load(owners + tl.program_id(0))
    step, size = tl.load(tl.load(row + 5).to(tl.pointer_type(tl.float32))), tl.load(row + 6)
    start = (tl.program_id(0) - tl.load(row + 7)) * BLOCK
    if tl.load(skip) == 0:
        step_size, inverse_root = rate / _one_minus_power(log_beta1, step), tl.rsqrt(_one_minus_power(log_beta2, step))
        factors = 1 / tl.load(divisor), rest1, rest2, step_size, inverse_root, eps, shrink
        if start + BLOCK <= size:
            _apply(row, start + tl.arange(0, BLOCK), None, factors, COPY)
        else:
            # A mask that may end anywhere rules out wide loads. Short runs keep this rare path from taking registers.
            for run in range(start, size, 256):
                places = run + tl.arange(0, 256)
                _apply(row, places, places < size, factors, COPY)


def step(
    masters: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    copies: list[Tensor],
    divisor: Tensor,
    skip: Tensor,
    rate: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
) -> None:
    tensors = [*masters, *grads, *means, *squares, *(copies or masters)]
    addresses = [x.data_ptr() for x in tensors]
    if any(address % 16 for address in addresses) or not all(x.is_contiguous() for x in tensors):
        leave_fast_path("a weight is not contiguous and aligned, so PyTorch's AdamW runs instead")
        reference.step(masters, grads, means, squares, steps, copies, divisor, skip, rate, beta1, beta2, eps, decay)
        return
    columns = *addresses, *(x.data_ptr() for x in steps), *(x.numel() for x in masters)
    table, owners = _tables(columns, divisor.device)
    logs = (math.log(beta) if beta else -math.inf for beta in (beta1, beta2))
    numbers = map(float, (rate, 1 - beta1, 1 - beta2, *logs, eps, rate * decay))
    copy = getattr(tl, str(copies[0].dtype).removeprefix("torch.")) if copies else None
    launch(adamw_kernel, (len(owners),), table, owners, divisor, skip, *numbers, copy, BLOCK, num_warps=8)


@functools.lru_cache(maxsize=4)
def _tables(columns: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """A row for each tensor, and the row of each program."""
    table = np.array(columns, np.int64).reshape(7, -1)
    programs = -(-table[-1] // BLOCK)
    table = np.column_stack([*table, programs.cumsum() - programs])
    owners = np.repeat(np.arange(len(programs), dtype=np.int32), programs)
    return torch.from_numpy(table).to(device), torch.from_numpy(owners).to(device)

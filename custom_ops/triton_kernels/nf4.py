"""NF4 weights: written out in full, or multiplied with a few rows as they are decoded.

`dequantize_kernel` has a program for every 64 blocks, and writing its result bounds it. It serves many rows, which
cuBLAS then multiplies.

For few rows that would move nine bytes for each byte of codes. So `nf4_linear_kernel` decodes in registers, and the
instructions for that bound it. A program takes 128 of the weight's rows and up to 64 of the input's. That alone would
leave most multiprocessors idle, so the inner dimension is split too, and `add_splits_kernel` sums the splits in a fixed
order. bitsandbytes has such a product, but on Hopper it writes out most weights from 17 rows on.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference.nf4 import NF4_BLOCK, SCALE_GROUP, Nf4
from .launching import await_previous_kernel, launch

# Each tile of rows decodes the weight again, so past two of them it is cheaper to write it out once.
FEW_ROWS = 128
_TILE_ROWS, _TILE_COLUMNS = 64, 128
_PROGRAMS_PER_MULTIPROCESSOR = 3
# A split must be long enough to fill the pipeline of loads, and each adds a matrix of partial sums.
_LEAST_BLOCKS, _MOST_SPLITS = 4, 16
_BLOCK, _GROUP = tl.constexpr(NF4_BLOCK), tl.constexpr(SCALE_GROUP)


@triton.jit
def _decoded(
    blocks: tl.tensor,
    codes: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    scale_levels: tl.tensor,
    group_scales: tl.tensor,
    scale_offset: tl.tensor,
) -> tl.tensor:
    """[blocks, 64], in float32. `table` holds the 16 levels, which are looked up in shared memory."""
    scale = tl.load(scales + blocks)
    if scale_levels is not None:
        level, offset = tl.load(scale_levels + scale.to(tl.int32)), tl.load(scale_offset).to(tl.float32)
        scale = level * tl.load(group_scales + blocks // _GROUP) + offset
    pairs = tl.load(codes + blocks[:, None] * (_BLOCK // 2) + tl.arange(0, _BLOCK // 2)[None, :]).to(tl.int32)
    indices = tl.interleave(pairs >> 4, pairs & 15)
    return tl.gather(table, indices.reshape(indices.numel), 0).reshape(indices.shape) * scale[:, None]


@triton.jit(do_not_specialize=["count"])
def dequantize_kernel(
    out: tl.tensor,
    codes: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    scale_levels: tl.tensor,
    group_scales: tl.tensor,
    scale_offset: tl.tensor,
    count: tl.tensor,
    BLOCKS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    await_previous_kernel(DEPENDENT)
    table = tl.load(levels + tl.arange(0, 16))
    weights = _decoded(tl.minimum(blocks, count - 1), codes, table, scales, scale_levels, group_scales, scale_offset)
    tl.store(out + blocks[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :], weights, blocks[:, None] < count)


@triton.jit(do_not_specialize=["rows", "row_blocks", "split_blocks"])
def nf4_linear_kernel(
    x: tl.tensor,
    sums: tl.tensor,
    codes: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    scale_levels: tl.tensor,
    group_scales: tl.tensor,
    scale_offset: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_blocks: tl.tensor,
    split_blocks: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    column, split = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    row = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    # Past an edge, the last row is read again. That takes no mask, and its results are not stored.
    first_blocks = tl.minimum(column, columns - 1) * row_blocks
    inputs = x + tl.minimum(row, rows - 1)[None, :] * row_blocks * _BLOCK + tl.arange(0, _BLOCK)[:, None]
    await_previous_kernel(DEPENDENT)
    table = tl.load(levels + tl.arange(0, 16))
    # Transposed, since only the left factor of Hopper's product can come from registers.
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for block in range(split * split_blocks, tl.minimum((split + 1) * split_blocks, row_blocks)):
        weights = _decoded(first_blocks + block, codes, table, scales, scale_levels, group_scales, scale_offset)
        total = tl.dot(weights.to(x.dtype.element_ty), tl.load(inputs + block * _BLOCK), total)
    inside = (column[:, None] < columns) & (row[None, :] < rows)
    tl.store(sums + (split * rows + row[None, :]) * columns + column[:, None], total, inside)


@triton.jit(do_not_specialize=["splits"])
def add_splits_kernel(
    sums: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    columns: tl.tensor,
    splits: tl.tensor,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    row, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    split, inside, place = tl.arange(0, SPLITS)[:, None], column < columns, out + row * out_stride + column
    await_previous_kernel(DEPENDENT)
    at = (split * tl.num_programs(0) + row) * columns + column[None, :]
    total = tl.sum(tl.load(sums + at, (split < splits) & inside[None, :], other=0.0), 0)
    tl.store(place, tl.load(place, inside).to(tl.float32) + total, inside)


def dequantize(out: Tensor, weight: Nf4) -> None:
    count = len(weight.scales)
    launch(dequantize_kernel, (triton.cdiv(count, 64),), out, *weight, count, BLOCKS=64)


def add_linear(x: Tensor, out: Tensor, weight: Nf4) -> None:
    rows, (columns, inner) = len(x), weight.shape
    # Tensor cores would round float32.
    if not 0 < rows <= FEW_ROWS or x.itemsize != 2:
        matrix = x.new_empty(weight.shape)
        dequantize(matrix, weight)
        out.addmm_(x, matrix.T)
        return
    tiles, row_blocks = triton.cdiv(columns, _TILE_COLUMNS), inner // NF4_BLOCK
    split_blocks = _split_blocks(tiles, row_blocks, x.device)
    splits, tile_rows = triton.cdiv(row_blocks, split_blocks), 16 if rows <= 16 else _TILE_ROWS
    sums = x.new_empty(splits, rows, columns, dtype=torch.float32)
    grid, sizes = (tiles, splits, triton.cdiv(rows, tile_rows)), (rows, columns, row_blocks, split_blocks)
    launch(nf4_linear_kernel, grid, x.contiguous(), sums, *weight, *sizes, ROWS=tile_rows, COLUMNS=_TILE_COLUMNS)
    arguments = sums, out, out.stride(0), columns, splits
    launch(add_splits_kernel, (rows, triton.cdiv(columns, 512)), *arguments, SPLITS=_MOST_SPLITS, COLUMNS=512)


def _split_blocks(tiles: int, row_blocks: int, device: torch.device) -> int:
    """So that one wave of programs fills the card. Triton's interpreter is given a small one."""
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4
    splits = min(max(_PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // tiles, 1), _MOST_SPLITS)
    return max(triton.cdiv(row_blocks, splits), _LEAST_BLOCKS)

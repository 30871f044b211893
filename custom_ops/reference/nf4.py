"""Weights in bitsandbytes' NF4 format: a weight is its code's level times its block's scale, rounded once."""

from typing import NamedTuple

import torch
from torch import Tensor

NF4_BLOCK = 64
"""Weights that share a scale. A block lies within one row."""
SCALE_GROUP = 256
"""Under double quantization, the scales that share a scale of their own."""


class Nf4(NamedTuple):
    """A matrix [rows, inner]. The last three are given under double quantization."""

    codes: Tensor
    """[rows, inner / 2], two to a byte, with the first in the high bits."""
    levels: Tensor
    scales: Tensor
    """One a block: in float32, or as a byte that stands for `scale_levels[byte] * its group's scale + scale_offset`."""
    scale_levels: Tensor | None = None
    group_scales: Tensor | None = None
    scale_offset: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], 2 * self.codes.shape[1]


def dequantize(out: Tensor, weight: Nf4) -> None:
    codes, levels, scales, scale_levels, group_scales, scale_offset = weight
    if scale_levels is not None:
        assert group_scales is not None and scale_offset is not None
        scales = scale_levels[scales.int()] * group_scales.repeat_interleave(SCALE_GROUP)[: len(scales)] + scale_offset
    blocks = levels[torch.stack((codes >> 4, codes & 15), dim=-1).int()].view(-1, NF4_BLOCK)
    out.copy_((blocks * scales[:, None]).view(out.shape))


def add_linear(x: Tensor, out: Tensor, weight: Nf4) -> None:
    matrix = x.new_empty(weight.shape)
    dequantize(matrix, weight)
    out.addmm_(x, matrix.T)

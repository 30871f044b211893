"""Products with a weight in bitsandbytes' NF4 format. Each op takes the fields of an `Nf4` as its last arguments.

Both round a weight in the same way, so a rollout and an update see the same matrix.
"""

import torch
from torch import Tensor

from . import backends
from .arguments import check, check_contiguous
from .reference.nf4 import NF4_BLOCK, SCALE_GROUP, Nf4


@torch.library.custom_op("drgrpo::dequantize_nf4", mutates_args=("out",))
def dequantize_nf4(
    out: Tensor,
    codes: Tensor,
    levels: Tensor,
    scales: Tensor,
    scale_levels: Tensor | None,
    group_scales: Tensor | None,
    scale_offset: Tensor | None,
) -> None:
    """Write the weight into a contiguous `out` [rows, inner], in the precision of that."""
    weight = _checked(Nf4(codes, levels, scales, scale_levels, group_scales, scale_offset))
    check("out", out, None, weight.shape)
    check_contiguous(out=out)
    backends.triton_or_reference("nf4", out.device).dequantize(out, weight)


@torch.library.custom_op("drgrpo::add_nf4_linear", mutates_args=("out",))
def add_nf4_linear(
    x: Tensor,
    out: Tensor,
    codes: Tensor,
    levels: Tensor,
    scales: Tensor,
    scale_levels: Tensor | None,
    group_scales: Tensor | None,
    scale_offset: Tensor | None,
) -> None:
    """Add the product of `x` [rows, inner] with the weight to `out`, which may be some columns of a wider matrix."""
    weight = _checked(Nf4(codes, levels, scales, scale_levels, group_scales, scale_offset))
    columns, inner = weight.shape
    check("x", x, None, (len(x), inner))
    check("out", out, x.dtype, (len(x), columns))
    check_contiguous(**{"a row of out": out[:1]})
    backends.triton_or_reference("nf4", x.device).add_linear(x, out, weight)


@dequantize_nf4.register_fake
@add_nf4_linear.register_fake
def _(*_: Tensor | None) -> None:
    return None


def _checked(weight: Nf4) -> Nf4:
    codes, levels, scales, scale_levels, group_scales, scale_offset = weight
    check("codes", codes, torch.uint8, (len(codes), codes.shape[-1]))
    if weight.shape[1] % NF4_BLOCK:
        raise ValueError(f"a row must be whole blocks of {NF4_BLOCK} weights, not {weight.shape[1]} weights")
    blocks = 2 * codes.numel() // NF4_BLOCK
    check("levels", levels, torch.float32, (16,))
    check("scales", scales, torch.float32 if scale_levels is None else torch.uint8, (blocks,))
    check_contiguous(codes=codes, levels=levels, scales=scales)
    if scale_levels is not None:
        if group_scales is None or scale_offset is None:
            raise ValueError("scale_levels must come with group_scales and scale_offset")
        check("scale_levels", scale_levels, torch.float32, (256,))
        check("group_scales", group_scales, torch.float32, (-(-blocks // SCALE_GROUP),))
        check("scale_offset", scale_offset, None, ())
        check_contiguous(scale_levels=scale_levels, group_scales=group_scales)
    return weight

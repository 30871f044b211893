"""`accumulate`, a program for every 2,048 values. Memory bounds it. One build serves every size."""

import triton
import triton.language as tl
from torch import Tensor

from .launching import await_previous_kernel, launch

BLOCK = 2048


@triton.jit(do_not_specialize=["size"])
def accumulate_kernel(
    total: tl.tensor, addend: tl.tensor, size: tl.int64, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    places = start + tl.arange(0, BLOCK)
    await_previous_kernel(DEPENDENT)
    # Under a mask, values would be read one at a time.
    if start + BLOCK <= size:
        tl.store(total + places, tl.load(total + places) + tl.load(addend + places).to(tl.float32))
    else:
        inside = places < size
        sums = tl.load(total + places, inside) + tl.load(addend + places, inside).to(tl.float32)
        tl.store(total + places, sums, inside)


def accumulate(total: Tensor, addend: Tensor) -> None:
    size = total.numel()
    launch(accumulate_kernel, (triton.cdiv(size, BLOCK),), total, addend.contiguous(), size, BLOCK=BLOCK)

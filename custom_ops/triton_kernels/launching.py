"""Programmatic dependent launch, which hides a small kernel's start behind the end of the one before."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

from . import builds


@triton.jit
def await_previous_kernel(DEPENDENT: tl.constexpr) -> None:
    """A kernel started by `launch` calls this before it touches memory."""
    if DEPENDENT:
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *args: Any, **options: Any) -> None:
    """Run on the device of `first`, as a dependent launch from sm_90 on."""
    dependent = first.is_cuda and torch.cuda.get_device_capability(first.device) >= (9, 0)
    builds.launch(kernel, grid, first, *args, DEPENDENT=dependent, launch_pdl=dependent, **options)

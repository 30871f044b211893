"""What the kernels need to know of a tensor before they trust it."""

import torch


def check(name: str, x: torch.Tensor, dtype: torch.dtype | None, *shapes: tuple[int, ...]) -> None:
    """Raise unless `x` has this dtype, if one is given, and one of these shapes."""
    if x.shape not in shapes or dtype not in (None, x.dtype):
        expected = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        raise ValueError(f"{name} must be {dtype or x.dtype} {expected}, not {x.dtype} {list(x.shape)}")


def is_aligned(x: torch.Tensor) -> bool:
    """Whether `x` is contiguous along its last dimension, in runs that start on 16-byte boundaries."""
    steps = [stride * x.itemsize for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size > 1]
    return x.stride(-1) == 1 and all(offset % 16 == 0 for offset in (x.data_ptr(), *steps))


def check_contiguous(**tensors: torch.Tensor) -> None:
    """For what a kernel writes in place, where a contiguous copy would not do."""
    for name, x in tensors.items():
        if not x.is_contiguous():
            raise ValueError(f"{name} must be contiguous, but has strides {x.stride()}")

"""`accumulate`, in plain PyTorch."""

from torch import Tensor


def accumulate(total: Tensor, addend: Tensor) -> None:
    total.add_(addend)

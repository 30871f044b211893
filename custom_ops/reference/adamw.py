"""`adamw_step`, as PyTorch's own fused AdamW and a copy."""

import torch
from torch import Tensor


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
    torch._fused_adamw_(
        masters,
        grads,
        means,
        squares,
        [],
        steps,
        lr=rate,
        beta1=beta1,
        beta2=beta2,
        weight_decay=decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
        grad_scale=divisor,
        found_inf=skip,
    )
    if copies:
        torch._foreach_copy_(copies, masters)

"""AdamW's step on float32 masters, with clipping and the copy to the working weights in the same pass."""

import torch
from torch import Tensor

from . import backends
from .arguments import check


@torch.library.custom_op("drgrpo::adamw_step", mutates_args=("masters", "grads", "means", "squares", "copies"))
def adamw_step(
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
    """Divides `grads` by `divisor` and takes one step on them, or does nothing if `skip` is 1.

    masters, grads, means, squares: float32 and contiguous, with one shape at each place of the lists.
    steps: a float32 count for each master, which includes this step.
    copies: the working weights, all of one dtype, or empty if the masters are those.
    """
    check("divisor", divisor, torch.float32, ())
    check("skip", skip, torch.float32, ())
    for master, step, *others in zip(masters, steps, grads, means, squares, strict=True):
        check("steps", step, torch.float32, ())
        for x in (master, *others):
            check("masters, grads and moments", x, torch.float32, master.shape)
    for master, copy in zip(masters, copies, strict=True) if copies else ():
        check("copies", copy, copies[0].dtype, master.shape)
    if masters:
        kernels = backends.triton_or_reference("adamw", divisor.device)
        kernels.step(masters, grads, means, squares, steps, copies, divisor, skip, rate, beta1, beta2, eps, decay)


@adamw_step.register_fake
def _(*_: object) -> None:
    return None

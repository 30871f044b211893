"""PyTorch's AdamW, with its groups, state and hooks, whose step also writes the working weights."""

import torch
from torch import Tensor

from custom_ops import adamw_step

from ..config import Config

MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW(torch.optim.AdamW):
    divisor: Tensor
    """Of the next step's gradients, which clips them."""
    skip: Tensor
    """1 if the next step must change nothing, or else 0."""

    def __init__(self, masters: list[Tensor], copies: dict[Tensor, Tensor], config: Config) -> None:
        """`copies` has each master's working weight. It is empty if the masters are those."""
        groups = [
            {"params": [master for master in masters if master.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [master for master in masters if master.ndim <= 1], "weight_decay": 0.0},
        ]
        # With more ranks than weights, some hold none.
        groups = [group for group in groups if group["params"]] or groups[:1]
        super().__init__(groups, betas=(config.adam_beta1, config.adam_beta2), eps=config.adam_epsilon)
        self._copies = copies
        # Made now, not at the first step, so that free memory is known when micro-batches are sized.
        for master in masters:
            self.state[master] = {"step": master.new_zeros(())} | {name: torch.zeros_like(master) for name in MOMENTS}

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.apply()

    @torch.no_grad()
    def apply(self) -> None:
        """`step`, which PyTorch wraps in its hooks, without them."""
        for group in self.param_groups:
            if not (masters := group["params"]):
                continue
            means, squares, steps = ([self.state[master][kind] for master in masters] for kind in (*MOMENTS, "step"))
            grads = [master.grad for master in masters]
            copies = [self._copies[master] for master in masters] if self._copies else []
            torch._foreach_add_(steps, [1 - self.skip] * len(steps))
            settings = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
            adamw_step(masters, grads, means, squares, steps, copies, self.divisor, self.skip, *settings)

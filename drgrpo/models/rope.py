"""A model's RoPE tables, and how a part of a head is turned by kernels that turn the whole of it."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .family import RopeKey


class Rope(NamedTuple):
    """One table of the model's own rotary embedding."""

    module: Any
    key: RopeKey
    axes: int = 0

    def __call__(self, like: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.module(like, positions.expand(self.axes, -1, -1) if self.axes else positions, *self.key)

    @property
    def size(self) -> int:
        """How many of a head's dimensions turn."""
        return 2 * len(self._own("inv_freq"))

    @property
    def fixed_length(self) -> Any:
        """Past this many tokens, the frequencies depend on the sequence's length."""
        config = self.module.config
        rope = config.rope_parameters[self.key[0]] if self.key else config.rope_parameters
        if rope["rope_type"] == "longrope":
            return rope["original_max_position_embeddings"]
        return config.max_position_embeddings if "dynamic" in rope["rope_type"] else math.inf

    def table(self, length: int, head_size: int, dtype: torch.dtype) -> Tensor:
        """[length, 2, head size]: cosines and sines, for heads whose dimensions are in `paired_order`."""
        positions = torch.arange(length, device=self._own("inv_freq").device)
        # Dynamic RoPE keeps the frequencies of a longer sequence until it has seen a short one.
        self(positions[:1].to(dtype), positions[None, :1])
        cos, sin = (x[0].unflatten(1, (2, -1)) for x in self(positions.to(dtype), positions[None]))
        still = (0, (head_size - self.size) // 2)
        return torch.stack((F.pad(cos, still, value=1), F.pad(sin, still)), dim=1).flatten(2)

    def identity(self) -> tuple[float, ...]:
        """Equal as long as `table` is."""
        return self._own("attention_scaling"), *self._own("inv_freq").tolist()

    def _own(self, name: str) -> Any:
        return getattr(self.module, "_".join((*self.key, name)))


def paired_order(head_size: int, turning: int, device: torch.device) -> Tensor:
    """A head's dimensions, with each of the first `turning` half a head from its partner, as the kernels pair them.

    Attention does not change if q and k are both put in this order.
    """
    dimensions = torch.arange(head_size, device=device)
    return torch.cat((dimensions[:turning].view(2, -1), dimensions[turning:].view(2, -1)), dim=1).flatten()

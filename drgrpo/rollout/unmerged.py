"""A product with 4-bit weights. Merging anything into them would take a 16-bit copy, so all of it stays apart."""

from collections.abc import Iterator
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

import custom_ops as ops


class Unmerged(NamedTuple):
    """Some modules' results side by side."""

    bases: tuple[ops.Nf4 | Tensor, ...]
    """A checkpoint may leave some modules unquantized."""
    gains: Tensor | None = None
    """Of the RMSNorm before the product."""
    lora_a: Tensor | None = None
    """[ranks, inner]: that of every adapter on any of the modules."""
    lora_b: Tensor | None = None
    """[columns, ranks], scaled, and 0 where an adapter is another module's."""
    order: Tensor | None = None
    """Of the result's columns."""

    def tensors(self) -> Iterator[Tensor | None]:
        for base in self.bases:
            yield from base if isinstance(base, ops.Nf4) else (base,)
        yield from self[1:]

    def norm_linear(self, x: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        return self.linear(ops.rms_norm(x, self.gains, eps), bias)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.lora_a is None or self.lora_b is None:
            out = x.new_zeros(x.shape[0], sum(base.shape[0] for base in self.bases))
        else:
            out = F.linear(F.linear(x, self.lora_a), self.lora_b)
        self._add_bases(x, out)
        out = out if self.order is None else out.index_select(1, self.order)
        return out if bias is None else out.add_(bias)

    def add_linear(self, x: Tensor, bias: Tensor | None, residual: Tensor) -> None:
        if self.lora_a is not None and self.lora_b is not None:
            residual.addmm_(F.linear(x, self.lora_a), self.lora_b.T)
        self._add_bases(x, residual)
        if bias is not None:
            residual.add_(bias)

    def _add_bases(self, x: Tensor, out: Tensor) -> None:
        start = 0
        for base in self.bases:
            columns = out.narrow(1, start, base.shape[0])
            if isinstance(base, ops.Nf4):
                ops.add_nf4_linear(x, columns, *base)
            else:
                columns.addmm_(x, base.T)
            start += base.shape[0]

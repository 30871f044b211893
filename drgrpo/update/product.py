"""Linear modules on one input, with their LoRA, as matrix products whose gradients go straight to the float32 sums."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from custom_ops import Nf4, dequantize_nf4
from custom_ops.accumulate import add_product

from ..models.nf4 import is_nf4, nf4_of
from ..models.wrappers import base_of
from .optimizer import MasterOptimizer


class Adapter(NamedTuple):
    """LoRA adds `scaling * x @ a.T @ b.T` to one module's columns of the result."""

    module: int
    a: Tensor
    b: Tensor
    scaling: float
    low: Tensor
    """`x @ a.T`."""


class Product:
    """The modules' results side by side. Each is linear, bare or under plain LoRA, and all or none have a bias.

    Backward takes two calls, because the kernel that takes the input's gradient is the one that recomputes the input.
    Adapters write first where they can: reading the result would slow their thin products, but not the large one.
    """

    def __init__(self, modules: Sequence[Any], sums: MasterOptimizer) -> None:
        bases = [base_of(module) for module in modules]
        self._sums, self._weights = sums, [base.weight for base in bases]
        self._biases = [base.bias for base in bases if base.bias is not None]
        self._matrices = [nf4_of(base) if is_nf4(base) else base.weight for base in bases]
        self._is_quantized = any(map(is_nf4, bases))
        self._spans = list(itertools.pairwise([0, *itertools.accumulate(x.shape[0] for x in self._matrices)]))
        self._weight_sum, self._bias_sum = map(sums.joint_gradient_of, (self._weights, self._biases))
        self._adapted = [
            (index, module, {name: (a.weight, module.lora_B[name].weight) for name, a in module.lora_A.items()})
            for index, module in enumerate(modules)
            if module is not bases[index]
        ]

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, list[Adapter]]:
        """The result, added to `residual`, and the adapters that took part."""
        weight, bias = self._weight(x), _joined(self._biases) if self._biases else None
        adapters = self._adapters(x)
        each_module_has_one = [adapter.module for adapter in adapters] == list(range(len(self._spans)))
        if each_module_has_one and residual is None and bias is None:
            result = x.new_empty(len(x), len(weight))
            self._adapt(result, adapters, beta=0)
            return result.addmm_(x, weight.t()), adapters
        if residual is None:
            result = F.linear(x, weight, bias)
        else:
            result = torch.addmm(residual if bias is None else residual + bias, x, weight.t())
        self._adapt(result, adapters, beta=1)
        return result, adapters

    def input_gradient(
        self, grad: Tensor, adapters: list[Adapter], total: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The input's gradient, added to `total` in place, and that of each adapter's `low` before its scaling."""
        low_grads = [torch.mm(self._columns(grad, adapter.module), adapter.b) for adapter in adapters]
        if adapters:
            downs = _joined([adapter.a * adapter.scaling for adapter in adapters])
            total = _plus_product(total, _joined(low_grads, dim=1), downs)
        return _plus_product(total, grad, self._weight(grad)), low_grads

    def add_gradients(self, grad: Tensor, x: Tensor, adapters: list[Adapter], low_grads: list[Tensor]) -> None:
        """Those of the weights that train."""
        if self._weight_sum is not None and all(weight.requires_grad for weight in self._weights):
            add_product(self._weight_sum, grad.t(), x)
        else:
            for index, weight in enumerate(self._weights):
                if weight.requires_grad:
                    self._sums.add_product(weight, self._columns(grad, index), x)
        if self._bias_sum is not None and all(bias.requires_grad for bias in self._biases):
            self._bias_sum.add_(grad.sum(0, dtype=torch.float32))
        else:
            for index, bias in enumerate(self._biases):
                if bias.requires_grad:
                    self._sums.add_rows(bias, self._columns(grad, index))
        for (index, a, b, scaling, low), low_grad in zip(adapters, low_grads, strict=True):
            self._sums.add_product(a, low_grad, x, scaling)
            self._sums.add_product(b, self._columns(grad, index), low, scaling)

    def _adapters(self, x: Tensor) -> list[Adapter]:
        return [
            Adapter(index, *factors[name], module.scaling[name], F.linear(x, factors[name][0]))
            for index, module, factors in self._adapted
            if not (module.disable_adapters or module.merged)
            for name in module.active_adapters
            if name in factors
        ]

    def _adapt(self, result: Tensor, adapters: list[Adapter], beta: int) -> None:
        for index, _, b, scaling, low in adapters:
            self._columns(result, index).addmm_(low, b.t(), beta=beta, alpha=scaling)

    def _weight(self, like: Tensor) -> Tensor:
        """All the modules' as one matrix. Those in 4 bits are written out for each use, so only one is ever held."""
        if not self._is_quantized:
            return _joined(self._weights)
        joined = like.new_empty(self._spans[-1][1], self._matrices[0].shape[1])
        for (start, stop), matrix in zip(self._spans, self._matrices, strict=True):
            if isinstance(matrix, Nf4):
                dequantize_nf4(joined[start:stop], *matrix)
            else:
                joined[start:stop] = matrix
        return joined

    def _columns(self, values: Tensor, module: int) -> Tensor:
        start, stop = self._spans[module]
        return values if len(self._spans) == 1 else values.narrow(1, start, stop - start)


def _plus_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right) if total is None else total.addmm_(left, right)


def _joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    """Copied at each use, which costs less than a product for each part, and keeps no memory."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)

"""A plain layer, run from its description with a hand-written backward pass.

That is some forty launches, few enough for the host to stay ahead of a GPU with nothing compiled or recorded. So every
view, allocation and Python call here counts. A layer keeps for its backward pass only what a product or the attention
gave: the results of its norms and of its activation are computed again by the kernels that differentiate them.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..models.checks import why_not_stock
from ..models.nf4 import is_nf4
from ..models.spec import ACTIVATIONS, LayerSpec, Norm
from ..models.wrappers import base_of
from .optimizer import MasterOptimizer
from .product import Product
from .recurrent import PlainRecurrence
from .varlen import Attention, Layout

Backward = Callable[[Tensor], Tensor]
"""From the result's gradient to the input's. It adds the weights' gradients to their sums, and may be called once."""
HalfBackward = Callable[[Tensor], tuple[Tensor, Callable[[Tensor], None]]]
"""From the result's gradient to the input's, and to a function of the input that adds the weights' gradients."""


def is_stock(root: nn.Module) -> bool:
    """Whether nothing would be skipped by computing a module's result and gradient without calling it."""
    return not any(weight._backward_hooks for weight in root.parameters()) and not any(
        why_not_stock(module, name) or module._backward_hooks or module._backward_pre_hooks
        for name, module in root.named_modules(prefix="layer")
    )


def is_plain_norm(norm: Norm) -> bool:
    return not math.isnan(norm.eps) and is_stock(norm.module)


def is_plain(spec: LayerSpec) -> bool:
    """Whether `PlainLayer` computes what the layer does."""
    bases = [base_of(module) for module in (*spec.qkv, spec.output, *spec.gate_up, spec.down)]
    norms = spec.attention_norm, spec.mlp_norm, *spec.qk_norms, *spec.post_norms
    return (
        is_stock(spec.module)
        and type(spec.activation) in ACTIVATIONS
        and all(type(base) is nn.Linear or is_nf4(base) for base in bases)
        and len({base.bias is None for base in bases[: len(spec.qkv)]}) == 1
        and not any(math.isnan(norm.eps) for norm in norms)
        and len({norm.eps for norm in spec.qk_norms}) <= 1
    )


class PlainNorm:
    def __init__(self, norm: Norm, kernels: ModuleType, sums: MasterOptimizer) -> None:
        self._weight, self._eps, self._offset = norm.module.weight, norm.eps, norm.offset
        self._kernels, self._sums = kernels, sums

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.offset_rms_norm(x, self._weight, self._eps, self._offset)

    def backward(self, grad: Tensor, x: Tensor, residual_grad: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The gradient of `x` plus `residual_grad`, and the norm's result."""
        x_grad, normed, partial_sums = self._kernels.offset_rms_norm_backward(
            grad, x, self._weight, residual_grad, self._eps, self._offset
        )
        self._sums.add_rows(self._weight, partial_sums)
        return x_grad, normed

    def forward(self, x: Tensor) -> tuple[Tensor, Backward]:
        return self(x), lambda grad: self.backward(grad, x)[0]


class BlockEnd:
    """A block's last product, its norm if it has one, and the sum with the residual."""

    def __init__(self, module: Any, norm: PlainNorm | None, sums: MasterOptimizer) -> None:
        self._product, self._norm = Product([module], sums), norm

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, HalfBackward]:
        product, norm = self._product, self._norm
        result, adapters = product.forward(x, None if norm else residual)
        unnormed = result if norm else None

        def backward(grad: Tensor) -> tuple[Tensor, Callable[[Tensor], None]]:
            if norm and unnormed is not None:
                grad = norm.backward(grad, unnormed)[0]
            x_grad, low_grads = product.input_gradient(grad, adapters)
            return x_grad, lambda x: product.add_gradients(grad, x, adapters, low_grads)

        return norm(result).add_(residual) if norm else result, backward


class PlainAttention:
    """From the first product to the last one's input."""

    def __init__(self, spec: LayerSpec, kernels: ModuleType, sums: MasterOptimizer) -> None:
        self._kernels, self._sums, self._attention = kernels, sums, Attention.of(spec)
        self._qk_weights = [norm.module.weight for norm in spec.qk_norms]
        eps, offset = spec.qk_norms[0][1:] if spec.qk_norms else (0.0, 0.0)
        self._head_settings = self._qk_weights, self._attention.heads, self._attention.size, eps, offset

    def forward(self, qkv: Tensor, rope: list[Tensor], layout: Layout, keeps: bool) -> tuple[Tensor, Backward]:
        kernels, has_norms = self._kernels, bool(self._qk_weights)
        rotated = kernels.norm_rope(qkv, rope, *self._head_settings)
        attended, attention_backward = layout.forward(rotated, self._attention, keeps)
        # The norms' gradient needs their input. RoPE's alone does not.
        kept = qkv if has_norms else rotated

        def backward(grad: Tensor) -> Tensor:
            rotated = kernels.norm_rope(kept, rope, *self._head_settings) if has_norms else kept
            qkv_grad = attention_backward(grad, rotated)
            partial_sums = kernels.norm_rope_backward(qkv_grad, kept, rope, *self._head_settings)
            for weight, rows in zip(self._qk_weights, partial_sums, strict=True):
                self._sums.add_rows(weight, rows)
            return qkv_grad

        return attended, backward


class GatedAttention(PlainAttention):
    """Each head of q is followed by a gate on that head's result."""

    def forward(self, qkv: Tensor, rope: list[Tensor], layout: Layout, keeps: bool) -> tuple[Tensor, Backward]:
        heads, size = self._attention[:2]
        q_and_gate, kv = qkv.tensor_split([2 * heads * size], dim=1)
        q, gate = q_and_gate.unflatten(1, (heads, 2, size)).unbind(2)
        attended, attention_backward = super().forward(torch.cat((q.flatten(1), kv), dim=1), rope, layout, keeps)
        gate = gate.sigmoid().flatten(1)
        gated = attended * gate

        def backward(grad: Tensor) -> Tensor:
            q_grad, kv_grad = attention_backward(grad * gate).tensor_split([heads * size], dim=1)
            by_head = [x.unflatten(1, (heads, size)) for x in (q_grad, grad * gated * (1 - gate))]
            return torch.cat((torch.stack(by_head, dim=2).flatten(1), kv_grad), dim=1)

        return gated, backward


class PlainLayer:
    def __init__(self, spec: LayerSpec, kernels: ModuleType, sums: MasterOptimizer) -> None:
        """`kernels` is a back end of `custom_ops.rowwise`."""
        self._kernels, attention = kernels, GatedAttention if spec.has_output_gate else PlainAttention
        self._mixer = PlainRecurrence(spec.recurrence, sums) if spec.recurrence else attention(spec, kernels, sums)
        self._attention_norm = PlainNorm(spec.attention_norm, kernels, sums)
        self._mlp_norm = PlainNorm(spec.mlp_norm, kernels, sums)
        post_norms = [PlainNorm(norm, kernels, sums) for norm in spec.post_norms] or (None, None)
        self._qkv, self._gate_up = Product(spec.qkv, sums), [Product([module], sums) for module in spec.gate_up]
        self._output, self._down = BlockEnd(spec.output, post_norms[0], sums), BlockEnd(spec.down, post_norms[1], sums)
        self._activation = ACTIVATIONS[type(spec.activation)]

    def forward(self, hidden: Tensor, rope: list[Tensor], layout: Any, keeps: bool) -> tuple[Tensor, Backward]:
        """The backward pass may be called only if `keeps`."""
        hidden, mixer_backward = self._mix(hidden, rope, layout, keeps)
        hidden, mlp_backward = self._mlp(hidden)
        return hidden, lambda grad: mixer_backward(mlp_backward(grad))

    def _mix(self, hidden: Tensor, rope: list[Tensor], layout: Any, keeps: bool) -> tuple[Tensor, Backward]:
        qkv, adapters = self._qkv.forward(self._attention_norm(hidden))
        mixed, mixer_backward = self._mixer.forward(qkv, rope, layout, keeps)
        result, output_backward = self._output.forward(mixed, hidden)

        def backward(grad: Tensor) -> Tensor:
            mixed_grad, add_output_gradients = output_backward(grad)
            add_output_gradients(mixed)
            qkv_grad = mixer_backward(mixed_grad)
            normed_grad, low_grads = self._qkv.input_gradient(qkv_grad, adapters)
            hidden_grad, normed = self._attention_norm.backward(normed_grad, hidden, grad)
            self._qkv.add_gradients(qkv_grad, normed, adapters, low_grads)
            return hidden_grad

        return result, backward

    def _mlp(self, hidden: Tensor) -> tuple[Tensor, Backward]:
        normed = self._mlp_norm(hidden)
        parts = [(product, *product.forward(normed)) for product in self._gate_up]
        gate, up = (parts[0][1], parts[1][1]) if len(parts) == 2 else parts[0][1].chunk(2, dim=1)
        result, down_backward = self._down.forward(self._kernels.gated_activation(gate, up, self._activation), hidden)

        def backward(grad: Tensor) -> Tensor:
            activated, add_down_gradients = down_backward(grad)
            # In place: `activated` turns from a gradient into the activation's result, and the parts into gradients.
            self._kernels.gated_activation_backward(activated, gate, up, self._activation)
            add_down_gradients(activated)
            normed_grad: Any = None
            all_low_grads = []
            for product, part_grad, adapters in parts:
                normed_grad, low_grads = product.input_gradient(part_grad, adapters, normed_grad)
                all_low_grads.append(low_grads)
            hidden_grad, normed = self._mlp_norm.backward(normed_grad, hidden, grad)
            for (product, part_grad, adapters), low_grads in zip(parts, all_low_grads, strict=True):
                product.add_gradients(part_grad, normed, adapters, low_grads)
            return hidden_grad

        return result, backward


class ByHand(torch.autograd.Function):
    """Puts a forward pass that gives its own backward pass into autograd's graph, among transformers' layers."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Callable[[Tensor], tuple[Tensor, Backward]], recomputes: bool) -> Tensor:
        x = x.contiguous()
        result, backward = forward(x)
        ctx.differentiate = (lambda grad: forward(x)[1](grad)) if recomputes else backward
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        # Taken from the graph, which would hold every layer's activations until the last layer is done.
        differentiate, ctx.differentiate = ctx.differentiate, None
        return differentiate(grad.contiguous()), None, None

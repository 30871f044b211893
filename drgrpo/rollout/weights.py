"""The model's weights as the engine reads them, at addresses that stay the same from call to call.

A tensor that can be used as it is, is the model's own. One that is merged or cast, or takes in LoRA or the gains of the
RMSNorm before it, is written again at every call. So none is ever stale, and the model's are never altered.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..models.recurrence import Recurrence
from ..models.rope import paired_order
from ..models.spec import LayerSpec, ModelSpec, Norm


class Layer(NamedTuple):
    qkv: Tensor
    output: Tensor
    gate_up: Tensor
    down: Tensor
    qk_norm: Tensor | None = None
    qkv_bias: Tensor | None = None
    output_bias: Tensor | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    output_norm: Tensor | None = None
    down_norm: Tensor | None = None
    # Of a recurrent layer, whose first products are in `qkv`.
    conv: Tensor | None = None
    conv_bias: Tensor | None = None
    log_rate: Tensor | None = None
    step_bias: Tensor | None = None
    delta_norm: Tensor | None = None


class Weights(NamedTuple):
    layers: list[Layer]
    embedding: Tensor
    norm: Tensor
    head: Tensor
    embedding_scale: Tensor | None = None

    @property
    def identity(self) -> list[Any]:
        """Equal for two sets of weights if a CUDA graph recorded on one reads the other."""
        tensors = [*self[1:], *(x for layer in self.layers for x in layer)]
        return [None if x is None else (x.data_ptr(), x.shape, x.dtype) for x in tensors]


class _Part(NamedTuple):
    """A parameter, plus `scale * up @ down` for each LoRA adapter on it, with its columns times `gains`.

    `offset` is added to it, and `order` picks its rows.
    """

    base: Tensor
    adapters: tuple[tuple[float, Tensor, Tensor], ...] = ()
    gains: Tensor | None = None
    offset: float = 0.0
    order: Tensor | None = None

    @property
    def is_plain(self) -> bool:
        return not (self.adapters or self.offset) and self.gains is None and self.order is None

    @property
    def rows(self) -> int:
        return len(self.base if self.order is None else self.order)


class WeightReader:
    def __init__(self) -> None:
        self._copies: dict[tuple[int, str], Tensor] = {}

    def read(self, spec: ModelSpec, dtype: torch.dtype) -> Weights:
        embedding, head = _part(spec.embedding), _part(spec.head)
        outer = {"embedding": [embedding], "norm": [_gains(spec.norm)]}
        if spec.embedding_scale is not None:
            outer["embedding_scale"] = [_Part(spec.embedding_scale.view(1))]
        if head.base is not embedding.base or head.adapters:
            outer["head"] = [head]
        groups = [*map(_layer_parts, spec.layers), outer]
        previous, self._copies = self._copies, {}
        tensors: list[dict[str, Tensor]] = [{} for _ in groups]
        targets: list[tuple[Tensor, _Part]] = []
        for index, group in enumerate(groups):
            for name, parts in group.items():
                base = parts[0].base
                if len(parts) == 1 and parts[0].is_plain and base.dtype == dtype and base.is_contiguous():
                    tensors[index][name] = base.detach()
                    continue
                sizes = [part.rows for part in parts]
                shape, copy = (sum(sizes), *base.shape[1:]), previous.pop((index, name), None)
                if copy is None or (copy.shape, copy.dtype, copy.device) != (shape, dtype, base.device):
                    copy = torch.empty(shape, dtype=dtype, device=base.device)
                tensors[index][name] = self._copies[index, name] = copy
                targets += zip(copy.split(sizes), parts, strict=True)
        _write(targets)
        tensors[-1].setdefault("head", tensors[-1]["embedding"])
        return Weights([Layer(**layer) for layer in tensors[:-1]], **tensors[-1])


def _part(module: Any, gains: Tensor | None = None) -> _Part:
    if not hasattr(module, "lora_A") or module.merged or module.disable_adapters:
        return _Part(module.weight, (), gains)
    active = [name for name in module.active_adapters if name in module.lora_A]
    adapters = [(module.scaling[name], module.lora_B[name].weight, module.lora_A[name].weight) for name in active]
    return _Part(module.weight, tuple(adapters), gains)


def _gains(norm: Norm) -> _Part:
    return _Part(norm.module.weight, offset=norm.offset)


def _folded_gains(norm: Norm) -> Tensor:
    return norm.module.weight.float() + norm.offset if norm.offset else norm.module.weight


def _layer_parts(layer: LayerSpec) -> dict[str, list[_Part]]:
    """The fields of `Layer`, each as the parts to join along dimension 0."""
    products = {"qkv": layer.qkv, "output": (layer.output,), "gate_up": layer.gate_up, "down": (layer.down,)}
    gains = {"qkv": _folded_gains(layer.attention_norm), "gate_up": _folded_gains(layer.mlp_norm)}
    found = {}
    for name, modules in products.items():
        found[name] = [_part(module, gains.get(name)) for module in modules]
        if any(module.bias is not None for module in modules):
            biases = [m.weight.new_zeros(len(m.weight)) if m.bias is None else m.bias for m in modules]
            found[f"{name}_bias"] = [_Part(bias) for bias in biases]
    for name, norm in zip(("output_norm", "down_norm"), layer.post_norms, strict=False):
        found[name] = [_gains(norm)]
    return found | (_recurrence_parts(layer.recurrence) if layer.recurrence else _attention_parts(layer, found))


def _attention_parts(layer: LayerSpec, found: dict[str, list[_Part]]) -> dict[str, list[_Part]]:
    """The norms of q and k, and the first products again if their rows must be in another order."""
    (heads, kv_heads, size), device = layer.heads, layer.output.weight.device
    turning = layer.rope.size if layer.rope else size
    parts, gains = {}, [_gains(norm) for norm in layer.qk_norms]
    if turning < size or layer.has_output_gate:
        dimensions = paired_order(size, turning, device)
        gains = [part._replace(base=part.base[dimensions]) for part in gains]
        parts = {name: _reordered(found[name], layer, dimensions) for name in found.keys() & {"qkv", "qkv_bias"}}
    if gains:
        parts["qk_norm"] = [
            x._replace(base=x.base.expand(n, -1)) for x, n in zip(gains, (heads, kv_heads), strict=True)
        ]
    return parts


def _reordered(qkv: list[_Part], layer: LayerSpec, dimensions: Tensor) -> list[_Part]:
    """q and k with their heads' dimensions in this order, then v, and then any gates, which lie among q's heads."""
    first = qkv[0]
    rows = torch.arange(first.rows, device=dimensions.device).view(-1, len(dimensions))
    if len(qkv) == 1:
        kv_heads = layer.heads[1]
        rows[:-kv_heads] = rows[:-kv_heads, dimensions]
        return [first._replace(order=rows.flatten())]
    _, k, v = qkv
    k_rows = torch.arange(k.rows, device=dimensions.device).view(-1, len(dimensions))
    q_rows, gates = (rows[::2], [first._replace(order=rows[1::2].flatten())]) if layer.has_output_gate else (rows, [])
    q, k = (part._replace(order=own[:, dimensions].flatten()) for part, own in ((first, q_rows), (k, k_rows)))
    return [q, k, v, *gates]


def _recurrence_parts(recurrence: Recurrence) -> dict[str, list[_Part]]:
    tensors = {"conv": recurrence.conv.weight[:, 0], "conv_bias": recurrence.conv.bias}
    if delta := recurrence.delta:
        tensors |= {"log_rate": delta.log_rate, "step_bias": delta.step_bias, "delta_norm": delta.norm.weight}
    return {name: [_Part(tensor)] for name, tensor in tensors.items() if tensor is not None}


def _write(targets: list[tuple[Tensor, _Part]]) -> None:
    plain = [(target, part.base) for target, part in targets if part.is_plain]
    if plain:
        torch._foreach_copy_([target for target, _ in plain], [base for _, base in plain])
    for target, part in targets:
        if not part.is_plain:
            merged = part.base.float() + part.offset if part.offset else part.base
            for scale, up, down in part.adapters:
                merged = torch.addmm(merged.float(), up.float(), down.float(), alpha=scale)
            merged = merged if part.order is None else merged[part.order]
            torch.mul(merged, 1 if part.gains is None else part.gains, out=target)

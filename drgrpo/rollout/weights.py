"""The model's weights as the engine reads them, at addresses that stay the same from call to call.

A tensor that can be used as it is, is the model's own. One that is merged or cast, or takes in LoRA or the gains of the
RMSNorm before it, is written again at every call. So none is ever stale, and the model's are never altered.
Weights in 4 bits are always the model's own, and only what goes with them is copied.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from custom_ops import Nf4

from ..models.nf4 import is_nf4, nf4_of
from ..models.recurrence import Recurrence
from ..models.rope import paired_order
from ..models.spec import LayerSpec, ModelSpec, Norm
from ..models.wrappers import base_of
from .unmerged import Unmerged

Matrix = Tensor | Unmerged


class Layer(NamedTuple):
    qkv: Matrix
    output: Matrix
    gate_up: Matrix
    down: Matrix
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

    @property
    def kind(self) -> tuple[Any, ...]:
        """Equal for two layers whose weights differ only in their values."""
        return tuple(None if x is None else (x.shape, x.dtype) for x in _tensors(self))


class Weights(NamedTuple):
    layers: list[Layer]
    embedding: Tensor
    norm: Tensor
    head: Tensor
    embedding_scale: Tensor | None = None

    @property
    def identity(self) -> list[Any]:
        """Equal for two sets of weights if a CUDA graph recorded on one reads the other."""
        tensors = _tensors((*self[1:], *(x for layer in self.layers for x in layer)))
        return [None if x is None else (x.data_ptr(), x.shape, x.dtype) for x in tensors]


def _tensors(fields: Iterable[Matrix | None]) -> list[Tensor | None]:
    return [x for field in fields for x in (field.tensors() if isinstance(field, Unmerged) else (field,))]


class _Part(NamedTuple):
    """A parameter, plus `scale * up @ down` for each LoRA adapter on it, with its columns times `gains`.

    `offset` is added to it, and `order` picks its rows. If there is `nf4`, that is what the parameter stands for.
    """

    base: Tensor
    adapters: tuple[tuple[float, Tensor, Tensor], ...] = ()
    gains: Tensor | None = None
    offset: float = 0.0
    order: Tensor | None = None
    nf4: Nf4 | None = None

    @property
    def is_plain(self) -> bool:
        return not (self.adapters or self.offset) and self.gains is None and self.order is None

    @property
    def rows(self) -> int:
        return self.stored_rows if self.order is None else len(self.order)

    @property
    def stored_rows(self) -> int:
        return (self.nf4 or self.base).shape[0]


_Key = tuple[int | str, ...]


class WeightReader:
    def __init__(self) -> None:
        self._copies: dict[_Key, Tensor] = {}
        self._previous: dict[_Key, Tensor] = {}

    def read(self, spec: ModelSpec, dtype: torch.dtype) -> Weights:
        embedding, head = _part(spec.embedding), _part(spec.head)
        outer = {"embedding": [embedding], "norm": [_gains(spec.norm)]}
        if spec.embedding_scale is not None:
            outer["embedding_scale"] = [_Part(spec.embedding_scale.view(1))]
        if head.base is not embedding.base or head.adapters:
            outer["head"] = [head]
        groups = [*map(_layer_parts, spec.layers), outer]
        self._previous, self._copies = self._copies, {}
        fields: list[dict[str, Any]] = [{} for _ in groups]
        targets: list[tuple[Tensor, _Part]] = []
        for index, group in enumerate(groups):
            for name, parts in group.items():
                base = parts[0].base
                if any(part.nf4 for part in parts):
                    fields[index][name] = self._unmerged((index, name), parts, dtype)
                elif len(parts) == 1 and parts[0].is_plain and base.dtype == dtype and base.is_contiguous():
                    fields[index][name] = base.detach()
                else:
                    sizes = [part.rows for part in parts]
                    copy = self._buffer((index, name), (sum(sizes), *base.shape[1:]), dtype, base.device)
                    fields[index][name] = copy
                    targets += zip(copy.split(sizes), parts, strict=True)
        self._previous = {}
        _write(targets)
        fields[-1].setdefault("head", fields[-1]["embedding"])
        return Weights([Layer(**layer) for layer in fields[:-1]], **fields[-1])

    def _buffer(self, key: _Key, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """The one that the last call had for this key, if it still fits."""
        copy = self._previous.pop(key, None)
        if copy is None or (copy.shape, copy.dtype, copy.device) != (shape, dtype, device):
            copy = torch.empty(shape, dtype=dtype, device=device)
        self._copies[key] = copy
        return copy

    def _unmerged(self, key: _Key, parts: list[_Part], dtype: torch.dtype) -> Unmerged:
        def kept(name: int | str, value: Tensor, dtype: torch.dtype) -> Tensor:
            return self._buffer((*key, name), value.shape, dtype, value.device).copy_(value)

        # Two parts may pick their rows from one module.
        modules = list({id(part.base): part for part in parts}.values())
        bases = tuple(part.nf4 or kept(index, part.base, dtype) for index, part in enumerate(modules))
        extras = {}
        if (gains := parts[0].gains) is not None:
            extras["gains"] = kept("gains", gains, torch.float32)
        if any(part.adapters for part in modules):
            a, b = _joined_adapters(modules)
            extras |= {"lora_a": kept("a", a, dtype), "lora_b": kept("b", b, dtype)}
        if any(part.order is not None for part in parts):
            extras["order"] = kept("order", _joined_order(parts, modules), torch.int64)
        return Unmerged(bases, **extras)


def _joined_adapters(modules: list[_Part]) -> tuple[Tensor, Tensor]:
    """The two factors of one adapter that does the work of all."""
    a = torch.cat([down for part in modules for _, _, down in part.adapters])
    blocks = [
        torch.cat([scale * up for scale, up, _ in part.adapters] or [a.new_empty(part.stored_rows, 0)], dim=1)
        for part in modules
    ]
    return a, torch.block_diag(*blocks)


def _joined_order(parts: list[_Part], modules: list[_Part]) -> Tensor:
    """The parts' rows, as places among those of all the modules."""
    sizes = [module.stored_rows for module in modules]
    places = torch.arange(sum(sizes), device=parts[0].base.device).split(sizes)
    places_of = {id(module.base): own for module, own in zip(modules, places, strict=True)}
    return torch.cat([places_of[id(part.base)][... if part.order is None else part.order] for part in parts])


def _part(module: Any, gains: Tensor | None = None) -> _Part:
    layer = base_of(module)
    part = _Part(layer.weight, gains=gains, nf4=nf4_of(layer) if is_nf4(layer) else None)
    if module is layer or module.merged or module.disable_adapters:
        return part
    active = [name for name in module.active_adapters if name in module.lora_A]
    adapters = [(module.scaling[name], module.lora_B[name].weight, module.lora_A[name].weight) for name in active]
    return part._replace(adapters=tuple(adapters))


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
            biases = [m.weight.new_zeros(m.out_features) if m.bias is None else m.bias for m in modules]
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
            _merge(target, part)


def _merge(target: Tensor, part: _Part) -> None:
    """The adapters go first, so that the base is rounded only once and needs no float32 copy."""

    def ordered(rows: Tensor) -> Tensor:
        return rows if part.order is None else rows[part.order]

    base, gains = ordered(part.base.float() + part.offset if part.offset else part.base), part.gains
    for index, (scale, up, down) in enumerate(part.adapters):
        down = down if gains is None else down.float() * gains
        # The first overwrites what the last call left.
        target.addmm_(ordered(up).to(target.dtype), down.to(target.dtype), beta=min(index, 1), alpha=scale)
    if not part.adapters:
        torch.mul(base, 1 if gains is None else gains, out=target)
    elif gains is None:
        target.add_(base)
    else:
        target.addcmul_(base, gains)

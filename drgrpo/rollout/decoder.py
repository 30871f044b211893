"""The transformer, over a paged cache: prefill for any number of tokens, and a decode step for one token a row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

import custom_ops as ops

from ..models.recurrence import RecurrenceShape
from ..models.spec import LayerShape, Shape
from .unmerged import Unmerged
from .weights import Layer, Matrix, Weights

Attend = Callable[[int, Tensor, Tensor], Tensor]
"""From a layer's index, its q and k heads side by side before their norm, and its v heads, to its attention."""


class Places(NamedTuple):
    """Where each row is in the cache, as `paged_attention` takes it."""

    page_tables: Tensor
    shared_pages: Tensor
    """Both have the model's page tables along their first dimension."""
    first_slot: Tensor
    slot: Tensor


class Packed(NamedTuple):
    """Some rows' new tokens one after another, and then where each row is, as `prefill_attention` takes it."""

    tokens: Tensor
    positions: Tensor
    page_tables: Tensor
    first_slot: Tensor
    slot: Tensor
    starts: Tensor
    lengths: Tensor
    state_index: Tensor


class States(NamedTuple):
    """Each row's place among the states of recurrent layers, and where its tokens are, as `causal_conv` takes it."""

    places: Tensor
    lengths: Tensor
    starts: Tensor | None = None


@dataclass(frozen=True)
class Decoder:
    shape: Shape
    weights: Weights
    rope: Tensor
    """[positions, tables, 2, head size]"""
    cache: list[tuple[Tensor, ...]]
    """Each layer's keys and values [pages, KV heads, PAGE_SIZE, head size], or histories, states and backlogs."""
    tables: list[int]
    """Each layer's page table."""

    def abridged(self) -> "Decoder":
        """One layer of each kind, which between them call every kernel that the whole does."""
        layers = zip(self.shape.layers, self.weights.layers, strict=True)
        kept = {(shape, layer.kind): index for index, (shape, layer) in enumerate(layers)}.values()
        shape = self.shape._replace(layers=tuple(self.shape.layers[index] for index in kept))
        weights = self.weights._replace(layers=[self.weights.layers[index] for index in kept])
        cache, tables = [self.cache[index] for index in kept], [self.tables[index] for index in kept]
        return Decoder(shape, weights, self.rope, cache, tables)

    def decode(self, tokens: Tensor, positions: Tensor, places: Places, state_index: Tensor) -> Tensor:
        """The logits after one more token a row."""
        residual = self._embed(tokens)
        # An idle row's slot is -1, so it has no real token.
        states = States(state_index, places.slot + 1) if self.shape.recurrences else None
        self.run_layers(residual, self.paged_attention(positions, places), states)
        return F.linear(ops.rms_norm(residual, self.weights.norm, self.shape.eps), self.weights.head)

    def paged_attention(self, positions: Tensor, places: Places) -> Attend:
        rope, (page_tables, shared_pages, first_slot, slot) = self.rope[positions], places
        # A window that no row can outrun costs no launch.
        windows = {layer.window for layer in self.shape.layers if layer.window < len(self.rope)}
        firsts = {window: first_slot.maximum(slot - (int(window) - 1)) for window in windows}

        def attend(index: int, qk: Tensor, v: Tensor) -> Tensor:
            layer, (keys, values), table = self.shape.layers[index], self.cache[index], self.tables[index]
            q, k = qk.split((layer.heads, layer.kv_heads), dim=-2)
            (cos, sin), first = rope[:, layer.rope].unbind(1), firsts.get(layer.window, first_slot)
            options = layer.scale, shared_pages[table], self.weights.layers[index].qk_norm, layer.qk_eps
            return ops.paged_attention(q, k, v, cos, sin, keys, values, page_tables[table], first, slot, *options)

        return attend

    def prefill(self, packed: Packed) -> None:
        """Store the tokens' keys and values, and move any states past them."""
        rope = self.rope[packed.positions].permute(1, 2, 0, 3).contiguous()
        places = packed.first_slot, packed.slot, packed.starts, packed.lengths

        def attend(index: int, qk: Tensor, v: Tensor) -> Tensor:
            layer, (keys, values) = self.shape.layers[index], self.cache[index]
            q, k = qk.split((layer.heads, layer.kv_heads), dim=-2)
            (cos, sin), window = rope[layer.rope], int(min(layer.window, len(self.rope)))
            options = layer.scale, window, self.weights.layers[index].qk_norm, layer.qk_eps
            table = packed.page_tables[self.tables[index]]
            return ops.prefill_attention(q, k, v, cos, sin, keys, values, table, *places, *options)

        self.run_layers(self._embed(packed.tokens), attend, States(packed.state_index, packed.lengths, packed.starts))

    def run_layers(self, residual: Tensor, attend: Attend, states: States | None = None) -> None:
        """Add every layer's output to `residual` [tokens, hidden]."""
        for index, (shape, layer) in enumerate(zip(self.shape.layers, self.weights.layers, strict=True)):
            qkv = _project(residual, layer, shape)
            if shape.recurrence:
                assert states is not None
                mixed = _recur(qkv, layer, shape.recurrence, self.cache[index], states)
            else:
                mixed = _attend(qkv, shape, index, attend)
            _add(residual, mixed, layer.output, layer.output_bias, layer.output_norm, shape.post_eps[0])
            inner = _gate(residual, layer, shape)
            _add(residual, inner, layer.down, layer.down_bias, layer.down_norm, shape.post_eps[1])

    def copy_states(self, sources: Tensor, targets: Tensor) -> None:
        for layer, stored in zip(self.shape.layers, self.cache, strict=True):
            for by_state in stored if layer.recurrence else ():
                by_state[targets] = by_state[sources]

    def _embed(self, tokens: Tensor) -> Tensor:
        embedded, scale = F.embedding(tokens, self.weights.embedding), self.weights.embedding_scale
        return embedded if scale is None else embedded * scale


def _project(residual: Tensor, layer: Layer, shape: LayerShape) -> Tensor:
    """A layer's first norm and product."""
    if isinstance(layer.qkv, Unmerged):
        return layer.qkv.norm_linear(residual, layer.qkv_bias, shape.attention_eps)
    return ops.norm_linear(residual, layer.qkv, layer.qkv_bias, shape.attention_eps, gated=False)


def _attend(qkv: Tensor, shape: LayerShape, index: int, attend: Attend) -> Tensor:
    """Attention, from its first product to its last one's input."""
    qk_heads = shape.heads + shape.kv_heads
    qk, v, gate = qkv.unflatten(1, (-1, shape.head_size)).tensor_split((qk_heads, qk_heads + shape.kv_heads), dim=1)
    attended = attend(index, qk, v)
    return (attended * gate.sigmoid() if shape.has_output_gate else attended).flatten(1)


def _recur(x: Tensor, layer: Layer, shape: RecurrenceShape, stored: tuple[Tensor, ...], states: States) -> Tensor:
    """A recurrence, from its first product to its last one's input."""
    histories, *of_the_rule = stored
    if not shape.heads:
        return ops.causal_conv(x, layer.conv, layer.conv_bias, histories, *states, gated=True)
    qkv, norm_gate, gates = x.split((shape.channels, shape.heads * shape.value_size, 2 * shape.heads), dim=1)
    qkv = ops.causal_conv(qkv, layer.conv, layer.conv_bias, histories, *states, gated=False)
    heads = ops.gated_delta(qkv, gates, layer.log_rate, layer.step_bias, *of_the_rule, *states)
    return ops.gated_norm(heads, norm_gate.reshape(heads.shape), layer.delta_norm, shape.eps).flatten(1)


def _gate(residual: Tensor, layer: Layer, shape: LayerShape) -> Tensor:
    """The MLP, from its norm to its down projection's input."""
    if isinstance(layer.gate_up, Unmerged):
        product = layer.gate_up.norm_linear(residual, layer.gate_up_bias, shape.mlp_eps)
        return ops.gated_activation(*product.chunk(2, dim=1), shape.activation)
    is_gelu = shape.activation == "gelu_tanh"
    return ops.norm_linear(residual, layer.gate_up, layer.gate_up_bias, shape.mlp_eps, gated=True, gelu=is_gelu)


def _add(residual: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None, gains: Tensor | None, eps: float) -> None:
    """Add a block's last product, through a norm if there are `gains`."""
    if gains is not None:
        product = weight.linear(x, bias) if isinstance(weight, Unmerged) else ops.plain_linear(x, weight, bias)
        ops.add_rms_norm(product, gains, eps, residual)
    elif isinstance(weight, Unmerged):
        weight.add_linear(x, bias, residual)
    else:
        ops.add_linear(x, weight, bias, residual)

"""A model of a known family, described a layer at a time. The engine and the update read it through this alone."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh, SiLUActivation

from . import gemma3, lfm2, llama, mistral, phi3, qwen2, qwen3, qwen3_5, smollm3
from .family import Family
from .recurrence import Recurrence, RecurrenceShape
from .rope import Rope
from .wrappers import causal_lm

FAMILIES = tuple(file.FAMILY for file in (qwen2, qwen3, llama, mistral, smollm3, phi3, gemma3, lfm2, qwen3_5))
FAMILY_NAMES = f"{', '.join(family.name for family in FAMILIES[:-1])} and {FAMILIES[-1].name}"

Activation = Literal["silu", "gelu_tanh"]
ACTIVATIONS: dict[type, Activation] = {nn.SiLU: "silu", SiLUActivation: "silu", GELUTanh: "gelu_tanh"}
_SILU = nn.SiLU()


class LayerShape(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    scale: float
    attention_eps: float
    qk_eps: float
    mlp_eps: float
    post_eps: tuple[float, float] = (0.0, 0.0)
    activation: Activation = "silu"
    window: float = math.inf
    """How many tokens a token attends to, itself included."""
    rope: int = 0
    """Its place in `ModelSpec.rope_tables`."""
    has_output_gate: bool = False
    recurrence: RecurrenceShape | None = None
    """In the place of attention, which then has no heads."""


class Shape(NamedTuple):
    """A model's numbers, without its weights."""

    vocabulary: int
    hidden: int
    eps: float
    layers: tuple[LayerShape, ...]

    @property
    def recurrences(self) -> list[RecurrenceShape]:
        return [layer.recurrence for layer in self.layers if layer.recurrence]


class Norm(NamedTuple):
    """An RMSNorm whose gains are `offset + module.weight`."""

    module: Any
    eps: float
    offset: float


class LayerSpec(NamedTuple):
    """A layer's modules, in the order in which they run."""

    module: Any
    attention_norm: Norm
    qkv: tuple[Any, ...]
    qk_norms: tuple[Norm, ...]
    rope: Rope | None
    window: float
    output: Any
    mlp_norm: Norm
    gate_up: tuple[Any, ...]
    activation: Any
    down: Any
    post_norms: tuple[Norm, ...]
    has_output_gate: bool = False
    recurrence: Recurrence | None = None
    """In the place of attention. `qkv` and `output` are then its products."""

    @property
    def mixer(self) -> Any:
        """The module through which a token reads those before it."""
        return self.recurrence.module if self.recurrence else self.module.self_attn

    @property
    def heads(self) -> tuple[int, int, int]:
        """Query heads, KV heads, and their size. From the modules, which a user may have changed."""
        if self.recurrence:
            return 0, 0, 0
        size = self.module.self_attn.head_dim
        queries, total = self.output.in_features // size, sum(product.out_features for product in self.qkv) // size
        return queries, (total - queries * (1 + self.has_output_gate)) // 2, size


class ModelSpec(NamedTuple):
    config: Any
    embedding: Any
    embedding_scale: Tensor | None
    layers: list[LayerSpec]
    norm: Norm
    head: Any

    @property
    def shape(self) -> Shape:
        vocabulary, hidden = self.embedding.weight.shape
        ropes = self.ropes
        return Shape(vocabulary, hidden, self.norm.eps, tuple(_shape_of(layer, ropes) for layer in self.layers))

    @property
    def ropes(self) -> list[Rope | None]:
        return list(dict.fromkeys(layer.rope for layer in self.layers if not layer.recurrence))

    @property
    def head_size(self) -> int:
        return max(layer.heads[2] for layer in self.layers)

    @property
    def window(self) -> float:
        """The longest sequence that no layer's sliding window cuts."""
        return min(layer.window for layer in self.layers)

    @property
    def fixed_rope_length(self) -> Any:
        """Past this many tokens, RoPE's frequencies depend on the sequence's length."""
        return min((rope.fixed_length for rope in self.ropes if rope), default=math.inf)

    def rope_tables(self, length: int, dtype: torch.dtype) -> Tensor:
        """[positions, tables, 2, head size]: cosines and sines, up to `length` or where they would change."""
        length, size = min(length, self.fixed_rope_length), self.head_size
        unturned = self.embedding.weight.new_zeros(length, 2, size, dtype=dtype)
        unturned[:, 0] = 1
        return torch.stack([rope.table(length, size, dtype) if rope else unturned for rope in self.ropes], dim=1)

    def rope_identity(self) -> list[tuple[float, ...]]:
        """Equal as long as `rope_tables` is."""
        return [rope.identity() if rope else () for rope in self.ropes]


def family_of(model: Any) -> Family | None:
    """None for a subclass too, or remote code of the same name, which may compute something else."""
    model = causal_lm(model)
    return next((family for family in FAMILIES if family.is_class(model, family.causal_lm, family.with_vision)), None)


def related_family(model: Any) -> Family | None:
    """That whose file has the class of this model, or one of its bases."""
    homes = {base.__module__ for base in type(model).__mro__}
    return next((family for family in FAMILIES if family.home in homes), None)


def trunk_of(model: Any) -> Any:
    """Of a model of a known family: its text model, without the head."""
    inner = causal_lm(model).model
    return getattr(inner, "language_model", inner)


def describe(model: Any) -> ModelSpec:
    family, trunk = family_of(model), trunk_of(model)
    assert family is not None
    count, embedding = min(trunk.config.num_hidden_layers, len(trunk.layers)), trunk.embed_tokens
    layers = [_describe_layer(family, trunk, index) for index in range(count)]
    # An adapter on the embedding scales by itself.
    scale = embedding.embed_scale if family.is_class(embedding, family.embedding) else None
    norm = _norm(family, getattr(trunk, family.final_norm))
    return ModelSpec(trunk.config, embedding, scale, layers, norm, causal_lm(model).lm_head)


def _describe_layer(family: Family, trunk: Any, index: int) -> LayerSpec:
    layer = trunk.layers[index]
    mlp = getattr(layer, family.mlp)
    return LayerSpec(
        module=layer,
        attention_norm=_norm(family, getattr(layer, family.attention_norm)),
        **_describe_mixer(family, trunk, index),
        window=family.window(trunk.config, index) or math.inf,
        mlp_norm=_norm(family, getattr(layer, family.mlp_norm)),
        gate_up=tuple(getattr(mlp, name) for name in family.gate_up),
        activation=getattr(mlp, family.activation) if family.activation else _SILU,
        down=getattr(mlp, family.down),
        post_norms=tuple(_norm(family, getattr(layer, name)) for name in family.post_norms),
    )


def _describe_mixer(family: Family, trunk: Any, index: int) -> dict[str, Any]:
    """The fields of `LayerSpec` that say how a token reads those before it."""
    layer = trunk.layers[index]
    if family.recurrence and not hasattr(layer, "self_attn"):
        mixer = family.recurrence(layer)
        return {"qkv": mixer.inputs, "qk_norms": (), "rope": None, "output": mixer.output, "recurrence": mixer}
    attention, rope = layer.self_attn, family.rope(trunk.config, index)
    return {
        "qkv": tuple(getattr(attention, name) for name in family.qkv),
        "qk_norms": tuple(_norm(family, getattr(attention, name)) for name in family.qk_norms),
        "rope": None if rope is None else Rope(trunk.rotary_emb, rope, family.rope_axes),
        "output": getattr(attention, family.output),
        "has_output_gate": family.has_output_gate,
    }


def _norm(family: Family, module: Any) -> Norm:
    """The update calls whatever module stands here, and the engine refuses one that has no epsilon."""
    return Norm(module, getattr(module, family.eps, math.nan), family.gain_offset)


def _shape_of(layer: LayerSpec, ropes: list[Rope | None]) -> LayerShape:
    post_norms = layer.post_norms
    return LayerShape(
        *layer.heads,
        mlp=layer.down.in_features,
        scale=0.0 if layer.recurrence else layer.module.self_attn.scaling,
        attention_eps=layer.attention_norm.eps,
        qk_eps=layer.qk_norms[0].eps if layer.qk_norms else 0.0,
        mlp_eps=layer.mlp_norm.eps,
        post_eps=(post_norms[0].eps, post_norms[1].eps) if post_norms else (0.0, 0.0),
        activation=ACTIVATIONS[type(layer.activation)],
        window=layer.window,
        rope=0 if layer.recurrence else ropes.index(layer.rope),
        has_output_gate=layer.has_output_gate,
        recurrence=layer.recurrence.shape if layer.recurrence else None,
    )

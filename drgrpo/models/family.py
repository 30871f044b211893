"""What sets one family of models apart from the others. The defaults are Llama's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .recurrence import Recurrence

RopeKey = tuple[str, ...]
"""What the model's rotary embedding takes after the positions, to give one of its tables."""


@dataclass(frozen=True)
class Family:
    """Layers of RMSNorm, attention with RoPE, RMSNorm and a gated MLP."""

    name: str
    folder: str
    """Of `transformers.models`. Its classes go by name, since importing a family's file may take seconds."""
    causal_lm: str
    attention: str
    with_vision: str | None = None
    """The class that has the same text model as `model.language_model`, beside a vision tower."""
    embedding: str | None = None
    """One that multiplies by its `embed_scale`."""
    recurrence: Callable[[Any], Recurrence] | None = None
    """Of a hybrid: describes a layer that has no `self_attn`."""
    has_output_gate: bool = False
    """Whether each head of q is followed by a gate, whose sigmoid multiplies that head's result."""
    rope_axes: int = 0
    """Of a rotary embedding that takes a position on each axis of a video. Text has the same on all."""

    # Each reads the configuration as the model's own forward pass does.
    window: Callable[[Any, int], int | None] = lambda config, layer: None
    rope: Callable[[Any, int], RopeKey | None] = lambda config, layer: ()
    """None for a layer without RoPE."""
    refusal: Callable[[Any], str | None] = lambda config: None
    """An option that is set, and that the description would miss."""
    cache_limit: Callable[[Any], float] = lambda config: math.inf
    """Past this many tokens, the model's own `generate` starts its cache again."""

    # Modules by name. Products that the model has merged have one.
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    qk_norms: tuple[str, ...] = ()
    output: str = "o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str | None = "act_fn"
    """None where the MLP calls SiLU as a function."""
    down: str = "down_proj"
    post_norms: tuple[str, ...] = ()
    """Of the attention's result and of the MLP's, before each joins the residual."""
    final_norm: str = "norm"

    # Of every norm.
    eps: str = "variance_epsilon"
    gain_offset: float = 0.0

    @property
    def home(self) -> str:
        return f"transformers.models.{self.folder}.modeling_{self.folder}"

    def is_class(self, module: Any, *names: str | None) -> bool:
        """Whether `module` is of just one of these classes."""
        return type(module).__module__ == self.home and type(module).__name__ in names


def window_by_layer_type(config: Any, layer: int) -> int | None:
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None

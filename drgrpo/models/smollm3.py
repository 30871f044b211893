"""SmolLM3: Llama's layer, but every fourth has no RoPE."""

from .family import Family, window_by_layer_type

FAMILY = Family(
    "SmolLM3",
    "smollm3",
    "SmolLM3ForCausalLM",
    "SmolLM3Attention",
    window=window_by_layer_type,
    # Despite its name, the list has 1 where a layer does have RoPE.
    rope=lambda config, layer: () if config.no_rope_layers[layer] else None,
)

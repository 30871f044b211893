"""Mistral: one sliding window for all layers."""

from .family import Family

FAMILY = Family(
    "Mistral", "mistral", "MistralForCausalLM", "MistralAttention", window=lambda config, layer: config.sliding_window
)

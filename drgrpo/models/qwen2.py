"""Qwen2 and Qwen2.5: each layer may have a sliding window."""

from .family import Family, window_by_layer_type

FAMILY = Family("Qwen2", "qwen2", "Qwen2ForCausalLM", "Qwen2Attention", window=window_by_layer_type)

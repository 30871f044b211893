"""Llama, and SmolLM2. It has no sliding window, whatever its configuration holds."""

from .family import Family

FAMILY = Family("Llama", "llama", "LlamaForCausalLM", "LlamaAttention")

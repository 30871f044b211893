"""A model's own decoder layers, run over packed sequences."""

from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..errors import UsageError


def without_peft(model: Any) -> Any:
    """The transformers model, with any adapter's layers still inside it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def decoder_blocks(model: nn.Module) -> list[nn.Module]:
    """The modules that gradient checkpointing recomputes."""
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not blocks:
        raise UsageError(f"{type(model).__name__} has no layers to checkpoint: turn gradient_checkpointing off.")
    return blocks

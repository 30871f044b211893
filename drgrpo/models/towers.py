"""The parts of a checkpoint that read images or sound. No text passes through them, so they are kept as they are."""

import re
from typing import Any

from torch import nn

# By name, so that it also serves a stored tensor. A tower of another name is trained like any weight with no gradient.
TOWER_MODULES = (
    r"(model\.)?(vision_\w+|visual|audio_tower|embed_(vision|audio)|multi_modal_projector|connector|image_newline)"
    r"(\..*)?"
)


def is_in_tower(name: str) -> bool:
    """Of a module or a weight, as the model or its `PeftModel` names it."""
    return bool(re.fullmatch(TOWER_MODULES, name.removeprefix("base_model.model.")))


def trained_weights(model: Any) -> dict[str, nn.Parameter]:
    """A tower's would take the optimizer's memory, and be worn away by weight decay."""
    return {name: x for name, x in model.named_parameters() if x.requires_grad and not is_in_tower(name)}

"""A run's adapter names its base by a path, where other weights may lie by now."""

from typing import Any

from ..models.quantization import is_quantized
from ..run.stored import StoredRun
from ..update.lora import has_adapter
from ..update.saving import base_digest
from ..utils.distributed import World
from ..utils.terminal import remark


def warn_if_base_has_changed(model: Any, name: str, world: World) -> None:
    run = StoredRun.at(name) if world.is_main and has_adapter(model) else None
    # A quantized base differs from its own weights in full, and an adapter may well be tried on either.
    if run and not (run.config.load_in_4bit or is_quantized(model)) and base_digest(model) != run.base_digest:
        remark(f"warning: the adapter in {name} was trained on other weights than those now in {model.name_or_path}")

"""What trainers put around a model and its `forward`. The engine calls none of it, so it must know each."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

# accelerate's mixed precision is an autocast and a cast of the outputs. TRL's wrapper acts only when it asks it to.
_HARMLESS_MODULES = {"torch.amp.autocast_mode", "accelerate.utils.operations", "trl.trainer.utils"}


def causal_lm(model: Any) -> Any:
    """The transformers model inside `torch.compile`, `DistributedDataParallel` or peft."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return causal_lm(model.module)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def base_of(module: Any) -> Any:
    """The layer under any LoRA."""
    return module.base_layer if hasattr(module, "lora_A") else module


def forward_is_stock(model: Any) -> bool:
    """Whether `model.forward` computes what its class's does, but for precision."""
    return all(_home(wrapper) in _HARMLESS_MODULES for wrapper in _wrappers(model))


def autocast_of_forward(model: Any) -> contextlib.AbstractContextManager:
    for wrapper in _wrappers(model):
        for value in _closure(wrapper).values():
            if isinstance(value, torch.autocast):
                # A new one: an autocast object can't be entered twice at a time.
                return torch.autocast(value.device, value.fast_dtype, enabled=value._enabled)
    return contextlib.nullcontext()


def _wrappers(model: Any) -> Iterator[Any]:
    """Outermost first."""
    forward = model.forward
    while forward is not None and (function := getattr(forward, "__func__", forward)) is not type(model).forward:
        yield function
        # TRL's `__wrapped__` is the class's method, whatever it calls.
        forward = _closure(function).get("original_forward", getattr(function, "__wrapped__", None))


def _closure(wrapper: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(wrapper).nonlocals) if inspect.isfunction(wrapper) else {}


def _home(wrapper: Any) -> str:
    # Not its `__module__`, which is copied from what it wraps.
    return wrapper.__globals__["__name__"] if inspect.isfunction(wrapper) else type(wrapper).__module__

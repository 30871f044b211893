"""Dr. GRPO for small language models, on fused decode kernels.

Importing this package makes `attn_implementation="drgrpo"` available to transformers. It imports neither torch nor
transformers itself: each public name is loaded when first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import _imports

if TYPE_CHECKING:
    from custom_ops import SlowPathError, SlowPathWarning

    from . import rewards
    from .batch import Rollout
    from .config import Config
    from .errors import UsageError
    from .rollout import Engine
    from .trainer import Callback, Trainer

__version__ = "0.1.0"
__all__ = [
    "Callback",
    "Config",
    "Engine",
    "Rollout",
    "SlowPathError",
    "SlowPathWarning",
    "Trainer",
    "UsageError",
    "rewards",
]

_HOMES = {
    "Callback": ".trainer",
    "Config": ".config",
    "Engine": ".rollout",
    "Rollout": ".batch",
    "SlowPathError": "custom_ops",
    "SlowPathWarning": "custom_ops",
    "Trainer": ".trainer",
    "UsageError": ".errors",
}


def __getattr__(name: str) -> Any:
    if name == "rewards":
        return importlib.import_module(".rewards", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _imports.check_custom_ops()
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _engine_of(model: Any) -> Any:
    from .rollout.engine import ModelEngine

    return ModelEngine.of(model)


def _install_switch() -> None:
    from .hf import switch

    switch.install(_engine_of)


_imports.guard_custom_ops()
_imports.after_import("transformers.modeling_utils", _install_switch)

"""Whether a model still has the modules and hooks for which its way through the update was chosen."""

from typing import Any

from torch import nn


class Makeup:
    """Quick enough to ask at every pass."""

    def __init__(self, model: nn.Module) -> None:
        self._modules, self._weights = list(model.modules()), list(model.parameters())
        self._tables = [
            table
            for x in self._modules
            for table in (x._modules, x._forward_pre_hooks, x._forward_hooks, x._backward_pre_hooks, x._backward_hooks)
        ]
        self._copies, self._others = [table.copy() for table in self._tables], self._read_others()

    @property
    def has_changed(self) -> bool:
        return self._tables != self._copies or self._read_others() != self._others

    def _read_others(self) -> list[Any]:
        return [vars(x).get("forward") for x in self._modules] + [bool(x._backward_hooks) for x in self._weights]

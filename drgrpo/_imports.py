"""Import hooks that keep `import drgrpo` light: nothing here imports what it watches."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_OUR_CUSTOM_OPS = Path(__file__).parent.parent / "custom_ops" / "__init__.py"


def check_custom_ops() -> None:
    """Raise if the name `custom_ops` leads to anything but the package installed beside this one."""
    if (module := sys.modules.get("custom_ops")) is not None:
        found = getattr(module, "__file__", None) or repr(module)
    else:
        found = getattr(importlib.util.find_spec("custom_ops"), "origin", None)
    if found is not None and Path(found).resolve() != _OUR_CUSTOM_OPS.resolve():
        raise ImportError(
            f"another `custom_ops` ({found}) hides the one that drgrpo needs ({_OUR_CUSTOM_OPS.parent}). "
            "Rename it, or take its folder off sys.path.",
            name="custom_ops",
        )


def guard_custom_ops() -> None:
    """Check now, and again as each of our modules loads: `sys.path` may change in between."""
    check_custom_ops()
    sys.meta_path.insert(0, _CustomOpsGuard())


def after_import(name: str, action: Callable[[], None]) -> None:
    """Call `action` once module `name` has been imported, which may be now."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


class _CustomOpsGuard(MetaPathFinder):
    def find_spec(self, fullname: str, path: Any, target: ModuleType | None = None) -> None:
        if fullname.startswith("drgrpo."):
            check_custom_ops()


class _AfterImport(MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action = name, action
        self.searching = False

    def find_spec(self, fullname: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if fullname != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            # A loader may serve other modules too, and may be asked to reload this one.
            if module.__name__ == self.name and self in sys.meta_path:
                sys.meta_path.remove(self)
                self.action()

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec

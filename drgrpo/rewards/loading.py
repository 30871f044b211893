"""Finds a reward from its name on the command line."""

import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ..data.table import quote, suggestion
from ..utils.errors import UsageError
from .builtin import exact_match, format_reward, math_answer
from .gym import gym_score
from .model import RewardModel

RewardFunction = Callable[..., Any]

BUILT_IN: dict[str, RewardFunction] = {
    "math_answer": math_answer,
    "exact_match": exact_match,
    "format_reward": format_reward,
    "gym_score": gym_score,
}
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.py)")
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib"))
# The code through which a user's is called.
_STANDARD = [Path(traceback.__file__).with_name(package) for package in ("asyncio", "concurrent", "importlib")]
_CALLERS = ("<frozen ", *(f"{package}{os.sep}" for package in (Path(__file__).parents[1], *_STANDARD)))


def load_reward(name: str) -> RewardFunction:
    """A built-in reward's name, `file.py:function`, `package.module:function`, or a model's hub name or folder."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    if _HUB_NAME.fullmatch(name) or os.path.isfile(os.path.expanduser(f"{name}/config.json")):
        return RewardModel(name)
    place, _, attribute = name.rpartition(":")
    if not (place and attribute.isidentifier()):
        raise UsageError(
            f"There is no reward {quote(name, 200)}{suggestion(name, BUILT_IN)}. "
            f"Use {', '.join(BUILT_IN)}, your own as file.py:function, or a reward model's hub name or folder."
        )
    return load_function(name, "reward")


def load_function(name: str, role: str) -> Callable[..., Any]:
    """A function or a class, from `file.py:name` or `package.module:name`."""
    place, _, attribute = name.rpartition(":")
    if not (place and attribute.isidentifier()):
        raise UsageError(f"There is no {role} {quote(name, 200)}. Give it as file.py:name or package.module:name.")
    is_module = not place.endswith(".py") and all(part.isidentifier() for part in place.split("."))
    path = Path(place).expanduser().resolve()
    if not is_module and not path.is_file():
        raise UsageError(f"There is no file {place} for the {role} {attribute}. Check the path.")
    try:
        module = importlib.import_module(place) if is_module else _import_file(path)
    except (Exception, SystemExit) as error:
        raise UsageError(f"Cannot load the {role} {name}: {describe_exception(error)}.") from error
    function = getattr(module, attribute, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise UsageError(f"{place} has no function {quote(attribute)}{suggestion(attribute, functions)}.")
    return function


def unwrap(function: RewardFunction) -> RewardFunction:
    return unwrap(function.func) if isinstance(function, functools.partial) else function


def describe_exception(error: BaseException) -> str:
    """One line in place of a traceback."""
    message = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(error)[:300].rstrip("."))
    place = place_of(error)
    return type(error).__name__ + f": {message}" * bool(message) + f" ({place})" * bool(place)


def place_of(error: BaseException) -> str:
    """The innermost line in the user's own file. Empty if none was reached."""
    last_lines = {frame.f_code.co_filename: line for frame, line in traceback.walk_tb(error.__traceback__)}
    files = [file for file in last_lines if not file.startswith(_CALLERS)]
    # That is the first to be called, unless a library's decorator comes before it.
    own = min(files, key=lambda file: file.startswith(_LIBRARIES), default=None)
    return f"{Path(own).name}, line {last_lines[own]}" if own else ""


def _import_file(path: Path) -> ModuleType:
    # Named after its path, so that a file called math.py hides nothing, and two rewards from one file share it.
    name = "drgrpo_reward_" + hashlib.sha256(bytes(path)).hexdigest()[:12]
    if name not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # for the modules beside it
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]

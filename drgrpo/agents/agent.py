"""The tools and environments of a run, checked before the model loads."""

import asyncio
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..data.table import listing, quote
from ..rewards.loading import RewardFunction, describe_exception, load_function
from ..utils.errors import RewardError, UsageError
from .environment import Environment

Tool = Callable[..., Any]
Example = Mapping[str, Any]

# The prompt of a row that has none. `reset` then gives all of its text.
EMPTY_PROMPT = [{"role": "user", "content": ""}]


@dataclass
class Kind:
    """What the rows of one environment are played with. Without environments, a run has one with no factory."""

    functions: dict[str, Tool]
    factory: Callable[[], Any] | None

    def __post_init__(self) -> None:
        self.pool: list[Any] = []
        self.methods: dict[str, Tool] = {}
        self.type: type | None = None
        if self.factory is None:
            return
        environment = self.take(0)
        self.type = type(environment)
        if not callable(getattr(environment, "reset", None)):
            raise UsageError(f"the environment {self.type.__name__} has no method reset(**row): add one")
        if not isinstance(environment, Environment):
            # On the instance, this would evaluate properties.
            names = [name for name, _ in inspect.getmembers(self.type, inspect.isfunction)]
            public = [name for name in names if not name.startswith("_") and name not in ("reset", "get_reward")]
            self.methods = {name: getattr(environment, name) for name in public}
        if both := self.methods.keys() & self.functions.keys():
            raise UsageError(f"{min(both)} is both a tool and a method of {self.type.__name__}: rename one")

    @functools.cached_property
    def schemas(self) -> list[dict[str, Any]]:
        return [_schema(name, tool) for name, tool in (self.functions | self.methods).items()]

    def take(self, place: int) -> Any:
        """Environments may be slow to make, so each is kept for the next batch."""
        if self.factory is None:
            return None
        if place == len(self.pool):
            try:
                self.pool.append(self.factory())
            except Exception as error:
                raise RewardError(f"can't make an environment: {describe_exception(error)}") from error
        made = type(self.pool[place])
        # Each class's reward judges its own instances, so those of another would go unpaid.
        if self.type and self.type is not made and any(hasattr(each, "get_reward") for each in (self.type, made)):
            raise RewardError(
                f"one factory made environments of the classes {self.type.__name__} and {made.__name__}:"
                " give a dictionary with a factory for each"
            )
        return self.pool[place]


class Agent:
    """`factory` makes an environment, or is a dictionary of factories, from which the column `environment` chooses."""

    def __init__(self, tools: Any, factory: Any, *, like_trl: bool = False) -> None:
        self.like_trl = like_trl
        self.chat_template: str | None = None
        """To use in place of the tokenizer's."""
        self.has_environments, self.is_routed = factory is not None, isinstance(factory, Mapping)
        functions = _by_name(tools)
        factories = factory if self.is_routed else {None: factory}
        if not factories:
            raise UsageError("environment_factory is an empty dictionary: give it a name and a class")
        self.kinds = {name: Kind(functions, _loaded_factory(each)) for name, each in factories.items()}

    @classmethod
    def of(cls, tools: Any, factory: Any, *, like_trl: bool = False) -> "Agent | None":
        return cls(tools, factory, like_trl=like_trl) if tools or factory is not None else None

    @property
    def has_tools(self) -> bool:
        return any(kind.functions or kind.methods for kind in self.kinds.values())

    @property
    def rewards(self) -> list[RewardFunction] | None:
        """One for each class that has `get_reward`. None if there are no environments."""
        types = dict.fromkeys(kind.type for kind in self.kinds.values())
        return [_reward_of(each) for each in types if hasattr(each, "get_reward")] if self.has_environments else None

    def describe(self) -> dict[str, list[str]]:
        """As a run records it."""
        kinds = self.kinds.values()
        return {
            "tools": list(dict.fromkeys(name for kind in kinds for name in kind.functions)),
            "environments": list(dict.fromkeys(kind.type.__name__ for kind in kinds if kind.type)),
        }

    def name_of(self, example: Example) -> Any:
        """The key of a row's kind."""
        if not self.is_routed:
            return None
        if (name := example.get("environment")) not in list(self.kinds):
            raise UsageError(f"a row's column 'environment' has {quote(name)}: it must be one of {listing(self.kinds)}")
        return name

    def template_kwargs(self, name: Any) -> dict[str, Any]:
        """Llama's template speaks of tools even for an empty list."""
        kwargs = {"tools": self.kinds[name].schemas, "chat_template": self.chat_template}
        return {key: value for key, value in kwargs.items() if value}

    def environments_for(self, examples: Sequence[Example]) -> list[Any]:
        """Another instance for each."""
        taken, environments = Counter[Any](), []
        for name in map(self.name_of, examples):
            environments.append(self.kinds[name].take(taken[name]))
            taken[name] += 1
        return environments


def _by_name(tools: Any) -> dict[str, Tool]:
    functions: dict[str, Tool] = {}
    for item in tools if isinstance(tools, list | tuple) else [tools] if tools else []:
        tool = load_function(item, "tool") if isinstance(item, str) else item
        if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
            raise UsageError(f"a tool must be a function with type hints and a docstring, not {quote(tool)}")
        if tool.__name__ in functions:
            raise UsageError(f"two tools are named {tool.__name__}: rename one")
        functions[tool.__name__] = tool
    return functions


def _loaded_factory(factory: Any) -> Any:
    if factory is not None and not (isinstance(factory, str) or callable(factory)):
        raise UsageError(f"environment_factory must make environments, as a class does, not be {quote(factory)}")
    return load_function(factory, "environment") if isinstance(factory, str) else factory


def _schema(name: str, tool: Tool) -> dict[str, Any]:
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        return get_json_schema(tool)
    except (DocstringParsingException, TypeHintParsingException, NameError) as error:
        raise UsageError(
            f"the tool {name} can't be described to the model ({str(error).rstrip('.!')}): give it type hints, and a "
            "docstring with each argument under 'Args:'. A method that is no tool should begin with an underscore."
        ) from error


def _reward_of(kind: Any) -> RewardFunction:
    def reward(environments: list[Any]) -> Any:
        return [each.get_reward() if type(each) is kind else None for each in environments]

    async def async_reward(environments: list[Any]) -> Any:
        return await asyncio.gather(*(asyncio.sleep(0) if each is None else each for each in reward(environments)))

    function = async_reward if inspect.iscoroutinefunction(kind.get_reward) else reward
    function.__name__ = kind.__name__
    return function

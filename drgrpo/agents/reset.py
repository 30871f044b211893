"""Resets a batch's environments."""

import asyncio
import inspect
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..data.table import MAX_PROMPT_CHARACTERS, quote
from ..rewards.calls import own_copy
from ..rewards.loading import describe_exception
from ..utils.errors import RewardError
from ..utils.threads import event_loop
from .agent import Agent, Example
from .environment import Environment
from .prompts import as_text


def reset_all(
    agent: Agent, environments: Sequence[Any], examples: Sequence[Example], seeds: Sequence[int]
) -> list[str]:
    """What each adds to its prompt. Plain methods run in order, on seeded generators, and then async ones together."""

    async def finish(environment: Any, result: Any) -> Any:
        try:
            return await result if inspect.isawaitable(result) else result
        except (Exception, SystemExit) as error:
            raise _failure(environment, error) from error

    async def finish_all() -> list[Any]:
        return await asyncio.gather(*map(finish, environments, results))

    results = []
    for environment, example, seed in zip(environments, examples, seeds, strict=True):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        row = {name: value for name, value in example.items() if not (agent.is_routed and name == "environment")}
        if isinstance(environment, Environment):
            environment.total_reward = 0.0
        try:
            results.append(environment.reset(**own_copy(_accepted(environment.reset, row))))
        except Exception as error:
            raise _failure(environment, error) from error
    future = asyncio.run_coroutine_threadsafe(finish_all(), event_loop())
    try:
        return list(map(_observation, environments, future.result()))
    finally:
        future.cancel()


def _accepted(function: Callable[..., Any], row: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in row.items() if takes_all or name in parameters}


def _observation(environment: Any, result: Any) -> str:
    text = "" if result is None else as_text(result)
    is_text = result is None or isinstance(result, str) or (isinstance(result, list) and text != str(result))
    if not is_text or len(text) > MAX_PROMPT_CHARACTERS:
        raise RewardError(
            f"{type(environment).__name__}.reset returned {quote(result)}: return None, or text of at most "
            f"{MAX_PROMPT_CHARACTERS:,} characters"
        )
    return text


def _failure(environment: Any, error: BaseException) -> RewardError:
    return RewardError(f"{type(environment).__name__}.reset raised {describe_exception(error)}")

"""Calls the user's tools side by side. Whatever goes wrong in one becomes its result."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from ..utils.threads import event_loop


class Call(NamedTuple):
    work: Callable[[], Any]
    """It may return an awaitable."""
    is_async: bool
    is_ordered: bool
    """Whether it waits for the ordered calls before it, as those that share an environment's state do."""


class Outcome(NamedTuple):
    value: Any = None
    error: str | None = None
    timed_out: bool = False
    raised: BaseException | None = None


def start(calls: Sequence[Call], timeout: float | None) -> Future[list[Outcome]]:
    """The outcomes are in the order of the calls. Each call has `timeout` seconds from its own start."""

    async def run_all() -> list[Outcome]:
        if len(calls) == 1:  # Most turns have one, and each further task costs the engine's thread some time.
            return [await _within(timeout, calls[0])]
        in_order = asyncio.Lock()  # It serves its waiters as they came.

        async def run(call: Call) -> Outcome:
            async with in_order if call.is_ordered else contextlib.nullcontext():
                return await _within(timeout, call)

        return await asyncio.gather(*map(run, calls))

    return asyncio.run_coroutine_threadsafe(run_all(), event_loop())


async def _within(timeout: float | None, call: Call) -> Outcome:
    # `wait_for` would go on waiting for a tool that resists being cancelled.
    task = asyncio.ensure_future(_attempt(call))
    try:
        done, _ = await asyncio.wait([task], timeout=timeout)
    finally:
        task.cancel()
    return task.result() if done else Outcome(error=f"The call timed out after {timeout:g} seconds.", timed_out=True)


async def _attempt(call: Call) -> Outcome:
    try:
        on_a_thread = asyncio.get_running_loop().run_in_executor
        outcome = Outcome(call.work()) if call.is_async else await on_a_thread(None, _outcome_of, call.work)
        return Outcome(await outcome.value) if inspect.isawaitable(outcome.value) else outcome
    except BaseException as error:  # Left alone, SystemExit would stop the loop for every episode.
        return _failure(error)


def _outcome_of(work: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(work())
    except BaseException as error:  # asyncio can't pass a StopIteration on.
        return _failure(error)


def _failure(error: BaseException) -> Outcome:
    return Outcome(error=str(error), raised=error)

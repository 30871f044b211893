"""Calls the user's tools side by side. Whatever goes wrong in one becomes its result."""

import asyncio
import contextlib
import inspect
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from ..rewards.calls import event_loop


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


_jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Outcome]]] = queue.SimpleQueue()
_idle_threads = threading.Semaphore(0)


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
        outcome = Outcome(call.work()) if call.is_async else await asyncio.wrap_future(_on_a_thread(call.work))
        return Outcome(await outcome.value) if inspect.isawaitable(outcome.value) else outcome
    except BaseException as error:  # Left alone, SystemExit would stop the loop for every episode.
        return _failure(error)


def _on_a_thread(work: Callable[[], Any]) -> Future[Outcome]:
    """A thread can't be killed. One that hangs would fill a bounded pool's place, and keep Python from exiting."""
    future: Future[Outcome] = Future()
    future.set_running_or_notify_cancel()
    _jobs.put((work, future))
    if not _idle_threads.acquire(blocking=False):
        threading.Thread(target=_serve, name="drgrpo-tool", daemon=True).start()
    return future


def _serve() -> None:
    while True:
        _run(*_jobs.get())
        _idle_threads.release()


def _run(work: Callable[[], Any], future: Future[Outcome]) -> None:
    try:
        future.set_result(Outcome(work()))
    except BaseException as error:
        future.set_result(_failure(error))


def _failure(error: BaseException) -> Outcome:
    return Outcome(error=str(error))

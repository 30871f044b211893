"""Where users' async functions run, and the threads for what they must not wait on."""

import asyncio
import contextvars
import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One loop, since an async client is bound to it; on a thread, since a notebook runs a loop of its own."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(DaemonPool())
    threading.Thread(target=loop.run_forever, name="drgrpo-loop", daemon=True).start()
    return loop


class DaemonPool(ThreadPoolExecutor):
    """A thread can't be killed. In the base class, which asyncio asks for, a hung one fills a place and stops exit."""

    def __init__(self) -> None:
        super().__init__()
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future:
        # The thread comes first: if it can't start, no job may be left behind.
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="drgrpo-call", daemon=True).start()
        future: Future = Future()
        self._jobs.put((functools.partial(function, *arguments, **options), future))
        return future

    def _serve(self) -> None:
        while True:
            _run(*self._jobs.get())
            self._idle.release()


def _run(work: Callable[[], Any], future: Future) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        # Or else one job's settings, such as decimal's precision, would reach the next.
        future.set_result(contextvars.Context().run(work))
    except BaseException as error:
        future.set_exception(error)

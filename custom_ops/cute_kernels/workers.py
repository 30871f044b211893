"""Builds kernels side by side. A build takes a second or more, most of it in Python, and an engine needs tens.

Importing torch takes as long as several builds. So one new process imports it, and then forks the workers. That one
must not import CuteDSL, which starts the CUDA driver: a forked copy of that crashes.
"""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextvars import ContextVar
from typing import Any

_FEWEST_BUILDS, _FEWEST_CORES, _MOST_WORKERS = 4, 4, 12

Job = tuple[type, tuple[Any, ...], tuple[Any, ...], int]
"""The arguments of `compiler.load_or_build`."""


class Workers:
    """Processes that put builds in the cache on disk. Whatever they leave unbuilt is built when it is first run."""

    def __init__(self, most: int) -> None:
        self._most, self._sent = most, 0
        self._jobs: list[Job] = []
        self._server: subprocess.Popen[bytes] | None = None

    def add(self, job: Job) -> None:
        if job not in self._jobs:
            self._jobs.append(job)
        while len(self._jobs) >= _FEWEST_BUILDS and self._sent < len(self._jobs):
            self._server = self._server or _start_server(self._most)
            assert self._server.stdin is not None
            with contextlib.suppress(BrokenPipeError):
                # Twice, so that only a worker opens it and imports its kernel.
                self._server.stdin.write(pickle.dumps(pickle.dumps(self._jobs[self._sent])))
            self._sent += 1

    def wait(self) -> None:
        if self._server:
            self._server.communicate()


current: ContextVar[Workers | None] = ContextVar("workers", default=None)


@contextlib.contextmanager
def building_in_workers() -> Iterator[None]:
    """In here, a CuteDSL kernel that is not built yet may be built instead of run. Its result is then garbage."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 0
    workers = Workers(min(cores, _MOST_WORKERS))
    token = current.set(workers if cores >= _FEWEST_CORES else None)
    try:
        yield
    finally:
        current.reset(token)
        workers.wait()


def serve(count: int) -> None:
    """The parent builds again whatever fails here, and reports the failure."""
    with ProcessPoolExecutor(count, multiprocessing.get_context("fork")) as pool, open(0, "rb") as jobs:
        while jobs.peek(1):
            pool.submit(_build, pickle.load(jobs))


def _build(job: bytes) -> None:
    importlib.import_module(".compiler", __package__).load_or_build(*pickle.loads(job))


def _start_server(workers: int) -> subprocess.Popen[bytes]:
    # Not `multiprocessing`, which would run the user's script again.
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({workers})"]
    # A process that forks must have no threads.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, bufsize=0)

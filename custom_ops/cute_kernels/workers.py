"""Builds kernels side by side. A build takes a second or more, most of it in Python, and an engine needs tens."""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Hashable, Iterator
from contextvars import ContextVar

# A worker's imports take as long as a few builds.
_FEWEST_BUILDS, _FEWEST_CORES, _MOST_WORKERS = 4, 4, 16


class Workers:
    """Processes that put builds in the cache on disk. Whatever they leave unbuilt is built when it is first run."""

    def __init__(self, most: int) -> None:
        self._most, self._sent = most, 0
        self._jobs: list[Hashable] = []
        self._processes: list[subprocess.Popen[bytes]] = []

    def add(self, job: Hashable) -> None:
        """`job` is the arguments of `compiler.load_or_build`."""
        if job not in self._jobs:
            self._jobs.append(job)
        while len(self._jobs) >= _FEWEST_BUILDS and self._sent < len(self._jobs):
            if self._sent < self._most:
                self._processes.append(_start_worker())
            pipe = self._processes[self._sent % self._most].stdin
            assert pipe is not None
            with contextlib.suppress(BrokenPipeError):
                pipe.write(pickle.dumps(self._jobs[self._sent]))
            self._sent += 1

    def wait(self) -> None:
        for process in self._processes:
            process.communicate()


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


def _start_worker() -> subprocess.Popen[bytes]:
    # Not `multiprocessing`, which would run the user's script again.
    command = [sys.executable, "-P", "-c", f"from {__package__} import compiler; compiler.serve()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, bufsize=0)

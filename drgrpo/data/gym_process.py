"""reasoning-gym runs in a process of its own.

Some of its tasks go through sets of strings, so only a fixed hash seed makes their problems the same on resuming and on
every rank. And a scorer that hangs on an answer can be stopped only by ending its process.
"""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..utils.errors import UsageError

_START_SECONDS = 300


class GymError(UsageError):
    """A function of `gym_worker.py` raised."""


class GymTimeoutError(UsageError):
    """It ran out of time, or its process ended otherwise."""


class _Process:
    """Started on first use, and again after a call that ended it."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._child: Any = None

    def call(self, seconds: float, function: str, *arguments: Any) -> Any:
        (outcome,) = self.call_each(seconds, function, [arguments])
        if isinstance(outcome, UsageError):
            raise outcome
        return outcome

    def call_each(self, seconds: float, function: str, calls: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
        """Each one's result, or else its error. They go together, since a round trip takes longer than most do."""
        while calls:
            with self._lock:
                if self._child is None or self._child.poll() is not None:
                    self._start()
                outcomes = self._exchange(seconds, function, calls)
            yield from outcomes
            calls = calls[len(outcomes) :]

    def stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            with contextlib.suppress(BrokenPipeError), child:
                child.kill()

    def _start(self) -> None:
        if find_spec("reasoning_gym") is None:
            raise UsageError("gym: tasks need reasoning-gym. Install it with: pip install 'drgrpo[gym]'")
        self.stop()
        environment = {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(map(os.fspath, sys.path))}
        self._child = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("gym_worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | environment,
            start_new_session=True,  # Ctrl-C is the trainer's to handle.
        )
        # Its imports must not count against the first call's time.
        (outcome,) = self._exchange(_START_SECONDS, "tasks", [()])
        if isinstance(outcome, UsageError):
            self.stop()
            raise UsageError(f"reasoning-gym did not start ({outcome}). Reinstall it.")

    def _exchange(self, seconds: float, function: str, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """The outcomes, as far as that of a call which ends the process."""
        outcomes = []
        try:
            self._child.stdin.write(pickle.dumps((seconds, function, calls)))
            self._child.stdin.flush()
            for _ in calls:
                failure, result = pickle.load(self._child.stdout)
                outcomes.append(GymError(failure) if failure else result)
        except BaseException as error:  # After Ctrl-C, an unread reply would answer the next call.
            self.stop()
            if not isinstance(error, EOFError):
                raise
            outcomes.append(GymTimeoutError(f"no reply within {seconds:g} s"))
        return outcomes


_process = _Process()
call, call_each = _process.call, _process.call_each
atexit.register(_process.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.forget)

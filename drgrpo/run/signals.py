"""Ctrl-C and SIGTERM are noted, and acted on where the run's state is whole."""

import os
import signal
import threading
import time
from typing import Any, Self

# Wrappers such as `timeout` deliver one signal twice, to the process and to its group.
_ECHO_SECONDS = 1.0


class StopSignals:
    def __init__(self) -> None:
        self.received: int | None = None
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: object) -> None:
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()
            # Not `print`: the signal may have come in the middle of one.
            os.write(2, b"\nStopping after this step, with a checkpoint. Ctrl-C again stops at once, without one.\n")
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt


def exception_for(number: int) -> BaseException:
    """What ends the program as the signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)

"""Ctrl-C, SIGTERM and a terminal's hang-up are noted, and acted on where the run's state is whole."""

import contextlib
import os
import signal
import threading
import time
from typing import Any, Self

# Wrappers such as `timeout` deliver one signal twice, to the process and to its group.
_ECHO_SECONDS = 1.0
_NOTICE = b"\nStopping after this step, with a checkpoint. Another Ctrl-C, a second from now, stops without one.\n"


class StopSignals:
    def __init__(self) -> None:
        self.received: int | None = None
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            # Under `nohup` it is ignored, and the run is meant to go on.
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
                numbers.append(signal.SIGHUP)
            self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: object) -> None:
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()
            # Not `print`: the signal may have come in the middle of one. It may have ended the reader too, as `tee`.
            with contextlib.suppress(OSError):
                os.write(2, _NOTICE)
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt


def exception_for(number: int) -> BaseException:
    """What ends the program as the signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)

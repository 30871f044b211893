"""Plain output. What a user or a model wrote is shown, never obeyed."""

import contextlib
import sys


def printable(text: str) -> str:
    """`text` on one line, with line breaks, escape sequences and other control characters spelled out."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def say(line: str) -> None:
    """A result, on standard output."""
    print(printable(line), flush=True)


def remark(line: str) -> None:
    """A note, warning or error, on standard error. If nobody is reading, the work goes on."""
    with contextlib.suppress(OSError):
        print(printable(line), file=sys.stderr, flush=True)


class Warnings:
    """Gives one for each subject."""

    def __init__(self) -> None:
        self.subjects = set[str]()

    def give(self, subject: str, text: str) -> None:
        if subject not in self.subjects:
            self.subjects.add(subject)
            remark(f"warning: {text}")

"""The process behind `gym.py`: answers each call of a pickled request in turn, and ends when its input does."""

import faulthandler
import functools
import json
import os
import pickle
import random
import re
import sys
from typing import Any

import numpy

# A scorer that calls one of these runs the answer as Python.
_EVALUATORS = {"eval", "exec", "parse_expr", "sympify"}
_FUNCTIONS = "a?(?:sin|cos|tan)h?|sec|csc|cot|exp|log|ln|sqrt|Abs|pi"
# Numbers, single letters, those functions and operators. With no quote, attribute or other name, it can only calculate.
_FORMULA = re.compile(rf"(?:[\s+\-*/^()]|(?:\d++(?:\.\d++)?|[A-Za-z_]|{_FUNCTIONS})(?![\w.]))*+", re.ASCII)
# Lists of numbers, which may be quoted. With no letter or operator, it can neither name nor calculate.
_NUMBERS = re.compile(r"""\[[\s\d.,'"\[\]-]*\]""", re.ASCII)


@functools.cache
def _dataset(name: str, settings: str, seed: int, size: int) -> Any:
    import reasoning_gym

    return reasoning_gym.create_dataset(name, **json.loads(settings), seed=seed, size=size)


def tasks() -> dict[str, list[str]]:
    """Each with the names of its settings."""
    from reasoning_gym.factory import DATASETS

    return {name: list(config.__dataclass_fields__) for name, (_, config) in DATASETS.items()}


def problem(name: str, settings: str, seed: int, size: int, index: int) -> dict[str, Any]:
    dataset = _dataset(name, settings, seed, size)
    # Some generators draw from these too.
    random.seed(seed + index)
    numpy.random.seed(seed + index)
    return dataset[index]


def is_solved(task: str, entry: dict[str, Any], answers: list[str]) -> bool:
    """Whether any of the answers scores 1."""
    name, _, settings = task.partition(":")
    scorer = _dataset(name, settings, 1, 1).score_answer
    if _EVALUATORS.intersection(scorer.__code__.co_names):
        answers = [answer for answer in answers if answer == entry["answer"] or _is_harmless(answer)]
    return any(_score(scorer, answer, entry) >= 1 for answer in answers)


def _is_harmless(answer: str) -> bool:
    return bool(_FORMULA.fullmatch(answer) or _NUMBERS.fullmatch(answer))


def _score(scorer: Any, answer: str, entry: dict[str, Any]) -> float:
    try:
        return float(scorer(answer, entry))
    except Exception:  # Several scorers raise on text that they can't parse.
        return 0


def _reply(seconds: float, function: Any, arguments: tuple[Any, ...]) -> bytes:
    # This watchdog is a C thread that needs no GIL, so it ends even one long multiplication.
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        return pickle.dumps((None, function(*arguments)))
    except Exception as error:
        return pickle.dumps((f"{type(error).__name__}: {error}", None))
    finally:
        faulthandler.cancel_dump_traceback_later()


def main() -> None:
    # Generators print, and the trainer must read nothing but replies.
    requests, replies = os.fdopen(sys.stdin.fileno(), "rb"), os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    functions: dict[str, Any] = {"tasks": tasks, "problem": problem, "is_solved": is_solved}
    while requests.peek():
        seconds, function, calls = pickle.load(requests)
        for arguments in calls:
            replies.write(_reply(seconds, functions[function], arguments))
            replies.flush()


if __name__ == "__main__":
    main()

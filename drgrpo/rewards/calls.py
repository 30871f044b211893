"""Calls reward functions as TRL does, tries again where they raise, and checks what they return."""

import asyncio
import copy
import inspect
import logging
import math
import os
import time
from collections.abc import Awaitable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from ..data.table import quote
from ..utils.errors import RewardError
from ..utils.threads import event_loop
from .loading import RewardFunction, describe_exception

FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 1.0, 60.0
_LARGEST = 3.4e38  # Advantages are computed in fp32.

logger = logging.getLogger("drgrpo.rewards")


@dataclass
class Call:
    """One reward on one batch."""

    name: str
    function: RewardFunction
    columns: dict[str, Sequence[Any]]
    """The arguments that have one value a completion."""
    trainer_state: Any
    shared: Sequence[str] = ()
    """The columns whose values are not copied."""
    result: Any = None
    error: BaseException | None = None
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extra: list[tuple[str, list[Any]]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.columns["completions"])

    def start(self) -> Awaitable[None] | None:
        """Call the function. If it is async, what is returned finishes the call."""
        self.error, self.metrics, self.extra = None, [], []  # What a failed attempt logged does not count.
        process = os.getpid()
        try:
            result = self.function(**self._arguments())
            if inspect.isawaitable(result):
                return self._finish(result)
            self.result = _as_list(result)
        except (Exception, SystemExit) as error:
            if os.getpid() != process:  # The reward forked, and its child is leaving.
                raise
            self.error = error
        return None

    def rewards(self, nan_is_none: bool) -> list[float | None]:
        if not isinstance(self.result, list) or len(self.result) != len(self):
            got = f"{len(self.result)} values" if isinstance(self.result, list) else _show(self.result)
            raise RewardError(
                f"The reward {self.name} returned {got} for {len(self)} completions, in {self._describe(None)}. "
                "Return a list with one number each."
            )
        rewards: list[float | None] = []
        for index, value in enumerate(self.result):
            number = as_float(value)
            if value is None or (nan_is_none and number is not None and math.isnan(number)):
                rewards.append(None)
            elif is_finite(number):
                rewards.append(number)
            else:
                raise RewardError(
                    f"The reward {self.name} returned {_show(value if number is None else number)} for "
                    f"{self._describe(index)}. Return a finite number, or None to leave a sample out."
                )
        return rewards

    def describe_error(self) -> str:
        assert self.error is not None
        return f"The reward {self.name} raised {describe_exception(self.error)}"

    def failure(self) -> RewardError:
        # A server that refuses or is down would only be called more, and no sample is to blame.
        is_remote = isinstance(self.error, OSError) or any(hasattr(self.error, key) for key in ("response", "request"))
        index = None if is_remote else self._find_failing_sample()
        hint = " If the cause may pass, raise reward_retries." if index is None else ""
        return RewardError(f"{self.describe_error()} on {self._describe(index)}.{hint}")

    async def _finish(self, result: Awaitable[Any]) -> None:
        try:
            self.result = _as_list(await result)
        except BaseException as error:  # Left alone, SystemExit would stop the loop and hang the caller.
            self.error = error

    def _arguments(self) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        others = {
            "trainer_state": self.trainer_state,
            "log_metric": lambda name, value: self.metrics.append((name, float(value))),
            "log_extra": lambda column, values: self.extra.append((column, list(values))),
        }

        def copied(name: str, cells: Any) -> list[Any]:
            return list(cells) if name in self.shared else [own_copy(cell) for cell in cells]

        return {
            name: value if name in others else copied(name, value)
            for name, value in (self.columns | others).items()
            if takes_all or name in parameters
        }

    def _find_failing_sample(self) -> int | None:
        """By halving the batch, which takes few calls: two, if the failure does not come again."""

        def fails(rows: range) -> bool:
            columns = {name: values[rows.start : rows.stop] for name, values in self.columns.items()}
            part = Call(self.name, self.function, columns, self.trainer_state, self.shared)
            _call_once([part])
            return type(part.error) is type(self.error)

        rows = range(len(self))
        while len(rows) > 1:
            middle = len(rows) // 2
            rows = next(filter(fails, (rows[:middle], rows[middle:])), range(0))
        return rows[0] if rows else None

    def _describe(self, index: int | None) -> str:
        if index is None:
            return f"the batch that begins with {self._describe(0)}"
        prompt, completion = (
            turn if isinstance(turn, str) else turn[-1].get("content")
            for turn in (self.columns["prompts"][index], self.columns["completions"][index])
        )
        return f"sample {index + 1} (prompt {quote(prompt, 200)}, completion {quote(completion, 400)})"


def call_all(calls: Sequence[Call], retries: int) -> None:
    """Give each call its result. Only those that raise are made again, after a wait that doubles."""
    wait = FIRST_WAIT_SECONDS
    for retry in range(1, retries + 2):
        _call_once(calls)
        if not (calls := [call for call in calls if call.error is not None]):
            return
        if retry <= retries:
            for call in calls:
                logger.warning(f"{call.describe_error()}. Retry {retry} of {retries} is in {wait:g} s.")
            time.sleep(wait)
            wait = min(2 * wait, LONGEST_WAIT_SECONDS)
    raise calls[0].failure() from calls[0].error


def as_float(value: Any) -> float | None:
    """None for what is no real number, though `float` would take it: text, bytes, NumPy's complex numbers."""
    try:
        value = value.item() if hasattr(value, "item") else value
        return float(value) if hasattr(value, "__float__") else None
    except OverflowError:
        return math.inf
    except (TypeError, ValueError, RuntimeError):
        return None


def is_finite(number: float | None) -> bool:
    return number is not None and abs(number) < _LARGEST


def _call_once(calls: Sequence[Call]) -> None:
    """The plain functions in their order, then the async ones together."""
    if not (unfinished := [rest for call in calls if (rest := call.start()) is not None]):
        return

    async def finish() -> None:
        await asyncio.gather(*unfinished)

    future = asyncio.run_coroutine_threadsafe(finish(), event_loop())
    try:
        future.result()
    finally:
        future.cancel()  # After Ctrl-C, a judge must not go on in the background.


def own_copy(value: Any) -> Any:
    if type(value) is list:
        return [item if type(item) in (int, str) else own_copy(item) for item in value]
    if type(value) is dict:
        return {key: own_copy(item) for key, item in value.items()}
    try:
        return copy.deepcopy(value)
    except TypeError:  # A connection or a lock has no copy, and is there to be shared.
        return value


def _as_list(result: Any) -> Any:
    """Unchanged if going through it would give characters, bytes, keys, a table's headings or no fixed order."""
    is_flat = len(getattr(result, "shape", [0])) == 1
    if not is_flat or isinstance(result, str | bytes | bytearray | memoryview | Mapping | Set):
        return result
    if hasattr(result, "tolist"):  # NumPy, torch, pandas and Arrow
        return result.tolist()
    return list(result) if isinstance(result, Iterable) else result


def _show(value: Any) -> str:
    if shape := getattr(value, "shape", None):
        return f"a {type(value).__name__} of shape {tuple(shape)}"
    return " ".join(quote(value).split())

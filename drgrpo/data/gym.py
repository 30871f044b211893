"""Problems from reasoning-gym. Wherever data is asked for, `gym:NAME[:SETTING=VALUE,...][:SPLIT]` names them."""

import ast
import json
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ..utils.errors import UsageError
from ..utils.terminal import remark
from . import gym_process
from .gym_process import GymError, GymTimeoutError
from .splits import prompt_identity
from .table import Reading, Table, check_row_count, choose_split, listing, logger, quote, suggestion

PREFIX = "gym:"
SCORING_SECONDS = 5.0

# A problem's seed is the dataset's plus its index, so datasets with nearby seeds are the same problems, shifted.
_SEEDS = {"train": 1, "test": 2**31}
_TRAIN_SIZE, _TEST_SIZE = 8000, 500
# Other seeds still give the same question where a task has few. So one question in four belongs to the test split.
_TEST_SHARE = 4
_DRAWS_A_PROBLEM = {"train": 3, "test": 8}
_GENERATING_SECONDS = 120
_PATIENCE_SECONDS = 10
_FAILURES_AT_FIRST = 20
_MOST_AT_ONCE = 256
_NONSENSE = "qzx vwk"


def is_gym(source: Any) -> bool:
    return isinstance(source, str) and source.startswith(PREFIX)


def are_solved(attempts: Sequence[tuple[str, dict[str, Any], list[str]]]) -> Iterator[bool]:
    """Each attempt is an example's `gym_task`, its entry and some answers, of which one must score 1."""
    outcomes = gym_process.call_each(SCORING_SECONDS, "is_solved", attempts)
    for (task, _, answers), outcome in zip(attempts, outcomes, strict=True):
        if isinstance(outcome, GymError):
            raise outcome
        if isinstance(outcome, GymTimeoutError):
            name = task.partition(":")[0]
            logger.warning(f"The scorer of {name} gave {outcome} for {quote(answers[0])}, which counts as wrong.")
        yield outcome is True


@dataclass(frozen=True)
class _Request:
    name: str
    settings: str
    """As JSON."""
    split: str
    size: int

    @classmethod
    def parse(cls, source: str, default_split: str | None) -> Self:
        name, *parts = source.removeprefix(PREFIX).split(":")
        named = parts.pop() if parts and "=" not in parts[-1] else None
        split = choose_split(_SEEDS, named or default_split, source)
        tasks = gym_process.call(_GENERATING_SECONDS, "tasks")
        if name not in tasks:
            raise UsageError(
                f"reasoning-gym has no task {quote(name)}{suggestion(name, tasks)}. It has {', '.join(sorted(tasks))}."
            )
        settings = _parse_settings(":".join(parts), source)
        known = [setting for setting in tasks[name] if setting != "seed"]
        if unknown := next((setting for setting in settings if setting not in known), None):
            raise UsageError(
                f"{PREFIX}{name} has no setting {quote(unknown)}{suggestion(unknown, known)}. "
                f"It has {listing(known, limit=40)}."
            )
        size = settings.pop("size", _TRAIN_SIZE)
        if type(size) is not int or size < 1:
            raise UsageError(f"{source}: size must be a whole number, at least 1, not {quote(size)}.")
        check_row_count(size, source)
        size = min(size, _TEST_SIZE) if split == "test" else size
        return cls(name, json.dumps(settings, sort_keys=True), split, size)


def read_gym(source: str, split: str | None) -> Table:
    """Distinct problems, the same on every call. Its rows are examples already."""
    request = _Request.parse(source, split)
    reading = Reading(source, "generated", split=request.split, prompt_column="question", answer_column="answer")
    reading.other_columns = ["metadata", "gym_task"]
    task, entries = f"{request.name}:{request.settings}", list(_distinct_entries(request, reading))
    if not entries:
        raise UsageError(f"{source} has too few distinct problems for a {request.split} split. Widen its settings.")
    if len(entries) < request.size:
        reading.warn(f"{source} gave only {len(entries):,} distinct problems for its {request.split} split.")
    if request.split == "train" and any(are_solved([(task, entry, [_NONSENSE]) for entry in entries[:8]])):
        reading.warn(f"{source}: its scorer gives 1 to nonsense, so its accuracy means little. Use another --reward.")
    reading.rows = len(entries)
    return Table(reading, [{"prompt": entry["question"], **entry, "gym_task": task} for entry in entries])


def _distinct_entries(request: _Request, reading: Reading) -> Iterator[dict[str, Any]]:
    seen: set[str] = set()
    started, has_remarked = time.monotonic(), False
    for entry in _draw(request, reading):
        identity = prompt_identity({"prompt": entry["question"]})
        is_for_test = zlib.crc32(identity.encode()) % _TEST_SHARE == 0
        if is_for_test == (request.split == "test") and identity not in seen:
            seen.add(identity)
            yield {key: entry[key] for key in ("question", "answer", "metadata")}
        if len(seen) == request.size:
            return
        if not has_remarked and time.monotonic() - started > _PATIENCE_SECONDS:
            has_remarked = True
            pace = f"{len(seen):,} of {request.size:,} {request.split} problems in {_PATIENCE_SECONDS} s"
            remark(f"note: {request.name} has made {pace}: for fewer, give {PREFIX}{request.name}:size=N")


def _draw(request: _Request, reading: Reading) -> Iterator[dict[str, Any]]:
    """A generator may give up on a seed. If it does on all of the first, its settings are at fault."""
    failures = 0
    for count, outcome in enumerate(_generate(request), start=1):
        if not isinstance(outcome, UsageError):
            yield outcome
            continue
        failures += 1
        if isinstance(outcome, GymTimeoutError) or failures == count == _FAILURES_AT_FIRST:
            raise UsageError(f"{reading.source} makes no problems ({outcome}). Check its settings.")
        reading.skip("seeds on which the generator failed")


def _generate(request: _Request) -> Iterator[Any]:
    """Each seed's problem or error. A batch is a small share of those made, so a slow task makes few in vain."""
    draws, made = _DRAWS_A_PROBLEM[request.split] * request.size + 100, 0
    dataset = request.name, request.settings, _SEEDS[request.split], draws
    while made < draws:
        indices = range(made, min(made + 1 + made // 16, made + _MOST_AT_ONCE, draws))
        yield from gym_process.call_each(_GENERATING_SECONDS, "problem", [(*dataset, index) for index in indices])
        made = indices.stop


def _parse_settings(text: str, source: str) -> dict[str, Any]:
    """As a call's keywords in Python, except that a word needs no quotes."""

    def value_of(node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            return {"true": True, "false": False}.get(node.id, node.id)
        return list(map(value_of, node.elts)) if isinstance(node, ast.List | ast.Tuple) else ast.literal_eval(node)

    try:
        call: Any = ast.parse(f"settings({text})", mode="eval").body
        if not call.args:
            return json.loads(json.dumps({str(keyword.arg): value_of(keyword.value) for keyword in call.keywords}))
    except (SyntaxError, ValueError, TypeError, AttributeError):
        pass
    raise UsageError(f"Cannot read the settings of {source}. Write them as in {PREFIX}chain_sum:max_terms=3,size=500.")

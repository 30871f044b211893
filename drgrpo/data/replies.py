"""Examples to imitate: parts each into a prompt and `replies`, the messages that follow it."""

import json
from collections.abc import Mapping
from typing import Any

from ..config import Config
from ..utils.errors import UsageError
from .examples import Examples, read_rows
from .messages import SERIALISED_MESSAGES, as_message, is_assistants, parse_messages
from .table import as_text, fold, quote

# In order of preference. The answer comes after them, since beside a worked solution it is only the result.
SOLUTION_NAMES = ("completion", "response", "solution", "output")
NO_REPLY = (
    "no reply to learn. Give chats with an assistant's turn, or solutions in a column named "
    f"{', '.join(SOLUTION_NAMES)} or answer, or name another with --answer-column."
)


class SftConfig(Config):
    """The same settings, for a run whose data is read with its replies."""


def load_with_replies(source: Any, **options: Any) -> Examples:
    """Takes what `load_examples` does."""
    return part_replies(read_rows(source, **options), options["answer_column"])


def part_replies(examples: Examples, named: str | None = None) -> Examples:
    """In place. Either every row has replies or, in a source of bare prompts, none has.

    `named` is the answer column that the user chose, which then holds the solutions too.
    """
    columns = dict.fromkeys(name for example in examples for name in example)
    preferred = [column for name in SOLUTION_NAMES for column in columns if fold(column) == name]
    column = preferred[0] if preferred and not named else "answer"
    for index, example in enumerate(examples):
        prompt = example["prompt"]
        is_chat = not isinstance(prompt, str) and (is_assistants(prompt[-1]) or column not in example)
        try:
            if is_chat:
                example["prompt"], example["replies"] = _part_chat(prompt)
            else:
                example["replies"] = _as_replies(example[column]) if column in example else []
        except UsageError as error:
            raise UsageError(f"{examples.where(index)}: {error}") from None
    bare = [index for index, example in enumerate(examples) if not example["replies"]]
    if 0 < len(bare) < len(examples):
        raise UsageError(f"{examples.where(bare[0])} has {NO_REPLY}")
    return examples


def _part_chat(messages: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """At the first reply. A greeting that comes before any user's message is part of the prompt."""
    asked = next((place for place, message in enumerate(messages) if fold(message["role"]) == "user"), 0)
    first = next((place for place in range(asked + 1, len(messages)) if is_assistants(messages[place])), len(messages))
    return messages[:first], _up_to_last_reply(messages[first:])


def _as_replies(solution: Any) -> list[dict[str, Any]]:
    if isinstance(solution, str) and SERIALISED_MESSAGES.match(solution):
        solution = parse_messages(solution)
    if isinstance(solution, str | int | float) or solution is None:
        content = "" if solution is None or solution != solution else as_text(str(solution))
        return _up_to_last_reply([{"role": "assistant", "content": content}])
    if not isinstance(solution, list | tuple):
        raise UsageError(f"the solution must be text or a list of chat messages, not {quote(solution)}.")
    return _up_to_last_reply(list(map(as_message, solution)))


def _up_to_last_reply(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    places = [place for place, message in enumerate(messages) if is_assistants(message)]
    for reply in (messages[place] for place in places):
        reply["role"] = "assistant"
        if not (str(reply["content"] or "").strip() or reply.get("tool_calls")):
            raise UsageError("a reply is empty, which would teach the model to say nothing. Fill it in or remove it.")
        if calls := reply.get("tool_calls"):
            reply |= {"content": reply["content"] or "", "tool_calls": _as_calls(calls)}
    return messages[: places[-1] + 1] if places else []


def _as_calls(calls: Any) -> list[dict[str, Any]]:
    """As templates take them. OpenAI's format has the arguments as JSON text, which they would quote again."""
    try:
        functions = [{"arguments": {}, **call.get("function", call)} for call in calls]
        for function in functions:
            if isinstance(function["arguments"], str):
                function["arguments"] = json.loads(function["arguments"] or "{}")
            if not (isinstance(function["name"], str) and isinstance(function["arguments"], Mapping)):
                raise TypeError
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UsageError(
            f"tool_calls must be a list of calls, each with a name and a JSON object of arguments, not {quote(calls)}."
        ) from None
    return [{"type": "function", **call, "function": function} for call, function in zip(calls, functions, strict=True)]

"""Examples to imitate, as token ids and a mask of those that the model itself would have had to produce.

A reply follows the very ids that it would follow at inference. Where a template renders earlier turns otherwise once
the chat goes on, as Qwen3's drops their thinking, the chat becomes several rows.
"""

import datetime
import json
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ..config import Config
from ..utils.errors import UsageError
from .table import MAX_PROMPT_CHARACTERS, quote
from .template import Template
from .tokens import added_ids, as_messages, as_raw_text, open_once, tokenize


class Row(NamedTuple):
    tokens: np.ndarray
    is_reply: np.ndarray


class _Turn(NamedTuple):
    context: str
    reply: str


class ReplyEncoder:
    """`eos_ids` are those at which the engine stops."""

    def __init__(self, tokenizer: Any, eos_ids: Sequence[int], config: Config, today: datetime.date | None) -> None:
        if not eos_ids:
            raise UsageError("Neither the model nor its tokenizer has an EOS token to end a reply. Set eos_token_id.")
        self._tokenizer, self._config, self._eos_ids = tokenizer, config, set(eos_ids)
        self._eos = tokenizer.eos_token_id if tokenizer.eos_token_id in eos_ids else eos_ids[0]
        self._eos_texts = [text for text in tokenizer.convert_ids_to_tokens(list(eos_ids)) if text]
        self._opening = added_ids(tokenizer)[0]
        self._uses_template = bool(getattr(tokenizer, "chat_template", None)) and config.chat_template != "never"
        self._template = Template(tokenizer, config.chat_template_kwargs or {}, today or datetime.date.today())

    def encode(self, examples: Sequence[dict[str, Any]]) -> Iterator[list[Row]]:
        """Each example's rows, or none if it is too long: it is left out whole, never cut."""
        limit = self._config.max_prompt_length + self._config.max_completion_length
        chats = list(map(self._checked_turns, examples))
        texts = (text for turn in chain.from_iterable(chats) for text in (turn.context, turn.context + turn.reply))
        encoded = (ids for _, ids in tokenize(((None, text) for text in texts), self._tokenizer))
        for turns in chats:
            rows: list[Row] = []
            for turn in turns:
                self._add(rows, turn, next(encoded), next(encoded))
            yield rows if all(len(row.tokens) <= limit for row in rows) else []

    def _checked_turns(self, example: dict[str, Any]) -> list[_Turn]:
        try:
            for message in example["replies"]:
                self._check_reply(message)
            turns = list(self._turns(example))
        except UsageError as error:
            raise UsageError(f"In the example that begins {quote(example['prompt'], 120)}: {error}") from None
        return turns if all(len(turn.context) + len(turn.reply) <= MAX_PROMPT_CHARACTERS for turn in turns) else []

    def _check_reply(self, message: dict[str, Any]) -> None:
        text = str(message["content"]).rstrip() if message["role"] == "assistant" else ""
        for eos in self._eos_texts:
            if eos in text.removesuffix(eos):
                raise UsageError(f"a reply goes on after {quote(eos)}, where the model would stop. Remove that token.")

    def _turns(self, example: dict[str, Any]) -> Iterator[_Turn]:
        prompt, replies, config = example["prompt"], example["replies"], self._config
        if isinstance(prompt, str) and not self._uses_template:
            yield _Turn(as_raw_text(prompt, config.system_prompt), _only_text(replies))
            return
        if isinstance(prompt, str) and config.chat_template == "auto" and self._template.has_rendered(prompt):
            yield _Turn(prompt, _only_text(replies))
            return
        template, messages = self._template_for(example), as_messages(prompt, config.system_prompt)
        for message in replies:
            if message["role"] == "assistant":
                context = template.render(messages, may_continue=False)
                whole = template.render_finished([*messages, message])
                yield _Turn(context, _reply_within(whole, context, message))
            messages.append(message)

    def _template_for(self, example: dict[str, Any]) -> Template:
        """A row may bring the schemas of its tools, as in TRL."""
        if not (tools := example.get("tools")):
            return self._template
        try:
            tools = json.loads(tools) if isinstance(tools, str) else tools
        except ValueError:
            raise UsageError(f"the column 'tools' must hold a list of JSON schemas, not {quote(tools)}.") from None
        return Template(self._tokenizer, {**self._template.kwargs, "tools": tools}, self._template.today)

    def _add(self, rows: list[Row], turn: _Turn, context: list[int], whole: list[int]) -> None:
        if whole[: len(context)] == context:
            reply = whole[len(context) :]
        else:  # A token spans the border, and the model could not have gone back to make it.
            reply = self._tokenizer(turn.reply, add_special_tokens=False, verbose=False)["input_ids"]
        end = next((place for place, token in enumerate(reply) if token in self._eos_ids), None)
        reply = [*reply, self._eos] if end is None else reply[: end + 1]
        context = open_once(context, self._opening, self._tokenizer.bos_token_id)
        tokens = np.array(context + reply)
        is_reply = np.arange(len(tokens)) >= len(context)
        if rows and np.array_equal(rows[-1].tokens, context[: len(rows[-1].tokens)]):
            earlier = rows.pop().is_reply
            is_reply[: len(earlier)] = earlier
        rows.append(Row(tokens, is_reply))


def _only_text(replies: list[dict[str, Any]]) -> str:
    if len(replies) > 1 or not isinstance(replies[0]["content"], str):
        raise UsageError("the prompt is raw text, so its solution must be one reply of text.")
    return replies[0]["content"]


def _reply_within(whole: str, context: str, message: dict[str, Any]) -> str:
    # A template may trim the content or rearrange its thinking, but one that wants another type of content drops it.
    words = message["content"].rpartition("</think>")[2].split() if isinstance(message["content"], str) else []
    if not whole.startswith(context) or not all(word in whole[len(context) :] for word in words[-1:]):
        raise UsageError(
            f"the chat template opens a reply with {quote(context[-40:])}, but does not render {quote(message)} so. "
            "Check chat_template_kwargs, or give the prompt as rendered text and the reply as its solution."
        )
    reply = whole.removeprefix(context)
    if not all(call["function"]["name"] in reply for call in message.get("tool_calls") or ()):
        raise UsageError(
            "the chat template leaves out a reply's tool_calls. Use a model that has tools, or write the calls as text."
        )
    return reply

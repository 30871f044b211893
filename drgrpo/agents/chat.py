"""Between tokens and messages: reading the model's turn, and writing what follows it.

Nothing that the model sampled is rendered again. The template renders a stand-in for its turn with the new messages
after it, and what comes after the end of the stand-in is appended. So a template that rewrites earlier turns, as
Qwen3's drops their thinking, changes nothing.
"""

import datetime
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..data.template import Template
from ..utils.errors import UsageError
from .responses import RESPONSE_TEMPLATES

Message = dict[str, Any]

_STAND_IN = "STAND_IN_8f3a"
_QUESTION = {"role": "user", "content": "question"}
_REPLY = {"role": "assistant", "content": _STAND_IN}
# Unicode keeps this character for a program's own use. Text is tokenized apart on its two sides.
_BREAK = "\ufdd0"


class Chat:
    def __init__(self, tokenizer: Any, template_kwargs: Mapping[str, Any], *, has_tools: bool) -> None:
        self._tokenizer, self._known_ids = tokenizer, len(tokenizer)
        self._template = Template(tokenizer, template_kwargs, datetime.date.today())
        source = tokenizer.get_chat_template(template_kwargs.get("chat_template"))
        # Qwen's `</tool_response>` and `<think>` are tokens of their own, but not marked as special.
        self._control = {
            token.content: i
            for i, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content in source and token.content.strip())
        }
        spellings = "|".join(map(re.escape, sorted(self._control, key=len, reverse=True))) or "(?!)"
        self._any_control = re.compile(spellings)
        self._start_of_control = re.compile(f"(?=({spellings})).", re.DOTALL)

        closer = self._any_control.match(self._after(_REPLY, [_QUESTION]).lstrip())
        self.end_of_turn = self._control[closer[0]] if closer else None
        """The token with which the template closes the model's turn, if it has one."""
        self._response_template = self._find_response_template() if has_tools else None

    def text_of(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(self._known(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def parse(self, ids: Sequence[int], before: Sequence[int], schemas: list[dict[str, Any]]) -> Message:
        """The message of a turn, whose opening is at the end of `before`. A malformed call is a `ValueError`."""
        try:
            message = self._tokenizer.parse_response(
                self._known(ids) or "", self._response_template, prefix=list(before), tools=schemas
            )
        except (TypeError, KeyError, RecursionError) as error:
            raise ValueError(str(error)) from error
        content = message.get("content") or ""
        message["content"] = content.removesuffix(self._tokenizer.eos_token or "")
        for call in message.get("tool_calls", ()):
            function = call.get("function") if isinstance(call, dict) else None
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise ValueError("it names no tool")
            if function.get("arguments") is None:
                function["arguments"] = {}
        return message

    def continuations(self, turns: list[tuple[list[Message], int]], eos_ids: Collection[int]) -> list[list[int]]:
        """For each response and the token before it, the tokens from the end of the model's turn to its next."""
        rendered = [self._from_closer(messages, eos_ids) for messages, _ in turns]
        encoded = self.encode([text for text, _ in rendered])
        # A stop string leaves the turn open.
        return [
            ids[1:] if has_closer and last_token in eos_ids else ids
            for ids, (_, has_closer), (_, last_token) in zip(encoded, rendered, turns, strict=True)
        ]

    def as_plain_text(self, text: str) -> str:
        """`encode` finds no control token in the result, so it can't forge a turn. Nor does a surrogate stop it."""

        def broken(first: re.Match[str]) -> str:
            return first[0] + _BREAK if len(first[1]) > 1 else "\N{REPLACEMENT CHARACTER}"

        return self._start_of_control.sub(broken, text.encode(errors="replace").decode())

    def encode(self, texts: list[str]) -> list[list[int]]:
        """In one call, since each gives Python's lock to the tools' threads and must wait to have it back."""
        pieces = [text.split(_BREAK) for text in texts]
        flat = list(itertools.chain(*pieces))
        encoded = iter(self._tokenizer(flat, add_special_tokens=False, verbose=False)["input_ids"] if flat else ())
        return [[token for _ in own for token in next(encoded)] for own in pieces]

    def _from_closer(self, messages: list[Message], eos_ids: Collection[int]) -> tuple[str, bool]:
        """What follows the model's turn, and whether it starts with the token that closes that."""
        messages = [{key: self.as_plain_text(text) for key, text in message.items()} for message in messages]
        is_result = messages[0]["role"] == "tool"
        text = self._after(_calling(messages[0]["name"]) if is_result else _REPLY, messages)
        closers = (match for match in self._any_control.finditer(text) if self._control[match[0]] in eos_ids)
        if self.end_of_turn is None or not (closer := next(closers, None)):
            return text, False
        # The closer is tokenized too, since what follows it may be spelled otherwise at the start of a text.
        return text[closer.start() :], True

    def _known(self, ids: Sequence[int]) -> list[int]:
        """An embedding is often padded past the tokenizer."""
        return [token for token in ids if token < self._known_ids]

    def _after(self, turn: Message, messages: list[Message]) -> str:
        _, found, after = self._template.render([_QUESTION, turn, *messages]).partition(_STAND_IN)
        if not found:
            raise UsageError("the chat template leaves the assistant's turns out, so it can't hold an episode")
        return after

    def _find_response_template(self) -> dict[str, Any]:
        """The first that reads a call back as the chat template writes it."""
        call, result = _calling("tool"), {"role": "tool", "name": "tool", "content": "RESULT_8f3a"}
        try:
            whole = self._template.render([_QUESTION, call, result])
        except UsageError:
            whole = ""
        if _STAND_IN not in whole or result["content"] not in whole or self.end_of_turn is None:
            raise UsageError(
                "the chat template has no tool calls: use a model whose template has, or plain turns with a subclass "
                "of drgrpo.Environment"
            )
        if own := getattr(self._tokenizer, "response_template", None):
            return own
        for candidate in RESPONSE_TEMPLATES:
            opening, anchor, rest = whole.partition(candidate["start_anchor"])
            try:
                turn = rest.partition(candidate["start_anchor"])[0]
                read = self._tokenizer.parse_response(turn, candidate, prefix=opening + anchor)
            except ValueError:
                continue
            if read.get("tool_calls") == call["tool_calls"]:
                return candidate
        raise UsageError(
            "the tokenizer does not say how to read its template's tool calls: set its response_template, as "
            "trl.add_response_schema(tokenizer) does, and pass or save it"
        )


def _calling(name: str) -> Message:
    """Some templates head a result with the name of the call before it."""
    call = {"type": "function", "function": {"name": name, "arguments": {"text": _STAND_IN}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}

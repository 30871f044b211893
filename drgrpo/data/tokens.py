"""Prompts to token ids, and sampled ids back to text."""

import datetime
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..utils.errors import UsageError
from ..utils.terminal import printable
from .table import MAX_PROMPT_CHARACTERS, quote
from .template import Template

# A tokenizer's batch holds far more than the ids: offsets, masks and each token's text.
_BATCH_CHARACTERS = 500_000
_CHARACTERS_SHOWN = 2000


@dataclass(frozen=True)
class Prompts:
    """The examples that fit, the ids of each one's prompt, and how many were left out as too long."""

    examples: list[dict[str, Any]]
    ids: list[list[int]]
    too_long: int
    already_rendered: int = 0  # text prompts that held the template's markers
    date: datetime.date | None = None  # if the template prints one

    def __len__(self) -> int:
        return len(self.ids)


def encode_prompts(
    examples: Sequence[dict[str, Any]],
    tokenizer: Any,
    *,
    system_prompt: str | None = None,
    chat_template: Literal["auto", "always", "never"] = "auto",
    chat_template_kwargs: Mapping[str, Any] | None = None,
    max_prompt_length: int | None,
    today: datetime.date | None = None,
    verbatim: bool = False,
) -> Prompts:
    """Tokenize each prompt, through the chat template if there is one. A long prompt is left out, never cut.

    `verbatim` gives TRL's ids: text is raw with whatever the tokenizer adds, and messages get a new assistant's turn.
    """
    has_template = bool(getattr(tokenizer, "chat_template", None))
    if chat_template == "always" and not has_template:
        raise UsageError("chat_template is 'always', but the tokenizer has none. Use an instruct model, or 'auto'.")
    use_template = has_template and chat_template != "never"
    template = Template(tokenizer, chat_template_kwargs or {}, today or datetime.date.today())
    already_rendered = 0

    def render(prompt: Any) -> str:
        nonlocal already_rendered
        if isinstance(prompt, str) and (verbatim or not use_template):
            return as_raw_text(prompt, system_prompt)
        if not use_template:
            raise UsageError(
                "The prompts are chat messages, which need a chat template. "
                "Use a tokenizer that has one, with chat_template 'auto', or give the prompts as text."
            )
        if isinstance(prompt, str) and chat_template == "auto" and template.has_rendered(prompt):
            already_rendered += 1
            return prompt
        return template.render(as_messages(prompt, system_prompt), may_continue=not verbatim)

    opening, closing = added_ids(tokenizer)
    kept, kept_ids, lengths = [], [], set()
    for example, ids in tokenize(((example, render(example["prompt"])) for example in examples), tokenizer):
        if not ids:
            raise UsageError(f"The prompt {quote(example['prompt'])} gives no tokens. Is the tokenizer complete?")
        if not verbatim:  # `closing` would end the prompt.
            ids = open_once(ids, opening, tokenizer.bos_token_id)
        elif isinstance(example["prompt"], str):
            ids = opening + ids + closing
        lengths.add(len(ids))
        if max_prompt_length is None or len(ids) <= max_prompt_length:
            kept.append(example)
            kept_ids.append(ids)
    if lengths and not kept:
        raise UsageError(
            f"Every prompt is longer than max_prompt_length ({max_prompt_length}): they have {min(lengths):,} to "
            f"{max(lengths):,} tokens. Raise it."
        )
    if examples and not kept:
        raise UsageError(f"Every prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters. Shorten them.")
    return Prompts(kept, kept_ids, len(examples) - len(kept), already_rendered, template.date_printed)


def as_raw_text(prompt: str, system_prompt: str | None) -> str:
    return f"{system_prompt}\n\n{prompt}" if system_prompt else prompt


def as_messages(prompt: Any, system_prompt: str | None) -> list[dict[str, Any]]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})
    return messages


def show_prompt(ids: Sequence[int], tokenizer: Any) -> str:
    """A prompt as the model sees it, special tokens included, on one line that is safe to print."""
    text = tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    if len(text) > _CHARACTERS_SHOWN:
        half = _CHARACTERS_SHOWN // 2
        text = f"{text[:half]} [{len(text) - 2 * half:,} more characters] {text[-half:]}"
    return printable(text)


def decode_completions(completion_ids: Sequence[Sequence[int]], tokenizer: Any) -> list[str]:
    """The text that rewards see, without special tokens.

    An embedding is often padded past the tokenizer, so the model can sample an id that has no text. It is dropped.
    """
    import numpy as np

    size = len(tokenizer)
    # The tokenizer would check each id of a list, while the GPU waits.
    known = (ids[ids < size] for ids in (np.array(ids, np.int64) for ids in completion_ids))
    return [tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False) for ids in known]


def tokenize(texts: Iterable[tuple[Any, str]], tokenizer: Any) -> Iterator[tuple[Any, list[int]]]:
    """Each example with its text's ids. A text past the limit is passed over, since it could abort the process."""
    fitting = (pair for pair in texts if len(pair[1]) <= MAX_PROMPT_CHARACTERS)
    for first in fitting:
        batch, size = [first], len(first[1])
        while size < _BATCH_CHARACTERS and (pair := next(fitting, None)):
            batch.append(pair)
            size += len(pair[1])
        encoded = tokenizer([text for _, text in batch], add_special_tokens=False, verbose=False)["input_ids"]
        yield from zip((example for example, _ in batch), encoded, strict=True)


def added_ids(tokenizer: Any) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before a text, such as BOS, and after it."""
    bare, full = (tokenizer("1", add_special_tokens=special)["input_ids"] for special in (False, True))
    if not bare or bare[0] not in full:
        return [], []
    start = full.index(bare[0])
    return full[:start], full[start + len(bare) :]


def open_once(ids: list[int], opening: list[int], bos: int | None) -> list[int]:
    """The tokenizer, the template and the prompt's own text may each bring a BOS."""
    if ids[: len(opening)] != opening:
        ids = opening + ids
    while ids[:2] == [bos, bos]:
        ids = ids[1:]
    return ids

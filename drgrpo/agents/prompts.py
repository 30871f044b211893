"""An episode's prompt, which lists the tools and ends with what the environment's `reset` returned."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..config import Config
from ..data import Prompts
from ..data.table import quote
from ..data.template import Template
from ..utils.errors import RewardError, UsageError
from .agent import Agent, Example
from .chat import Chat, Message


def as_messages(prompt: Any, observation: str = "") -> list[Message]:
    *earlier, last = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return [*earlier, last | {"content": as_text(last["content"]) + observation} if observation else last]


def as_text(value: Any) -> str:
    """Blocks of text, as multimodal messages have them, are joined."""
    is_blocks = isinstance(value, list) and all(isinstance(x, Mapping) and x.get("type") == "text" for x in value)
    return "".join(block["text"] for block in value) if is_blocks and value else str(value)


def encode_observed(
    prompts: Prompts, index: int, observation: str, agent: Agent, chat: Chat, tokenizer: Any, config: Config
) -> list[int]:
    """The ids of a prompt with an observation at its end."""
    example, without = prompts.examples[index], prompts.ids[index]
    if not observation:
        return without
    messages = as_messages(example["prompt"], chat.as_plain_text(observation))
    if config.system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": config.system_prompt})
    kwargs = {**(config.chat_template_kwargs or {}), **agent.template_kwargs(agent.name_of(example))}
    template = Template(tokenizer, kwargs, prompts.date or datetime.date.today())
    (ids,) = chat.encode([template.render(messages, may_continue=not agent.like_trl)])
    if without[0] == tokenizer.bos_token_id != ids[0]:  # The tokenizer adds it, and not the template.
        ids.insert(0, without[0])
    if len(ids) > config.max_prompt_length:
        raise RewardError(
            f"with what reset returned, a prompt has {len(ids):,} tokens, and max_prompt_length is "
            f"{config.max_prompt_length:,}: raise it, or return less than {quote(observation)}"
        )
    return ids


def check_template(
    tokenizer: Any, config: Config, agent: Agent, examples: Sequence[Example], *, verbatim: bool
) -> None:
    """Raise before any weights are read, if episodes can't be written with it."""
    if config.chat_template == "never" or not getattr(tokenizer, "chat_template", None):
        raise UsageError("tools and environments need a chat template: use an instruct model, and chat_template 'auto'")
    if "tools" in (config.chat_template_kwargs or {}):
        raise UsageError("chat_template_kwargs has tools, which the model could not call: give them as tools alone")
    if verbatim and any(isinstance(example["prompt"], str) for example in examples):
        raise UsageError("with tools or environments, each prompt must be a list of chat messages, and not text")
    make_chat(agent, tokenizer, config)


def make_chat(agent: Agent, tokenizer: Any, config: Config) -> Chat:
    replaced = {"chat_template": agent.chat_template} if agent.chat_template else {}
    return Chat(tokenizer, {**(config.chat_template_kwargs or {}), **replaced}, has_tools=agent.has_tools)


def encode_with_tools(
    examples: Sequence[dict[str, Any]], agent: Agent, encode: Callable[[list[dict[str, Any]], dict[str, Any]], Prompts]
) -> Prompts:
    """Each with the tools of its own environment. `encode` takes examples, and arguments for the template."""
    names = list(map(agent.name_of, examples))
    parts = [
        encode([x for x, its in zip(examples, names, strict=True) if its == name], agent.template_kwargs(name))
        for name in dict.fromkeys(names)
    ]
    if any(part.already_rendered for part in parts):
        raise UsageError("with tools or environments, prompts can't hold the chat template already: give the messages")
    ids = {id(example): its for part in parts for example, its in zip(part.examples, part.ids, strict=True)}
    kept = [example for example in examples if id(example) in ids]
    return Prompts(kept, [ids[id(example)] for example in kept], len(examples) - len(kept), date=parts[0].date)

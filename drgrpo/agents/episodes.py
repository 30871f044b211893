"""Plays a batch of episodes on the engine. One that waits for a call keeps its cache, and the others go on.

Only the user's calls run on other threads. Turns are parsed and responses tokenized here, between the engine's steps,
while the GPU decodes its next burst.
"""

import queue
from collections import defaultdict
from collections.abc import Sequence as Rows
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np

from ..config import Config
from ..data import Prompts
from ..models.limits import eos_ids, max_length
from ..models.wrappers import causal_lm
from ..rewards.loading import describe_exception, place_of
from ..rollout import Engine
from ..rollout.sequence import Sequence
from ..trajectory import SamplingParams, Trajectory
from ..utils.errors import RewardError
from ..utils.terminal import Warnings
from . import calls
from .agent import EMPTY_PROMPT, Agent
from .chat import Message
from .conversation import Conversation
from .prompts import as_messages, encode_observed, make_chat
from .reset import reset_all

# A prompt's place in its batch is below this, so multiples of it tell apart the prompts that one row has become.
_VARIANT = 1 << 40


class Player:
    """What a run's batches of episodes have in common."""

    def __init__(self, agent: Agent, model: Any, tokenizer: Any, config: Config) -> None:
        self.agent, self.tokenizer, self.config = agent, tokenizer, config
        self.chat = make_chat(agent, tokenizer, config)
        self._positions, self._warnings = max_length(model), Warnings()
        self.eos_ids = eos_ids(model, tokenizer)
        # A base model may not list it. The saved model should stop there too.
        if self.chat.end_of_turn not in (None, *self.eos_ids):
            self.eos_ids = causal_lm(model).generation_config.eos_token_id = [*self.eos_ids, self.chat.end_of_turn]

    def begin(self, prompts: Prompts, rows: Rows[int], seeds: Rows[int]) -> tuple[list[list[int]], list[Conversation]]:
        """For each of these indices, an episode's first tokens and its conversation."""
        agent, examples = self.agent, [prompts.examples[index] for index in rows]
        environments = agent.environments_for(examples)
        observations = reset_all(agent, environments, examples, seeds) if agent.has_environments else [""] * len(rows)
        starts = list(zip(rows, observations, strict=True))
        ids = {x: encode_observed(prompts, *x, agent, self.chat, self.tokenizer, self.config) for x in set(starts)}
        if (longest := max(map(len, ids.values()), default=0)) + self.config.max_completion_length > self._positions:
            raise RewardError(
                f"with what reset returned, a prompt has {longest:,} tokens, which with max_completion_length exceed "
                f"the model's {self._positions:,.0f} positions: have reset return less"
            )
        conversations = []
        for example, observation, environment in zip(examples, observations, environments, strict=True):
            prompt, kind = as_messages(example["prompt"], observation), agent.kinds[agent.name_of(example)]
            if prompt == EMPTY_PROMPT:
                text = "a row has no prompt and reset returned no text, so the user's message is empty"
                self._warnings.give("prompt", text)
            conversations.append(Conversation(prompt, kind, environment, self.chat, self.config))
        return [ids[start] for start in starts], conversations

    def report_errors(self, outcomes: list[calls.Outcome]) -> None:
        """Only the model is told of an error, so a fault in the user's own code would pass unseen."""
        for error in filter(None, (outcome.raised for outcome in outcomes)):
            if (place := place_of(error)) and place not in self._warnings.subjects:
                text = f"a call raised {describe_exception(error)}. The model is told, and goes on."
                self._warnings.give(place, text)


class Episodes:
    """`step` is the engine's, but hands a sequence back only when its whole episode has ended."""

    def __init__(self, player: Player, engine: Engine) -> None:
        self._player, self._engine = player, engine
        self._playing: dict[Sequence, Conversation] = {}
        self._given: dict[Sequence, tuple[int, list[int]]] = {}
        """Where each one's turn began, and the tokens that led up to it."""
        self._calling: dict[Sequence, Future[list[calls.Outcome]]] = {}
        self._answered: queue.SimpleQueue[Sequence] = queue.SimpleQueue()

    def add(
        self, prompts: Prompts, rows: Rows[int], seeds: Rows[int], streams: Rows[int], params: SamplingParams, seed: int
    ) -> list[Sequence]:
        """An episode for each of `rows`. Each stream has a group of them, which share a prompt if it is the same."""
        ids, conversations = self._player.begin(prompts, rows, seeds)
        variants: dict[int, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
        for row in range(len(rows)):
            variants[streams[row * len(streams) // len(rows)]][tuple(ids[row])].append(row)
        by_size: dict[int, dict[int, list[int]]] = defaultdict(dict)
        for stream, of_group in variants.items():
            for variant, alike in enumerate(of_group.values()):
                by_size[len(alike)][stream + variant * _VARIANT] = alike

        sequences, limit = {}, self._player.config.max_completion_length
        for n, shared in by_size.items():
            firsts = [ids[alike[0]] for alike in shared.values()]
            added = self._engine.add(firsts, n, limit, params, seed=seed, prompt_indices=shared, keep_cache=True)
            for row, sequence in zip((row for alike in shared.values() for row in alike), added, strict=True):
                sequences[row], self._playing[sequence] = sequence, conversations[row]
                self._given[sequence] = sequence.length, ids[row]
        return [sequences[row] for row in range(len(rows))]

    @property
    def has_work(self) -> bool:
        return bool(self._playing)

    def step(self) -> dict[Sequence, Trajectory]:
        ended = {sequence: self._hear(sequence) for sequence in self._engine.step()}
        # With nothing to decode, this waits for the first answer.
        while not self._answered.empty() or (self._calling and not self._engine.has_work):
            ended |= self._respond([self._answered.get() for _ in range(max(self._answered.qsize(), 1))])
        return {sequence: trajectory for sequence, trajectory in ended.items() if trajectory}

    def cancel(self) -> None:
        for sequence, future in self._calling.items():
            if future.cancel():
                self._playing[sequence].retire_environment()
        for sequence in self._playing:
            self._engine.drop(sequence)

    def _hear(self, sequence: Sequence) -> Trajectory | None:
        (start, before), so_far = self._given[sequence], sequence.trajectory()
        wanted = self._playing[sequence].hear(so_far.tokens[start:].tolist(), before, truncated=so_far.truncated)
        if not wanted:
            return self._end(sequence)
        self._calling[sequence] = future = calls.start(wanted, self._player.config.tool_timeout)
        future.add_done_callback(lambda _: self._answered.put(sequence))
        return None

    def _respond(self, answered: list[Sequence]) -> dict[Sequence, Trajectory | None]:
        outcomes = {x: self._calling.pop(x).result() for x in answered}
        self._player.report_errors([outcome for some in outcomes.values() for outcome in some])
        responses = {x: self._playing[x].respond(outcomes[x]) for x in answered}
        turns = {x: (messages, int(x.tokens[x.length - 1])) for x, messages in responses.items() if messages}
        ids = dict(zip(turns, self._player.chat.continuations([*turns.values()], self._player.eos_ids), strict=True))
        return {x: self._extend(x, responses[x], ids[x]) if x in ids else self._end(x) for x in answered}

    def _extend(self, sequence: Sequence, messages: list[Message], ids: list[int]) -> Trajectory | None:
        if len(ids) > sequence.room:
            return self._end(sequence)
        self._playing[sequence].tell(messages)
        if len(ids) == sequence.room:  # As in TRL, a response that just fits is kept, with no reply.
            sequence.append_given(np.array(ids, np.int64))
            return replace(self._end(sequence), truncated=True)
        self._engine.extend(sequence, ids)
        self._given[sequence] = sequence.length, ids
        return None

    def _end(self, sequence: Sequence) -> Trajectory:
        self._engine.drop(sequence)
        return replace(sequence.trajectory(), episode=self._playing.pop(sequence).episode())

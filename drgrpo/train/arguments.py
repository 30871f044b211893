"""What `train` and `eval` are given, read and checked before torch and transformers take seconds to load."""

import datetime
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..agents.agent import Agent
from ..config import Config, Unchosen
from ..data.gym import is_gym
from ..data.tasks import Example
from ..rewards import Rewards
from ..run.checkpoint import verify
from ..run.stored import StoredRun
from ..utils.errors import UsageError
from .prompts import ExampleSplits, empty_rows, read_eval_examples, read_splits, type_notes
from .schedule import has_budget, split_seed
from .verifier import Verifier


@dataclass(frozen=True)
class Job:
    """All that a run needs but its model."""

    config: Config
    rewards: Rewards
    examples: ExampleSplits


@dataclass(frozen=True)
class EvalJob:
    config: Config
    rewards: Rewards
    examples: Sequence[Example]
    notes: list[str]
    run: StoredRun | None
    """Whose settings these are."""
    checkpoint: Path | None
    """Its weights go on top of `config.model`."""
    agent: Agent | None = None

    @property
    def date(self) -> datetime.date | None:
        """The one that the run's template printed."""
        recorded = self.run and self.run.record["data"].get("date")
        return datetime.date.fromisoformat(recorded) if recorded else None


def none(completions: list[Any]) -> list[None]:
    """The reward of a run that learns from written replies, or from a teacher alone."""
    return [None] * len(completions)


def default_reward(source: str | None) -> Sequence[str]:
    return ("gym_score",) if is_gym(source) else Config.reward


def read_job(
    args: Config | None,
    model: Any = None,
    reward_funcs: Any = None,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    tools: Any = None,
    environment_factory: Any = None,
) -> Job:
    config = resolve(args, model, reward_funcs, train_dataset, eval_dataset, tools, environment_factory)
    agent = Agent.of(config.tools or tools, config.environment or environment_factory)
    config = _with_default_reward(config, config.train_data, agent)
    if config.teacher and not (config.reward or reward_funcs or (agent and agent.rewards)):
        config, reward_funcs = _without_evaluation(config, has_eval_data=eval_dataset is not None), none
    _check_job(config, agent, has_data=train_dataset is not None, has_rewards=reward_funcs is not None)
    rewards = _rewards(config.reward if reward_funcs is None else reward_funcs, config, agent)
    sources = config.train_data or train_dataset, config.eval_data or eval_dataset
    return Job(config, rewards, read_splits(*sources, rewards, config, agent))


def read_eval_job(config: Config, run: StoredRun | None = None, checkpoint: Path | None = None) -> EvalJob:
    """On the first `eval_size` prompts of `eval_data`, or else of those that `run` held out."""
    agent = Agent.of(config.tools, config.environment)
    config = _with_default_reward(config, config.eval_data, agent)
    config = replace(config, split_seed=split_seed(run.config)) if run else config
    rewards = _rewards(config.reward, config, agent)
    if config.eval_data:
        read = read_eval_examples(config.eval_data, config)
        rewards.check(read)
        split = read.reading.split
        examples, notes = read[:], [f"evaluation is on the split {split!r}"] * bool(split) + type_notes(read)
    elif run and run.config.train_data and run.count("eval"):
        own = run.config
        as_divided = replace(config, eval_size=own.eval_size)
        splits = read_splits(own.train_data, None, rewards, as_divided, agent)
        if len(splits.train) != run.count("train"):
            raise UsageError(f"{own.train_data} has changed since the run held prompts out of it: give --eval-data")
        examples, notes = list(splits.eval), list(splits.notes)
    elif agent and agent.has_environments and not config.train_data and not (run and run.was_given_rows):
        examples, notes = empty_rows(config.eval_size), []
        rewards.check(examples)
    else:
        raise UsageError("there is nothing to evaluate on: give --eval-data, or a recipe or a run that has it")
    if checkpoint:
        verify(checkpoint)
    return EvalJob(config, rewards, examples[: config.eval_size], notes, run, checkpoint, agent)


def resolve(
    args: Config | None,
    model: Any,
    reward_funcs: Any,
    train_dataset: Any,
    eval_dataset: Any,
    tools: Any = None,
    environment_factory: Any = None,
) -> Config:
    """An argument overrides its setting: a name replaces it, and an object clears it."""
    if args is not None and not isinstance(args, Config):
        raise UsageError(f"args must be a drgrpo.Config, not a {type(args).__name__}")
    given = {"model": model, "train_data": train_dataset, "eval_data": eval_dataset, "environment": environment_factory}
    names: dict[str, Any] = {
        key: value if isinstance(value, str | os.PathLike) else None
        for key, value in given.items()
        if value is not None
    }
    for key, value in {"reward": reward_funcs, "tools": tools}.items():
        if value is not None:
            items = value if isinstance(value, list | tuple) else [value]
            names[key] = list(items) if all(isinstance(item, str) for item in items) else ()
    config = replace(args or Config(), **names)
    if model is None and not config.model:
        raise UsageError("there is no model: give --model, or a recipe")
    return config


def _check_job(config: Config, agent: Agent | None, *, has_data: bool, has_rewards: bool) -> None:
    if not (has_data or config.train_data):
        if not (agent and agent.has_environments) or agent.is_routed:
            raise UsageError("there is no training data: give --train-data, or a recipe")
        if not has_budget(config):
            raise UsageError("with no training data, an environment never runs out: give --max-steps or another budget")
        if config.prompt_sampler == "curriculum":
            raise UsageError("curriculum chooses among rows, and there are none: give --train-data, or another sampler")
    if not (has_rewards or config.reward or (agent and agent.rewards)):
        raise UsageError("there is no reward: give --reward, or pass the run's functions as reward_funcs")
    if agent and config.overlap_rewards:
        raise UsageError("overlap_rewards does not work with tools or environments: turn it off")


def _without_evaluation(config: Config, *, has_eval_data: bool) -> Config:
    """For a teacher with no reward beside it, which leaves nothing to judge by."""
    if has_eval_data or config.eval_data or config.eval_size or config.prompt_sampler != "uniform":
        raise UsageError(
            "eval_data, eval_size and prompt_sampler need a reward:"
            " give one, with reward_weights of 0 if only the teacher should teach"
        )
    return replace(config, eval_size=0)


def _with_default_reward(config: Config, source: str | None, agent: Agent | None) -> Config:
    """Unless rewards were chosen: the environment's own, or else the data's."""
    if not isinstance(config.reward, Unchosen):
        return config
    return replace(config, reward=() if agent and agent.rewards else default_reward(source))


def _rewards(funcs: Any, config: Config, agent: Agent | None) -> Rewards:
    own = agent.rewards if agent else None
    rewards = Rewards(funcs, config.reward_weights, retries=config.reward_retries, of_environments=own)
    Verifier.among(rewards, config)  # It raises if there is none of that name.
    return rewards

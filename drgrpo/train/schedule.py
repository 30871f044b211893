"""How far a run has come, when it ends, and what follows from that: its learning rate and its seeds."""

import hashlib
import math
from dataclasses import dataclass
from typing import Self

from ..config import Config
from ..utils.errors import UsageError

# The length of a run whose budget is not in steps, until its first step shows its pace.
_ENDLESS = 10**9


@dataclass(frozen=True)
class Progress:
    """What training has used so far. Evaluation and saving are not counted."""

    step: int = 0
    train_time: float = 0.0
    sampled_tokens: int = 0

    def after_step(self, seconds: float, tokens: int) -> "Progress":
        return Progress(self.step + 1, self.train_time + seconds, self.sampled_tokens + tokens)


@dataclass(frozen=True)
class Budget:
    """A run ends when the first of these is spent."""

    steps: float
    seconds: float
    tokens: float

    @classmethod
    def of(cls, config: Config, train_size: int) -> Self:
        """Raises if the learning rate can't be scheduled over it, which would otherwise show only mid-run."""
        limits = (config.max_steps, config.max_minutes and 60 * config.max_minutes, config.max_sampled_tokens)
        if not has_budget(config):
            limits = (math.ceil(train_size / config.prompts_per_step), None, None)
        budget = cls(*(limit or math.inf for limit in limits))
        last = int(min(budget.steps, _ENDLESS)) - 1
        for step in (0, min(config.warmup_steps, last), last):
            learning_rate(config, budget, Progress(step))
        return budget

    def share_spent(self, progress: Progress) -> float:
        """From 0 to 1."""
        steps = progress.step / self.steps
        return min(1.0, max(steps, progress.train_time / self.seconds, progress.sampled_tokens / self.tokens))

    def is_spent(self, progress: Progress) -> bool:
        return self.share_spent(progress) >= 1

    def expected_steps(self, progress: Progress) -> float:
        """The run's length, if time and tokens go on being spent at the pace so far."""
        share = max(progress.train_time / self.seconds, progress.sampled_tokens / self.tokens)
        return min(self.steps, progress.step / share if share else _ENDLESS)


def has_budget(config: Config) -> bool:
    return bool(config.max_steps or config.max_minutes or config.max_sampled_tokens)


def learning_rate(config: Config, budget: Budget, progress: Progress) -> float:
    """The rate of the step that follows `progress`."""
    if config.lr_scheduler_kwargs is not None or config.lr_scheduler_type not in ("constant", "linear", "cosine"):
        return transformers_rate(config, progress.step, budget.expected_steps(progress))
    # Unlike transformers' warm-up, this one does not start at 0, which would waste a rollout.
    if progress.step < config.warmup_steps:
        return config.learning_rate * (progress.step + 1) / config.warmup_steps
    decay_steps = max(budget.expected_steps(progress) - config.warmup_steps, 1)
    spent = min((progress.step - config.warmup_steps) / decay_steps, 1)
    decay = {"constant": 1.0, "linear": 1 - spent, "cosine": (1 + math.cos(math.pi * spent)) / 2}
    return config.learning_rate * decay[config.lr_scheduler_type]


def transformers_rate(config: Config, step: int, total_steps: float) -> float:
    """What transformers' scheduler gives after `step` steps. It is built anew, so a checkpoint holds nothing of it."""
    import torch
    from transformers import get_scheduler

    name, arguments = config.lr_scheduler_type, config.lr_scheduler_kwargs
    optimizer = torch.optim.SGD([torch.zeros(())], lr=config.learning_rate)
    try:
        scheduler = get_scheduler(name, optimizer, config.warmup_steps, total_steps, arguments)
        rate = config.learning_rate * scheduler.lr_lambdas[0](step)
        if not 0 <= rate < math.inf:
            raise ValueError(f"the rate at step {step} is {rate}")
    except (TypeError, ValueError, KeyError, ArithmeticError) as error:
        raise UsageError(f"the {name} schedule fails with lr_scheduler_kwargs = {arguments}: {error}") from error
    return rate


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A 63-bit seed for one purpose. Seeds are derived, never carried along, so a resumed run draws the same."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def split_seed(config: Config) -> int:
    """It chooses the held-out problems, whether they are rows or an environment makes them up."""
    return config.seed if config.split_seed is None else config.split_seed

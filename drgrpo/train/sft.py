"""The warm start: the trainer's loop, with written replies in the place of rollouts and cross-entropy as the loss."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from ..data import Prompts, show_prompt
from ..data.reply_tokens import ReplyEncoder
from ..models.limits import eos_ids
from ..models.loading import check_positions
from ..models.quantization import is_quantized
from ..run.run import Run
from ..run.usage import Stopwatch, peak_memory_gib
from ..trajectory import SamplingParams, Trajectory
from ..update import Updater
from ..update.lora import has_adapter, has_inner_adapter
from ..utils.distributed import World
from ..utils.errors import UsageError
from ..utils.terminal import remark
from .advice import Advice
from .arguments import EvalJob, Job
from .collector import Collector, Group
from .evaluation import prepare_evaluation
from .samplers import make_sampler
from .schedule import Budget, learning_rate
from .trainer import Step, Trainer

Demonstration = list[Trajectory]
"""One example. Its `sampled` tokens are the replies, as if the policy had chosen them."""

# Examples that a process scores between two looks at the display and at signals.
_EXAMPLES_AT_ONCE = 64
# What a run's log expects of every evaluation.
_NO_ACCURACY = dict.fromkeys(("greedy_accuracy", "greedy_interval", "greedy_reward", "greedy_correct"))


class SftTrainer(Trainer):
    """Held-out prompts are rolled out and judged as in `Trainer`, unless there is no reward."""

    def __init__(self, job: Job) -> None:
        super().__init__(args=job)
        if self.plan and self.plan.cache_limit:  # The engine is then released after each evaluation.
            self.plan = self.plan._replace(lends=True)
        # Only the loaded model knows every id that ends a reply.
        self.demonstrations = _demonstrations(self.splits.train, self.collector, "training")
        self.held_out = _demonstrations(self.splits.eval, self.collector, "evaluation") if self.splits.eval else []
        self.budget = Budget.of(self.config, len(self.demonstrations))
        self.sampler = make_sampler(len(self.demonstrations), self.config)
        if self.world.is_main:
            first, count = self.demonstrations[0][0], sum(x.length for each in self.demonstrations for x in each)
            shown = show_prompt(first.tokens[first.sampled].tolist(), self.collector.tokenizer)
            remark(f"note: the loss is on {count:,} tokens of {len(self.demonstrations):,} examples, such as: {shown}")

    @property
    def _rolls_out(self) -> bool:
        return bool(self.config.reward and self.splits.eval)

    @property
    def _first_prompt(self) -> list[int]:
        """With any tools that its row lists."""
        first = self.demonstrations[0][0]
        return first.tokens[: first.prompt_length].tolist()

    def step(self) -> Step:
        watch = Stopwatch(self.world.device)
        groups = [Group(index, self.demonstrations[index]) for index in self.sampler.draw()]
        mine = [trajectory for group in groups[self.world.share(groups)] for trajectory in group.completions]
        rate = learning_rate(self.config, self.budget, self.progress)
        with watch.phase("update"):
            metrics = self.updater.imitate(mine, rate) | {"learning_rate": rate}
            self._whole_at = None
            self.sampler.advance(groups)
        usage = self.world.gather_objects((watch.seconds["update"], peak_memory_gib(self.world.device)))
        seconds, memory = map(max, zip(*usage, strict=True))
        tokens = sum(trajectory.length for group in groups for trajectory in group.completions)
        self.progress = self.progress.after_step(seconds, tokens)
        self._whole_at = self.updater.optimizer.steps_begun
        metrics |= {"update_time": seconds, "step_time": seconds, "tokens_per_second": tokens / seconds}
        return Step(asdict(self.progress) | metrics | {"peak_memory_gib": memory}, groups)

    def describe_setting(self) -> dict[str, Any]:
        own = {"command": "sft", "replies_sha256": _digest(self.demonstrations + self.held_out)}
        return super().describe_setting() | own | ({} if self.config.reward else {"rewards": {}})

    def _record(self, run: Run, step: Step, advice: Advice) -> None:
        run.record_step(step.metrics, [], self.budget.share_spent(self.progress))

    def _measure(self, run: Run, on_progress: Callable[[float], None]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        loss = _held_out_loss(self.updater, self.held_out, self.world, on_progress)
        results, completions = super()._measure(run, on_progress) if self.config.reward else (_NO_ACCURACY, [])
        return loss | results, completions


def evaluate_loss(job: EvalJob, world: World) -> dict[str, Any]:
    """Outside training, for a run that has no reward."""
    collector, prompts, notes = prepare_evaluation(job, world)
    for note in notes if world.is_main else ():
        remark(f"note: {note}")
    model, config = collector.model, job.config
    # A new adapter changes no score. It spares a run's base the optimizer's state, which a quantized one can't have.
    is_bare_base = (config.lora_rank or is_quantized(model)) and not (has_adapter(model) or has_inner_adapter(model))
    updater = Updater(model, replace(config, lora_rank=1 if is_bare_base else None, lora_alpha=None), world)
    return _held_out_loss(updater, _demonstrations(prompts, collector, "evaluation"), world, lambda share: None)


def _demonstrations(prompts: Prompts, collector: Collector, role: str) -> list[Demonstration]:
    tokenizer, config = collector.tokenizer, collector.config
    encoder = ReplyEncoder(tokenizer, eos_ids(collector.model, tokenizer), config, prompts.date)
    params = SamplingParams(temperature=1)
    kept = [
        [Trajectory(row.tokens, row.is_reply, np.zeros(len(row.tokens), np.float32), params) for row in rows]
        for rows in encoder.encode(prompts.examples)
        if rows
    ]
    limit = config.max_prompt_length + config.max_completion_length
    too_long = f"longer than max_prompt_length and max_completion_length together ({limit:,} tokens)"
    if not kept:
        raise UsageError(f"every {role} example is {too_long}: raise one of them")
    if len(kept) < len(prompts) and collector.world.is_main:
        remark(f"note: {len(prompts) - len(kept):,} of {len(prompts):,} {role} examples are {too_long}, and left out")
    check_positions(collector.model.config, max(len(x.tokens) for each in kept for x in each))
    return kept


def _held_out_loss(
    updater: Updater, demonstrations: Sequence[Demonstration], world: World, on_progress: Callable[[float], None]
) -> dict[str, Any]:
    total, stride = 0.0, _EXAMPLES_AT_ONCE * world.size
    for start in range(0, len(demonstrations), stride):
        on_progress(start / len(demonstrations))
        batch = demonstrations[start : start + stride]
        if mine := [trajectory for each in batch[world.share(batch)] for trajectory in each]:
            total -= torch.cat(list(updater.score(mine))).double().sum().item()
    tokens = sum(trajectory.length for each in demonstrations for trajectory in each)
    return {"prompts": len(demonstrations), "cross_entropy": sum(world.gather_objects(total)) / tokens}


def _digest(demonstrations: Sequence[Demonstration]) -> str:
    digest = hashlib.sha256()
    for trajectory in (trajectory for each in demonstrations for trajectory in each):
        digest.update(trajectory.tokens.tobytes() + trajectory.sampled.tobytes())
    return digest.hexdigest()

"""drgrpo's own loop, with each of its steps made one of TRL's optimizer steps."""

import datetime
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ..data import Prompts
from ..run.display import Display
from ..run.run import Run
from ..train.advice import Advice
from ..train.arguments import Job
from ..train.collector import Group, group_metrics, statistic
from ..train.schedule import Progress, derive_seed, learning_rate
from ..train.trainer import Step, Trainer
from ..update.objectives import divisor_of, row_weights
from ..update.selection import select
from ..utils.agreement import on_main
from ..utils.distributed import World
from ..utils.terminal import remark
from .batches import Generation, Schedule, advantages_of, kept

Metrics = dict[str, Any]

# transformers' `push_to_hub` leaves out whatever begins with an underscore.
LOGS = "_drgrpo"
_EVALUATION_ROWS = 64


class _Lines(Display):
    """Says what the run is, and leaves the steps to transformers' callbacks."""

    def __init__(self, *, silent: bool) -> None:
        super().__init__(silent=silent)
        self._live = None

    def step(self, metrics: Metrics, share: float) -> None:
        pass


class TrlRun(Run):
    """Its logs have a new folder of their own, and its checkpoints go where TRL's do, when they are asked for."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.display = _Lines(silent=not self._world.is_main)
        self._saved_step = self._step

    def save(self) -> None:
        """The loop's closing checkpoint is for `save_strategy` to decide on."""

    def save_checkpoint(self) -> None:
        super().save()

    def finish(self, save_model: Callable[[Path], None]) -> Metrics:
        return self._on_main(lambda: self._conclude({"status": "finished"}))

    def log_completions(self, records: Sequence[Metrics]) -> None:
        self._on_main(lambda: self._completion_log.append(*({"step": self._step} | record for record in records)))

    def _begin(self) -> list[Metrics]:
        self._claim.begin(trains=True)
        for log in self._logs:
            log.path.touch()
        self.display.line(f"Logs are in {self.folder}.")
        return []

    def _seal(self, draft: Path, path: Path) -> None:
        super()._seal(draft, self.folder.parents[1] / path.name)

    def _save_before_stopping(self) -> None:
        if self._saved_step == self._step:
            return
        try:
            self.save_checkpoint()
        except Exception as error:  # It must not hide what stopped the run.
            remark(f"warning: step {self._step} was not saved: {error}")
            return
        if self._world.is_main:
            remark(f"Saved step {self._step}. To continue, call train(resume_from_checkpoint=True)")


class Loop(Trainer):
    """`owner` is the `GRPOTrainer`, which hears of each step and keeps transformers' state."""

    _run_class = TrlRun

    def __init__(self, owner: Any, model: Any, job: Job, tokenizer: Any, schedule: Schedule) -> None:
        self._owner, self._args, self.schedule = owner, owner.args, schedule
        super().__init__(model, args=job, processing_class=tokenizer)
        self.sampler = schedule  # type: ignore[assignment]
        self.run: TrlRun | None = None
        self.restart()

    def restart(self) -> None:
        """As in transformers, each call of `train` counts from 0, and the weights and the optimizer carry over."""
        self.progress, self._stopping, self.schedule.position = Progress(), False, 0
        self._whole_at = self.updater.optimizer.steps_begun
        self._generations: dict[int, Generation] = {}

    def train(self) -> Metrics:
        try:
            return super().train()
        finally:
            self.run = None

    def step(self) -> Step:
        self._owner._before_step()
        self._generations = {i: self._generations[i] for i in self.schedule.generations() if i in self._generations}
        self._fresh: list[list[Group]] = []
        return super().step()

    def rate(self) -> float:
        return learning_rate(self.config, self.budget, self.progress)

    def measure(self, prompts: Prompts, n: int) -> Metrics:
        """TRL's evaluation: the metrics of a step that is not taken, averaged over the prompts."""
        self.prepare_rewards("evaluation")
        seed = derive_seed(self.config.seed, "evaluation")
        stride = max(1, max(self._args.generation_batch_size, _EVALUATION_ROWS * self.world.size) // n)
        lines = []
        for start in range(0, len(prompts), stride):
            if self.run:
                self.run.check_signals()
            indices = range(len(prompts))[start : start + stride]
            sampled = self.collector.roll_out(prompts, indices, n, seed=seed, first_stream=start)
            groups = self.collector.score(prompts, sampled)
            with self._borrowing_memory():
                lines += [generation_metrics(groups) | self._loss_of(groups)] * len(groups)
        return average(lines)

    def save_state(self, folder: Path) -> None:
        """Also a model's folder, as TRL's checkpoints are."""
        if not self._args.save_only_model:
            super().save_state(folder)
        self.save_model(folder)
        if self.world.is_main:
            self._owner._write_state(folder)

    def prepare_rewards(self, purpose: str) -> None:
        super().prepare_rewards(purpose)
        self.collector.scorer.trainer_state = self._owner.state

    def _join(self) -> World:
        world = World.from_env()
        return replace(world, device=torch.device("cpu")) if self._args.use_cpu else world

    def _check_processes(self, identity: dict[str, Any]) -> None:
        """Processes share out rows here, so they may outnumber the prompts. As in TRL, each may have its own data."""

    def _open_run(self) -> Run:
        name = on_main(self.world, lambda: datetime.datetime.now().strftime("%Y%m%d-%H%M%S-%f"))
        self.config = replace(self.config, output_dir=str(Path(self._args.output_dir, LOGS, name)))
        self.run = super()._open_run()  # type: ignore[assignment]
        return self.run  # type: ignore[return-value]

    def _roll_out(self, indices: list[int], first_stream: int) -> list[Group]:
        self._index = self.schedule.generations()[first_stream // len(indices)]
        return [] if self._index in self._generations else super()._roll_out(indices, first_stream)

    def _score(self, mine: list[Group]) -> list[Group]:
        if self._index not in self._generations:
            self._fresh.append(groups := super()._score(mine))
            self._generations[self._index] = Generation(self._index, groups, self._args, self.config, self.world)
        return self._generations[self._index].groups

    def _update(self, groups: list[Group]) -> dict[str, float]:
        for generation in self._generations.values():
            if self.schedule.goes_off_policy and not generation.old:
                generation.old = self.updater.score(generation.completions)
        micro_batches, weights = self.schedule.micro_batches(), Counter[tuple[int, int]]()
        for micro_batch in micro_batches:
            index = self.schedule.generation_of(micro_batch)
            its_weights = self._generations[index].weights(micro_batch, len(micro_batches))
            weights.update({(index, row): weight for row, weight in its_weights.items()})
        # Back in the order of the rollout, a group's rows share their prompt again.
        places = sorted(weights)
        rows = [(self._generations[index], row) for index, row in places]
        chosen = select(
            [generation.completions[row] for generation, row in rows],
            torch.stack([generation.advantages[row] for generation, row in rows]),
            torch.stack([generation.keep[row] for generation, row in rows]),
            self.config,
            self.world,
            self.model.device,
            weights=torch.tensor([weights[place] for place in places]),
            old=[generation.old[row] for generation, row in rows] if self.schedule.goes_off_policy else None,
        )
        # TRL steps on a gradient of 0 too, so that momentum and weight decay go on.
        rate = self.rate()
        self._learned = self.updater.learn_from(chosen._replace(teaches=True), rate) | {"learning_rate": rate}
        return self._learned

    def _account(self, groups: list[Group], *arguments: float, **seconds: float) -> dict[str, float]:
        return super()._account([group for fresh in self._fresh for group in fresh], *arguments, **seconds)

    def _record(self, run: Run, step: Step, advice: Advice) -> None:
        super()._record(run, step, advice)
        lines = [*map(generation_metrics, self._fresh), self._learned | {"step_time": step.metrics["step_time"]}]
        tokens = sum(
            x.prompt_length + x.length for groups in self._fresh for group in groups for x in group.completions
        )
        self._owner._after_step(lines, tokens, step.groups)

    def _loss_of(self, groups: list[Group]) -> Metrics:
        """Masked rows are left out of the count of tokens, as in TRL's training."""
        completions = [completion for group in groups for completion in group.completions]
        keep, mine = kept(groups, self.config), self.world.share(completions)
        lengths = keep * torch.tensor([completion.length for completion in completions])
        whole = {"rows": len(lengths), "tokens": int(lengths.sum()), "max_length": self.config.max_completion_length}
        weights = row_weights(lengths, divisor_of(self.config), **whole)[mine]
        advantages = advantages_of(groups, self._args, self.config)[mine]
        chosen = select(
            completions[mine], advantages, keep[mine], self.config, self.world, self.model.device, weights=weights
        )
        metrics = self.updater.learn_from(chosen._replace(teaches=False), 0.0)
        return {key: value for key, value in metrics.items() if key != "grad_norm"}


def generation_metrics(groups: list[Group]) -> Metrics:
    ended = [x.length for group in groups for x in group.completions if not x.truncated] or [0]
    lengths = {"mean": fmean(ended), "min": min(ended), "max": max(ended)}
    return group_metrics(groups) | {f"completions/{name}_terminated_length": x for name, x in lengths.items()}


def average(lines: Sequence[Metrics]) -> Metrics:
    """Each key's mean over the lines that have a number for it."""
    keys = dict.fromkeys(key for line in lines for key in line)
    return {key: statistic(fmean, [line.get(key) for line in lines]) for key in keys}

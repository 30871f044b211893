"""The loop: sample prompts, roll out, score, update."""

import datetime
import math
import os
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy
import torch

from ..config import Config
from ..data import Prompts
from ..models.limits import positions_of
from ..models.loading import check_positions, load_config, load_model, load_tokenizer
from ..run.callbacks import Callback, check_callbacks
from ..run.folder import check_folder, checkpoints_to_resume, make_room_for_model
from ..run.run import Run
from ..run.usage import Stopwatch, device_name, peak_memory_gib, spare_bytes
from ..update import Updater
from ..update.objectives import advantages, scales_rewards
from ..update.saving import base_digest, stored_names
from ..update.shards import is_sharded
from ..update.teacher import check_teacher, load_teacher
from ..update.updater import working_dtype
from ..utils.agreement import check_same, on_each, on_main
from ..utils.distributed import World
from ..utils.errors import UsageError
from ..utils.files import read_record, write_record
from ..utils.terminal import remark
from . import overlap
from .advice import Advice
from .arguments import Job, read_job
from .bases import warn_if_base_has_changed
from .collector import Collector, Group, group_metrics
from .evaluation import evaluate, paired_change
from .fitting import cast_frozen, fit
from .overview import overview
from .plan import Plan
from .prompts import encode_splits, first_day
from .samplers import make_sampler
from .schedule import Budget, Progress, derive_seed, learning_rate
from .sizes import Workload

__all__ = ["Callback", "Trainer"]

Reward = Callable[..., Any] | str

_GROUPS_SAVED = 2
# The engine keeps the cache of its largest request. If an evaluation's takes more than this share of the spare memory,
# the update needs that back more than the next rollout needs its graphs.
_EVALUATION_MAY_KEEP = 1 / 8


@dataclass(frozen=True)
class Step:
    metrics: dict[str, Any]
    """Its line of `metrics.jsonl`."""
    groups: list[Group]
    """Those of all processes."""


class Trainer:
    """Trains a causal language model with Dr. GRPO. The arguments are those of TRL's `GRPOTrainer`.

    `model` is a name, a folder or a loaded model, which is then trained in place. An argument that is not given comes
    from `args`. Settings, rewards and data are checked before any weights are read.
    """

    _run_class = Run
    _saves_at_the_end = True

    def __init__(
        self,
        model: Any = None,
        reward_funcs: Reward | Sequence[Reward] | None = None,
        args: Config | Job | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        callbacks: Sequence[Callback] | None = None,
        *,
        tools: Sequence[Callable[..., Any] | str] | None = None,
        environment_factory: Any = None,
    ) -> None:
        given = model, reward_funcs, train_dataset, eval_dataset, tools, environment_factory
        self.world = world = self._join()
        # The command reads its job before it imports this module.
        job = args if isinstance(args, Job) else on_each(world, lambda: read_job(args, *given))
        self.config = config = job.config
        self._callbacks, self._stopping = list(callbacks or ()), False
        on_each(world, lambda: check_callbacks(self._callbacks, config))

        today = on_main(world, lambda: first_day(config))
        tokenizer = on_each(world, lambda: self._encode(job, model, processing_class, today))
        identity = self.splits.identity()
        self._check_processes(identity)
        on_main(world, lambda: check_folder(config, identity))
        for note in self.splits.notes if self.world.is_main else ():
            remark(f"note: {note}")

        self.progress, self.budget = Progress(), Budget.of(config, len(self.splits.train))
        self.sampler = make_sampler(len(self.splits.train), config)
        trained = on_main(world, lambda: stored_names(checkpoints_to_resume(config)))
        model, teacher, self.plan = on_each(world, lambda: self._load_models(job, model, trained))
        self.updater = Updater(model, config, world, teacher)
        cache = self.plan.cache_limit if self.plan else None
        self.collector = Collector(self.model, tokenizer, job.rewards, config, world, self.splits.agent, cache)
        self._is_generated = job.examples.is_generated
        self._whole_at: int | None = 0
        self._next_batch: list[Group] = []

    @property
    def model(self) -> Any:
        """The model in training, in its working precision."""
        return self.updater.model

    @property
    def is_whole(self) -> bool:
        """Whether the weights and the sampler are those of `progress.step`, and so may be saved."""
        return self._whole_at == self.updater.optimizer.steps_begun

    @property
    def _rolls_out(self) -> bool:
        return True

    @property
    def _first_prompt(self) -> list[int]:
        return self.splits.train.ids[0]

    def train(self) -> dict[str, Any]:
        """Train until the budget is spent, and return what `summary.json` holds."""
        advice = Advice(self.config)
        with self._open_run() as run, self._releasing_memory():
            example = self._first_prompt
            run.announce(lambda: run.display.line(*overview(self.collector, self.splits, example, self.plan)))
            self._evaluate(run)
            while not (self.budget.is_spent(self.progress) or any(self.world.gather_objects(self._stopping))):
                run.check_signals()
                self._record(run, self.step(), advice)
                if run.is_due(self.config.save_steps):
                    run.save()
                self._evaluate(run)
            if self._saves_at_the_end:
                run.save()
            self._evaluate(run, always=True)
            self.updater.gather_masters()
            return run.finish(self.save_model)

    def step(self) -> Step:
        """One step, with nothing written. If a reward fails, nothing has changed."""
        watch = Stopwatch(self.world.device)
        self.prepare_rewards("step")
        groups, following = self._collect_overlapping(watch) if self.config.overlap_rewards else self._collect(watch)
        with watch.phase("update"), self._borrowing_memory():
            metrics = group_metrics(groups) | self._update(groups)
            self._whole_at = None
            self.sampler.advance(groups)
            self._next_batch = following
        usage = self._account(groups, **watch.seconds)
        self._whole_at = self.updater.optimizer.steps_begun
        progress = asdict(self.progress)  # First in the line, and not for a reward's `log_metric` to replace.
        return Step(progress | metrics | progress | usage, groups)

    def stop(self) -> None:
        """End training after this step, as if the budget were spent. For callbacks."""
        self._stopping = True

    def save_model(self, folder: str | os.PathLike[str]) -> None:
        """The model or its adapter, with the tokenizer. With `save_merged`, the merged model goes in `merged/`."""
        folder = Path(folder).expanduser()
        if folder.is_file():  # transformers would only log it, and save nothing.
            raise UsageError(f"{folder} is a file: name a folder for the model")
        if self.world.is_main:
            make_room_for_model(folder)
        with_merged = self.config.save_merged and hasattr(self.model, "peft_config")
        for path, merge in [(folder, False), (folder / "merged", True)][: 1 + with_merged]:
            self.updater.save_model(path, merge_lora=merge, tokenizer=self.collector.tokenizer)
            if self.world.is_main:
                self.collector.tokenizer.save_pretrained(path)

    def save_state(self, folder: Path) -> None:
        self.updater.save_state(folder)
        if self.world.is_main:
            state: dict[str, Any] = {"progress": asdict(self.progress), "sampler": self.sampler.state_dict()}
            state |= {"verifier": asdict(self.collector.verifier), "next_batch": overlap.to_records(self._next_batch)}
            write_record(folder / "trainer.json", state)

    def load_state(self, folder: Path) -> None:
        state = on_main(self.world, lambda: read_record(folder / "trainer.json"))
        self.updater.load_state(folder)
        self.sampler.load_state_dict(state["sampler"])
        self.collector.verifier.recall(**state.get("verifier", {}))
        self._next_batch = overlap.from_records(state.get("next_batch", []), self.collector.sampling)
        self.progress, self._whole_at = Progress(**state["progress"]), self.updater.optimizer.steps_begun

    def prepare_rewards(self, purpose: str) -> None:
        """Set what a reward can see besides its samples. Seeding anew lets one that draws at random resume exactly."""
        seed = derive_seed(self.config.seed, purpose, self.progress.step, self.world.rank)
        random.seed(seed)
        numpy.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        max_steps = self.budget.steps if math.isfinite(self.budget.steps) else -1
        self.collector.scorer.trainer_state = SimpleNamespace(global_step=self.progress.step, max_steps=max_steps)

    def describe_setting(self) -> dict[str, Any]:
        """What the settings came to on this machine."""
        return {
            "model": self.model.name_or_path,
            "rewards": dict(zip(self.collector.rewards.names, self.collector.rewards.weights, strict=True)),
            "columns_sha256": self.splits.columns,
            "frozen_sha256": self.updater.frozen_digest(),
            **({"base_sha256": base_digest(self.model)} if self.config.teacher else {}),
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "budget": asdict(self.budget),
            "device": device_name(self.world.device),
            "processes": self.world.size,
            **({"is_generated": True} if self._is_generated else {}),
        }

    def _join(self) -> World:
        return World.from_env()

    def _encode(self, job: Job, model: Any, tokenizer: Any, today: datetime.date) -> Any:
        """Set `splits`, and return the tokenizer that made them."""
        config, on_cpu = self.config, self.world.device.type == "cpu"
        architecture = load_config(config.model, config.model_kwargs) if config.model else model.config
        if tokenizer is None:
            tokenizer = load_tokenizer(config.model or model.name_or_path, config.model_kwargs)
        self.splits = encode_splits(job.examples, tokenizer, config, on_cpu=on_cpu, today=today)
        self._check_models(architecture, tokenizer)
        return tokenizer

    def _check_processes(self, identity: dict[str, Any]) -> None:
        if self.config.prompts_per_step < self.world.size:
            raise UsageError(f"{self.world.size} processes need prompts_per_step of at least {self.world.size}")
        check_same(self.world, (identity["train"], identity["eval"]), "prompts")

    def _load_models(self, job: Job, model: Any, trained: list[str]) -> tuple[Any, Any, Plan | None]:
        """The policy, any teacher, and their plan. A job that can't fit is refused before they go to the device."""
        config, world = self.config, self.world
        job.rewards.load_models(world.device)
        if config.model:
            model = load_model(config.model, config.model_kwargs, config.load_in_4bit, trained)
            warn_if_base_has_changed(model, config.model, world)
        dtype = working_dtype(config, world.device)
        teacher = load_teacher(config, dtype) if config.teacher else None
        prompt_length = max(len(ids) for split in (self.splits.train, self.splits.eval) if split for ids in split.ids)
        plan = fit(Workload(model, config, dtype, world.device, prompt_length, world.size, teacher, self._rolls_out))
        if plan and not plan.is_ample:
            cast_frozen(model, config, dtype)
        # A sharded optimizer moves each weight as it casts it.
        return model if is_sharded(config, world) else model.to(world.device), teacher, plan

    def _check_models(self, architecture: Any, tokenizer: Any) -> None:
        def longest(prompts: Prompts) -> int:
            return max(map(len, prompts.ids)) + self.config.max_completion_length

        check_positions(architecture, max(map(longest, filter(None, (self.splits.train, self.splits.eval)))))
        if (config := self.config).teacher:
            # An environment's `reset` may lengthen a prompt up to the limit.
            may_grow = self.splits.agent and self.splits.agent.has_environments
            limit = min(config.max_prompt_length + config.max_completion_length, positions_of(architecture))
            check_teacher(config, architecture, tokenizer, limit if may_grow else longest(self.splits.train))

    def _open_run(self) -> Run:
        yardstick = {"verifier": self.collector.verifier.name, "columns_sha256": self.splits.columns.get("eval")}
        facts = {"identity": self.splits.identity(), "setting": self.describe_setting(), "yardstick": yardstick}
        return self._run_class(self, self.config, self.world, self._callbacks, **facts)

    @contextmanager
    def _releasing_memory(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.updater.release()
            self.collector.engine.release()

    @contextmanager
    def _borrowing_memory(self) -> Iterator[None]:
        """The engine's, if the plan lends it to the update."""
        if lends := self.plan and self.plan.lends:
            self.collector.engine.release()
        yield
        if lends:
            self.updater.release()

    def _record(self, run: Run, step: Step, advice: Advice) -> None:
        telling = sorted(step.groups, key=lambda group: not group.has_contrast)[:_GROUPS_SAVED]
        records = [group.record(self.splits.train) for group in telling]
        run.record_step(step.metrics, records, self.budget.share_spent(self.progress))
        run.announce(lambda: advice.consider(step.groups, self.progress.step))

    def _evaluate(self, run: Run, *, always: bool = False) -> None:
        """Before training and every `eval_steps`, but never twice at one step."""
        earlier, step = run.evaluations, self.progress.step
        is_wanted = always or not earlier or run.is_due(self.config.eval_steps)
        if self.splits.eval is None or not is_wanted or (earlier and earlier[-1]["step"] == step):
            return

        def on_progress(share: float) -> None:
            run.display.activity("evaluating", share)
            run.check_signals()

        run.record_evaluation(*self._measure(run, on_progress))
        run.display.activity(f"step {step}", self.budget.share_spent(self.progress))

    def _measure(self, run: Run, on_progress: Callable[[float], None]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """An evaluation's results and completions."""
        assert self.splits.eval is not None
        self.prepare_rewards("evaluation")
        spare = spare_bytes(self.world.device)
        evaluation = evaluate(self.collector, self.splits.eval, on_progress)
        is_tight = self.plan and not self.plan.is_ample
        if is_tight or spare_bytes(self.world.device) < spare * (1 - _EVALUATION_MAY_KEEP):
            self.collector.engine.release()
        results = evaluation.record()
        baseline = run.evaluations[0] if run.evaluations else results
        results |= paired_change(baseline["greedy_correct"], results["greedy_correct"])
        return results, evaluation.completions(self.splits.eval)

    def _collect(self, watch: Stopwatch) -> tuple[list[Group], list[Group]]:
        """This step's scored groups, and those that are already rolled out for the next."""
        groups: list[Group] = []
        while indices := self.sampler.draw(groups):
            with watch.phase("rollout"):
                mine = self._roll_out(indices, first_stream=len(groups))
            with watch.phase("rewards"):
                groups += self._score(mine)
        return groups, []

    def _collect_overlapping(self, watch: Stopwatch) -> tuple[list[Group], list[Group]]:
        def roll_out_next() -> list[Group]:
            seed, n = derive_seed(self.config.seed, "rollout", self.progress.step + 1), self.config.num_generations
            return self.collector.roll_out(self.splits.train, self.sampler.following(), n, seed=seed)

        with watch.phase("rollout"):
            batch = self._next_batch or overlap.gather(self.world, lambda: self._roll_out(self.sampler.draw(), 0))
            done = overlap.overlap(self.world, lambda: self._score(batch[self.world.share(batch)]), roll_out_next)
        watch.seconds["rollout"] -= done.waited
        watch.seconds["rewards"] += done.waited
        return done.scored, done.following

    def _roll_out(self, indices: list[int], first_stream: int) -> list[Group]:
        seed, n = derive_seed(self.config.seed, "rollout", self.progress.step), self.config.num_generations
        return self.collector.roll_out(self.splits.train, indices, n, seed=seed, first_stream=first_stream)

    def _score(self, mine: list[Group]) -> list[Group]:
        groups = self.collector.score(self.splits.train, mine)
        zeroed = self.config.truncated_completions == "zero"
        return [group.with_truncated_zeroed() if zeroed else group for group in groups]

    def _update(self, groups: list[Group]) -> dict[str, float]:
        """After refills, one batch is trained on: the first groups with contrast, then the first without."""
        size = self.config.prompts_per_step
        ranked = sorted(range(len(groups)), key=lambda place: not groups[place].has_contrast)
        batch = [groups[place] for place in sorted(ranked[:size])]
        metrics = self._learn_from(batch)
        if self.config.prompt_sampler == "refill":
            contrast = sum(group.has_contrast for group in batch) / size
            metrics |= {"refill/batches": len(groups) // size - 1, "refill/contrast": contrast}
        return metrics

    def _learn_from(self, batch: list[Group]) -> dict[str, float]:
        config, mine = self.config, self.world.share(batch)
        trajectories = [trajectory for group in batch[mine] for trajectory in group.completions]
        rewards = [[math.nan if x.reward is None else x.reward for x in group.completions] for group in batch]
        advantage = advantages(torch.tensor(rewards, dtype=torch.float64), scales_rewards(config))[mine].flatten()
        keep = torch.tensor([not x.truncated for x in trajectories]) if config.truncated_completions == "mask" else None
        rate = learning_rate(config, self.budget, self.progress)
        return self.updater.learn(trajectories, advantage, rate, keep) | {"learning_rate": rate}

    def _account(self, groups: list[Group], rollout: float, rewards: float, update: float) -> dict[str, float]:
        """Advance `progress` by the slowest process's time, so that all see a budget end at the same step."""
        mine = (rollout, rewards, update, rollout + rewards + update, peak_memory_gib(self.world.device))
        rollout, rewards, update, total, memory = map(max, zip(*self.world.gather_objects(mine), strict=True))
        tokens = sum(completion.length for group in groups for completion in group.completions)
        self.progress = self.progress.after_step(total, tokens)
        return {
            "rollout_time": rollout,
            "reward_time": rewards,
            "update_time": update,
            "step_time": total,
            "tokens_per_second": tokens / rollout,
            "peak_memory_gib": memory,
        }

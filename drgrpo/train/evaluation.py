"""Held-out success. Greedy and sampled accuracy are kept apart, since one can rise while the other stands still."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from safetensors import safe_open
from scipy.stats import binomtest

from ..data import Prompts
from ..models.loading import check_positions, load_config, load_model, load_tokenizer
from ..models.quantization import cast, is_quantized
from ..models.towers import is_in_tower
from ..run.stored import StoredRun
from ..trajectory import Trajectory
from ..update.lora import with_adapter
from ..update.saving import STATE_FILE, digest, stored_names
from ..update.updater import shared_settings, working_dtype
from ..utils.agreement import check_same, check_same_settings, on_each
from ..utils.distributed import World
from ..utils.errors import UsageError
from .arguments import EvalJob
from .bases import warn_if_base_has_changed
from .collector import Collector, Group, episode_metrics, statistic
from .prompts import encode
from .schedule import derive_seed, split_seed

# Completions a process rolls out between two looks at the display and at signals.
_ROWS_AT_ONCE = {"cpu": 64, "cuda": 256}


def is_correct(completion: Trajectory) -> bool:
    return completion.verdict is not None and completion.verdict >= 1


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def mean_rewards(kind: str, completions: Sequence[Trajectory]) -> dict[str, Any]:
    """The weighted sum's mean, and each reward's before weighting."""
    each = {name: statistic(fmean, [x.rewards[name] for x in completions]) for name in completions[0].rewards}
    return {f"{kind}_reward": statistic(fmean, [x.reward for x in completions]), f"{kind}_rewards": each}


@dataclass(frozen=True)
class Evaluation:
    greedy: list[Group]
    sampled: list[Group]
    """Empty if `eval_samples` is 0."""
    pass_fail: bool | None
    """As `Verifier` has it."""

    def record(self) -> dict[str, Any]:
        """Unless the verifier gives 0 or 1, whatever counts successes is None."""
        greedy = [group.completions[0] for group in self.greedy]
        sampled = [completion for group in self.sampled for completion in group.completions]
        pass_fail = self.pass_fail if any(x.verdict is not None for x in greedy + sampled) else False
        successes = self._greedy_successes() | self._sampled_successes()
        episodes = {"greedy_episodes": episode_metrics(greedy), "sampled_episodes": episode_metrics(sampled)}
        return {
            "prompts": len(greedy),
            "verifier": next(iter(greedy[0].rewards)),
            "pass_fail": pass_fail,
            **mean_rewards("greedy", greedy),
            "greedy_mean_length": fmean(completion.length for completion in greedy),
            "greedy_truncated": fmean(completion.truncated for completion in greedy),
            **({"samples": len(sampled) // len(self.sampled)} | mean_rewards("sampled", sampled) if sampled else {}),
            **{name: metrics for name, metrics in episodes.items() if metrics},
            **(dict.fromkeys(successes) if pass_fail is False else successes),
        }

    def completions(self, prompts: Prompts) -> list[dict[str, Any]]:
        """A line of `eval_completions.jsonl` for each group."""
        kinds = {"greedy": self.greedy, "sampled": self.sampled}
        return [{"kind": kind} | group.record(prompts) for kind, groups in kinds.items() for group in groups]

    def _greedy_successes(self) -> dict[str, Any]:
        verdicts = [is_correct(group.completions[0]) for group in self.greedy]
        interval = binomtest(sum(verdicts), len(verdicts)).proportion_ci(0.95, method="wilson")
        return {
            "greedy_accuracy": fmean(verdicts),
            "greedy_interval": [float(interval.low), float(interval.high)],
            "greedy_correct": "".join(str(int(right)) for right in verdicts),
        }

    def _sampled_successes(self) -> dict[str, Any]:
        if not self.sampled:
            return {}
        samples = len(self.sampled[0].completions)
        counts = [sum(map(is_correct, group.completions)) for group in self.sampled]
        ks = sorted({2**power for power in range(samples.bit_length())} | {samples})
        return {
            "sampled_accuracy": fmean(counts) / samples,
            **{f"pass@{k}": fmean(pass_at_k(samples, count, k) for count in counts) for k in ks},
        }


def evaluate(
    collector: Collector, prompts: Prompts, on_progress: Callable[[float], None] = lambda share: None
) -> Evaluation:
    """Every evaluation of a run uses the same random numbers, so that two differ only where the models do."""
    config, world, size = collector.config, collector.world, len(prompts.ids)
    seed, total = derive_seed(config.seed, "evaluation"), size * (1 + config.eval_samples)
    problems = derive_seed(split_seed(config), "evaluation")

    def collect(n: int, *, greedy: bool, rows_before: int) -> list[Group]:
        groups: list[Group] = []
        stride = world.size * max(1, _ROWS_AT_ONCE[world.device.type] // n)
        for start in range(0, size, stride):
            on_progress((rows_before + start * n) / total)
            indices = range(start, min(start + stride, size))
            mine = collector.roll_out(
                prompts, indices, n, seed=seed, first_stream=start, greedy=greedy, problem_seed=problems
            )
            groups += collector.score(prompts, mine)
        return groups

    greedy = collect(1, greedy=True, rows_before=0)
    sampled = collect(config.eval_samples, greedy=False, rows_before=size) if config.eval_samples else []
    return Evaluation(greedy, sampled, collector.verifier.pass_fail)


def prepare_evaluation(job: EvalJob, world: World) -> tuple[Collector, Prompts, list[str]]:
    """Outside training: what `evaluate` takes, and notes for the user."""
    collector, prompts, notes = on_each(world, lambda: _load(job, world))
    if world.size > 1:  # Each has read its own copy, or a checkpoint that a run has only just written.
        check_same_settings(world, shared_settings(job.config))
        check_same(world, hash(tuple(tuple(map(int, ids)) for ids in prompts.ids)), "prompts")
        check_same(world, digest(list(collector.model.parameters())), "weights")
    return collector, prompts, notes


def _load(job: EvalJob, world: World) -> tuple[Collector, Prompts, list[str]]:
    config = job.config
    assert config.model is not None
    source = config.model, config.model_kwargs
    architecture, tokenizer = load_config(*source), load_tokenizer(*source)
    prompts, notes = encode(job.examples, tokenizer, config, "evaluation", job.date, agent=job.agent)
    check_positions(architecture, max(map(len, prompts.ids)) + config.max_completion_length)
    job.rewards.load_models(world.device)

    model = load_model(*source, config.load_in_4bit, stored_names([job.checkpoint] if job.checkpoint else []))
    warn_if_base_has_changed(model, config.model, world)
    if job.checkpoint:
        model = _with_checkpoint(model, job.checkpoint)
    dtype = working_dtype(config, world.device)
    for weight in model.parameters():  # As in training, buffers such as RoPE's frequencies keep their precision.
        cast(weight, dtype)
    collector = Collector(model.to(world.device).eval(), tokenizer, job.rewards, config, world, job.agent)
    for earlier in job.run.evaluations if job.run else ():
        collector.verifier.recall(earlier.get("verifier"), earlier.get("pass_fail"))
    return collector, prompts, job.notes + notes


def _with_checkpoint(model: Any, checkpoint: Path) -> Any:
    """A checkpoint holds the weights that were trained, and `model` must bring the rest."""
    run = StoredRun.at(str(checkpoint))
    assert run is not None
    model = with_adapter(model, replace(run.config, load_in_4bit=False))
    weights = dict(model.named_parameters())
    fix = "give the run's starting model as --model, or have the run write final/ with --resume --max-steps 1"
    with safe_open(checkpoint / STATE_FILE, "pt") as file:
        names = [key.removeprefix("master/") for key in file.keys() if key.startswith("master/")]  # noqa: SIM118
        for name in itertools.filterfalse(is_in_tower, names):
            master = file.get_tensor(f"master/{name}")
            if name not in weights or weights[name].shape != master.shape:
                raise UsageError(f"{checkpoint} does not fit {model.name_or_path}, at {name}: {fix}")
            weights.pop(name).data = master
    if run.config.lora_rank and digest(list(weights.values())) != run.base_digest:
        if run.config.load_in_4bit and not is_quantized(model):
            fix = "they were in 4 bits, so leave load_in_4bit on"
        raise UsageError(f"the adapter in {checkpoint} was trained on other weights than {model.name_or_path}'s: {fix}")
    return model


def paired_change(before: str | None, after: str | None) -> dict[str, Any]:
    """Items fixed and broken between two `greedy_correct` strings, and McNemar's exact two-sided p-value."""
    if before is None or after is None:
        return dict.fromkeys(("fixed", "broken", "p_value"))
    pairs = list(zip(before, after, strict=True))
    fixed, broken = pairs.count(("0", "1")), pairs.count(("1", "0"))
    p_value = float(binomtest(fixed, fixed + broken).pvalue) if fixed + broken else 1.0
    return {"fixed": fixed, "broken": broken, "p_value": p_value}

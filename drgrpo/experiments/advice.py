"""What to do before training, from the probe's sample. docs/experiments.md states the rules."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from ..config import Config
from ..train.collector import Group
from ..train.evaluation import is_correct
from ..trajectory import Trajectory
from ..update.rates import suggested_rate, trains_adapter

Action = Literal[
    "train",
    "larger_groups",
    "shorter_limit",
    "longer_limit",
    "warm_start",
    "harder_prompts",
    "check_rewards",
    "check_calls",
    "learning_rate",
]

# Shares of groups with contrast.
_ENOUGH, _TOO_LITTLE = 0.5, 0.25
# Where prompts are either always or never solved, larger groups gain less contrast than this, and only cost more.
_WORTHWHILE = 1.1
_MOSTLY = 0.5
# A shorter limit must keep this share of at least so many good completions, and save this share of the tokens.
_KEPT, _FEWEST_GOOD, _SAVED = 0.98, 20, 0.2
_LIMIT_STEP = 16


@dataclass(frozen=True)
class Suggestion:
    action: Action
    text: str
    settings: dict[str, Any] = field(default_factory=dict)

    def line(self) -> str:
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in self.settings.items())
        return self.text + f": {flags}" * bool(flags)


def chance_of_contrast(pool: Group, size: int) -> float:
    """That `size` of a prompt's completions, drawn without replacement, have two different rewards."""
    counts = Counter(completion.reward for completion in pool.completions)
    unscored = counts.pop(None, 0)
    without_any = math.comb(unscored, size)
    alike = without_any + sum(math.comb(count + unscored, size) - without_any for count in counts.values())
    return 1 - alike / math.comb(len(pool.completions), size)


def advise(pools: Sequence[Group], sizes: Sequence[int], success: float | None, config: Config) -> list[Suggestion]:
    """`pools` hold each prompt's completions from all the `sizes` that were tried, which lessens the noise."""
    completions = [completion for pool in pools for completion in pool.completions]
    contrast = {size: fmean(chance_of_contrast(pool, size) for pool in pools) for size in sizes}
    own, limit = config.num_generations, config.max_completion_length
    cut_off = fmean(_is_cut_off(completion, config) for completion in completions)
    called = [x.episode for x in completions if x.episode and x.episode.calls]
    if len(called) > _MOSTLY * len(completions) and all(episode.failures == episode.calls for episode in called):
        text = "Every call failed: check the tools and the environment, or else teach the calls with `drgrpo sft`"
        return [Suggestion("check_calls", text)]
    shorter = list(_shorter_limit(pools, success is not None, limit))
    if cut_off > _MOSTLY and config.truncated_completions != "score" and not shorter:
        text = f"Lengthen the limit and probe again, since {cut_off:.0%} of samples run out of tokens"
        return [Suggestion("longer_limit", text, {"max_completion_length": 2 * limit})]
    if contrast[max(sizes)] < _TOO_LITTLE:
        return [_without_contrast(f"{contrast[max(sizes)]:.0%} of groups of {max(sizes)} have contrast", success)]
    changes = [*_larger_groups(contrast, own), *shorter]
    return changes or [Suggestion("train", f"Train as is: {contrast[own]:.0%} of groups of {own} have contrast")]


def advise_rate(model: Any, config: Config) -> Suggestion:
    rate, kind = suggested_rate(model), "an adapter on a model" if trains_adapter(model) else "a model"
    now = "as now" if rate == config.learning_rate else f"in place of {config.learning_rate:g}"
    return Suggestion("learning_rate", f"A rate to start from for {kind} of this size, {now}", {"learning_rate": rate})


def _is_cut_off(completion: Trajectory, config: Config) -> bool:
    """The limit also ends an episode whose next response would not fit."""
    episode, turns = completion.episode, config.max_tool_calling_iterations
    return completion.truncated or bool(episode and not episode.is_over and (turns is None or episode.turns <= turns))


def _without_contrast(finding: str, success: float | None) -> Suggestion:
    if success is None:
        return Suggestion("check_rewards", f"Check the rewards, which hardly tell completions apart: only {finding}")
    if success > _MOSTLY:
        return Suggestion("harder_prompts", f"Use harder prompts: {success:.0%} of samples are right, and {finding}")
    text = f"Warm up first with `drgrpo sft`, if the rewards above are fair: only {finding}"
    return Suggestion("warm_start", text)


def _larger_groups(contrast: dict[int, float], own: int) -> Iterator[Suggestion]:
    size = min((size for size in contrast if size >= own and contrast[size] >= _ENOUGH), default=max(contrast))
    if contrast[size] > _WORTHWHILE * contrast[own]:
        text = f"Use larger groups, since {contrast[own]:.0%} have contrast at {own} and {contrast[size]:.0%} at {size}"
        yield Suggestion("larger_groups", text, {"num_generations": size})


def _shorter_limit(pools: Sequence[Group], by_verdict: bool, limit: int) -> Iterator[Suggestion]:
    good = sorted(len(x.completion) for pool in pools for x in _good_completions(pool, by_verdict))
    if len(good) < _FEWEST_GOOD:
        return
    shorter = _LIMIT_STEP * math.ceil(good[math.ceil(_KEPT * len(good)) - 1] / _LIMIT_STEP)
    lengths = [len(completion.completion) for pool in pools for completion in pool.completions]
    saved = sum(max(length - shorter, 0) for length in lengths) / sum(lengths)
    if saved >= _SAVED:
        kept = sum(length <= shorter for length in good)
        text = f"Shorten the limit from {limit}, which saves {saved:.0%} of the tokens"
        text += f" and keeps {kept} of the {len(good)} good completions whole"
        yield Suggestion("shorter_limit", text, {"max_completion_length": shorter})


def _good_completions(pool: Group, by_verdict: bool) -> list[Trajectory]:
    """The correct ones, or under a score those above their prompt's mean."""
    if by_verdict:
        return list(filter(is_correct, pool.completions))
    scored = [(completion, completion.reward) for completion in pool.completions if completion.reward is not None]
    return [x for x, reward in scored if reward > fmean(other for _, other in scored)] if pool.has_contrast else []

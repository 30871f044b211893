"""The comparison: a column a variant, and in words what is beyond noise."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from . import grid, noise
from .results import Results, RunResult

Measure = Callable[[RunResult], float | None]
_ABSENT = "-"


@dataclass(frozen=True)
class Table:
    rows: list[list[str]]
    """The first is the header."""
    findings: list[str]
    notes: list[str]

    def lines(self) -> list[str]:
        return [*grid.aligned(self.rows), "", *self.findings, *self.notes]

    def markdown(self) -> str:
        findings = [f"- {grid.escape_markdown(finding)}" for finding in self.findings]
        parts = [grid.markdown(self.rows), findings, map(grid.escape_markdown, self.notes)]
        return "\n\n".join(filter(None, map("\n".join, parts))) + "\n"


def tabulate(results: Results) -> Table:
    columns = [results.counted(variant) for variant in results.variants]

    def row(label: str, measure: Measure, places: int, *, interval: bool = False) -> list[str]:
        return [label, *(_cell([measure(run) for run in runs], places, interval) for runs in columns)]

    def held_out(label: str, key: str, scale: float, places: int) -> list[list[str]]:
        """`label` has a place for "before" and "after"."""
        return [
            row(label.replace("{}", "before", 1), _evaluated(key, 0, scale), places),
            row(label.replace("{}", "after", 1), _evaluated(key, -1, scale), places, interval=True),
        ]

    has_accuracy = _have(results.runs, "greedy_accuracy", any)
    target = results.study.target_accuracy if results.study and has_accuracy else None
    # Without accuracy, the total reward is what is compared.
    rewards = {} if has_accuracy else {"total": "reward"}
    rewards |= {name: f"rewards/{name}" for name in results.reward_names}
    rows = [
        ["", *results.variants],
        ["Runs", *map(_statuses, results.variants.values())],
        *held_out("Held-out loss {}", "cross_entropy", 1, 4),
        *held_out("Greedy accuracy {}, %", "greedy_accuracy", 100, 1),
        *held_out("Sampled accuracy {}, %", "sampled_accuracy", 100, 1),
        *itertools.chain.from_iterable(
            held_out(f"{kind.title()} reward {{}}, {name}", f"{kind}_{key}", 1, 3)
            for name, key in rewards.items()
            for kind in ("greedy", "sampled")
        ),
        row("Gain, points per accelerator-hour", _gain_rate, 1, interval=True),
        *(
            [f"Time to {100 * target:g}%{words}, s", *(_time_cell(runs, target, startup) for runs in columns)]
            for words, startup in _clocks(results)
            if target
        ),
        row("Steps", _last("step"), 0),
        row("Sampled tokens", _last("sampled_tokens"), 0),
        row("Training time, s", _last("train_time"), 1),
        row("Rollout, ms a step", _over_steps("rollout_time", 1000), 0),
        row("Rewards, ms a step", _over_steps("reward_time", 1000), 0),
        row("Update, ms a step", _over_steps("update_time", 1000), 0),
        row("Peak memory, GiB", _over_steps("peak_memory_gib", 1, max), 2),
        row("Completion length, tokens", _over_steps("completions/mean_length", 1), 1),
        row("Truncated, %", _over_steps("completions/clipped_ratio", 100), 1),
        row("Groups without contrast, %", _over_steps("frac_reward_zero_std", 100), 1),
    ]
    rows = [row for row in rows if set(row[1:]) != {_ABSENT} or row is rows[0]]
    return Table(rows, list(_findings(results)), list(_notes(results)))


def _have(runs: Sequence[RunResult], key: str, of: Callable[[Iterator[bool]], bool] = all) -> bool:
    """Whether their last evaluations have it. Accuracy is null unless the verifier gave only 0 and 1."""
    return of(bool(run.evaluations) and run.evaluations[-1].get(key) is not None for run in runs)


def _evaluated(key: str, index: int, scale: float) -> Measure:
    def measure(run: RunResult) -> float | None:
        value = run.evaluations[index].get(key) if run.evaluations else None
        return None if value is None else scale * value

    return measure


def _last(key: str) -> Measure:
    return lambda run: run.metrics[-1][key] if run.metrics else None


def _over_steps(key: str, scale: float, of: Callable[[list[float]], float] = fmean) -> Measure:
    return lambda run: scale * of([line[key] for line in run.metrics]) if _logs(run, key) else None


def _logs(run: RunResult, key: str) -> bool:
    """A run of `sft` has no rollouts."""
    return bool(run.metrics) and key in run.metrics[0]


def _gain_rate(run: RunResult) -> float | None:
    before, after = (_evaluated("greedy_accuracy", index, 100)(run) for index in (0, -1))
    if before is None or after is None or len(run.evaluations) < 2:
        return None
    return (after - before) / run.accelerator_hours


def _cell(values: Sequence[float | None], places: int, interval: bool) -> str:
    if not (present := [value for value in values if value is not None]):
        return _ABSENT
    value, margin = noise.mean(present)
    if not (interval and math.isfinite(margin)):
        return _rounded(value, places)
    places = noise.places_within(margin, places)
    return f"{_rounded(value, places)} ± {_rounded(margin, places)}"


def _rounded(value: float, places: int, sign: str = "") -> str:
    return f"{round(value, places):{sign}z,.{max(places, 0)}f}"


def _clocks(results: Results) -> list[tuple[str, float]]:
    """The ways to count the time to the target: their words, and the seconds that each adds."""
    return [("", 0.0), *([(" with start-up", results.startup)] if results.startup else [])]


def _time_cell(runs: Sequence[RunResult], target: float, startup: float) -> str:
    times = [startup + time for run in runs if (time := run.time_to(target)) is not None]
    reached = len(times)
    if runs and not reached:
        return "not reached"
    return _cell(times, 1, True) + f" ({reached} of {len(runs)} reached it)" * (reached < len(runs))


def _statuses(runs: Sequence[RunResult]) -> str:
    statuses = [run.status for run in runs]
    return ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))


def _findings(results: Results) -> Iterator[str]:
    if results.study:
        baseline, *others = results.variants
        for name in others:
            runs, baseline_runs = results.counted(name), results.counted(baseline)
            if not (runs and baseline_runs):
                yield f"{name} can't be compared with {baseline} until each has a finished run."
                continue
            has_accuracy = _have([*runs, *baseline_runs], "greedy_accuracy")
            measure = "accuracy" if has_accuracy else "reward"
            yield f"{name} against {baseline}, greedy {measure}: {_compare(runs, baseline_runs, has_accuracy)}."
            if has_accuracy and (target := results.study.target_accuracy):
                for words, startup in _clocks(results):
                    speed = _compare_time(runs, baseline_runs, target, startup)
                    yield f"{name} against {baseline}, time to {100 * target:g}%{words}: {speed}."
    for run in results.runs:
        if run.status == "failed":
            yield f"{run.name} failed{', and is left out of the means' * bool(results.study)}: {run.error}"


def _compare(runs: Sequence[RunResult], baseline: Sequence[RunResult], by_accuracy: bool) -> str:
    if len({run.setting["data"]["eval"]["sha256"] for run in (*runs, *baseline)}) > 1:
        return "not comparable, since the held-out prompts changed between runs"
    key = "greedy_correct" if by_accuracy else "greedy_reward"
    if not _have([*runs, *baseline], key):
        return "not comparable, since a run's completions got no reward"
    ours, theirs = ([run.evaluations[-1][key] for run in each] for each in (runs, baseline))
    if not by_accuracy:
        return _change(noise.difference(ours, theirs), 1, 3, "")
    return _change(noise.accuracy_difference(ours, theirs), 100, 1, " points")


def _change(change: noise.Estimate, scale: float, places: int, unit: str) -> str:
    def show(value: float) -> str:
        return _rounded(scale * value, noise.places_within(scale * change.margin, places), "+")

    return show(change.value) + unit + _verdict(change, show)


def _compare_time(runs: Sequence[RunResult], baseline: Sequence[RunResult], target: float, startup: float) -> str:
    ours, theirs = ([run.time_to(target) for run in each] for each in (runs, baseline))
    if 0 in (*ours, *theirs):
        return "it was met before training"
    if None in ours:
        return "no ratio, since not every run reached it"
    # A baseline run that never reached the target would have needed more than all its time.
    bounds = [time or run.evaluations[-1]["train_time"] for time, run in zip(theirs, baseline, strict=True)]
    ratio = noise.difference(*([math.log(startup + time) for time in each if time] for each in (bounds, ours)))

    def show(log: float, *, down: bool = False) -> str:
        # The margin of a logarithm is a share of the ratio.
        value = round(math.exp(log), 9)
        places = noise.places_within(value * min(ratio.margin, 1), 2)
        return _rounded(math.floor(value * 10**places) / 10**places if down else value, places)

    if None in theirs:
        missed = f"{theirs.count(None)} of {len(theirs)} baseline runs never reached it"
        # A bound can show that a variant is faster, but never that it is slower.
        verdict = "is beyond noise" if ratio.value > ratio.margin else "may be noise"
        return f"more than {show(ratio.value, down=True)} times as fast ({missed}), which {verdict}"
    return f"{show(ratio.value)} times as fast" + _verdict(ratio, show)


def _verdict(estimate: noise.Estimate, show: Callable[[float], str]) -> str:
    if math.isinf(estimate.margin):
        return ", which too few runs can't tell from noise"
    interval = f"{show(estimate.value - estimate.margin)} to {show(estimate.value + estimate.margin)}"
    return f" (95% interval {interval}), which is {'within' if estimate.is_within_noise else 'beyond'} noise"


def _notes(results: Results) -> Iterator[str]:
    if study := results.study:
        minutes, tokens = study.settings.get("max_minutes"), study.settings.get("max_sampled_tokens")
        budget = f"{60 * minutes:,g} s of training" if minutes else f"{tokens:,} sampled tokens"
        yield f"Each run had {budget}. Figures are means over seeds, and ± is a 95% interval."
        if results.startup:
            yield f"Start-up took {results.startup:,.1f} s, measured once."
    elif len(results.runs) > 1:
        yield "These are single runs, so a difference between them may be noise: `drgrpo compare` tells."
    if devices := dict.fromkeys(run.setting["device"] for run in results.runs if run.setting):
        yield f"Device: {'; '.join(devices)}." + " Times on different devices are not comparable." * (len(devices) > 1)
    if any(
        run.evaluations and run.setting.get("rewards") != {} and not _have([run], "greedy_accuracy")
        for run in results.runs
    ):
        yield "Accuracy is left out where the verifier gave values other than 0 and 1."
    if results.jobs > 1:
        yield f"Up to {results.jobs} runs shared it, so times and gains per hour are worse than for a run alone."
    for warning in study.warnings() if study else ():
        yield f"Warning: {warning}."

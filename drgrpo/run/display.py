"""A run on the screen: live on a terminal, a flushed line a step when piped."""

import sys
from typing import Any, Self

from rich.columns import Columns
from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from ..utils.terminal import say

_SHOWN = {
    "cross_entropy": "loss {:.4f}",
    "reward": "reward {:.3f}",
    "frac_reward_zero_std": "no contrast {:.0%}",
    "completions/mean_length": "length {:.1f}",
    "completions/clipped_ratio": "truncated {:.0%}",
    "turns/mean": "turns {:.1f}",
    "tools/call_frequency": "calls {:.1f}",
    "tools/failure_frequency": "failed {:.0%}",
    "kl": "KL {:.2g}",
    "teacher/gap": "teacher gap {:.3f}",
    "entropy": "entropy {:.3f}",
    "clip_ratio/region_mean": "clipped {:.1%}",
    "grad_norm": "grad norm {:.3g}",
    "rollout_time": "rollout {:.2f} s",
    "update_time": "update {:.2f} s",
    "tokens_per_second": "{:,.0f} tokens/s",
    "peak_memory_gib": "memory {:.1f} GiB",
}


def has_accuracy(record: dict[str, Any]) -> bool:
    """The first release's records have no `pass_fail`."""
    return record["greedy_accuracy"] is not None and bool(record.get("pass_fail", True))


def describe_evaluation(record: dict[str, Any]) -> str:
    return _describe_loss(record) + (_describe_accuracy if has_accuracy(record) else _describe_rewards)(record)


def describe_episodes(metrics: dict[str, float]) -> str:
    return (
        f"{metrics['turns/mean']:.1f} turns, {metrics['tools/call_frequency']:.1f} calls,"
        f" {metrics['tools/failure_frequency']:.0%} of calls failed, {metrics['turns/unfinished_ratio']:.0%} unfinished"
    )


def describe_summary(summary: dict[str, Any]) -> list[str]:
    lines = [f"Trained to step {summary['step']} in {summary['train_time']:.0f} s."]
    if before := summary["before"]:
        after = summary["after"]
        # By the end, more is known of the verifier.
        by_accuracy = has_accuracy(after) and before["greedy_accuracy"] is not None
        describe = _describe_accuracy if by_accuracy else _describe_rewards
        lines += [
            f"Before: {_describe_loss(before)}{describe(before)}"
            + f", at step {before['step']}" * bool(before["step"]),
            f"After:  {_describe_loss(after)}{describe(after)}",
        ]
        if by_accuracy:
            chance = "within noise" if after["p_value"] >= 0.05 else "beyond noise"
            change = f"{after['fixed']} fixed, {after['broken']} broken"
            lines.append(f"Greedy: {change}, {chance} (paired p = {after['p_value']:.2g})")
    return [*lines, f"The model is in {summary['model']}"]


def describe_mean(total: float | None, each: dict[str, float | None]) -> str:
    """The weighted sum's mean, and each reward's if there are several."""

    def show(mean: float | None) -> str:
        return "none" if mean is None else f"{mean:.3f}"

    parts = ", ".join(f"{name} {show(mean)}" for name, mean in each.items())
    return f"mean reward {show(total)}" + f" ({parts})" * (len(each) > 1)


def _describe_loss(record: dict[str, Any]) -> str:
    """Of `sft`. One that is not finite is stored as null."""
    if "cross_entropy" not in record:
        return ""
    return "loss not finite, " if record["cross_entropy"] is None else f"loss {record['cross_entropy']:.4f}, "


def _describe_accuracy(record: dict[str, Any]) -> str:
    low, high = record["greedy_interval"]
    parts = [
        f"greedy accuracy {record['greedy_accuracy']:.1%} (95% interval {low:.1%} to {high:.1%},"
        f" {record['prompts']:,} prompts)"
    ]
    if samples := record.get("samples"):
        parts.append(f"sampled accuracy {record['sampled_accuracy']:.1%}")
        parts.append(f"pass@{samples} {record[f'pass@{samples}']:.1%}")
    each = record.get("greedy_rewards", {})
    others = f"; greedy {describe_mean(record['greedy_reward'], each)}" * (len(each) > 1)
    return ", ".join([*parts, f"by {record['verifier']}"]) + others


def _describe_rewards(record: dict[str, Any]) -> str:
    if "cross_entropy" in record and "greedy_rewards" not in record:  # `sft` with no reward
        return f"on {record['prompts']:,} prompts"
    kinds = ("greedy", "sampled") if record.get("samples") else ("greedy",)
    means = [f"{kind} {describe_mean(record[f'{kind}_reward'], record.get(f'{kind}_rewards', {}))}" for kind in kinds]
    return ", ".join([*means, f"on {record['prompts']:,} prompts"])


class Display:
    """While it is live, whatever is printed appears above it."""

    def __init__(self, *, silent: bool = False) -> None:
        self._silent = silent
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        console = Console()
        self._bar = Progress(*columns, console=console)
        self._task = self._bar.add_task("starting", total=1)
        self._figures: list[str] = []
        interactive = not silent and sys.stdout.isatty() and console.is_interactive
        self._live = Live(console=console, get_renderable=self._render, transient=True) if interactive else None

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def activity(self, name: str, share: float) -> None:
        # The bar's clock stops for good at 100%.
        self._bar.update(self._task, description=name, completed=min(share, 0.999))

    def step(self, metrics: dict[str, Any], share: float) -> None:
        if metrics.get("reward") is None:  # A teacher alone has no need of contrast.
            metrics = metrics | {"frac_reward_zero_std": None}
        self._figures = [form.format(metrics[key]) for key, form in _SHOWN.items() if metrics.get(key) is not None]
        self.activity(f"step {metrics['step']}", share)
        if not self._live:
            self.line(" | ".join([f"step {metrics['step']} ({share:.0%})", *self._figures]))

    def line(self, *texts: str) -> None:
        for text in () if self._silent else texts:
            say(text)

    def _render(self) -> Group:
        return Group(self._bar, Columns(map(Text, self._figures), width=19))

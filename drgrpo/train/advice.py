"""Warnings about what a step's groups will teach, each given once a run."""

from collections.abc import Iterator, Sequence

from ..config import Config
from ..utils.terminal import Warnings
from .collector import Group


class Advice:
    def __init__(self, config: Config) -> None:
        self._truncated, self._warnings = config.truncated_completions, Warnings()
        self._has_teacher = config.teacher is not None

    def consider(self, groups: Sequence[Group], step: int) -> None:
        for fix, trouble in self._troubles(groups):
            self._warnings.give(fix, f"at step {step}, {trouble}: {fix}")

    def _troubles(self, groups: Sequence[Group]) -> Iterator[tuple[str, str]]:
        completions = [completion for group in groups for completion in group.completions]
        rewarded = sum(c.truncated and (c.reward or 0) > 0 for c in completions)
        if rewarded and self._truncated == "warn":
            yield (
                "raise max_completion_length, or set truncated_completions to zero, mask or score",
                f"{rewarded} truncated completions were rewarded, which teaches the model not to finish",
            )
        if self._truncated in ("zero", "mask") and all(c.truncated for c in completions):
            yield "raise max_completion_length", "every completion was truncated, so no reward counted"
        episodes = [c.episode for c in completions if c.episode]
        if 0 < sum(episode.calls for episode in episodes) == sum(episode.failures for episode in episodes):
            told = (message for episode in episodes for message in episode.messages if message["role"] != "assistant")
            example = next((f", as with {message['content']:.200}" for message in told), "")
            yield "check the tools and the environment", f"every call failed{example}"
        if all(c.reward is None for c in completions) and not self._has_teacher:
            yield "have one return a number", "every reward was None, so there was nothing to learn from"

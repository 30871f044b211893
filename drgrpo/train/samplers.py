"""Which training prompts a step gets. A sampler sees their number and their groups, and nothing held out."""

import functools
import math
import random
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ..config import Config
from .collector import Group
from .schedule import derive_seed

# A prompt that is always or never solved keeps a twentieth of the top weight, since the model changes.
_LEAST_WEIGHT = 0.05
# The share of a prompt's measured success that comes from its latest group.
_RECENCY = 0.5


class Sampler:
    """Uniform: every prompt once an epoch, in an order that depends on the seed and the epoch alone."""

    def __init__(self, size: int, config: Config) -> None:
        self._size, self._config, self._position = size, config, 0

    def draw(self, so_far: Sequence[Group] = ()) -> list[int]:
        """The prompts to roll out after the groups that this step has so far, or none if those are enough.

        Nothing moves until `advance`, so a step that fails is taken again.
        """
        return [] if so_far else self._batch_at(self._position)

    def following(self) -> list[int]:
        """The prompts of the step after this one, chosen before this one's rewards are known."""
        return self._batch_at(self._position + self._config.prompts_per_step)

    def advance(self, groups: Sequence[Group]) -> None:
        """End a step that rolled out these groups."""
        self._position += len(groups)

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position = state["position"]

    def _batch_at(self, position: int) -> list[int]:
        return uniform_order(self._size, self._config.seed, range(position, position + self._config.prompts_per_step))


class RefillSampler(Sampler):
    """Further batches in the uniform order, until enough groups have contrast or `max_refills` is reached."""

    def draw(self, so_far: Sequence[Group] = ()) -> list[int]:
        batch = self._config.prompts_per_step
        enough = sum(group.has_contrast for group in so_far) / batch >= self._config.refill_contrast
        capped = len(so_far) > batch * self._config.max_refills
        return [] if enough or capped else self._batch_at(self._position + len(so_far))


class CurriculumSampler(Sampler):
    """Weights a prompt by 4p(1 - p), for its measured success p. One that was never tried has the top weight."""

    def __init__(self, size: int, config: Config) -> None:
        super().__init__(size, config)
        self._success = np.full(size, np.nan)

    def advance(self, groups: Sequence[Group]) -> None:
        super().advance(groups)
        for group in groups:
            before = self._success[group.index]
            now = fmean(min(max(completion.verdict or 0, 0), 1) for completion in group.completions)
            self._success[group.index] = now if math.isnan(before) else before + _RECENCY * (now - before)

    def state_dict(self) -> dict[str, Any]:
        tried = np.flatnonzero(~np.isnan(self._success))
        return super().state_dict() | {"tried": tried.tolist(), "success": self._success[tried].tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._success.fill(np.nan)
        self._success[state["tried"]] = state["success"]

    def _batch_at(self, position: int) -> list[int]:
        success, batch = np.nan_to_num(self._success, nan=0.5), self._config.prompts_per_step
        weights = np.maximum(4 * success * (1 - success), _LEAST_WEIGHT)
        # The first arrivals of a race with these rates are a weighted draw without replacement.
        rng = np.random.default_rng(derive_seed(self._config.seed, "curriculum", position))
        arrivals = rng.standard_exponential(self._size) / weights
        first = np.argpartition(arrivals, min(batch, self._size) - 1)[:batch]
        return np.resize(np.sort(first), batch).tolist()


def make_sampler(size: int, config: Config) -> Sampler:
    kinds = {"uniform": Sampler, "curriculum": CurriculumSampler, "refill": RefillSampler}
    return kinds[config.prompt_sampler](size, config)


def uniform_order(size: int, seed: int, positions: range) -> list[int]:
    places = (divmod(position, size) for position in positions)
    return [_shuffled(size, seed, epoch)[offset] for epoch, offset in places]


@functools.lru_cache(maxsize=1)
def _shuffled(size: int, seed: int, epoch: int) -> list[int]:
    order = list(range(size))
    random.Random(derive_seed(seed, "epoch", epoch)).shuffle(order)
    return order

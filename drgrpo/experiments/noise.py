"""95% intervals for means of a few values."""

import math
import warnings
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy import stats


class Estimate(NamedTuple):
    value: float
    margin: float
    """Half the width of its interval: infinite if there are too few values to tell."""

    @property
    def is_within_noise(self) -> bool:
        return abs(self.value) <= self.margin


def mean(values: Sequence[float]) -> Estimate:
    """With Student's interval."""
    return Estimate(fmean(values), _margin(stats.ttest_1samp, values, popmean=0))


def difference(values: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """Of the means, with Welch's interval."""
    return Estimate(fmean(values) - fmean(baseline), _margin(stats.ttest_ind, values, baseline, equal_var=False))


def accuracy_difference(verdicts: Sequence[str], baseline: Sequence[str]) -> Estimate:
    """From each seed's 0 or 1 for each prompt. The interval is the wider of those over seeds and over prompts.

    Seeds can all agree on a difference of one prompt, which another held-out set would not repeat.
    """
    ours, theirs = (np.array([list(map(int, seed)) for seed in each], float) for each in (verdicts, baseline))
    over_seeds = difference(ours.mean(1).tolist(), theirs.mean(1).tolist())
    over_prompts = mean((ours.mean(0) - theirs.mean(0)).tolist())
    return Estimate(over_seeds.value, max(over_seeds.margin, over_prompts.margin))


def places_within(margin: float, at_most: int) -> int:
    """The decimal places that a margin supports: its first digit, or its first two if it starts with 1 or 2.

    They are negative for tens and more. A margin of 0 or of infinity says nothing about them.
    """
    return min(at_most, -math.floor(math.log10(margin / 3))) if 0 < margin < math.inf else at_most


def _margin(test: Callable[..., Any], *samples: Sequence[float], **options: Any) -> float:
    if min(map(len, samples)) < 2:
        return math.inf
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # scipy warns of values that all agree.
        low, high = test(*samples, **options).confidence_interval(0.95)
    return float(np.nan_to_num(high - low)) / 2  # Without any spread, it gives NaN.

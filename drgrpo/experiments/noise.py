"""95% intervals for means of a few values."""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

import numpy as np
from scipy.stats import t as student


class Estimate(NamedTuple):
    value: float
    margin: float
    """Half the width of its interval: infinite if there are too few values to tell."""

    @property
    def is_within_noise(self) -> bool:
        return abs(self.value) <= self.margin


def mean(values: Sequence[float]) -> Estimate:
    """With Student's interval."""
    count = len(values)
    return Estimate(fmean(values), _margin(variance(values) / count, count - 1) if count > 1 else math.inf)


def difference(values: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """Of the means, with Welch's interval."""
    value, samples = fmean(values) - fmean(baseline), (values, baseline)
    if min(map(len, samples)) < 2:
        return Estimate(value, math.inf)
    parts = [variance(sample) / len(sample) for sample in samples]
    if not any(parts):
        return Estimate(value, 0.0)
    degrees = sum(parts) ** 2 / sum(part**2 / (len(sample) - 1) for part, sample in zip(parts, samples, strict=True))
    return Estimate(value, _margin(sum(parts), degrees))


def accuracy_difference(verdicts: Sequence[str], baseline: Sequence[str]) -> Estimate:
    """From each seed's 0 or 1 for each prompt. The interval is the wider of those over seeds and over prompts.

    Seeds can all agree on a difference of one prompt, which another held-out set would not repeat.
    """
    ours, theirs = (np.array([list(map(int, seed)) for seed in each], float) for each in (verdicts, baseline))
    over_seeds = difference(ours.mean(1).tolist(), theirs.mean(1).tolist())
    over_prompts = mean((ours.mean(0) - theirs.mean(0)).tolist())
    return Estimate(over_seeds.value, max(over_seeds.margin, over_prompts.margin))


def _margin(squared_error: float, degrees: float) -> float:
    return float(student.ppf(0.975, degrees)) * math.sqrt(squared_error)

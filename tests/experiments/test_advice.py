import itertools
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
import torch

from drgrpo.config import Config
from drgrpo.experiments.advice import advise, chance_of_contrast
from drgrpo.experiments.probe import probe
from drgrpo.train.collector import Group
from drgrpo.trajectory import Episode, SamplingParams, Trajectory
from drgrpo.update.rates import suggested_rate
from tests.models import tiny_model
from tests.training import make_trainer, starts_even

SIZES, POOL = [4, 8, 16], 28


def completion(reward, length=50):
    sampled, rewards = np.arange(length + 1) > 0, {"verifier": reward}
    return Trajectory(sampled * 3, sampled, sampled * 0.0, SamplingParams(), length == 256, "", reward, rewards)


def pool(right, right_length=50, wrong_length=50, score=1):
    return Group(0, [completion(score, right_length)] * right + [completion(0, wrong_length)] * (POOL - right))


def episodes(turns=2, failures=0, is_over=False):
    return Group(0, [replace(completion(0), episode=Episode([], [], [], turns, 2, failures, is_over))] * POOL)


def test_the_chance_of_contrast_is_the_share_of_subsets_that_have_it():
    whole = Group(0, list(map(completion, [0, 0, 0, 1, 1, 0.5, None, None, None])))
    for size in (2, 3, 5, 9):
        subsets = (Group(0, list(subset)) for subset in itertools.combinations(whole.completions, size))
        assert chance_of_contrast(whole, size) == pytest.approx(fmean(subset.has_contrast for subset in subsets))


@pytest.mark.parametrize(
    ("pools", "success", "settings", "expected"),
    [
        ([pool(10)] * 4, 0.36, {}, {"train": {}}),
        ([pool(1)] * 4, 0.04, {}, {"larger_groups": {"num_generations": 16}}),
        ([pool(3)] * 4, 0.11, {"num_generations": 4}, {"larger_groups": {"num_generations": 8}}),
        ([pool(14), pool(0), pool(0)], 0.17, {}, {"train": {}}),  # Larger groups would find no more.
        ([pool(1)] + [pool(0)] * 3, 0.01, {}, {"warm_start": {}}),
        ([pool(28)] * 4, 1, {}, {"harder_prompts": {}}),
        ([pool(28, score=0.5)] * 4, None, {}, {"check_rewards": {}}),
        ([pool(10, 40, 200)] * 4, 0.36, {}, {"shorter_limit": {"max_completion_length": 48}}),
        ([pool(10, 40, 200, score=0.5)] * 4, None, {}, {"shorter_limit": {"max_completion_length": 48}}),
        ([pool(10, 40, 200)], 0.36, {}, {"train": {}}),  # Too few to tell.
        ([pool(10, 40, 200)] * 3 + [pool(2, 190)], 0.3, {}, {"train": {}}),  # Some right ones are long.
        ([pool(0, 50, 256)] * 4, 0, {}, {"longer_limit": {"max_completion_length": 512}}),
        ([pool(10, 40, 256)] * 4, 0.36, {}, {"shorter_limit": {"max_completion_length": 48}}),  # Wrong ones ramble.
        ([pool(10, 256, 256)] * 4, 0.36, {"truncated_completions": "score"}, {"train": {}}),
        ([episodes()], 0, {}, {"longer_limit": {"max_completion_length": 512}}),  # No response fits.
        ([episodes()], 0, {"max_tool_calling_iterations": 1}, {"warm_start": {}}),
        ([episodes(is_over=True, failures=1)], 0, {}, {"warm_start": {}}),
        ([episodes(failures=2)], 0, {}, {"check_calls": {}}),
        ([episodes(failures=2), pool(0), pool(0)], 0, {}, {"warm_start": {}}),  # Few make a call at all.
    ],
)
def test_advice(pools, success, settings, expected):
    advice = advise(pools, SIZES, success, Config(**settings))
    assert {suggestion.action: suggestion.settings for suggestion in advice} == expected


@pytest.mark.parametrize(("lora_rank", "rate"), [(None, "1e-05"), (2, "0.0001")])
def test_the_probe_ends_with_its_advice_and_a_rate(lora_rank, rate):
    *_, action, last = probe(make_trainer(rewards=starts_even, lora_rank=lora_rank), limit=3).lines()
    assert "Train as is" in action
    assert last.endswith(f"in place of 0.001: --learning-rate {rate}")


def test_a_large_model_gets_a_lower_rate():
    with torch.device("meta"):
        assert suggested_rate(tiny_model(device="meta", vocab_size=6 * 10**6)) == 1e-6


def test_lora_at_the_default_rate_is_warned_of_once(tmp_path, capsys):
    default = {"learning_rate": Config.learning_rate, "eval_size": 0, "max_steps": 2}
    trainer = make_trainer(tmp_path / "run", lora_rank=2, **default)
    trainer.train()
    assert capsys.readouterr().err.count("an adapter learns little: try 0.0001") == 1
    make_trainer(model=trainer.model, **default)
    assert "an adapter learns little" in capsys.readouterr().err
    make_trainer(**default)
    make_trainer(lora_rank=2)
    assert "adapter" not in capsys.readouterr().err

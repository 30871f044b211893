"""A peer that computed something else would make every ratio to it meaningless."""

import pytest
import torch

from bench import workload
from bench.tuned_pytorch import TunedPyTorch
from drgrpo.batch import Rollout
from tests.models import tiny_model
from tests.rollout.test_engine import assert_scored_alike


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_tuned_pytorch_is_the_same_model(monkeypatch, family):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(workload, "DEVICE", "cpu")
    model, prompts = tiny_model(family, vocab_size=1000), workload.prompts(16)
    torch.manual_seed(0)
    tokens, logprobs = TunedPyTorch(model, 16, 3).generate(prompts, 3)
    assert_scored_alike(
        model, prompts, Rollout(tokens, logprobs, torch.full((16,), 3), torch.ones(16, dtype=torch.bool))
    )

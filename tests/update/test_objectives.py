import math
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from drgrpo.config import Config
from drgrpo.update.objectives import (
    Objective,
    advantages,
    divisor_of,
    k3,
    objective_of,
    row_weights,
    sequence_log_ratios,
)

NAN = math.nan
LOSSES = ["dr_grpo", "grpo", "dapo", "bnpo", "cispo"]


def weights_for(loss_type, lengths, max_length):
    divisor = divisor_of(Config(loss_type=loss_type))
    return row_weights(lengths, divisor, rows=len(lengths), tokens=int(lengths.sum()), max_length=max_length)


def test_a_missing_reward_stays_out_of_the_mean():
    rewards = torch.tensor([[1, NAN, 0], [NAN, NAN, NAN], [NAN, 3, NAN]])
    assert advantages(rewards).tolist() == [[0.5, 0, -0.5], [0, 0, 0], [0, 0, 0]]
    assert advantages(rewards, scale=True).flatten().tolist() == pytest.approx([0.707, 0, -0.707] + [0] * 6, abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [False, True, "batch"])
def test_equal_rewards_give_exactly_zero(dtype, scale):
    values = torch.tensor([0.1, 0.7, 1 / 3, -1e-9, 1e9 + 0.1], dtype=dtype)
    for size in range(2, 17):
        assert not advantages(values[:, None].expand(-1, size), scale).any()


def test_scaling_is_trls():
    rewards = torch.rand(5, 8, generator=torch.Generator().manual_seed(0))
    expected = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    torch.testing.assert_close(advantages(rewards, scale=True), expected)


def test_scaling_by_the_batch_centres_by_the_group_and_leaves_missing_rewards_out():
    rewards = torch.tensor([[1, NAN, 0], [5, 7, 9]])
    expected = torch.tensor([[0.5, 0, -0.5], [-2, 0, 2]]) / (torch.tensor([1.0, 0, 5, 7, 9]).std() + 1e-4)
    torch.testing.assert_close(advantages(rewards, "batch"), expected)


def test_cispo_caps_the_weight_at_5_and_keeps_every_gradient():
    logprobs = torch.tensor([0.1, 2, 9]).log().requires_grad_()
    objective_of(Config(loss_type="cispo")).token_losses(logprobs, torch.zeros(3), torch.ones(3)).sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-0.1, -2, -5])


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [
        (1.1, 2, -2.2, -2.2),
        (1.5, 2, -2.6, 0),
        (0.5, 2, -1.0, -1.0),
        (0.9, -2, 1.8, 1.8),
        (0.5, -2, 1.6, 0),
        (1.5, -2, 3.0, 3.0),
    ],
)
def test_the_ratio_is_clipped_on_the_side_that_the_advantage_favours(ratio, advantage, loss, slope):
    objective, logprobs = Objective(0.2, 0.3), torch.tensor([math.log(ratio) - 3], requires_grad=True)
    arguments = logprobs, torch.tensor([-3.0]), torch.tensor([advantage])
    found = objective.token_losses(*arguments)
    found.backward()
    assert (found.item(), logprobs.grad.item()) == pytest.approx((loss, slope), rel=1e-5)
    assert [side.item() for side in objective.clipped(*arguments)] == [loss == 1.6, loss == -2.6]


def test_gaps_of_a_hundred_leave_loss_and_gradient_finite():
    ends = torch.tensor([0.0, -100.0])
    logprobs, old, reference, sampled, advantage = torch.cartesian_prod(*[ends] * 4, torch.tensor([-1.0, 0, 1])).T
    logprobs = logprobs.clone().requires_grad_()
    losses = Objective(beta=0.04, importance_cap=2.0).token_losses(logprobs, old, advantage, reference, sampled)
    losses.sum().backward()
    assert losses.isfinite().all() and logprobs.grad.norm().isfinite()


def test_k3_is_never_negative_and_its_mean_is_the_kl_divergence():
    policy, reference = torch.randn(2, 50, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    assert (k3(policy, reference) >= 0).all()
    torch.testing.assert_close(policy.exp() @ k3(policy, reference), policy.exp() @ (policy - reference))


def trl_loss(logprobs, inputs, config):
    """TRL's own `_compute_loss`, with a trainer's state around it and the model left out."""
    trl = pytest.importorskip("trl")
    trainer = SimpleNamespace(
        _get_per_token_logps_and_entropies=lambda *_, **__: (logprobs, torch.zeros_like(logprobs), None),
        loss_type=config.loss_type,
        beta=config.beta,
        epsilon_low=config.epsilon,
        epsilon_high=config.epsilon_high,
        max_completion_length=config.max_completion_length,
        use_vllm=config.importance_cap is not None,
        vllm_importance_sampling_correction=True,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_min=None,
        vllm_importance_sampling_clip_max=config.importance_cap,
        importance_sampling_level=config.importance_sampling_level,
        top_entropy_quantile=1.0,
        off_policy_mask_threshold=None,
        aux_loss_enabled=False,
        _entropy_bonus_enabled=False,
        current_gradient_accumulation_steps=1,
        args=SimpleNamespace(**vars(config), steps_per_generation=1),
        model=SimpleNamespace(training=True),
        accelerator=SimpleNamespace(num_processes=1, device="cpu", gather=lambda x: x, reduce=lambda x, **_: x),
        _metrics={"train": defaultdict(list)},
    )
    return trl.GRPOTrainer._compute_loss(trainer, None, inputs)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beta": 0.04, "delta": 1.3},
        {"beta": 0.04, "importance_cap": 1.2},
        {"beta": 0.04, "use_bias_correction_kl": True},
        {"beta": 0.04, "use_bias_correction_kl": True, "importance_sampling_level": "sequence", "epsilon": 0.05},
    ],
    ids=str,
)
@pytest.mark.parametrize("loss_type", LOSSES)
def test_loss_and_gradient_equal_trls(loss_type, settings):
    epsilon_high = 1.28 if loss_type == "cispo" else 0.28
    config = Config(loss_type=loss_type, epsilon_high=epsilon_high, max_completion_length=12, **settings)
    generator = torch.Generator().manual_seed(0)
    logprobs, old, reference, sampled = 0.3 * torch.randn(4, 6, 10, generator=generator) - 2
    logprobs, lengths = logprobs.clone().requires_grad_(), torch.tensor([1, 10, 4, 7, 10, 2])
    mask = torch.arange(10) < lengths[:, None]
    advantage = advantages(torch.rand(2, 3, generator=generator), scale=loss_type != "dr_grpo").flatten()

    sequence = None
    if config.importance_sampling_level == "sequence":
        sequence = torch.zeros_like(old).masked_scatter(
            mask, sequence_log_ratios(logprobs.detach()[mask], old[mask], lengths)
        )
    losses = objective_of(config).token_losses(logprobs, old, advantage[:, None], reference, sampled, sequence)
    ours = (losses * mask * weights_for(loss_type, lengths, 12)[:, None]).sum()
    inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), mask.long()) | {
        "advantages": advantage,
        "old_per_token_logps": old,
        "ref_per_token_logps": reference,
        "sampling_per_token_logps": sampled,
        "num_items_in_batch": lengths.sum(),
    }
    theirs = trl_loss(logprobs, inputs, config)
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logprobs) for loss in (ours, theirs)), atol=1e-7, rtol=1e-5)


def push_on_a_token(loss_type, rewards, lengths):
    """How hard the first epoch raises one token of each completion."""
    logprobs = torch.zeros(rewards.numel(), requires_grad=True)
    advantage = advantages(rewards, scale=loss_type == "grpo").flatten()
    losses = Objective().token_losses(logprobs, logprobs.detach(), advantage)
    return -torch.autograd.grad((losses * weights_for(loss_type, lengths, 100)).sum(), logprobs)[0]


@pytest.mark.parametrize(("loss_type", "expected"), [("grpo", 0.1), ("dr_grpo", 1)])
def test_only_grpo_goes_easier_on_a_wrong_answer_for_being_long(loss_type, expected):
    _, short, long = push_on_a_token(loss_type, torch.tensor([[1.0, 0, 0]]), torch.tensor([10, 10, 100]))
    assert short < 0 and (long / short).item() == pytest.approx(expected)


@pytest.mark.parametrize(("loss_type", "expected"), [("grpo", 4 / math.sqrt(7)), ("dr_grpo", 1)])
def test_only_grpo_gives_more_weight_to_a_question_for_being_hard(loss_type, expected):
    rewards = torch.tensor([[1.0, 0, 0, 0, 0, 0, 0, 0], [1, 1, 1, 1, 0, 0, 0, 0]])
    push = push_on_a_token(loss_type, rewards, torch.full((16,), 10)).view(2, 8)
    # In both groups a right answer earns 1 more than a wrong one.
    hard, middling = push[:, 0] - push[:, -1]
    assert (hard / middling).item() == pytest.approx(expected, rel=1e-3)

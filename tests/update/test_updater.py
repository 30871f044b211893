import copy
import pickle

import pytest
import torch

from drgrpo.update import UpdateWarning
from drgrpo.update.objectives import advantages
from drgrpo.utils.errors import UsageError
from tests.models import EOS
from tests.update.helpers import (
    LIMIT,
    Batch,
    backward_by_hand,
    distance,
    gradients,
    logprobs_alone,
    make_updater,
    masters,
    saved_batch,
    small_model,
)

GAP = "sampling/sampling_logp_difference"
both = pytest.mark.parametrize("implementation", ["fused", "stock"])


@pytest.fixture
def batch():
    return saved_batch(small_model())


def count_tokens(model):
    """The tokens of each forward pass through the layers."""
    counts = []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0][..., 0].numel()))
    return counts


@both
def test_the_first_loss_is_minus_advantage_times_length_over_the_constant(batch, implementation):
    metrics = batch.step(make_updater(small_model(), implementation=implementation, max_completion_length=50))
    assert metrics["loss"] == pytest.approx(-(batch.advantages * batch.rollout.lengths).sum().item() / (12 * 50))
    assert metrics["clip_ratio/region_mean"] == 0


@pytest.mark.parametrize(
    ("settings", "divisor"),
    [
        ({}, "constant"),
        ({"loss_type": "grpo"}, "own"),
        ({"loss_type": "dapo"}, "tokens"),
        ({"loss_type": "bnpo"}, "tokens"),
        ({"normalize_length": True}, "own"),
        ({"loss_type": "grpo", "normalize_length": False}, "constant"),
    ],
)
def test_masking_a_row_leaves_the_others_divisor(batch, settings, divisor):
    keep, lengths = ~batch.rollout.truncated, batch.rollout.lengths
    divisor = {"constant": 12 * LIMIT, "own": 12 * lengths, "tokens": lengths.sum()}[divisor]
    expected = (-batch.advantages * lengths / divisor)[keep].sum().item()
    assert batch.step(make_updater(small_model(), **settings), keep=keep)["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("settings", [{}, {"micro_batch_tokens": 7}, {"implementation": "stock"}], ids=str)
def test_the_second_epoch_has_the_gradient_of_each_completions_own_ratio(batch, settings):
    settings = settings | {"importance_sampling_level": "sequence", "epsilon": 0.1, "adam_epsilon": 1.0}
    once, twice = (make_updater(small_model(), num_iterations=epochs, **settings) for epochs in (1, 2))
    batch.step(once, 0.1)
    metrics = batch.step(twice, 0.1)
    assert 0 < metrics["clip_ratio/region_mean"] < 0.5

    start, moved, loss = small_model(), small_model(), 0
    moved.load_state_dict(once.model.state_dict())
    for row, advantage in zip(batch.rows(), batch.advantages, strict=True):
        ratio = (logprobs_alone(moved, *row) - logprobs_alone(start, *row).detach()).mean().exp()
        loss -= len(row[1]) * torch.minimum(ratio * advantage, ratio.clamp(0.9, 1.1) * advantage) / (12 * LIMIT)
    loss.backward()
    assert distance(gradients(twice), {name: weight.grad for name, weight in moved.named_parameters()}) < 1e-4


def test_a_masked_row_gives_no_gradient_through_the_kl_term_either(batch):
    batch.advantages[:3] = 0
    updater = make_updater(small_model(), beta=1.0)
    updater.model.model.norm.weight.data *= 2
    keep = torch.arange(12) >= 3
    batch.step(updater, keep=keep)
    masked = {name: value * 12 / 9 for name, value in gradients(updater).items()}
    batch.part(slice(1, 4)).step(updater)
    assert distance(masked, gradients(updater)) < 1e-5


@both
def test_each_token_is_scored_from_its_prefix_alone_at_the_temperature(batch, implementation):
    model, entropies = small_model(), []
    for row, (prompt, completion) in enumerate(batch.rows()):
        for column, token in enumerate(completion):
            logits = model(torch.tensor([prompt + completion[:column]])).logits[0, -1].detach() / 0.7
            batch.rollout.logprobs[row, column] = logits.log_softmax(-1)[token]
            entropies.append(torch.distributions.Categorical(logits=logits).entropy())
    metrics = batch.step(make_updater(model, implementation=implementation, temperature=0.7, beta=0.1))
    assert metrics[f"{GAP}/max"] < 1e-5
    assert metrics["entropy"] == pytest.approx(torch.stack(entropies).mean().item(), rel=1e-5)


@both
def test_with_pad_equal_to_eos_the_first_eos_gets_a_gradient_and_nothing_after_it(implementation):
    model = small_model("llama", pad_token_id=EOS)
    batch = saved_batch(model, rewards=[[1.0, 0.0]], lengths=[[1, LIMIT]], prompt_lengths=[3])
    batch.rollout.tokens[0] = EOS
    updater = make_updater(copy.deepcopy(model), implementation=implementation)
    metrics = batch.step(updater)
    # One token of the first row, and every token of the truncated one.
    assert metrics["loss"] == pytest.approx(-(0.5 * 1 - 0.5 * LIMIT) / (2 * LIMIT))
    assert distance(gradients(updater), backward_by_hand(model, batch)[2]) < 1e-4


def test_one_pass_reads_each_prompt_once_and_no_padding_or_group_without_contrast(batch):
    model = small_model()
    counts = count_tokens(model)
    batch.step(make_updater(model))
    # The row of the second group whose reward is the mean has no advantage either.
    assert counts == [(5 + 0 + 8 + 3) + (1 + 5 + 1) + (3 + 0 + 0 + 0)]


def test_the_reference_is_scored_once_and_never_moves(batch):
    model = small_model()
    counts = count_tokens(model)
    updater = make_updater(model, beta=0.1, num_iterations=3)
    batch.step(updater, 1e-4)
    assert len(counts) == 1 + 3
    start, now = (torch.cat(backward_by_hand(each, batch)[1]) for each in (small_model(), model))
    assert batch.step(updater)["kl"] == pytest.approx(((start - now).exp() - (start - now) - 1).mean().item(), rel=1e-2)


@both
@pytest.mark.parametrize("reward", [0.1, 1 / 3, 1e9 + 0.1])
def test_equal_rewards_move_nothing_and_are_still_measured(batch, implementation, reward):
    updater = make_updater(small_model(), implementation=implementation, weight_decay=0.1)
    batch.step(updater, 1e-4)
    before = masters(updater)
    flat = Batch(batch.prompts, batch.rollout, advantages(torch.full((4, 3), reward), scale=True).flatten())
    metrics = flat.step(updater, 1e-4)
    assert metrics["loss"] == metrics["grad_norm"] == 0
    assert metrics["entropy"] > 0 and metrics[f"{GAP}/mean"] > 0
    assert distance(masters(updater), before) == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_gradient_leaves_no_trace(device, dtype, poison):
    batch = saved_batch(small_model(device=device))
    hurt, clean = (make_updater(small_model(device=device), dtype=dtype, adam_epsilon=1.0) for _ in range(2))
    before, bad = masters(hurt), Batch(batch.prompts, batch.rollout, batch.advantages.clone())
    bad.advantages[0] = poison
    with pytest.warns(UpdateWarning, match="not finite"):
        bad.step(hurt, 0.1)
    assert distance(masters(hurt), before) == 0
    assert not any(value.any() for name in before for value in hurt.optimizer.state_of(name).values())
    batch.step(hurt, 0.1), batch.step(clean, 0.1)
    assert distance(masters(hurt), masters(clean)) <= (1e-3 if device.type == "cuda" else 0)


def test_steps_are_those_of_adamw_after_clipping_with_no_decay_of_norms_and_biases(device):
    model = small_model(device=device)
    batch = saved_batch(model)
    updater = make_updater(small_model(device=device), max_grad_norm=0.05, weight_decay=0.5, adam_epsilon=1e-3)
    groups = [{"params": [weight], "weight_decay": 0.5 * (weight.ndim > 1)} for weight in model.parameters()]
    adamw, start = torch.optim.AdamW(groups, 1e-3, betas=(0.9, 0.95), eps=1e-3), masters(updater)
    for _ in range(3):
        backward_by_hand(model, batch)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        adamw.step()
        assert norm > 0.05 and batch.step(updater, 1e-3)["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    moved = {name: value - start[name] for name, value in masters(updater).items()}
    assert distance(moved, {name: value.detach() - start[name] for name, value in model.named_parameters()}) < 1e-2


def test_a_hundred_small_steps_in_bfloat16_match_float32(batch):
    batch, moved = batch.part(slice(0, 1)), {}
    for dtype in ("float32", "bfloat16"):
        updater = make_updater(small_model(num_hidden_layers=1), dtype=dtype)
        start = masters(updater)
        with pytest.warns(UpdateWarning, match="off-policy"):
            for _ in range(100):
                batch.step(updater, 1e-6)
        moved[dtype] = torch.cat([(value - start[name]).flatten() for name, value in masters(updater).items()])
    # Without masters almost no weight would move, and this ratio would be near 1.
    assert (moved["bfloat16"] - moved["float32"]).norm() / moved["float32"].norm() < 0.2
    for name, weight in updater.model.named_parameters():
        assert torch.equal(weight, masters(updater)[name].bfloat16())


def test_only_parameters_are_cast_and_masters_keep_every_bit():
    updater = make_updater(small_model(), dtype="bfloat16")
    assert updater.model.dtype == torch.bfloat16
    assert updater.model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert distance(masters(updater), {name: value.detach() for name, value in small_model().named_parameters()}) == 0


def test_a_large_gap_warns_and_the_importance_weight_is_truncated(batch):
    batch.rollout.logprobs[:3] -= 100
    batch.rollout.logprobs[3:] += 0.5
    updater = make_updater(small_model(), importance_cap=2.0)
    with pytest.warns(UpdateWarning, match="off-policy"):
        batch.step(make_updater(small_model()))
    metrics = batch.step(updater)
    assert metrics[f"{GAP}/max"] == pytest.approx(100) and metrics["sampling/importance_sampling_ratio/max"] == 2
    batch.advantages *= torch.where(torch.arange(12) < 3, 2, torch.tensor(-0.5).exp())
    assert distance(gradients(updater), backward_by_hand(small_model(), batch)[2]) < 1e-4


@both
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_out_of_memory_in_a_backward_pass_retries_smaller_with_nothing_lost_or_doubled(batch, implementation, dtype):
    settings = {"implementation": implementation, "dtype": dtype}
    calm, model = make_updater(small_model(), **settings), small_model()
    counts = count_tokens(model)

    def fail_in_the_second_pass(*_):
        if len(counts) == 2:
            raise torch.OutOfMemoryError("out of memory")

    model.model.layers[0].mlp.register_full_backward_hook(fail_in_the_second_pass)
    updater = make_updater(model, micro_batch_tokens=16 if implementation == "fused" else 60, **settings)
    with pytest.warns(UpdateWarning, match="out of memory"):
        metrics = batch.step(updater)
    assert metrics["loss"] == batch.step(calm)["loss"]
    assert distance(gradients(updater), gradients(calm)) < (1e-4 if dtype == "float32" else 5e-2)
    assert max(counts[2:]) < max(counts[:2])


def test_a_row_that_never_fits_names_the_fix_and_leaves_the_weights(batch):
    def fail(*_):
        raise torch.OutOfMemoryError("out of memory")

    updater = make_updater(small_model())
    before = masters(updater)
    updater.model.model.norm.register_forward_hook(fail)
    with pytest.warns(UpdateWarning) as warned, pytest.raises(torch.OutOfMemoryError, match="max_completion_length"):
        batch.step(updater, 1.0)
    assert "now recomputed" in str(warned[-1].message)
    assert distance(masters(updater), before) == 0


@both
def test_the_model_is_left_as_an_ordinary_one(batch, implementation):
    model = small_model(attn_implementation="eager")
    batch.step(make_updater(model, implementation=implementation, gradient_checkpointing=True))
    assert {layer.self_attn.config._attn_implementation for layer in model.model.layers} == {"eager"}
    assert not any("forward" in vars(module) for module in model.modules())
    ids = torch.tensor([[5, 6, 7]])
    assert torch.equal(
        pickle.loads(pickle.dumps(model))(ids).logits, small_model(attn_implementation="eager")(ids).logits
    )


def test_bad_input_is_named(batch):
    updater = make_updater(small_model())
    for message, broken in {
        "advantages": Batch(batch.prompts, batch.rollout, batch.advantages.view(4, 3)),
        "divide evenly": Batch([*batch.prompts, [5]], batch.rollout, batch.advantages),
        "empty": Batch([[], *batch.prompts[1:]], batch.rollout, batch.advantages),
    }.items():
        with pytest.raises(ValueError, match=message):
            broken.step(updater)
    with pytest.raises(UsageError, match="no trainable weight"):
        make_updater(small_model().requires_grad_(False))

import json
from collections import Counter

import pytest
import torch

from drgrpo.config import Config
from drgrpo.train.collector import Group
from drgrpo.train.samplers import make_sampler
from tests.training import assert_same_run, make_trainer, read_lines, scored, starts_even


def group(index, *rewards):
    return Group(index, [scored(reward, verifier=reward) for reward in rewards], {})


def sampler_of(size, **settings):
    return make_sampler(size, Config(**{"prompts_per_step": 4} | settings))


def take_step(sampler, rewards_of=lambda index: (0, 1)):
    groups = []
    while indices := sampler.draw(groups):
        assert indices == sampler.draw(groups)
        groups += [group(index, *rewards_of(index)) for index in indices]
    sampler.advance(groups)
    return [each.index for each in groups]


def test_each_epoch_has_every_prompt_once_in_a_new_order():
    sampler = sampler_of(10)
    drawn = [index for _ in range(5) for index in take_step(sampler)]
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10))
    assert drawn[:10] != drawn[10:]
    assert sampler_of(10, seed=1, prompts_per_step=10).draw() != drawn[:10]


def test_the_curriculum_prefers_mixed_prompts_and_gives_up_on_none():
    kinds = [(0, 0), (0, 1), (1, 1)]
    sampler, counts = sampler_of(60, prompt_sampler="curriculum"), Counter()
    for _ in range(1000):
        batch = take_step(sampler, lambda index: kinds[index % 3])
        assert len(set(batch)) == 4
        counts.update(batch)
    # Weights of 1 against twice 0.05.
    assert sum(counts[index] for index in range(1, 60, 3)) / 4000 == pytest.approx(1 / 1.1, abs=0.04)
    assert min(counts[index] for index in range(60)) >= 2


def test_the_curriculum_follows_a_prompts_success_as_it_changes():
    sampler = sampler_of(3, prompt_sampler="curriculum")
    sampler.advance([group(0, 0, 0), group(2, 5, None)])
    sampler.advance([group(0, 1, 1)])
    sampler.advance([group(0, 1, 1)])
    assert sampler.state_dict() == {"position": 4, "tried": [0, 2], "success": [0.75, 0.5]}
    assert sorted(sampler.draw()) == [0, 0, 1, 2]


@pytest.mark.parametrize(
    ("useful", "settings", "batches"),
    [(4, {}, 1), (2, {}, 2), (2, {"refill_contrast": 0.5}, 1), (0, {}, 4), (1, {"max_refills": 1}, 2)],
)
def test_refill_stops_at_enough_contrast_or_at_its_cap(useful, settings, batches):
    order = sampler_of(40, prompts_per_step=40).draw()
    sampler = sampler_of(40, prompt_sampler="refill", **settings)
    assert take_step(sampler, lambda index: (0, order.index(index) % 4 < useful)) == order[: 4 * batches]
    assert sampler.draw() == order[4 * batches :][:4]


@pytest.mark.parametrize("kind", ["uniform", "curriculum", "refill"])
def test_state_survives_json(kind):
    def rewards_of(index):
        return index % 2, 0, 0

    sampler, restored = (sampler_of(9, prompt_sampler=kind) for _ in range(2))
    for _ in range(3):
        take_step(sampler, rewards_of)
    restored.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    assert [take_step(restored, rewards_of) for _ in range(9)] == [take_step(sampler, rewards_of) for _ in range(9)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="resuming is bit for bit on the CPU")
@pytest.mark.parametrize("kind", ["curriculum", "refill"])
def test_a_run_resumes_exactly_and_never_trains_on_a_held_out_prompt(tmp_path, kind):
    job = {"prompt_sampler": kind, "num_generations": 2, "completions_steps": 1}
    trained = set()

    def reward(prompts, completion_ids, **_):
        if len(prompts) == 3 * 2:  # Evaluations have 4 prompts.
            trained.update(prompts)
        return starts_even(completion_ids)

    trainer = make_trainer(tmp_path / "whole", rewards=reward, max_steps=6, **job)
    trainer.train()
    for steps in (2, 4, 6):
        make_trainer(tmp_path / "pieces", rewards=reward, resume=True, max_steps=steps, **job).train()
    assert_same_run(tmp_path / "pieces", tmp_path / "whole")
    assert len(trained) > 5
    assert trained.isdisjoint(example["prompt"] for example in trainer.splits.eval.examples)


def test_refill_trains_on_the_groups_with_contrast_and_is_charged_for_all(tmp_path):
    def only_odd_answers_vary(completion_ids, prompts, **_):
        return [ids[0] * (int(prompt.split()[2]) % 2) for ids, prompt in zip(completion_ids, prompts, strict=True)]

    trainer = make_trainer(tmp_path, rewards=only_odd_answers_vary, prompt_sampler="refill", max_refills=9)
    step, batches = trainer.updater.learn, []

    def spy(trajectories, advantages, *rest):
        firsts = torch.tensor([each.completion[0] for each in trajectories]).view(3, 4).double()
        torch.testing.assert_close(advantages.view(3, 4), (firsts - firsts.mean(1, keepdim=True)).float())
        prompt_ids = [each.tokens[: each.prompt_length].tolist() for each in trajectories[::4]]
        batches.append([int(trainer.collector.tokenizer.decode(ids).split()[2]) for ids in prompt_ids])
        return step(trajectories, advantages, *rest)

    trainer.updater.learn = spy
    trainer.train()
    assert [[number % 2 for number in batch] for batch in batches] == [[1, 1, 1]] * 3
    metrics = read_lines(tmp_path / "metrics.jsonl")
    assert any(line["refill/batches"] and line["frac_reward_zero_std"] for line in metrics)
    assert all(line["refill/contrast"] == 1 for line in metrics)
    assert all(line["sampling/sampling_logp_difference/max"] < 1e-3 for line in metrics)
    rolled_out = sum(12 * (1 + line["refill/batches"]) * line["completions/mean_length"] for line in metrics)
    assert metrics[-1]["sampled_tokens"] == pytest.approx(rolled_out)

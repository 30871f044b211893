import functools
import itertools
import math
import random
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch

import drgrpo
from drgrpo.config import Config
from drgrpo.experiments.toy_model import byte_tokenizer
from drgrpo.rollout.prefill import Prefiller
from drgrpo.rollout.weights import WeightReader
from drgrpo.train.collector import Group
from tests.models import tiny_model
from tests.training import ADAPTING, SETTINGS, assert_same_run, byte_model, contents, make_trainer, scored


def ragged_model(**overrides):
    """A third of its ids end a completion, so rows come free at different times."""
    model = byte_model(**overrides)
    model.generation_config.eos_token_id = list(range(0, 320, 3))
    return model


def rare(completion_ids, **_):
    return [float(ids[0] % 11 == 0) for ids in completion_ids]


@pytest.mark.parametrize("max_refills", [1, 2])
def test_the_expected_gradient_is_the_uniform_one_times_the_expected_rounds(max_refills):
    """Every outcome of a policy over three actions, of which two have one reward, goes through the trainer's step."""
    chances, rewards = torch.tensor([0.7, 0.2, 0.1], dtype=torch.float64), [0.0, 0.0, 2.5]
    scores = torch.eye(3) - chances  # Of a softmax, by its logits.
    trainer = make_trainer(prompt_sampler="adaptive", prompts_per_step=1, num_generations=2, max_refills=max_refills)
    pairs, expected = list(itertools.product(range(3), repeat=2)), torch.zeros(3, dtype=torch.float64)

    def roll_out(number, places):
        return [Group(0, [replace(scored(rewards[x], r=rewards[x]), extra={"action": x}) for x in outcome[number]])]

    def learn(trajectories, advantages, *_):
        gradient = advantages.double() @ scores[[x.extra["action"] for x in trajectories]] / len(trajectories)
        expected.add_(math.prod(chances[x] for pair in outcome for x in pair) * gradient)
        return {}

    trainer.collector.rounds = lambda *_, **__: nullcontext(roll_out)
    trainer.collector.score, trainer.updater.learn = lambda prompts, groups: groups, learn
    for outcome in itertools.product(pairs, repeat=1 + max_refills):  # noqa: B007
        trainer.step()

    # With a group's own mean as its baseline, Dr. GRPO expects (G - 1) / G of the reward's gradient.
    uniform, q = (chances * torch.tensor(rewards)) @ scores / 2, 0.9**2 + 0.1**2
    torch.testing.assert_close(expected, uniform * sum(q**k for k in range(1 + max_refills)))


def test_a_prompt_is_sampled_until_it_has_contrast_and_its_last_group_is_trained_on():
    seen, trained = [], []

    @functools.wraps(rare)
    def reward(completion_ids, **_):
        seen.extend(completion_ids)
        return rare(completion_ids)

    job = {"prompts_per_step": 8, "num_generations": 2}
    uniform = make_trainer(model=ragged_model(), rewards=rare, **job)
    trainer = make_trainer(model=ragged_model(), rewards=reward, prompt_sampler="adaptive", **job)
    learn = trainer.updater.learn
    trainer.updater.learn = lambda rows, *rest: trained.extend(rows) or learn(rows, *rest)
    step, firsts = trainer.step(), uniform.step().groups

    lasts, replaced = step.groups[:8], step.groups[8:]
    assert trained == [x for group in lasts for x in group.completions]
    assert not any(group.has_contrast for group in replaced)
    histories = [[*(group for group in replaced if group.index == last.index), last] for last in lasts]
    assert contents(history[0] for history in histories) == contents(firsts)
    assert all(history[-1].has_contrast or len(history) == 4 for history in histories)
    assert {len(history) for history in histories} > {1, 4}
    assert all(len({str(contents([group])) for group in history}) == len(history) for history in histories)
    assert len(seen) == 2 * len(step.groups) and step.metrics["sampled_tokens"] == sum(map(len, seen))
    assert step.metrics["refill/batches"] == len(replaced) / 8
    assert step.metrics["sampling/sampling_logp_difference/max"] < 1e-3
    assert not trainer.collector.engine.has_work and trainer.sampler.draw() == uniform.sampler.draw()


@pytest.mark.parametrize("family", ["qwen2", "lfm2"])
def test_samples_do_not_depend_on_when_they_start(family):
    def groups(**settings):
        model = ragged_model(family=family)
        return contents(make_trainer(model=model, rewards=rare, prompt_sampler="adaptive", **settings).step().groups)

    # transformers' loop runs a batch to its end, so there no row starts beside an earlier round's.
    fused = groups()
    assert len(fused) > 3 and fused == groups(implementation="stock")


def test_later_rounds_fill_the_tail_and_never_widen_the_batch():
    trainer = make_trainer(model=ragged_model(), rewards=lambda prompts, **_: [0] * 12, prompt_sampler="adaptive")
    engine, in_flight = trainer.collector.engine, []
    step = engine.step
    engine.step = lambda: in_flight.append(len(engine._sequences)) or step()
    groups = trainer.step().groups
    one_after_another = sum(max(x.length for g in groups[i : i + 3] for x in g.completions) for i in range(0, 12, 3))
    assert max(in_flight) == 12 and len(in_flight) < one_after_another


@mock.patch.object(Prefiller, "run", autospec=True, side_effect=Prefiller.run)
@mock.patch.object(WeightReader, "read", autospec=True, side_effect=WeightReader.read)
def test_a_sibling_joins_on_the_cached_prompt_and_an_idle_engine_reads_the_weights_again(reads, prefills):
    engine = drgrpo.Engine(tiny_model())
    first, _ = engine.add([[5, 6, 7]], 2, 6, drgrpo.SamplingParams(eos_token_id=()), seed=0)

    def run_out(siblings):
        while engine.has_work:
            engine.step()
        return [x.tokens.tolist() for x in siblings]

    engine.step()
    joined = run_out(engine.add_siblings([(first, 1), (first, 2)]))
    assert reads.call_count == sum(len(call.args[1]) for call in prefills.call_args_list) == 1
    assert run_out(engine.add_siblings([(first, 2)])) == joined[1:] != joined[:1] != [first.tokens.tolist()]
    assert reads.call_count == 2


def test_a_failing_reward_leaves_no_row_and_the_step_is_taken_again():
    calls = itertools.count()

    @functools.wraps(rare)
    def reward(completion_ids, **_):
        return 1 / 0 if next(calls) == 1 else rare(completion_ids)

    trainer, unbroken = (make_trainer(model=ragged_model(), **ADAPTING | {"rewards": each}) for each in (reward, rare))
    with pytest.raises(drgrpo.UsageError, match="ZeroDivisionError"):
        trainer.step()
    assert not trainer.collector.engine.has_work
    assert contents(trainer.step().groups) == contents(unbroken.step().groups)


@pytest.mark.skipif(torch.cuda.is_available(), reason="resuming is bit for bit on the CPU")
def test_a_run_with_an_adapter_resumes_exactly(tmp_path):
    job = ADAPTING | {"lora_rank": 2, "completions_steps": 1, "eval_size": 0}
    make_trainer(tmp_path / "whole", model=ragged_model(), **job).train()
    for steps in (1, 3):
        make_trainer(tmp_path / "pieces", model=ragged_model(), resume=True, max_steps=steps, **job).train()
    assert_same_run(tmp_path / "pieces", tmp_path / "whole")


def test_an_environment_plays_the_same_problem_again_and_no_episode_more():
    resets = []

    class Game(drgrpo.Environment):
        def reset(self):
            resets.append(problem := f"Say {random.randrange(10**6)}")
            return problem

        def step(self, reply):
            return "Over", 0.0, True

    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    config = Config(**SETTINGS, prompt_sampler="adaptive", max_refills=1)
    groups = (
        drgrpo.Trainer(byte_model(), None, config, processing_class=tokenizer, environment_factory=Game).step().groups
    )
    assert len(resets) == 24 and resets[:12] == resets[12:] and len(set(resets)) == 3
    assert all(a != b for a, b in zip(contents(groups[:3]), contents(groups[3:]), strict=True))


@pytest.mark.gpu
def test_rounds_record_no_new_graphs_and_sample_from_the_weights_in_training():
    job = ADAPTING | {"rewards": rare, "prompts_per_step": 8, "max_completion_length": 80}
    trainer = make_trainer(model=byte_model(eos_token_id=list(range(0, 320, 20))), **job)
    collector = trainer.collector
    collector.roll_out(trainer.splits.train, range(len(trainer.splits.train)), 2, seed=0)
    runner = collector.engine._fused.runner
    for _ in range(3):
        metrics = trainer.step().metrics
        assert metrics["refill/batches"] and metrics["sampling/sampling_logp_difference/max"] < 1e-2
    assert collector.engine._fused.runner is runner


def test_overlap_is_refused():
    with pytest.raises(drgrpo.UsageError, match=r"overlap_rewards .* adaptive"):
        Config(overlap_rewards=True, prompt_sampler="adaptive")

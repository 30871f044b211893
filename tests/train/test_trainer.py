import itertools
import json
import math
import re
import warnings
from statistics import fmean

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import drgrpo
from drgrpo.experiments.toy_model import byte_tokenizer
from drgrpo.run.usage import device_name
from drgrpo.trajectory import to_rollout
from drgrpo.utils.errors import UsageError
from tests.training import (
    EXAMPLES,
    SETTINGS,
    byte_model,
    contents,
    even_share,
    final_weights,
    make_trainer,
    read_lines,
    save_byte_model,
    starts_even,
)

GAP = "sampling/sampling_logp_difference/max"
BOTH = pytest.mark.parametrize("implementation", ["fused", "stock"])


def often_stopping():
    """A tenth of the vocabulary ends a completion, so that some end and some are truncated."""
    return byte_model(eos_token_id=list(range(0, 320, 10)))


def spy_on_updates(trainer):
    calls, step = [], trainer.updater.learn

    def spy(trajectories, advantages, learning_rate, keep):
        calls.append((to_rollout(trajectories, 0, "cpu"), advantages, keep))
        return step(trajectories, advantages, learning_rate, keep)

    trainer.updater.learn = spy
    return calls


def test_a_run_learns_and_leaves_a_complete_folder(tmp_path, capsys):
    model, run = save_byte_model(tmp_path / "model"), tmp_path / "run"
    settings = {"max_steps": 12, "eval_steps": 6, "num_generations": 16, "max_completion_length": 1, "eval_samples": 32}
    config = drgrpo.Config(**SETTINGS | settings | {"learning_rate": 3e-3}, output_dir=run)
    trainer = drgrpo.Trainer(str(model), reward_funcs=[starts_even, even_share], args=config, train_dataset=EXAMPLES)
    summary = trainer.train()

    assert summary["after"]["sampled_accuracy"] > summary["before"]["sampled_accuracy"] + 0.2
    assert json.loads((run / "summary.json").read_text()) == {"format_version": 1, **summary}
    assert [line["step"] for line in read_lines(run / "evaluations.jsonl")] == [0, 6, 12]
    assert [line["step"] for line in read_lines(run / "completions.jsonl")] == [1, 1, 10, 10]

    metrics = read_lines(run / "metrics.jsonl")
    assert [(line["step"], line["sampled_tokens"]) for line in metrics] == [(i, 48 * i) for i in range(1, 13)]
    parts = [line["rollout_time"] + line["reward_time"] + line["update_time"] for line in metrics]
    assert metrics[-1]["train_time"] == pytest.approx(sum(parts))
    assert metrics[0]["reward"] == pytest.approx(2 * metrics[0]["rewards/starts_even/mean"])

    saved = json.loads((run / "config.json").read_text())
    assert drgrpo.Config(**saved["config"]) == trainer.config
    assert (saved["format_version"], saved["versions"]["drgrpo"]) == (1, drgrpo.__version__)
    assert saved["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]

    final = AutoModelForCausalLM.from_pretrained(run / "final")
    assert all(weight.equal(trainer.model.state_dict()[name].cpu()) for name, weight in final.state_dict().items())
    assert AutoTokenizer.from_pretrained(run / "final").encode("a") == byte_tokenizer().encode("a")
    output = capsys.readouterr().out
    assert all(text in output for text in ("step 12 (100%) | reward", "Before: greedy", "After:  greedy", " fixed, "))


@BOTH
def test_the_first_loss_is_minus_advantage_times_length_over_the_constant(implementation):
    step = make_trainer(model=often_stopping(), implementation=implementation).step()
    means = [fmean(c.reward for c in group.completions) for group in step.groups]
    total = sum((c.reward - m) * c.length for g, m in zip(step.groups, means, strict=True) for c in g.completions)
    assert abs(total) > 0.1
    assert step.metrics["loss"] == pytest.approx(-total / (3 * 4 * 6), abs=1e-6)
    assert step.metrics["clip_ratio/region_mean"] == 0


@BOTH
@pytest.mark.parametrize("settings", [{"temperature": 0.7}, {"top_p": 0.9, "top_k": 20}, {"lora_rank": 4}], ids=str)
def test_sampled_and_scored_log_probabilities_agree_before_and_after_updates(implementation, settings):
    trainer = make_trainer(implementation=implementation, learning_rate=1e-2, **settings)
    for _ in range(3):
        metrics = trainer.step().metrics
        assert metrics["grad_norm"] > 0
        assert metrics[GAP] < 1e-4


@BOTH
def test_neither_the_checkpoints_generation_config_nor_gradient_checkpointing_changes_a_rollout(implementation):
    opinionated = byte_model()
    opinionated.generation_config.update(do_sample=True, top_k=2, top_p=0.3, temperature=0.2, repetition_penalty=3.0)
    plain = make_trainer(implementation=implementation)
    other = make_trainer(implementation=implementation, model=opinionated, gradient_checkpointing=True)
    for _ in range(2):
        assert contents(other.step().groups) == contents(plain.step().groups)


def test_every_eos_id_ends_a_completion_and_ids_past_the_tokenizer_do_no_harm():
    seen = []

    def reward(completion_ids, **_):
        seen.extend(completion_ids)
        return even_share(completion_ids)

    groups = make_trainer(model=often_stopping(), rewards=reward, num_generations=16).step().groups
    assert max(map(max, seen)) >= len(byte_tokenizer())
    assert len({ids[-1] for ids in seen if len(ids) < 6}) > 3
    for ids, completion in zip(seen, (c for group in groups for c in group.completions), strict=True):
        assert all(token % 10 for token in ids[:-1])
        assert completion.truncated == (ids[-1] % 10 != 0)
        assert len(ids) == 6 or not completion.truncated


def test_a_model_with_learned_positions_trains_within_them():
    def gpt2():
        config = AutoConfig.for_model("gpt2", vocab_size=320, n_embd=32, n_layer=1, n_head=2)
        config.update({"n_positions": 32, "eos_token_id": 0, "bos_token_id": 0})
        return AutoModelForCausalLM.from_config(config)

    trainer = make_trainer(model=gpt2(), implementation="stock", prompts_per_step=10)
    assert len({len(ids) for ids in trainer.splits.train.ids}) > 1
    assert trainer.step().metrics[GAP] < 1e-4
    with pytest.raises(UsageError, match="has 32 positions"):
        make_trainer(model=gpt2(), max_completion_length=30)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 0.5),
        ({"loss_type": "grpo"}, 0.5**0.5),
        ({"loss_type": "grpo", "scale_rewards": False}, 0.5),
        ({"scale_rewards": True}, 0.5**0.5),
    ],
)
def test_a_reward_of_none_stays_out_of_the_mean(settings, expected):
    trainer = make_trainer(rewards=lambda **_: [1, None, 0], prompts_per_step=1, num_generations=3, **settings)
    calls = spy_on_updates(trainer)
    assert trainer.step().metrics["reward"] == 0.5
    assert calls[0][1].tolist() == pytest.approx([expected, 0, -expected], abs=1e-3)


@pytest.mark.parametrize("policy", ["warn", "score", "zero", "mask"])
def test_truncated_completions(tmp_path, capsys, policy):
    def always(completions, **_):
        return [1.0] * len(completions)

    trainer = make_trainer(tmp_path, model=often_stopping(), rewards=always, truncated_completions=policy, eval_size=0)
    calls = spy_on_updates(trainer)
    trainer.train()
    (rollout, advantages, keep), metrics = calls[0], read_lines(tmp_path / "metrics.jsonl")[0]
    assert 0 < metrics["completions/clipped_ratio"] < 1
    assert metrics["reward"] == pytest.approx(1 - metrics["completions/clipped_ratio"] * (policy == "zero"))
    assert advantages.any() == (policy == "zero")
    assert keep.equal(~rollout.truncated) if policy == "mask" else keep is None
    assert capsys.readouterr().err.count("truncated completions were rewarded") == (policy == "warn")


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"rewards": lambda completions, **_: [None] * len(completions)}, "every reward was None"),
        ({"truncated_completions": "mask"}, "every completion was truncated"),
        ({"truncated_completions": "zero"}, "every completion was truncated"),
    ],
)
def test_steps_that_can_teach_nothing_are_reported_once(tmp_path, capsys, settings, warning):
    make_trainer(tmp_path, max_completion_length=1, eval_size=0, **settings).train()
    assert capsys.readouterr().err.count(warning) == 1


def test_rewards_get_what_trl_gives_them_and_their_weights():
    def level_of(prompts, answer, level, trainer_state, log_metric, log_extra, **_):
        assert [EXAMPLES[i] for i in level] == [
            {"prompt": p, "answer": a} for p, a in zip(prompts, answer, strict=True)
        ]
        log_metric("seen_step", trainer_state.global_step)
        log_extra("doubled", [2 * i for i in level])
        return level

    examples = [example | {"level": index} for index, example in enumerate(EXAMPLES)]
    trainer = make_trainer(rewards=[even_share, level_of], reward_weights=[2, -1], examples=examples)
    assert trainer.step().metrics["seen_step"] == 0
    step = trainer.step()
    assert step.metrics["seen_step"] == 1
    for completion in step.groups[1].completions:
        assert completion.reward == 2 * completion.rewards["even_share"] - completion.rewards["level_of"]
        assert completion.extra == {"doubled": 2 * completion.rewards["level_of"]}


@pytest.mark.parametrize(("budget", "steps"), [({"max_minutes": 1e-9}, 1), ({"max_sampled_tokens": 13}, 2), ({}, 5)])
def test_budgets(tmp_path, budget, steps):
    summary = make_trainer(tmp_path, max_steps=None, max_completion_length=1, eval_size=0, **budget).train()
    assert (summary["status"], summary["step"], summary["before"]) == ("finished", steps, None)


def test_a_gradient_that_is_not_finite_moves_no_weight_and_is_logged_as_null(tmp_path):
    trainer = make_trainer(tmp_path, max_steps=1, eval_size=0)
    trainer.model.model.norm.weight.register_hook(lambda gradient: gradient * math.nan)
    with pytest.warns(UserWarning, match="not finite"):
        trainer.train()
    assert read_lines(tmp_path / "metrics.jsonl")[0]["grad_norm"] is None
    start = byte_model().state_dict()
    assert all(weight.equal(start[name]) for name, weight in final_weights(tmp_path).items())


def test_lora_saves_an_adapter_and_a_merged_model_that_both_load(tmp_path):
    from drgrpo.models.loading import load_model

    base = save_byte_model(tmp_path / "base")
    trainer = make_trainer(tmp_path / "run", model=base, lora_rank=4, save_merged=True, beta=0.1, eval_size=0)
    trainer.train()
    ids = torch.tensor([[5, 6, 7]])
    expected = trainer.model(ids.to(trainer.world.device)).logits.cpu()
    assert not torch.allclose(expected, byte_model()(ids).logits, atol=1e-3)
    for folder in ("final", "final/merged"):
        torch.testing.assert_close(load_model(str(tmp_path / "run" / folder))(ids).logits, expected, atol=1e-4, rtol=0)


def test_a_callback_sees_everything_and_can_stop_the_run(tmp_path):
    events = []

    class Watcher(drgrpo.Callback):
        def on_step(self, metrics):
            events.append(("step", metrics["step"]))
            if metrics["step"] == 2:
                trainer.stop()

        def on_evaluation(self, evaluation):
            events.append(("evaluation", evaluation["step"]))

        def on_end(self, summary):
            events.append((summary["status"], summary["step"]))

    trainer = make_trainer(tmp_path, max_steps=50, callbacks=[Watcher()])
    trainer.train()
    assert events == [("evaluation", 0), ("step", 1), ("step", 2), ("evaluation", 2), ("finished", 2)]


@pytest.mark.parametrize(("pool", "releases"), [(5, []), (30, [0, 2, 4])])
def test_an_evaluations_cache_is_released_only_if_it_crowds_the_update(tmp_path, monkeypatch, pool, releases):
    trainer = make_trainer(tmp_path, max_steps=4, eval_steps=2)
    engine, generate, held, released = trainer.collector.engine, trainer.collector.engine.add, [0], []

    def generate_and_keep(prompt_ids, n, *rest, **settings):
        held.append(1 if n == SETTINGS["num_generations"] else pool)
        return generate(prompt_ids, n, *rest, **settings)

    def release():
        held[:] = [0]
        released.append(trainer.progress.step)

    engine.add, engine.release = generate_and_keep, release
    monkeypatch.setattr("drgrpo.train.trainer.spare_bytes", lambda device: 100 - max(held))
    trainer.train()
    assert released == [*releases, 4]  # The last is the end of the run.


def test_a_prompt_past_the_rotary_positions_is_refused_before_training():
    examples = [*EXAMPLES, {"prompt": "x" * 506, "answer": "1"}]
    make_trainer(examples=examples, eval_size=0)
    with pytest.raises(UsageError, match="513 tokens, and the model has 512 positions"):
        make_trainer(examples=examples, eval_size=0, max_completion_length=7)


def test_a_rewards_own_metric_replaces_none_of_the_runs():
    def reward(completion_ids, log_metric):
        for name in ("step", "train_time", "sampled_tokens", "reward", "loss", "step_time", "mine"):
            log_metric(name, -99)
        return even_share(completion_ids)

    metrics = make_trainer(rewards=reward).step().metrics
    assert [name for name, value in metrics.items() if value == -99] == ["mine"]


def test_save_model_expands_the_home_folder_and_refuses_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    trainer = make_trainer()
    trainer.save_model("~/mine")
    with pytest.raises(UsageError, match="is a file"):
        trainer.save_model(tmp_path / "home/mine/model.safetensors")


def test_a_model_that_has_diverged_is_answered_with_the_fix():
    model = byte_model()
    model.model.norm.weight.data.fill_(math.nan)
    with pytest.raises(UsageError, match=r"not finite.*lower learning_rate"):
        make_trainer(model=model).step()


@pytest.mark.parametrize(
    ("settings", "facts"),
    [
        ({"system_prompt": "Hi\x1b"}, ["Rollouts:      fused", "191,456 trainable of", r"Hi\x1b\n\nWhat is 0 + 0?"]),
        ({"implementation": "stock", "warmup_steps": 2}, ["not fused", "0.001, constant after 2 steps of warm-up"]),
        ({"lora_rank": 1, "rewards": [even_share, starts_even]}, [" trainable of 19", "the verifier is even_share"]),
    ],
)
def test_a_run_describes_itself_before_its_first_step(tmp_path, capsys, settings, facts):
    trainer = make_trainer(tmp_path, max_steps=1, eval_size=2, **settings)
    trainer.train()
    opening = capsys.readouterr().out.partition("step 1 (")[0]
    trained = sum(master.numel() for master in trainer.updater.optimizer.masters.values())
    assert all(fact in opening for fact in [*facts, device_name(trainer.world.device), f" {trained:,} trainable"])


@pytest.mark.filterwarnings("ignore::custom_ops.SlowPathWarning")
def test_a_model_that_is_not_fused_says_why(tmp_path, capsys):
    make_trainer(tmp_path, model=byte_model(hidden_act="gelu"), max_steps=1, eval_size=0).train()
    assert re.search("not fused, since .*act_fn is a GELUActivation", capsys.readouterr().out)


@pytest.mark.parametrize("are_special", [False, True])
@pytest.mark.parametrize(
    ("opening", "reply", "reward"),
    [
        ("<think>", "9 and 9 give 18. Let me check", 0),
        ("<think>", "#### 17</think>#### 18", 1),
        ("", "<think>#### 18", 0),
        ("", "#### 18", 1),
    ],
)
def test_thinking_is_no_answer_in_training_or_evaluation(tmp_path, are_special, opening, reply, reward):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=are_special)
    tokenizer.chat_template = "User: {{ messages[0].content }}\nAssistant: " + opening
    examples = [example | {"answer": "18"} for example in EXAMPLES]
    config = drgrpo.Config(**SETTINGS | {"max_steps": 1, "max_completion_length": 40}, output_dir=tmp_path)
    trainer = drgrpo.Trainer(byte_model(), "math_answer", config, examples, processing_class=tokenizer)

    add = trainer.collector.engine.add

    def say_the_reply(*arguments, **options):
        sequences, ids = add(*arguments, **options), [*tokenizer.encode(reply)]
        for sequence in sequences:
            sequence.append_sampled(np.array(ids), np.zeros(len(ids)))
            sequence.has_ended = True
        return sequences

    trainer.collector.engine.add = say_the_reply
    with warnings.catch_warnings(action="ignore"):  # The log-probabilities are made up.
        after = trainer.train()["after"]
    assert read_lines(tmp_path / "metrics.jsonl")[0]["reward"] == after["greedy_accuracy"] == after["pass@2"] == reward


def test_a_reward_that_fails_now_and_then_is_retried(tmp_path, monkeypatch):
    monkeypatch.setattr("drgrpo.rewards.calls.FIRST_WAIT_SECONDS", 0)
    calls = itertools.count()

    def judge(completion_ids):
        if next(calls) % 2 == 0:
            raise ConnectionError("429")
        return starts_even(completion_ids)

    assert make_trainer(tmp_path, rewards=judge, reward_retries=1, max_steps=1).train()["status"] == "finished"
    assert next(calls) == 2 * (1 + 2 * 2)  # A step, and two evaluations of two calls each.

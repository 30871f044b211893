"""What a script does around training: resuming, saving, evaluating and pushing."""

import fnmatch
import json
import signal
from pathlib import Path
from unittest import mock

import pytest
from datasets import Dataset
from huggingface_hub import HfApi
from peft import LoraConfig
from transformers import AutoModelForCausalLM, EarlyStoppingCallback, TrainerCallback

from drgrpo import UsageError
from drgrpo.cli import main
from tests.training import checkpoints, read_lines
from tests.trl.helpers import ROWS, GRPOTrainer, build, patchy, save_model, spread, trl, weights

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}


def same(found, expected):
    return found.keys() == expected.keys() and all(found[name].equal(expected[name]) for name in expected)


def rewards_of(trainer):
    return [(line["step"], line["epoch"], line.get("reward")) for line in trainer.state.log_history]


@pytest.mark.parametrize("with_adapter", [False, True])
def test_a_run_resumes_exactly_from_any_checkpoint_in_any_folder(model, tmp_path, with_adapter):
    def trainer(folder):
        arguments = {"peft_config": LoraConfig(r=2)} if with_adapter else {}
        objective = {"beta": 0.1, "num_iterations": 2, "importance_sampling_level": "sequence", "loss_type": "cispo"}
        return build(model, tmp_path / folder, rows=ROWS[:1], arguments=arguments, **SAVING | objective)

    unbroken, resumed = trainer("unbroken"), trainer("resumed")
    unbroken.train()
    assert resumed.train(resume_from_checkpoint=str(tmp_path / "unbroken/checkpoint-2")).global_step == 4
    assert same(weights(resumed), weights(unbroken)) and rewards_of(resumed) == rewards_of(unbroken)
    assert checkpoints(tmp_path / "resumed") == ["checkpoint-4"]


def test_a_checkpoint_within_a_generation_samples_its_prompts_again(model, tmp_path):
    def noting(prompts, **others):
        seen.append(prompts[0])
        return spread(**others)

    seen = []
    build(model, tmp_path, noting, num_iterations=3, **SAVING).train()
    build(model, tmp_path, noting, num_iterations=3, **SAVING).train(str(tmp_path / "checkpoint-2"))
    assert seen[:2] == seen[2:] and seen[0] != seen[1]


def test_a_signal_saves_the_last_whole_step_whatever_the_strategy(model, tmp_path):
    class Interrupt(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        build(model, tmp_path, arguments={"callbacks": [Interrupt()]}).train()
    assert checkpoints(tmp_path) == ["checkpoint-2"]
    resumed, unbroken = build(model, tmp_path), build(model, tmp_path / "unbroken")
    resumed.train(resume_from_checkpoint=True), unbroken.train()
    assert same(weights(resumed), weights(unbroken))
    assert checkpoints(tmp_path / "unbroken") == []


def test_a_failure_before_the_first_step_leaves_earlier_checkpoints(model, tmp_path):
    build(model, tmp_path, **SAVING, save_total_limit=1).train()
    with pytest.raises(UsageError, match="ZeroDivisionError"):
        build(model, tmp_path, lambda **_: 1 / 0, **SAVING, save_total_limit=1).train()
    assert checkpoints(tmp_path) == ["checkpoint-4"]


def test_what_cannot_be_resumed_is_named(model, tmp_path):
    trainer = build(model, tmp_path, **SAVING)
    with pytest.raises(UsageError, match="has no checkpoint"):
        trainer.train(True)
    with pytest.raises(UsageError, match="there is no checkpoint"):
        trainer.train(str(tmp_path / "checkpoint-9"))
    trainer.train()
    (tmp_path / "checkpoint-4/trainer_state.json").write_text("{}")
    with pytest.raises(UsageError, match=r"trainer_state\.json is damaged"):
        trainer.train(True)
    build(model, tmp_path, **SAVING, save_only_model=True).train()
    with pytest.raises(UsageError, match="give it as the model"):
        trainer.train(True)


def test_the_output_folder_and_its_checkpoints_open_as_models_and_the_logs_as_a_run(model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    trainer = build(model, tmp_path, **SAVING, log_completions=True, logging_steps=2)
    metrics = trainer.train().metrics
    trainer.save_model(), trainer.save_state(), trainer.save_metrics("train", metrics)
    for folder in (tmp_path, tmp_path / "checkpoint-4"):
        assert same(dict(AutoModelForCausalLM.from_pretrained(folder).named_parameters()), weights(trainer))
    assert json.loads((tmp_path / "trainer_state.json").read_text())["log_history"] == trainer.state.log_history
    assert json.loads((tmp_path / "train_results.json").read_text()) == metrics
    (run,) = (tmp_path / "_drgrpo").iterdir()
    assert [line["step"] for line in read_lines(run / "completions.jsonl")] == [2, 4]
    assert main(["report", str(run), "--output", str(tmp_path / "report.html")]) == 0
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_merged_model_put_in_the_trainers_place_is_what_is_saved(model, tmp_path):
    trainer = build(model, tmp_path, arguments={"peft_config": LoraConfig(r=2)})
    trainer.train()
    trainer.model = trainer.model.merge_and_unload()
    trainer.save_model()
    assert same(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), trainer.model.state_dict())


def test_training_again_counts_from_zero_and_keeps_the_weights(model, tmp_path):
    trainer = build(model, tmp_path, max_steps=2)
    trainer.train()
    first, once = rewards_of(trainer), weights(trainer)
    trainer.train()
    assert [line[:2] for line in rewards_of(trainer)] == [line[:2] for line in first]
    assert not same(weights(trainer), once)


def test_the_best_checkpoint_is_kept_and_loaded_after_stopping_early(model, tmp_path):
    def best_at_step_2(completions, trainer_state, **_):
        return [row % 2 - abs(trainer_state.global_step - 2) for row in range(len(completions))]

    arguments = {"eval_dataset": Dataset.from_list(ROWS[:1]), "callbacks": [EarlyStoppingCallback(2)]}
    args = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "max_steps": 9}
    args |= {"load_best_model_at_end": True, "metric_for_best_model": "reward"}
    trainer = build(model, tmp_path, best_at_step_2, arguments=arguments, **args)
    assert trainer.train().global_step == 4 and checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-4"]
    best = AutoModelForCausalLM.from_pretrained(trainer.state.best_model_checkpoint)
    assert trainer.state.best_global_step == 2 and same(dict(best.named_parameters()), weights(trainer))


def test_evaluation_averages_over_every_prompt_of_each_set_and_moves_nothing(model, tmp_path):
    sets = {
        name: Dataset.from_list([{"prompt": "a", "target": i} for i in range(n)]) for name, n in [("a", 17), ("b", 2)]
    }
    trainer = build(model, tmp_path, lambda target, **_: target, arguments={"eval_dataset": sets})
    before, metrics = weights(trainer), trainer.evaluate()
    assert (metrics["eval_a_reward"], metrics["eval_b_reward"], metrics["eval_a_loss"]) == (8, 0.5, 0)
    assert same(weights(trainer), before) and len(trainer.state.log_history) == 2


def test_an_endless_stream_is_read_as_far_as_the_steps_need(model, tmp_path):
    stream = Dataset.from_list(ROWS).to_iterable_dataset().repeat(None)
    trainer = build(model, tmp_path, lambda target, **_: target, rows=stream, shuffle_dataset=False)
    trainer.train()
    assert [line.get("reward") for line in trainer.state.log_history] == [0, 1, 2, None]


def test_pushing_sends_the_model_and_its_card_but_no_log_or_checkpoint(model, tmp_path):
    def upload(folder_path, ignore_patterns, **_):
        files = [x.relative_to(folder_path).as_posix() for x in Path(folder_path).rglob("*") if x.is_file()]
        sent.append({x for x in files if not any(fnmatch.fnmatch(x, pattern) for pattern in ignore_patterns)})
        return mock.Mock()

    sent, hub = [], {"push_to_hub": True, "hub_model_id": "me/tiny", "hub_private_repo": True}
    with (
        mock.patch.object(HfApi, "create_repo", return_value=mock.Mock(repo_id="me/tiny")) as create,
        mock.patch.object(HfApi, "upload_folder", side_effect=upload) as uploads,
    ):
        trainer = build(model, tmp_path, **SAVING | hub)
        trainer.train()
        trainer.push_to_hub(dataset_name="sums")
    assert create.call_args.args == ("me/tiny",) and create.call_args.kwargs["private"]
    messages = [call.kwargs["commit_message"] for call in uploads.call_args_list]
    assert messages == ["Training in progress, step 2", "Training in progress, step 4", "End of training"]
    assert sent[-1] >= {"README.md", "config.json", "model.safetensors", "tokenizer.json"}
    assert not any("/" in name for name in sent[-1]) and "datasets: sums" in (tmp_path / "README.md").read_text()


def test_trls_other_names_can_stay_on_the_changed_line():
    from drgrpo.trl import ModelConfig, TrlParser, get_peft_config

    assert (ModelConfig, TrlParser, get_peft_config) == (trl.ModelConfig, trl.TrlParser, trl.get_peft_config)
    with pytest.raises(ImportError, match="ModelConfg"):
        from drgrpo.trl import ModelConfg  # noqa: F401


def test_attributes_and_counts_of_samples_are_trls(model, tmp_path, monkeypatch, capsys):
    def counts(prefix, started, num_samples, num_steps, **_):
        return {f"{prefix}_samples": num_samples, f"{prefix}_steps": num_steps}

    monkeypatch.setattr("transformers.trainer.speed_metrics", counts)
    monkeypatch.setattr("drgrpo.trl.trainer.speed_metrics", counts)
    seen = []
    for kind in (trl.GRPOTrainer, GRPOTrainer):
        trainer = build(model, tmp_path, [spread, patchy], ROWS[:3], kind, max_steps=-1, num_train_epochs=1, top_p=0.9)
        metrics = trainer.train().metrics | trainer.evaluate(trainer.train_dataset)
        attributes = [getattr(trainer, name) for name in ("beta", "num_generations", "top_p", "epsilon_low")]
        seen.append([*attributes, *(metrics[key] for key in ("train_samples", "eval_samples", "eval_steps"))])
    assert seen[0] == seen[1]
    assert "verifier" not in capsys.readouterr().out


def test_an_evaluation_scores_with_the_engines_memory_if_the_plan_lends_it(tmp_path, monkeypatch):
    monkeypatch.setattr("drgrpo.utils.memory.gpu_free_bytes", lambda _: 80 << 30)
    trainer = build(save_model(tmp_path / "model"), tmp_path / "run")
    loop, expected = trainer._loop, trainer.evaluate(trainer.train_dataset)["eval_entropy"]
    loop.plan, learn, runners = loop.plan._replace(lends=True), loop.updater.learn_from, []
    loop.updater.learn_from = lambda *given: runners.append(loop.collector.engine._fused.runner) or learn(*given)
    assert trainer.evaluate(trainer.train_dataset)["eval_entropy"] == expected and runners == [None]

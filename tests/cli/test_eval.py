"""`drgrpo eval` on a run gives the figures that the run gave."""

import json
import shutil

import pytest

from drgrpo import Config, Trainer
from drgrpo.cli import main
from drgrpo.recipes import read_settings
from drgrpo.rewards import exact_match
from tests.training import EXAMPLES, even_share, read_lines, save_byte_model, write_examples, write_job

REWARDS = ["tests.training:even_share", "tests.training:starts_even"]
JOB = {"reward": REWARDS, "reward_weights": [2, 1], "verifier": "starts_even", "system_prompt": "Add.", "seed": 5}
JOB |= {"learning_rate": 3e-2, "max_steps": 2, "save_steps": 1, "eval_steps": 1, "eval_samples": 4, "save_merged": True}
FIGURES = ("prompts", "verifier", "greedy_correct", "greedy_rewards", "sampled_reward", "sampled_rewards")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    job = write_job(folder, **JOB)
    for name, flags in {"full": [], "lora": ["--lora-rank", "2"]}.items():
        assert main(["train", job, "--output-dir", str(folder / name), *flags]) == 0
    return folder


@pytest.fixture
def command(runs, monkeypatch, capsys):
    """Gives the record, or else the error's line."""

    def evaluate(arguments):
        capsys.readouterr()
        status = main(["eval", *arguments.split(), "--json"])
        output = capsys.readouterr()
        return output.err.splitlines()[-1] if status else json.loads(output.out) | {"notes": output.err}

    monkeypatch.chdir(runs)
    return evaluate


def figures(record):
    return [record[key] for key in FIGURES]


@pytest.mark.parametrize("run", ["full", "lora"])
@pytest.mark.parametrize(
    ("arguments", "step"),
    [
        ("{}", 2),
        ("--model {}/final", 2),
        ("{}/checkpoint-1/", 1),
        ("--model {}/checkpoint-1", 1),
        ("{}/checkpoint-1 --model model", 1),
        ("{} --model model", 0),
    ],
)
def test_a_run_brings_its_settings_its_rewards_and_its_held_out_prompts(command, run, arguments, step):
    own = list(map(figures, read_lines(f"{run}/evaluations.jsonl")))
    assert own.count(own[step]) == 1
    assert figures(command(arguments.format(run))) == own[step]


def test_flags_override_the_run_and_do_not_move_its_split(command, tmp_path):
    record = command(f"lora/final/merged --seed 1 --limit 3 --reward exact_match --completions {tmp_path}/kept.jsonl")
    assert (record["verifier"], record["greedy_rewards"]) == ("exact_match", {"exact_match": 0})
    kept, own = read_lines(tmp_path / "kept.jsonl"), read_lines("lora/eval_completions.jsonl")
    assert [line["prompt"] for line in kept] == [line["prompt"] for line in own[:3]] * 2
    assert command(f"full --reward exact_match {REWARDS[1]}")["verifier"] == "starts_even"


def test_other_data_is_taken_whole_and_says_that_its_answers_became_text(command, tmp_path):
    data = write_examples(tmp_path / "test.jsonl", [{"prompt": f"{i}?", "answer": i} for i in range(9)])
    record = command(f"--model full/final --eval-data {data}")
    assert record["prompts"] == 9 and "set keep_types" in record["notes"]


def test_a_run_that_went_on_after_its_final_model_is_taken_at_its_newest_checkpoint(command, tmp_path):
    run = shutil.copytree("full", tmp_path / "run")
    (run / "summary.json").unlink()
    assert command(str(run))["model"] == str(run / "checkpoint-2")
    (run / "checkpoint-2" / "update.safetensors").write_text("")
    assert "update.safetensors is damaged" in command(str(run))


def test_a_checkpoint_is_not_put_on_another_model(command, tmp_path):
    assert "trained on other weights" in command(f"lora/checkpoint-1 --model {save_byte_model(tmp_path, seed=1)}")
    assert "does not fit" in command(f"full/checkpoint-1 --model {save_byte_model(tmp_path, vocab_size=321)}")


@pytest.mark.parametrize("has_teacher", [False, True])
def test_an_adapter_whose_base_has_changed_is_warned_of(command, tmp_path, capsys, has_teacher):
    job, run = write_job(tmp_path, max_steps=1), tmp_path / "run"
    teacher = ["--teacher", str(save_byte_model(tmp_path / "teacher", seed=2))] * has_teacher
    assert main(["train", job, "--lora-rank", "2", "--output-dir", str(run), *teacher]) == 0
    assert not any("other weights" in command(str(weights))["notes"] for weights in (run, run / "checkpoint-1"))
    save_byte_model(tmp_path / "model", seed=1)
    assert "trained on other weights" in command(str(run))["notes"]
    assert main(["train", job, "--model", str(run / "final"), "--output-dir", str(tmp_path / "on")]) == 0
    assert "trained on other weights" in capsys.readouterr().err


def test_a_split_is_not_drawn_again_from_data_that_has_grown(command, tmp_path):
    assert main(["train", write_job(tmp_path, max_steps=1), "--output-dir", str(tmp_path / "run")]) == 0
    write_examples(tmp_path / "d.jsonl", [{"prompt": "new", "answer": "1"}, *EXAMPLES])
    assert "has changed since" in command(f"{tmp_path}/run")


def test_rewards_that_were_functions_are_found_if_built_in_and_else_asked_for(command, tmp_path):
    settings = read_settings(write_job(tmp_path, max_steps=1))
    for name, reward in {"known": exact_match, "own": even_share}.items():
        Trainer(reward_funcs=reward, args=Config(**settings, output_dir=tmp_path / name)).train()
    assert command(f"{tmp_path}/known")["verifier"] == "exact_match"
    assert "(even_share) were Python functions" in command(f"{tmp_path}/own")
    record = command(f"--model {tmp_path}/own/final")
    assert record["verifier"] == "math_answer" and "warning: the run's rewards" in record["notes"]


def test_what_picked_the_starting_weights_applies_to_a_checkpoint_and_not_to_the_final_model(command, tmp_path):
    start = ["--model", str(tmp_path), "--model-kwargs", '{"subfolder": "model"}']
    assert main(["train", write_job(tmp_path, max_steps=1), *start, "--output-dir", str(tmp_path / "run")]) == 0
    assert figures(command(f"{tmp_path}/run")) == figures(command(f"{tmp_path}/run/checkpoint-1"))

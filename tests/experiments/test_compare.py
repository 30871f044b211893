import json
import signal
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from drgrpo.cli import main
from tests.training import checkpoints, read_lines, start, write_job

# Misbehaves once at each step that has a file named for it.
REWARD = """
import os, pathlib, signal, time

def reward(completion_ids, trainer_state, **_):
    for order in pathlib.Path(__file__).parent.glob(f"*-at-{trainer_state.global_step}"):
        order.unlink()
        if order.name.startswith("raise"):
            raise ValueError("told to")
        if order.name.startswith("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        os.kill(os.getppid(), signal.SIGTERM)
        try:
            time.sleep(60)
        finally:
            time.sleep(4)  # Longer than pebble waits, if left to itself, before it kills a process.
    return [ids[0] % 2 for ids in completion_ids]
"""
STUDY = """
recipe = {recipe!r}
seeds = [0, 1]
[settings]
max_sampled_tokens = 280
[variants.stock]
implementation = "stock"
[variants.fused]
"""


@pytest.fixture
def command(tmp_path, forked_workers):
    (tmp_path / "mine.py").write_text(REWARD)
    recipe = write_job(tmp_path, reward=[f"{tmp_path}/mine.py:reward"])
    (tmp_path / "study.toml").write_text(STUDY.format(recipe=recipe))
    return ["compare", str(tmp_path / "study.toml"), "--output-dir", str(tmp_path / "study")]


def test_a_study_outlives_a_signal_and_failures_and_ends_as_if_unbroken(command, tmp_path, capsys):
    folder = tmp_path / "study"
    (tmp_path / "stop-at-1").touch()
    with start("-m", "drgrpo", *command) as process:
        output = process.communicate()[0]
    assert process.returncode == 128 + signal.SIGTERM, output
    assert checkpoints(folder / "stock-seed0") == ["checkpoint-1"]
    startup = (folder / "startup.json").read_text()

    (tmp_path / "raise-at-2").touch()
    (tmp_path / "die-at-3").touch()
    assert main(command) == 1
    table = capsys.readouterr().out
    assert table.count("1 failed, 1 finished") == 2
    assert all(text in table for text in ("stock-seed0 failed", "told to", "fused-seed0 failed", "signal 9"))
    assert main(command) == 1
    assert capsys.readouterr().out == table

    finished = (folder / "fused-seed1" / "metrics.jsonl").read_bytes()
    assert main([*command, "--retry-failed", "--jobs", "2"]) == 0
    assert "2 runs shared" in capsys.readouterr().out
    assert (folder / "fused-seed1" / "metrics.jsonl").read_bytes() == finished
    runs = [folder / f"{variant}-seed{seed}" for variant in ("stock", "fused") for seed in (0, 1)]
    settings = [json.loads((run / "config.json").read_text()) for run in runs]
    assert [(each["config"]["implementation"], each["config"]["seed"]) for each in settings] == [
        ("stock", 0), ("stock", 1), ("fused", 0), ("fused", 1)
    ]  # fmt: skip
    assert all(each["data"] == settings[0]["data"] for each in settings)
    metrics = [read_lines(run / "metrics.jsonl") for run in runs]
    assert all([line["step"] for line in lines] == list(range(1, len(lines) + 1)) for lines in metrics)
    assert all(lines[-2]["sampled_tokens"] < 280 <= lines[-1]["sampled_tokens"] for lines in metrics)
    assert not any(map(checkpoints, runs))
    assert (folder / "startup.json").read_text() == startup and "Start-up took" in table
    if not torch.cuda.is_available():  # Both implementations draw the same random numbers.
        rewards = [[line["reward"] for line in lines] for lines in metrics]
        assert rewards[0] == rewards[2] != rewards[1] == rewards[3]


def test_a_folder_in_use_and_a_shared_clock_are_refused(command, capsys):
    assert main([*command, "--jobs", "2", "--max-minutes", "1"]) == 2
    assert "use max_sampled_tokens" in capsys.readouterr().err
    (folder := Path(command[-1])).mkdir()
    with FileLock(folder / ".lock"):
        assert main(command) == 2
    assert "another study is running" in capsys.readouterr().err
    (folder / "notes.txt").touch()
    assert main(command) == 2
    assert "holds no study" in capsys.readouterr().err


def test_a_variant_whose_runs_could_not_begin_can_be_corrected(command, tmp_path, capsys):
    study, command = (tmp_path / "study.toml").read_text(), [*command, "--seeds", "0", "--max-sampled-tokens", "1"]
    (tmp_path / "study.toml").write_text(study + f'teacher = "{tmp_path}/mistyped"')
    assert main(command) == 1
    (tmp_path / "study.toml").write_text(study + f'teacher = "{tmp_path}/model"')
    assert main(command) == 0 and "1 of 2 runs to do" in capsys.readouterr().err
    (tmp_path / "study.toml").write_text(study)
    assert main(command) == 2 and "use the same" in capsys.readouterr().err

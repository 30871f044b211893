"""However a run stops, resuming it gives the run that never stopped."""

import errno
import json
import math
import os
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from drgrpo import Callback, Config, Trainer
from drgrpo.cli import main
from drgrpo.recipes import read_settings
from drgrpo.rewards import RewardError
from drgrpo.utils.errors import UsageError
from tests.training import (
    EXAMPLES,
    assert_same_run,
    byte_model,
    checkpoints,
    make_trainer,
    noisy,
    read_lines,
    starts_even,
    write_job,
)

# Six steps cross an epoch's end, and the reward draws from Python's generator.
JOB = {"rewards": noisy, "max_steps": 6, "save_steps": 2, "eval_steps": 3, "completions_steps": 1, "warmup_steps": 3}

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="resuming is bit for bit on the CPU")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    make_trainer(run, **JOB).train()
    return run


class AtStep(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, metrics):
        if metrics["step"] == self.step:
            self.action()


def resume_and_compare(run, unbroken):
    make_trainer(run, resume=True, **JOB).train()
    assert_same_run(run, unbroken)
    assert [line["step"] for line in read_lines(run / "evaluations.jsonl")] == [0, 3, 6]
    assert read_lines(run / "eval_completions.jsonl") == read_lines(unbroken / "eval_completions.jsonl")
    assert not list(run.glob(".*.unfinished"))


def status(run):
    return json.loads((run / "summary.json").read_text())["status"]


@pytest.mark.parametrize(
    "settings", [{"beta": 0.1, "num_iterations": 2}, {"lora_rank": 2, "beta": 0.1}, {"dtype": "bfloat16"}], ids=str
)
def test_six_steps_equal_two_and_two_and_two(tmp_path, settings):
    make_trainer(tmp_path / "whole", **JOB | settings).train()
    for steps in (2, 4, 6):
        make_trainer(tmp_path / "pieces", resume=True, **JOB | settings | {"max_steps": steps}).train()
    assert_same_run(tmp_path / "pieces", tmp_path / "whole")
    assert checkpoints(tmp_path / "pieces") == ["checkpoint-4", "checkpoint-6"]


def test_a_death_at_any_write_loses_nothing(tmp_path, monkeypatch):
    """What `kill -9` would leave is the folder as it is just before each rename, deletion and flush."""
    job, run, deaths = (
        JOB | {"max_steps": 2, "save_steps": 1, "save_total_limit": 1, "eval_size": 0},
        tmp_path / "run",
        [],
    )
    seen = set()

    def copying_first(operation):
        def patched(*arguments, **options):
            state = tuple(sorted((str(path), path.stat().st_size) for path in run.rglob("*")))
            if state not in seen:
                seen.add(state)
                deaths.append(shutil.copytree(run, tmp_path / str(len(deaths))))
            return operation(*arguments, **options)

        return patched

    trainer = make_trainer(run, **job)
    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "fsync", "rmdir"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        trainer.train()
    assert len(deaths) > 12
    for death in deaths:
        with (
            (death / "metrics.jsonl").open("a") if (death / "metrics.jsonl").exists() else open(os.devnull, "w") as file
        ):
            file.write('{"step": 1, "rew')
        make_trainer(death, resume=True, **job).train()
        assert_same_run(death, run)


@pytest.fixture
def hang_ups():
    """Sets what they do, which depends on how the tests were started."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield lambda action: signal.signal(signal.SIGHUP, action)
    signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize(
    ("number", "exception"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit), (signal.SIGHUP, SystemExit)],
)
def test_a_signal_saves_first(tmp_path, unbroken, hang_ups, number, exception):
    handler = signal.getsignal(number)
    with pytest.raises(exception):
        make_trainer(tmp_path, callbacks=[AtStep(3, lambda: signal.raise_signal(number))], **JOB).train()
    assert (checkpoints(tmp_path), status(tmp_path)) == (["checkpoint-2", "checkpoint-3"], "interrupted")
    assert signal.getsignal(number) is handler
    resume_and_compare(tmp_path, unbroken)


def test_a_run_under_nohup_goes_on(tmp_path, hang_ups):
    hang_ups(signal.SIG_IGN)
    summary = make_trainer(tmp_path, callbacks=[AtStep(1, lambda: signal.raise_signal(signal.SIGHUP))]).train()
    assert summary["step"] == 3


def test_ctrl_c_saves_even_if_it_also_ends_the_reader_of_the_output(tmp_path, monkeypatch):
    def broken(*_):
        raise BrokenPipeError

    trainer, closed = make_trainer(tmp_path, **JOB), SimpleNamespace(write=broken)
    update = trainer.updater.learn

    def interrupted(*arguments):
        for owner, name, value in ((sys, "stdout", closed), (sys, "stderr", closed), (os, "write", broken)):
            monkeypatch.setattr(owner, name, value)
        signal.raise_signal(signal.SIGINT)
        return update(*arguments)

    trainer.updater.learn = interrupted
    with pytest.raises(KeyboardInterrupt):
        try:
            trainer.train()
        finally:
            monkeypatch.undo()
    assert (checkpoints(tmp_path), status(tmp_path)) == (["checkpoint-1"], "interrupted")


@pytest.mark.parametrize("spent", ["--max-steps=1", "--max-steps=3", "--max-minutes=1e-9", "--max-sampled-tokens=1"])
def test_a_stopped_run_gives_its_model_under_a_spent_budget_and_keeps_its_own(tmp_path, spent):
    run = tmp_path / "run"
    config = Config(**read_settings(write_job(tmp_path, max_steps=6)), output_dir=run)
    with pytest.raises(ZeroDivisionError):
        Trainer(args=config, callbacks=[AtStep(3, lambda: 1 / 0)]).train()
    for flags, step in [([spent], 3), ([], 6)]:
        assert main(["train", "--resume", "--output-dir", str(run), *flags]) == 0
        summary = json.loads((run / "summary.json").read_text())
        assert summary["step"] == summary["after"]["step"] == step and (run / "final" / "config.json").is_file()


@pytest.mark.parametrize(
    ("step", "failure"), [(0, lambda n: 1 / 0), (1, lambda n: [math.nan] * n), (5, lambda n: [0.0] * (n + 1))]
)
def test_a_failing_reward_saves_first(tmp_path, unbroken, step, failure):
    def flaky(completion_ids, trainer_state, **_):
        return failure(len(completion_ids)) if trainer_state.global_step == step else noisy(completion_ids)

    flaky.__name__ = "noisy"
    with pytest.raises(RewardError, match=r"noisy.*What is"):
        make_trainer(tmp_path, **JOB | {"rewards": flaky}).train()
    assert (checkpoints(tmp_path)[-1], status(tmp_path)) == (f"checkpoint-{step}", "failed")
    resume_and_compare(tmp_path, unbroken)


def test_a_failing_callback_saves_first(tmp_path, unbroken):
    with pytest.raises(ZeroDivisionError):
        make_trainer(tmp_path, callbacks=[AtStep(1, lambda: 1 / 0)], **JOB).train()
    assert checkpoints(tmp_path) == ["checkpoint-1"]
    resume_and_compare(tmp_path, unbroken)


def test_a_full_disk_leaves_the_checkpoint_before(tmp_path, unbroken, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fill = AtStep(4, lambda: monkeypatch.setattr(os, "fsync", no_space))
    with pytest.raises(UsageError, match="No space left"):
        make_trainer(tmp_path, callbacks=[fill], save_total_limit=1, **JOB).train()
    monkeypatch.undo()
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["checkpoint-2"]
    resume_and_compare(tmp_path, unbroken)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("update.safetensors", flip_a_bit),
        ("trainer.json", Path.unlink),
        ("checksums.json", lambda path: os.truncate(path, 9)),
    ],
)
def test_a_damaged_checkpoint_is_passed_over(tmp_path, unbroken, capsys, name, damage):
    run = shutil.copytree(unbroken, tmp_path / "run")
    damage(run / "checkpoint-6" / name)
    resume_and_compare(run, unbroken)
    assert "goes back to checkpoint-4" in capsys.readouterr().err

    for checkpoint in ("checkpoint-4", "checkpoint-6"):
        damage(run / checkpoint / name)
    with pytest.raises(UsageError, match="no checkpoint is intact"):
        make_trainer(run, resume=True, **JOB).train()
    assert_same_run(run, unbroken)


def test_a_checkpoint_holds_no_pickle(unbroken):
    assert {path.suffix for path in (unbroken / "checkpoint-6").iterdir()} == {".json", ".safetensors"}


@pytest.mark.parametrize("name", ["config.json", "checkpoint-6/checksums.json"])
def test_a_newer_format_is_refused(tmp_path, unbroken, name):
    run = shutil.copytree(unbroken, tmp_path / "run")
    (run / name).write_text(json.dumps(json.loads((run / name).read_text()) | {"format_version": 2}))
    with pytest.raises(UsageError, match="has format 2"):
        make_trainer(run, resume=True, **JOB).train()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed = 0, not 1"),
        ({"examples": EXAMPLES[1:]}, "other train prompts"),
        ({"max_prompt_length": 15}, "other train prompts"),
    ],
)
def test_another_experiment_is_refused(unbroken, change, message):
    with pytest.raises(UsageError, match=message):
        make_trainer(unbroken, resume=True, **JOB | change)


def test_another_reward_is_a_warning(tmp_path, unbroken, capsys):
    make_trainer(shutil.copytree(unbroken, tmp_path / "run"), resume=True, reward_weights=[2], **JOB).train()
    assert "were {'noisy': 1.0} and are now {'noisy': 2.0}" in capsys.readouterr().err


def test_a_trained_model_whose_checkpoints_are_gone_is_not_trained_over(tmp_path, unbroken):
    run = shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-*"))
    with pytest.raises(UsageError, match="has a trained model and no checkpoint"):
        make_trainer(run, resume=True, **JOB | {"max_steps": 1}).train()
    assert_same_run(run, unbroken)


@pytest.mark.parametrize("settings", [{"lora_rank": 2}, {"beta": 0.1}], ids=str)
def test_other_frozen_weights_are_refused(tmp_path, settings):
    make_trainer(tmp_path, max_steps=1, **settings).train()
    with pytest.raises(UsageError, match="began from other weights"):
        make_trainer(tmp_path, model=byte_model(seed=1), resume=True, **settings).train()
    assert (len(read_lines(tmp_path / "metrics.jsonl")), status(tmp_path)) == (1, "finished")


@pytest.mark.parametrize(
    ("change", "warning", "baseline"),
    [
        ({"examples": [example | {"answer": "0"} for example in EXAMPLES]}, "columns of the eval data", 6),
        ({"examples": [example | {"level": object()} for example in EXAMPLES]}, "columns of the train data", 6),
        ({"rewards": starts_even}, "are now {'starts_even'", 6),
        ({"rewards": [noisy, starts_even]}, "are now {'noisy'", 0),
    ],
)
def test_another_yardstick_starts_a_new_baseline(tmp_path, unbroken, capsys, change, warning, baseline):
    run = shutil.copytree(unbroken, tmp_path / "run")
    summary = make_trainer(run, resume=True, **JOB | {"max_steps": 7} | change).train()
    assert (summary["before"]["step"], summary["after"]["step"]) == (baseline, 7)
    assert warning in capsys.readouterr().err


def test_lost_lines_of_metrics_are_reported(tmp_path, unbroken, capsys):
    run = shutil.copytree(unbroken, tmp_path / "run")
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(lines[:2]))
    make_trainer(run, resume=True, **JOB).train()
    assert "has lost 4 of its lines" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["evaluations.jsonl", "metrics.jsonl", "completions.jsonl", "eval_completions.jsonl"])
@pytest.mark.parametrize(("whole", "broken"), [(b":", b"\xff"), (b"{", b"\0"), (b'"step"', b'"stop"')])
def test_a_damaged_line_costs_no_other(tmp_path, unbroken, capsys, name, whole, broken):
    run = shutil.copytree(unbroken, tmp_path / "run")
    first, second, *rest = (run / name).read_bytes().splitlines(keepends=True)
    second = second.replace(whole, broken, 1)
    (run / name).write_bytes(b"".join([first, second, *rest]))
    summary = make_trainer(run, resume=True, **JOB).train()
    assert (run / name).read_bytes() == b"".join([first, *rest])
    assert (run / f"{name}.damaged").read_bytes() == second
    assert f"{name} is damaged in 1 of its lines" in capsys.readouterr().err
    assert summary["before"] == read_lines(unbroken / "evaluations.jsonl")[0]


def test_a_baseline_that_has_lost_a_key_gives_way_to_the_next(tmp_path, unbroken):
    log = shutil.copytree(unbroken, tmp_path / "run") / "evaluations.jsonl"
    log.write_text(log.read_text().replace("greedy_correct", "greedy_c0rrect", 1).rstrip())
    summary = make_trainer(log.parent, resume=True, **JOB | {"max_steps": 7}).train()
    assert (summary["before"]["step"], [line["step"] for line in read_lines(log)]) == (3, [3, 6, 7])

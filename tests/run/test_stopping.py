"""Any way out of a run saves its last whole step, and no broken one."""

import json
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

from drgrpo.run import signals
from drgrpo.utils.errors import UsageError
from tests.training import assert_same_run, checkpoints, even_share, make_trainer, read_lines, start

JOB = {"max_steps": 3, "eval_size": 0, "num_iterations": 2}
ENDINGS = pytest.mark.parametrize(
    ("number", "exception"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="resuming is bit for bit on the CPU")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    make_trainer(run := tmp_path_factory.mktemp("unbroken"), **JOB).train()
    return run


@pytest.fixture(autouse=True)
def no_echoes(monkeypatch):
    monkeypatch.setattr(signals, "_ECHO_SECONDS", 0)


def at_second_step(event):
    """What `event` returns, if anything, is every completion's reward."""

    def reward(completion_ids, trainer_state):
        score = event() if trainer_state.global_step == 1 else None
        return even_share(completion_ids) if score is None else [score] * len(completion_ids)

    reward.__name__ = "even_share"
    return reward


def before_call(owner, name, count, event):
    method, calls = getattr(owner, name), iter(range(1, 1000))

    def patched(*arguments, **options):
        if next(calls) == count:
            event()
        return method(*arguments, **options)

    setattr(owner, name, patched)


def assert_stopped_at(step, run, unbroken, status="interrupted"):
    assert checkpoints(run) == [f"checkpoint-{step}"]
    assert json.loads((run / "summary.json").read_text())["status"] == status
    make_trainer(run, resume=True, **JOB).train()
    assert_same_run(run, unbroken)


@ENDINGS
def test_a_signal_ends_a_reward_that_hangs_and_more_of_them_spare_the_save(tmp_path, unbroken, number, exception):
    def hang():
        threading.Timer(0.01, signal.pthread_kill, [threading.main_thread().ident, number]).start()
        time.sleep(60)
        pytest.fail("the reward was waited for")

    trainer = make_trainer(tmp_path, rewards=at_second_step(hang), reward_retries=3, **JOB)
    before_call(trainer, "save_state", 1, lambda: signal.raise_signal(number))
    with pytest.raises(exception):
        trainer.train()
    assert_stopped_at(1, tmp_path, unbroken)


def swallowing_a_signal():
    try:
        signal.raise_signal(signal.SIGINT)
    except BaseException:
        return 0.0


def test_rewards_that_a_signal_reached_are_not_trained_on(tmp_path, unbroken):
    with pytest.raises(KeyboardInterrupt):
        make_trainer(tmp_path, rewards=at_second_step(swallowing_a_signal), **JOB).train()
    assert_stopped_at(1, tmp_path, unbroken)


def test_nor_are_they_recorded_as_an_evaluation(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        make_trainer(tmp_path, rewards=at_second_step(swallowing_a_signal), max_steps=1, eval_samples=0).train()
    assert [line["step"] for line in read_lines(tmp_path / "evaluations.jsonl")] == [0]


@ENDINGS
@pytest.mark.parametrize(("phase", "signals_sent", "step"), [("rollout", 1, 1), ("update", 1, 2), ("update", 2, 1)])
def test_only_an_update_is_waited_for(tmp_path, unbroken, number, exception, phase, signals_sent, step):
    trainer = make_trainer(tmp_path, **JOB)
    owner, name = (trainer.collector, "roll_out") if phase == "rollout" else (trainer.updater, "learn")
    before_call(owner, name, 2, lambda: [signal.raise_signal(number) for _ in range(signals_sent)])
    with pytest.raises(exception):
        trainer.train()
    assert_stopped_at(step, tmp_path, unbroken)


def run_out_of_memory():
    raise torch.OutOfMemoryError


def test_an_error_before_the_weights_move_saves_them(tmp_path, unbroken):
    trainer = make_trainer(tmp_path, **JOB)
    before_call(trainer.updater.optimizer, "step", 3, run_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    assert_stopped_at(1, tmp_path, unbroken, "failed")


@pytest.mark.parametrize(("name", "count"), [("step", 4), ("_share_weights", 3)])
def test_weights_that_are_between_two_steps_are_not_saved(tmp_path, name, count):
    trainer = make_trainer(tmp_path, **JOB)
    before_call(trainer.updater.optimizer, name, count, run_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    assert checkpoints(tmp_path) == []


def test_weights_that_have_diverged_push_out_no_checkpoint(tmp_path):
    trainer = make_trainer(tmp_path, save_steps=2, save_total_limit=1, **JOB | {"max_steps": 4})
    before_call(trainer.collector, "roll_out", 4, lambda: trainer.model.model.norm.weight.data.fill_(math.nan))
    with pytest.raises(UsageError, match="lower learning_rate"):
        trainer.train()
    assert checkpoints(tmp_path) == ["checkpoint-2"]


def terminate_a_child():
    for _ in range(10):  # The signal races with the child's start.
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        child.start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM


def leave_a_busy_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(time.sleep, [600])


def fork(then, status):
    if (child := os.fork()) == 0:
        return then()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status


def press_ctrl_c_in_a_subprocess():
    """The terminal signals the whole group, which here is this process and its child."""
    return subprocess.run(["sh", "-c", "kill -INT $PPID $$"]).returncode


def play(run):
    def fork_in_every_way():
        terminate_a_child()
        leave_a_busy_pool()
        fork(lambda: sys.exit(7), 7)
        fork(lambda: None, 1)
        assert checkpoints(run) == [] and not os.path.exists(f"{run}/summary.json")

    make_trainer(run, rewards=at_second_step(fork_in_every_way), **JOB).train()


def test_a_rewards_children_behave_as_without_the_run(tmp_path):
    with start("-c", f"from tests.run.test_stopping import play; play({str(tmp_path)!r})") as process:
        try:
            output = process.communicate(timeout=120)[0]
        finally:
            process.kill()
    assert process.returncode == 0, output
    assert [line["step"] for line in read_lines(tmp_path / "metrics.jsonl")] == [1, 2, 3]


def test_ctrl_c_in_a_rewards_subprocess_drops_the_step(tmp_path, unbroken):
    with pytest.raises(KeyboardInterrupt):
        make_trainer(tmp_path, rewards=at_second_step(press_ctrl_c_in_a_subprocess), **JOB).train()
    assert_stopped_at(1, tmp_path, unbroken)


STUBBORN = """
import os, signal, sys, time
from drgrpo.run import signals
from tests.training import even_share, make_trainer

def retries_for_ever(trainer_state, **samples):
    while trainer_state.global_step == 2:
        try:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
        except:
            if os.path.isdir(sys.argv[1] + "/checkpoint-2"):
                time.sleep(60)
    return even_share(**samples)

signals._ECHO_SECONDS = signals._GRACE_SECONDS = 0
make_trainer(sys.argv[1], rewards=retries_for_ever, eval_size=0).train()
"""


def test_a_reward_that_catches_everything_costs_no_step_and_does_not_outlast_sigterm(tmp_path):
    process = start("-c", STUBBORN, tmp_path)
    output, _ = process.communicate()
    assert (process.returncode, checkpoints(tmp_path)) == (128 + signal.SIGTERM, ["checkpoint-2"]), output

"""Run on two nodes by `test_torchrun.py`. In each scene something happens to the second process alone."""

import contextlib
import datetime
import io
import json
import os
import signal
import sys
import time
import warnings
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

from drgrpo import Callback, UsageError
from drgrpo.cli import main
from drgrpo.train.plan import least_bytes
from drgrpo.utils.distributed import World
from tests.agents.locked import LockedGame, play_locked
from tests.train import test_sft
from tests.training import EXAMPLES, REFILLING, byte_model, even_share, make_trainer

SLEEP, AMPLE = 1.0, 80 << 30
JOB = {"reward": ["tests.cli.two_ranks:stopping"], "chat_template": "always", "eval_size": 1, "completions_steps": 1}
JOB |= {"shard_optimizer": True, "dtype": "bfloat16", "lora_rank": 2, "save_merged": True, "beta": 0.1}
IN_FOUR_BITS = {"lora_rank": 2, "load_in_4bit": bool(find_spec("bitsandbytes")), "adam_epsilon": 1e-3, "max_steps": 2}


class Broken(LockedGame):
    def reset(self):
        raise OSError("no server")


def scene(folder, world, event, **settings):
    def reward(completion_ids, trainer_state, **_):
        if world.rank == 1 and trainer_state.global_step == 1:
            event()
        return even_share(completion_ids)

    try:
        trainer = make_trainer(folder, rewards=reward, **{"max_steps": 5, "eval_size": 0} | settings)
        return trainer.train()["step"]
    except BaseException as error:
        return f"{type(error).__name__}: {error}"


def stopping(completion_ids, trainer_state, **_):
    if os.environ.get("RANK_TO_STOP") == os.environ["RANK"] and trainer_state.global_step == 1:
        signal.raise_signal(signal.SIGTERM)
    return even_share(completion_ids)


def command(*arguments):
    """The command's status, or what it said if it refused."""
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            return main(list(map(str, arguments))) and said.getvalue().splitlines()[-1]
        except SystemExit as error:
            return f"SystemExit: {error}"


def train(*arguments):
    return command("train", *arguments)


def on_unlike_cards(model, world):
    """A sharded adapter on a 4-bit base. The second process has ample memory, then too little, then just enough."""

    def trainer_with(free, folder):
        with mock.patch("drgrpo.utils.memory.gpu_free_bytes", lambda _: free if world.rank else AMPLE):
            return make_trainer(folder, model=str(model), shard_optimizer=True, **IN_FOUR_BITS)

    plan = trainer_with(AMPLE, None).plan
    least = least_bytes(plan.sizes) - (plan.memory - AMPLE)
    with pytest.raises(UsageError) as refusal:
        trainer_with(least - 1, "small")
    trainer = trainer_with(least, "unlike")
    trainer.plan = trainer.plan._replace(lends=not trainer.plan.is_ample)
    trainer.train()
    return {"small card": str(refusal.value), "ample": world.gather_objects(trainer.plan.is_ample)}


def stop_and_resume(job):
    # The template prints the date, which the resumed run must take from the first node's folder.
    with mock.patch("drgrpo.train.trainer.first_day", lambda config: datetime.date(2020, 1, 1)):
        straight = train(job, "--output-dir", "straight")
        with mock.patch.dict(os.environ, RANK_TO_STOP="1"):
            stopped = train(job, "--output-dir", "stopped")
    return [stopped, train("--resume", "--output-dir", "stopped"), straight]


def save_on_the_first_alone(world):
    """From a callback, and after training. Returns how many saves warned."""

    class Saving(Callback):
        def on_step(self, metrics):
            trainer.save_model("during/final")

    settings = {"shard_optimizer": True, "dtype": "bfloat16", "max_steps": 1, "eval_size": 0}
    trainer = make_trainer("callback", callbacks=[Saving()], **settings)
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.train()
        if world.is_main:
            trainer.save_model("after/final")
    return world.gather_objects(sum("rounded to bfloat16" in str(each.message) for each in caught))


if __name__ == "__main__":
    # Both nodes can reach `shared`. A relative path leads there only on the first.
    shared, root, world = Path(sys.argv[1]), Path(), World.from_env()
    job = shared / "job.toml"
    outcomes = {
        "signal": scene(root / "signal", world, lambda: signal.raise_signal(signal.SIGTERM)),
        "reward": scene(root / "reward", world, lambda: 1 / 0),
        "time": scene(root / "time", world, lambda: time.sleep(SLEEP), max_minutes=SLEEP / 60),
        "taken": scene(root / "time", world, lambda: None),
        "resumed": scene(root / "signal", world, lambda: None, resume=True, shard_optimizer=True),
        "unbroken": scene(root / "unbroken", world, lambda: None),
        "overlap fails": scene(root / "overlap", world, lambda: 1 / 0, overlap_rewards=True),
        "overlap resumed": scene(root / "overlap", world, lambda: None, overlap_rewards=True, resume=True),
        "overlap unbroken": scene(root / "overlap unbroken", world, lambda: None, overlap_rewards=True),
        "sft": test_sft.train_in(shared / "sft", world, shard_optimizer=True),
        "one prompt": scene(root / "one", world, lambda: None, prompts_per_step=1),
        "episodes": play_locked(root / "episodes"),
        "reset fails": play_locked(root / "reset", Broken if world.rank else LockedGame),
        "commands": stop_and_resume(job),
        "lacks": {
            "job.toml": train("job.toml"),
            "d.jsonl": train(job, "--train-data", "d.jsonl"),
            "straight/final": train(job, "--model", "./straight/final"),
            "straight": command("eval", "straight"),
            "./job.toml": command("probe", "./job.toml"),
        },
        "no run": train("--resume", "--output-dir", "nowhere"),
        "other prompts": scene(root / "other", world, lambda: None, examples=EXAMPLES[world.rank :]),
        "other base": scene(root / "other", world, lambda: None, model=byte_model(seed=world.rank), lora_rank=2),
        "other rate": scene(root / "other", world, lambda: None, learning_rate=0.1 + world.rank),
        "evaluated": command("eval", shared / "straight", "--completions", "evaluated.jsonl"),
        "other weights": command("eval", shared / "stopped" / ("checkpoint-1", "checkpoint-3")[world.rank]),
        **on_unlike_cards(shared / "base", world),
        "saves that warned": save_on_the_first_alone(world),
    }
    make_trainer(root / "refill", **REFILLING).train()
    (shared / f"rank-{world.rank}.json").write_text(json.dumps(outcomes))
    world.close()

"""The runs of `bench.accuracy`, each in a contender's process: training against a clock, with snapshots."""

import gc
import math
import os
import time

import torch
from transformers import TrainerCallback

import drgrpo
from bench.training_peers import trl_vllm_trainer
from bench.workload import DEVICE, REAL, TRAININGS
from drgrpo.recipes import read_settings
from drgrpo.train.schedule import Budget, Progress, learning_rate

_NO_EVALUATION = {"eval_data": None, "eval_size": 0}
_ENDLESS = 10**6


class Clock:
    """It starts when it is made, and may go to another process."""

    def __init__(self, folder, budget, snapshots):
        self.folder, self.budget, self._snapshots = folder.resolve(), budget, snapshots
        self._zero, self._due, self.points, self._left_out = time.time(), [], [], 0

    @property
    def seconds(self):
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return time.time() - self._zero

    @property
    def is_spent(self):
        return not self._due

    def restart(self):
        """Leave out the time so far, which the record keeps as start-up."""
        self._left_out = self.seconds
        self._zero += self._left_out

    def note(self, model, step=0):
        self.points.append({"seconds": self.seconds, "step": step, "model": str(model)})

    def begin(self, end):
        """Spread the snapshots from now to `end`."""
        if (now := self.seconds) >= end:
            raise ValueError(f"{now:.0f} s passed before the first step, which leaves nothing of {end:.0f} s")
        self._due = [now + (end - now) * (1 + index) / self._snapshots for index in range(self._snapshots)]

    def after_step(self, step, model, tokenizer):
        folder = self.folder / f"step-{step}"
        while self._due and (now := self.seconds) >= self._due[0]:
            del self._due[0]
            self.note(folder, step)
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            self._zero += self.seconds - now

    def record(self):
        device = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
        return {"device": device, "startup": self._left_out + self.points[0]["seconds"], "points": self.points}


def drgrpo_run():
    # Here, so that TRL's process does not load the engine.
    from drgrpo.train.demonstrations import read_sft_job
    from drgrpo.train.sft import SftTrainer

    os.environ["DRGRPO_STRICT"] = "1"

    def warm_up(clock, settings):
        trainer = SftTrainer(read_sft_job(drgrpo.Config(**settings | _NO_EVALUATION)))
        clock.note(settings["model"])
        while not trainer.budget.is_spent(trainer.progress):
            trainer.step()
        trainer.save_model(folder := clock.folder / "warm")
        return folder

    def run(clock, settings, warm_start=None):
        if warm_start:
            settings = settings | {"model": warm_up(clock, warm_start)}
            gc.collect()
        # A rate that decays is spread over what is left now. The clock ends the run.
        budget = {"max_minutes": (clock.budget - clock.seconds) / 60}
        trainer = drgrpo.Trainer(args=drgrpo.Config(**settings | _NO_EVALUATION | budget))
        clock.note(settings["model"])
        clock.begin(clock.budget)
        metrics = []
        while not clock.is_spent:
            metrics.append(trainer.step().metrics)
            clock.after_step(trainer.progress.step, trainer.model, trainer.collector.tokenizer)
        return clock.record() | {"metrics": metrics}

    return run


def _rows(config):
    return config.prompts_per_step * config.num_generations


def trl_run():
    def run(clock, settings):
        class Timed(TrainerCallback):
            def on_train_begin(self, *_, **__):
                clock.restart()
                clock.note(config.model)
                clock.begin(clock.budget)

            def on_step_begin(self, args, state, control, optimizer, **_):
                """Our schedule, over the same share of the time."""
                progress = Progress(state.global_step, clock.seconds)
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate(config, Budget(math.inf, clock.budget, math.inf), progress)

            def on_step_end(self, args, state, control, model, processing_class, **_):
                clock.after_step(state.global_step, model, processing_class)
                control.should_training_stop = clock.is_spent

        config = drgrpo.Config(**settings)
        if config.lora_rank or config.system_prompt:
            raise ValueError("the peer trains the whole model, with no system prompt")
        names = "num_generations", "temperature", "adam_beta1", "adam_beta2", "max_grad_norm", "seed"
        alike = {name: getattr(config, name) for name in names}
        # Its cache grows with the batch, so that still no row waits.
        work, batches = TRAININGS[REAL], _rows(config) / _rows(drgrpo.Config(**read_settings(REAL)))
        work = work._replace(trl_cache_gib=math.ceil(batches * work.trl_cache_gib))
        trainer = trl_vllm_trainer(work, config, Timed(), _ENDLESS, **alike, logging_strategy="steps", logging_steps=1)
        trainer.train()
        # The rate that it logs is its scheduler's, which `Timed` overrides.
        metrics = [{key: x[key] for key in x if key != "learning_rate"} for x in trainer.state.log_history]
        return clock.record() | {"metrics": metrics}

    return run

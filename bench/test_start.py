"""The real workload's first steps in a fresh process: with every cache of builds empty, and again with them filled."""

import contextlib
import os
import statistics
import time

import pytest

import drgrpo
from bench.harness import Contender, caches_in
from bench.training_peers import real_settings
from bench.workload import DRY_RUN

pytestmark = [pytest.mark.gpu, pytest.mark.hub]

STEPS = 3 if DRY_RUN else 8


class TimedTrainer(drgrpo.Trainer):
    def _load_models(self, *arguments):
        loaded = super()._load_models(*arguments)
        self.loaded_at = time.perf_counter()
        return loaded


def first_steps():
    """What is run returns the seconds from a loaded model to the end of step 1, and each step's metrics."""
    os.environ["DRGRPO_STRICT"] = "1"

    def run():
        trainer = TimedTrainer(args=drgrpo.Config(**real_settings() | {"eval_data": None, "eval_size": 0}))
        first = trainer.step().metrics
        seconds = time.perf_counter() - trainer.loaded_at
        return seconds, [first, *(trainer.step().metrics for _ in range(STEPS - 1))]

    return run


@pytest.fixture(scope="module")
def starts(tmp_path_factory):
    environment, found = caches_in(tmp_path_factory.mktemp("caches")), {}
    for name in ("cold", "warm"):
        with contextlib.closing(Contender(first_steps, warm_ups=0, environment=environment)) as contender:
            found[name] = contender.run()
    return found


@pytest.mark.parametrize(("caches", "target"), [("cold", 20), ("warm", 6)])
def test_from_a_loaded_model_to_the_end_of_step_1(figures, starts, caches, target):
    seconds, (first, *_) = starts[caches]
    # A step with no contrast would have no backward pass to wait for.
    assert first["grad_norm"] > 0 or DRY_RUN
    figures[f"{caches} start"] = seconds
    for phase in ("rollout", "reward", "update"):
        figures[f"{caches} start, {phase}"] = first[f"{phase}_time"]
    figures.hold(f"{caches} start, seconds", seconds, at_most=target)


def test_no_later_update_stalls(figures, starts):
    seconds = [step["update_time"] for step in starts["cold"][1][1:]]
    figures.details["updates after a cold start"] = seconds
    excess = max(seconds) - statistics.median(seconds)
    figures.hold("the slowest later update, seconds over the median", excess, at_most=0.5)

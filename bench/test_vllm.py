"""Rollouts against vLLM's, and training steps against those of TRL with vLLM. Needs the `bench-vllm` extra.

Select with `-k`, as in `-k "long_limit or Qwen3-8B"`. Figures go to `.benchmarks/figures.json` as they arrive.
"""

import itertools
import statistics

import pytest

from bench import vllm_peers
from bench.decode_peers import engine_rollouts
from bench.harness import Contender, selected
from bench.training_peers import trainer_steps, trl_vllm_steps
from bench.vllm_peers import vllm_rollouts
from bench.workload import REAL, ROLLOUTS, STANDARD, TRAININGS

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not vllm_peers.HAS_VLLM, reason="needs the bench-vllm extra, or DRGRPO_BENCH_PEER_PATH"),
]

# A peer goes first, to make room. Where completions stop by chance, ours must go first to find their lengths.
ROLLOUT_TURNS = {
    f"{make.__name__}-{name}": (make, work.shape)
    for name, work in ROLLOUTS.items()
    for make in ((engine_rollouts, vllm_rollouts) if work.stop_every else (vllm_rollouts, engine_rollouts))
}
# Our largest needs the room that all the other rollouts leave.
ROLLOUT_TURNS["engine_rollouts-Qwen3-8B-64"] = ROLLOUT_TURNS.pop("engine_rollouts-Qwen3-8B-64")
STEP_TURNS = {f"{make.__name__}-{name}": (make, name) for name in TRAININGS for make in (trl_vllm_steps, trainer_steps)}
# vLLM takes minutes to start, so these start at once. They fit in 80 GB, and each other pair has the card to itself.
TOGETHER = {
    *itertools.product((vllm_rollouts, engine_rollouts), ("Qwen3-8B", STANDARD, "Qwen3-1.7B")),
    *itertools.product((trl_vllm_steps, trainer_steps), (STANDARD, REAL)),
}
TARGETS = {"long_limit": 1.5, "Gemma-3-1B-64": 1.8, "SmolLM3-3B-64": 1.3, "Phi-4-mini-64": 1.3}
TARGETS |= {"LFM2-1.2B-64": 1.8, "Qwen3.5-0.8B-64": 1.8}
TARGETS |= {"long_prompts": 1.8, "Qwen3-4B-64": 1.4, "Qwen3-4B-256": 1.5, "Qwen3-8B-64": 1.2}
STEP_TARGETS = {REAL: 7, STANDARD: 8.5, "Qwen3-1.7B": 4.2, "Qwen3-4B-lora": 3.5, "Gemma-3-1B": 3.5, "Qwen3.5-0.8B": 3.5}


def report(figures, what, ratio, target):
    if target:
        figures.hold(what, ratio, at_least=target)
    else:
        figures.lines.append(f"{what}: {ratio:.3g}")


@pytest.fixture(scope="module")
def turns_left(request):
    return selected(request, ROLLOUT_TURNS | STEP_TURNS)


@pytest.fixture(scope="module")
def started():
    contenders = {}
    yield contenders
    for contender in contenders.values():
        contender.close()


@pytest.fixture
def contender(turns_left, started, name):
    """Every other is idle during its turn. It is closed after its last."""
    recipe = turns_left.pop(name)
    if recipe not in started:
        company = TOGETHER & set(turns_left.values()) if recipe in TOGETHER else set()
        for make, argument in {recipe} | company:
            environment = vllm_peers.ENVIRONMENT if make in (vllm_rollouts, trl_vllm_steps) else None
            started[make, argument] = Contender(make, argument, warm_ups=0, environment=environment)
        for each in started.values():
            each.wait()
    yield started[recipe]
    if recipe not in turns_left.values():
        started.pop(recipe).close()


@pytest.mark.parametrize("name", ROLLOUT_TURNS)
def test_rollout(benchmark, figures, contender, name):
    """Each call has new prompts, so that none is found in a cache. Both sides get the same ones."""
    side, _, workload = name.partition("-")
    work, seeds = ROLLOUTS[workload], itertools.count(1)
    given = []
    if side == "engine_rollouts":
        contender.run(workload, 0)
    else:
        # It recorded its graphs as it started, so short completions warm the rest.
        contender.run(workload, 0, [min(work.limit, 16)] * work.rows)
        if work.stop_every:
            assert figures[f"engine_rollouts-{workload}"]  # Skips if ours did not run.
            given = [figures.details[f"engine_rollouts-{workload}"]["lengths"]]

    rounds = 1 if work.stop_every else 3
    lengths = figures.time(benchmark, name, lambda: contender.run(workload, next(seeds), *given), rounds=rounds)
    speed = sum(lengths) / figures[name]
    figures.details[name] = {"tokens_per_second": speed, "seconds": benchmark.stats.stats.data}
    if work.stop_every:
        figures.details[name]["lengths"] = lengths
        figures.lines.append(f"{name}: {speed:,.0f} tokens a second; {sum(lengths):,}, up to {max(lengths):,} a row")
    assert all(lengths == told for told in given)
    assert work.stop_every or lengths == [work.limit] * work.rows


@pytest.mark.parametrize("workload", ROLLOUTS)
def test_rollout_ratio(figures, workload):
    ratio = figures[f"vllm_rollouts-{workload}"] / figures[f"engine_rollouts-{workload}"]
    report(figures, f"rollout of {workload}, times as fast as vLLM", ratio, TARGETS.get(workload))


@pytest.mark.parametrize("name", STEP_TURNS)
def test_steps(benchmark, figures, contender, name):
    """The figure is the median step after the first."""
    steps = figures.details[name] = benchmark.pedantic(contender.run, rounds=1)
    figures[name] = statistics.median(step["seconds"] for step in steps[1:])


@pytest.mark.parametrize("workload", TRAININGS)
def test_step_ratio(figures, workload):
    ratio = figures[f"trl_vllm_steps-{workload}"] / figures[f"trainer_steps-{workload}"]
    report(figures, f"step of {workload}, times as fast as TRL with vLLM", ratio, STEP_TARGETS.get(workload))


def test_share_of_a_step_spent_waiting_for_rewards(figures):
    assert figures[f"trainer_steps-{REAL}"]  # Skips if it did not run.
    steps = figures.details[f"trainer_steps-{REAL}"][1:]
    share = sum(step["reward_time"] for step in steps) / sum(step["seconds"] for step in steps)
    figures.hold("the real workload, share of a step spent waiting for rewards", share, at_most=0.05)

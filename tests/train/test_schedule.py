from typing import get_args

import pytest
import torch
from transformers import SchedulerType, get_scheduler

from drgrpo.config import Config, Schedule
from drgrpo.train.schedule import Budget, Progress, derive_seed, learning_rate
from drgrpo.utils.errors import UsageError

# With arguments, even none, the first three are transformers' too.
SCHEDULES = [
    ("constant", {}),
    ("linear", {}),
    ("cosine", {}),
    ("cosine", {"num_cycles": 1.5}),
    ("constant_with_warmup", None),
    ("cosine_with_restarts", {"num_cycles": 3}),
    ("cosine_with_min_lr", {"min_lr": 0.002}),
    ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.1, "warmup_lr_rate": 0.3}),
    ("polynomial", None),
    ("polynomial", {"lr_end": 0.001, "power": 2}),
    ("inverse_sqrt", None),
    ("warmup_stable_decay", {"num_decay_steps": 4, "decay_type": "1-sqrt"}),
]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_warm_up_then_decay(kind, expected):
    config = Config(learning_rate=1, lr_scheduler_type=kind, warmup_steps=2, max_steps=6)
    rates = [learning_rate(config, Budget.of(config, 100), Progress(step)) for step in range(6)]
    assert rates == pytest.approx(expected, abs=1e-6)


def test_the_rate_decays_over_a_budget_of_time():
    config = Config(learning_rate=1, lr_scheduler_type="linear", max_minutes=2)
    assert learning_rate(config, Budget.of(config, 100), Progress(step=1000, train_time=30)) == 0.75


@pytest.mark.parametrize("warmup", [0, 3, 13])
@pytest.mark.parametrize(("kind", "arguments"), SCHEDULES)
def test_transformers_schedules_give_its_rate_at_each_step(kind, arguments, warmup):
    settings = {"lr_scheduler_type": kind, "lr_scheduler_kwargs": arguments, "warmup_steps": warmup}
    config = Config(learning_rate=0.01, max_steps=12, **settings)
    optimizer = torch.optim.AdamW([torch.zeros(1)], lr=0.01)
    scheduler, budget = get_scheduler(kind, optimizer, warmup, 12, arguments), Budget.of(config, 100)
    for step in range(12):
        assert learning_rate(config, budget, Progress(step, 2.0 * step, 50 * step)) == scheduler.get_last_lr()[0]
        optimizer.step()
        scheduler.step()


def test_only_schedules_that_need_a_metric_are_left_out():
    assert {kind for kind, _ in SCHEDULES} == set(get_args(Schedule))
    assert {kind.value for kind in SchedulerType} - set(get_args(Schedule)) <= {"reduce_lr_on_plateau", "greedy"}


@pytest.mark.parametrize("budget", [{"max_minutes": 1}, {"max_sampled_tokens": 600}])
@pytest.mark.parametrize(("kind", "arguments"), [*SCHEDULES, ("linear", None), ("cosine", None)])
def test_at_an_even_pace_time_and_tokens_are_scheduled_as_steps_are(kind, arguments, budget):
    def rates(**budget):
        config = Config(
            learning_rate=1, lr_scheduler_type=kind, lr_scheduler_kwargs=arguments, warmup_steps=2, **budget
        )
        return [learning_rate(config, Budget.of(config, 1), Progress(i, 3.75 * i, 37.5 * i)) for i in range(16)]

    assert rates(**budget) == pytest.approx(rates(max_steps=16))


@pytest.mark.parametrize(
    ("kind", "arguments", "cause"),
    [
        ("cosine_with_min_lr", None, "min_lr"),
        ("cosine", {"min_lr": 0}, "unexpected keyword argument 'min_lr'"),
        ("warmup_stable_decay", None, "num_decay_steps"),
        ("polynomial", {"power": "2"}, "str"),
        ("polynomial", {"lr_end": -1}, "the rate at step 9 is -"),
        ("inverse_sqrt", {"timescale": 0}, "division by zero"),
    ],
)
def test_a_schedule_that_would_fail_is_refused_before_the_run(kind, arguments, cause):
    with pytest.raises(UsageError, match=f"lr_scheduler_kwargs.*{cause}"):
        Budget.of(Config(lr_scheduler_type=kind, lr_scheduler_kwargs=arguments, warmup_steps=2, max_steps=10), 100)


def test_the_first_budget_to_be_spent_ends_the_run():
    budget = Budget.of(Config(max_steps=10, max_minutes=1, max_sampled_tokens=500), 100)
    assert not budget.is_spent(Progress(9, 59.9, 499))
    assert all(map(budget.is_spent, [Progress(10, 0, 0), Progress(1, 60, 0), Progress(1, 0, 500)]))


def test_without_a_budget_a_run_is_one_pass():
    assert Budget.of(Config(prompts_per_step=8), 17).steps == 3


def test_seeds_are_fixed_for_ever_and_differ_by_purpose():
    assert derive_seed(0, "rollout", 0) == 8374352737654752217
    assert len({derive_seed(seed, "rollout", step) for seed in range(30) for step in range(30)}) == 900

"""Recurrent layers' states, as rows share a prompt, pause, overrun a stop string and are set aside."""

import contextlib

import pytest
import torch

import drgrpo
from drgrpo.models.checks import why_not_plain
from drgrpo.models.spec import describe
from drgrpo.rollout import runner
from drgrpo.rollout.capacity import Capacity, costs_of
from drgrpo.rollout.scheduler import Scheduler
from drgrpo.rollout.states import EMPTY_STATE
from drgrpo.utils import cuda_graphs
from tests.custom_ops.cases import ON_GPU
from tests.models import HYBRIDS, tiny_model
from tests.rollout.test_engine import PROMPTS, Letters, assert_scored_alike
from tests.rollout.test_sequences import converse, errors_against_stock, run_out

# Some turns end at a string, some at an EOS id, and some at a string that an EOS id follows within the burst.
STOPS = drgrpo.SamplingParams(eos_token_id=range(2, 8), stop_strings=["ab", "cc"])

pytestmark = pytest.mark.filterwarnings("ignore:.*CuteDSL attention kernel takes", "error:.*transformers' loop")


@pytest.fixture(autouse=True)
def bursts_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(runner.Runner, "burst", 5)


@pytest.mark.parametrize("family", HYBRIDS)
def test_turns_that_stop_strings_end_are_the_same_in_a_cramped_cache(device, family, monkeypatch):
    model = tiny_model(family, device=device)
    expected = converse(drgrpo.Engine(model, Letters()), STOPS)
    assert errors_against_stock(model, expected).max() < 1e-4

    costs = costs_of(describe(model).shape, torch.float32)
    budget, evictions, evict = Capacity(4, 10, states=6).bytes(costs), [], Scheduler._evict
    monkeypatch.setattr(Scheduler, "_evict", lambda self: evictions.append(1) or evict(self))
    cramped = drgrpo.Engine(model, Letters(), memory_budget=budget)
    found = converse(cramped, STOPS)
    assert [each.tokens.tolist() for each in found] == [each.tokens.tolist() for each in expected]
    assert evictions and sum(x.nbytes for layer in cramped._fused.runner.decoder.cache for x in layer) <= budget


def test_a_sequence_with_no_siblings_starts_again_after_a_stop_string():
    model = tiny_model("qwen3_5_text")
    assert errors_against_stock(model, converse(drgrpo.Engine(model, Letters()), STOPS, n=1)).max() < 1e-4


@pytest.mark.skipif(ON_GPU, reason="there the other tests run the kernel")
def test_a_backlog_goes_wherever_its_state_does(monkeypatch):
    """The reference keeps none, so the kernel stands in. A state that is read before it is written shows."""
    kernels = pytest.importorskip("custom_ops.triton_kernels.recurrent")
    monkeypatch.setattr("custom_ops.reference.recurrent.gated_delta", kernels.gated_delta)
    new_states = runner._new_states

    def poisoned(*arguments):
        cache = new_states(*arguments)
        for stored in cache:
            stored[EMPTY_STATE + 1 :] = 1
        return cache

    monkeypatch.setattr(runner, "_new_states", poisoned)
    model = tiny_model("qwen3_5_text", linear_num_key_heads=1, linear_num_value_heads=1)
    engine, short_turns = drgrpo.Engine(model), drgrpo.SamplingParams(eos_token_id=range(2, 30))
    sequences = engine.add([[11, 12, 13]], 2, 20, short_turns, seed=0, keep_cache=True)
    for sequence in run_out(engine):
        engine.extend(sequence, [20, 21])
    run_out(engine)
    assert errors_against_stock(model, [sequence.trajectory() for sequence in sequences]).max() < 1e-4


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("lfm2", {"conv_bias": True, "conv_L_cache": 4}),
        ("qwen3_5_text", {"attention_bias": True, "partial_rotary_factor": 1.0}),
    ],
)
def test_recorded_steps_and_prefills_leave_other_rows_states_alone(family, options, monkeypatch):
    """A GPU's path, with steps in the place of their graphs: batches have idle rows, and prompts are padded."""
    monkeypatch.setattr(runner.ops, "has_kernels", lambda _: True)
    monkeypatch.setattr(runner.ops, "building_ahead", contextlib.nullcontext)
    monkeypatch.setattr(cuda_graphs, "capture", lambda steps: steps)
    model, limits = tiny_model(family, **options), [3, 20, 9, 14, 1, 6, 20, 2, 11, 4]
    assert_scored_alike(model, PROMPTS, drgrpo.Engine(model).generate(PROMPTS, 2, limits, seed=0))


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("lfm2", {"layer_types": ["conv", "conv"]}, "no layer of attention"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache"),
        ("qwen3_5_text", {"hidden_act": "gelu_pytorch_tanh"}, "convolutions end in gelu"),
    ],
)
def test_what_the_description_would_miss_is_named(family, options, reason):
    assert reason in why_not_plain(tiny_model(family, **options), 8)

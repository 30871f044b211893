from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from drgrpo.trajectory import SamplingParams, Trajectory
from drgrpo.update.batch import Batch, packed_tokens, padded_tokens, split
from drgrpo.update.packed import pack
from drgrpo.utils.memory import free_bytes
from drgrpo.utils.transfers import upload
from tests.memory import gpu_with_room_for
from tests.update.helpers import distance, gradients, make_updater, saved_batch, small_model

masks = st.lists(st.booleans(), max_size=8).map(lambda rest: [True, *rest])
groups = st.tuples(st.integers(1, 9), st.lists(masks, min_size=1, max_size=4), st.sampled_from([1.0, 1.0, 0.7]))
shapes = st.lists(groups, min_size=1, max_size=5)


def trajectories_of(shape, vocabulary=10_000):
    """In a large vocabulary, no two tokens are equal."""
    tokens, found = (2 + 7 * i % (vocabulary - 2) for i in range(10_000)), []
    for prompt_length, completions, temperature in shape:
        prompt, params = [next(tokens) for _ in range(prompt_length)], SamplingParams(temperature=temperature)
        for mask in completions:
            ids, sampled = np.array(prompt + [next(tokens) for _ in mask]), np.array([False] * prompt_length + mask)
            found.append(Trajectory(ids, sampled, np.zeros(len(ids), np.float32), params))
    return found


@settings(derandomize=True, deadline=None, max_examples=60)
@given(shapes, st.integers(1, 80), st.sampled_from([packed_tokens, padded_tokens]))
def test_a_split_keeps_every_row_in_order_and_every_group_that_fits(shape, budget, cost):
    batch = Batch.of(trajectories_of(shape), torch.device("cpu"))
    parts = split(batch, lambda part: cost(part) <= budget)
    assert np.concatenate([part.rows for part in parts]).tolist() == batch.rows.tolist()
    assert all(cost(part) <= budget or len(part) == 1 for part in parts)
    assert all(len(set(part.rows["temperature"])) == 1 for part in parts)
    ends = np.cumsum([len(completions) for _, completions, _ in shape])
    for start, end in zip([0, *ends], ends, strict=False):
        holders = sum(batch.rows["group"][start] in part.rows["group"] for part in parts)
        assert cost(batch[start:end]) > budget or holders == 1


@settings(derandomize=True, deadline=None, max_examples=60)
@given(shapes)
def test_each_target_is_predicted_from_exactly_what_precedes_it(shape):
    trajectories = trajectories_of(shape)
    batch = Batch.of(trajectories, torch.device("cpu"))
    read, segments, targets, predictors = pack(batch)
    assert len(read) == packed_tokens(batch) + (len(batch.sampled_logprobs) == len(batch) and len(shape) == 1)
    ids = batch.tokens.numpy()
    seen = {at: ids[read[[*each.prefix, *range(each.own.start, at + 1)]]] for each in segments for at in each.own}
    expected = [each.tokens[: end + 1].tolist() for each in trajectories for end in np.flatnonzero(each.sampled)]
    assert [[*seen[at], target] for at, target in zip(predictors, ids[targets], strict=True)] == expected


@pytest.mark.filterwarnings("ignore:.*off-policy")
@pytest.mark.parametrize("settings", [{}, {"micro_batch_tokens": 12}, {"implementation": "stock"}])
def test_only_sampled_tokens_are_trained_each_at_its_own_temperature(device, settings):
    two_turns = [True, True, False, False, False, True]
    shape = [(4, [two_turns, [True], [True, False, True, False, False]], 1.0), (1, [[False] * 3, two_turns], 0.7)]
    trajectories, advantages = trajectories_of(shape, vocabulary=97), torch.tensor([1.0, -0.5, -0.5, 2.0, 0.25])
    model, updater = small_model(device=device), make_updater(small_model(device=device), **settings)
    for each, advantage in zip(trajectories, advantages.tolist(), strict=True):
        ids = torch.tensor(each.tokens, device=device)
        logprobs = (model(ids[None]).logits[0, :-1] / each.params.temperature).log_softmax(1)
        (-advantage * logprobs.gather(1, ids[1:, None])[each.sampled[1:]].sum() / (5 * 9)).backward()
    updater.learn(trajectories, advantages, 0.0)
    assert distance(gradients(updater), {name: x.grad for name, x in model.named_parameters()}) < 1e-4


@pytest.mark.filterwarnings("ignore:.*off-policy")
def test_tokens_go_to_the_device_once_however_many_passes_read_them(monkeypatch):
    sent = []
    for module in ("batch", "packed"):
        monkeypatch.setattr(f"drgrpo.update.{module}.upload", lambda x, device: sent.append(x) or upload(x, device))
    # No place in a batch this small is as large as a token.
    trajectories = [replace(x, tokens=x.tokens + 500) for x in trajectories_of([(4, [[True] * 3] * 2, 1.0)] * 3, 97)]
    updater = make_updater(small_model(vocab_size=600), beta=0.1, num_iterations=2, micro_batch_tokens=8)
    updater.learn(trajectories, torch.tensor([1.0, -1.0] * 3), 0.0)
    assert sum((values >= 500).sum() for values in sent) == sum(len(x.tokens) for x in trajectories)


@pytest.mark.parametrize(("fraction", "expected"), [(1.0, 50 + 20 - 12), (0.25, 20 - 12)])
def test_free_memory_counts_the_cache_and_respects_the_cap(monkeypatch, fraction, expected):
    statistics = {"reserved_bytes": {"all": {"current": 20}}, "allocated_bytes": {"all": {"current": 12}}}
    answers = {"mem_get_info": (50, 80), "memory_stats_as_nested_dict": statistics}
    for name, answer in (answers | {"get_per_process_memory_fraction": fraction}).items():
        monkeypatch.setattr(torch.cuda, name, lambda _, answer=answer: answer)
    assert free_bytes(torch.device("cuda", 0)) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [None, 10**6], ids=["sized from free memory", "retried"])
def test_a_batch_far_over_a_memory_cap_gives_the_same_gradient_norm(tokens):
    def model():
        return small_model(device="cuda", intermediate_size=16384, initializer_range=0.02)

    batch = saved_batch(model(), rewards=[[1.0, 0.0]] * 16, lengths=[[250, 200]] * 16, prompt_lengths=[20] * 16)
    expected = batch.step(make_updater(model(), dtype="bfloat16"))["grad_norm"]
    updater = make_updater(model(), dtype="bfloat16", micro_batch_tokens=tokens)
    with gpu_with_room_for(6e8):
        assert batch.step(updater)["grad_norm"] == pytest.approx(expected, rel=2e-2)
    assert tokens is None or updater._policy._ceiling is not None

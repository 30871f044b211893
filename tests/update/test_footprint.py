"""What a pass is expected to hold against what it does, and the choices that follow from free memory."""

import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from drgrpo.update.batch import Batch, packed_tokens
from drgrpo.utils import memory
from tests.update.helpers import distance, gradients, make_updater, saved_batch, small_model, varlen_on_the_cpu
from tests.update.test_batch import trajectories_of


class Allocations(TorchDispatchMode):
    """The bytes that ops have allocated inside, and that are still alive."""

    def __init__(self):
        super().__init__()
        self._storages = weakref.WeakSet()

    @property
    def alive(self):
        return sum(storage.nbytes() for storage in self._storages)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self._storages |= storages_of(result) - storages_of((args, kwargs))
        return result


def storages_of(values):
    return {x.untyped_storage() for x in tree_leaves(values) if isinstance(x, torch.Tensor)}


def passes_of(updater):
    """A list that gains each micro-batch's rows, and whether it is recomputed."""
    scorer, seen = updater._policy._scorer, []
    backward = scorer.backward
    scorer.backward = lambda part, loss, again: seen.append((len(part), again)) or backward(part, loss, again)
    return seen


@pytest.mark.parametrize(("family", "settings"), [("qwen2", {}), ("qwen3", {"lora_rank": 32})])
@pytest.mark.parametrize("recomputes", [False, True])
def test_the_footprint_bounds_what_is_kept_for_the_backward_pass(family, settings, recomputes):
    model = small_model(family, num_hidden_layers=12, intermediate_size=256, head_dim=16)
    with varlen_on_the_cpu(), mock.patch("drgrpo.update.footprint.has_varlen_kernel", return_value=True):
        policy = make_updater(model, gradient_checkpointing=recomputes, **settings)._policy
    batch, kept = Batch.of(trajectories_of([(20, [[True] * 30] * 3, 1.0)], 97), torch.device("cpu")), []
    with Allocations() as allocations:
        policy.differentiate(batch, lambda _, logprobs: kept.append(allocations.alive) or logprobs.sum())
    # The rest is for the layer that is being differentiated, which is most of it if little is kept.
    assert (0.15 if recomputes else 0.65) < kept[0] / policy._passes.fastest.bytes(packed_tokens(batch)) < 1


@pytest.mark.parametrize(("family", "implementation"), [("qwen2", "fused"), ("lfm2", "fused"), ("qwen2", "stock")])
def test_short_of_memory_activations_are_recomputed_for_the_same_gradient(monkeypatch, family, implementation):
    batch, found = saved_batch(small_model(family)), {}
    for is_short in (False, True):
        updater = make_updater(small_model(family), implementation=implementation)
        passes, seen = updater._policy._passes, passes_of(updater)
        free = passes.free_bytes_for(passes.leanest, 25) if is_short else 1 << 34
        monkeypatch.setattr(memory, "gpu_free_bytes", lambda _, free=free: free)
        batch.step(updater)
        assert {recomputes for _, recomputes in seen} == {is_short}
        assert (len(seen) > 1) == is_short
        found[is_short] = gradients(updater)
    assert distance(found[True], found[False]) < 1e-4


def test_a_hybrids_states_count_against_the_memory(monkeypatch):
    model = small_model("qwen3_5_text", linear_key_head_dim=128, linear_value_head_dim=128)
    updater = make_updater(model, gradient_checkpointing=True)
    passes, seen = updater._policy._passes, passes_of(updater)
    assert passes.fastest.row >= 4 * 128 * 128 * torch.float32.itemsize
    monkeypatch.setattr(memory, "gpu_free_bytes", lambda _: passes.free_bytes_for(passes.fastest, 40))
    # Their tokens alone would make one micro-batch.
    saved_batch(model, rewards=[[1.0, 0.0] * 8], lengths=[[2] * 16], prompt_lengths=[3]).step(updater)
    assert max(rows for rows, _ in seen) < 16 == sum(rows for rows, _ in seen)


@pytest.mark.parametrize(("family", "tokens"), [("qwen2", 9216), ("lfm2", 9216), ("qwen3_5_text", 18432)])
def test_with_ample_memory_a_delta_net_takes_larger_micro_batches(monkeypatch, family, tokens):
    monkeypatch.setattr("drgrpo.update.footprint._SMALL_MEMORY", 0)
    passes = make_updater(small_model(family))._policy._passes
    assert passes.on_a_gpu(1 << 40, longest=100, total=100_000).tokens == tokens

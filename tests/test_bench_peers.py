"""A peer that computed something else would make every ratio to it meaningless."""

import contextlib
import sys
import types

import psutil
import pytest
import torch

import custom_ops
from bench import accuracy_peers, harness, workload
from bench.attention_peers import hf_attention
from bench.tuned_pytorch import TunedPyTorch
from drgrpo.trajectory import Rollout
from tests.custom_ops import cases
from tests.models import tiny_model
from tests.rollout.test_engine import assert_scored_alike

PEER = """
import subprocess

def make(starts):
    print("loading weights")
    assert starts, "no room"
    child = subprocess.Popen(["sleep", "60"])
    return lambda number: (1 / number, child.pid)
"""


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_tuned_pytorch_is_the_same_model(monkeypatch, family):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(workload, "DEVICE", "cpu")
    model, prompts = tiny_model(family, vocab_size=1000), workload.prompts(16)
    torch.manual_seed(0)
    tokens, logprobs = TunedPyTorch(model, 16, 3).generate(prompts, 3)
    assert_scored_alike(
        model, prompts, Rollout(tokens, logprobs, torch.full((16,), 3), torch.ones(16, dtype=torch.bool))
    )


def test_transformers_attention_compiles_whole_and_does_the_ops_work():
    case = cases.dense_case(length=20, slot=19, dtype=torch.float32)
    case = case._replace(k_cache=case.k_cache.nan_to_num(), v_cache=case.v_cache.nan_to_num())
    ours, theirs = (cases.widened(case, None) for _ in range(2))
    found = torch.compile(hf_attention, fullgraph=True, backend="aot_eager")(*theirs)
    torch.testing.assert_close(found, custom_ops.decode_attention(*ours))
    torch.testing.assert_close(theirs, ours)


@pytest.mark.parametrize(("shape", "billions"), [("Qwen3-1.7B", 1.72), ("Qwen3-4B", 4.02), ("Qwen3-8B", 8.19)])
def test_shapes_are_as_large_as_the_published_models(monkeypatch, shape, billions):
    monkeypatch.setattr(workload, "DEVICE", "meta")
    assert round(workload.random_model(shape).num_parameters() / 1e9, 2) == billions


@pytest.fixture
def start_peer(tmp_path, monkeypatch):
    """Starts a contender from a module that only its own PYTHONPATH leads to."""
    (tmp_path / "peer.py").write_text(PEER)
    monkeypatch.setattr(harness, "RESULTS", tmp_path)
    peer = types.ModuleType("peer")
    exec(PEER, vars(peer))
    monkeypatch.setitem(sys.modules, "peer", peer)
    options = {"warm_ups": 0, "environment": {"PYTHONPATH": str(tmp_path)}}
    return lambda starts: contextlib.closing(harness.Contender(peer.make, starts, **options))


def test_a_peer_that_does_not_start_shows_its_log_at_each_turn(start_peer):
    with start_peer(starts=False) as contender:
        contender.wait()
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"(?s)loading weights.*no room"):
                contender.run(1)


def test_a_peer_outlives_a_failed_run_and_leaves_no_process_behind(start_peer):
    with start_peer(starts=True) as contender:
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            contender.run(0)
        half, child = contender.run(2)
        assert half == 0.5 and psutil.pid_exists(child)
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_peer_that_hangs_is_ended(start_peer, monkeypatch):
    monkeypatch.setattr(harness, "PATIENCE", 0)
    with start_peer(starts=True) as contender, pytest.raises(RuntimeError, match="no answer in 0 s"):
        contender.run(1)


def test_the_accuracy_clock_counts_start_up_and_not_snapshots(tmp_path, monkeypatch):
    now = [100]
    monkeypatch.setattr(accuracy_peers, "time", types.SimpleNamespace(time=lambda: sum(now)))
    clock, slow = accuracy_peers.Clock(tmp_path, 30, 2), types.SimpleNamespace(save_pretrained=lambda _: now.append(50))
    now.append(10)
    clock.note("base")
    clock.begin(clock.budget)
    for step in range(1, 6):
        assert not clock.is_spent
        now.append(4)
        clock.after_step(step, slow, slow)
    assert clock.is_spent
    assert [(point["step"], point["seconds"]) for point in clock.points] == [(0, 10), (3, 22), (5, 30)]
    assert clock.record()["startup"] == 10


def test_a_restarted_accuracy_clock_states_the_start_up_apart(tmp_path, monkeypatch):
    now = [100]
    monkeypatch.setattr(accuracy_peers, "time", types.SimpleNamespace(time=lambda: sum(now)))
    clock = accuracy_peers.Clock(tmp_path, 30, 2)
    now.append(70)
    clock.restart()
    clock.note("base")
    assert (clock.record()["startup"], clock.points[0]["seconds"]) == (70, 0)

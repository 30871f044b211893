"""Run as a script under torchrun, this file is one rank of the runs that its tests compare with one process."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from drgrpo.update.saving import STATE_FILE
from drgrpo.utils.distributed import World
from drgrpo.utils.errors import UsageError
from tests.update import sharding
from tests.update.helpers import REWARDS, distance, gradients, make_updater, masters, saved_batch, small_model

FLAT = [0.1, 0.1, 0.1]
# Name: (rewards, settings).
CASES = {
    "two epochs with a reference": (REWARDS, {"beta": 0.1, "num_iterations": 2, "importance_cap": 2.0}),
    "sharded": (REWARDS, {"shard_optimizer": True, "loss_type": "dapo", "max_grad_norm": 0.1, "weight_decay": 0.1}),
    "sharded bfloat16": (REWARDS, {"shard_optimizer": True, "dtype": "bfloat16"}),
    "lora": (REWARDS, {"lora_rank": 2, "loss_type": "grpo"}),
    "cispo by sequence, and a rank with no rows": (
        [FLAT, FLAT, *REWARDS[:2]],
        {"lora_rank": 2, "loss_type": "cispo", "importance_sampling_level": "sequence", "num_iterations": 2},
    ),
    "the first rank has no contrast": ([FLAT, FLAT, *REWARDS[:2]], {"num_iterations": 2}),
    "no rank has contrast": ([FLAT] * 4, {"num_generations": 3}),
    "the second rank has no prompt": (REWARDS[:1], {"beta": 0.1}),
}


def train(case, world, folder):
    """Two steps, the second by a new updater that resumes from the first."""
    rewards, settings = CASES[case]
    shape = {"lengths": [[1, 9, 4], [6, 2, 9], [3, 1, 7], [2, 2, 5]], "prompt_lengths": [5, 1, 11, 3]}
    batch = saved_batch(small_model(device=world.device), rewards, **{k: v[: len(rewards)] for k, v in shape.items()})
    batch, metrics = batch.part(world.share(batch.prompts)), []
    for resume in (False, True):
        updater = make_updater(small_model(device=world.device), world, adam_epsilon=1.0, **settings)
        if resume:
            updater.load_state(folder / case)
        metrics.append(batch.step(updater, 0.02))
        updater.save_state(folder / case)
    found = gradients(updater) if metrics[1]["grad_norm"] else {}
    weights = {name: weight.detach().float() for name, weight in updater.optimizer.weights.items()}
    return {"metrics": metrics, "masters": masters(updater), "weights": weights, "gradients": found}


def launch(processes, folder, **environment):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={processes}", "-m", "tests.utils.test_distributed", str(folder)]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(processes)]


def assert_same_as_alone(ranks, case, device, folder):
    alone = train(case, World(device=torch.device(device)), folder)
    tolerance = 5e-2 if "bfloat16" in case else 1e-4
    for rank in ranks:
        for found, expected in zip(rank[case]["metrics"], alone["metrics"], strict=True):
            assert found == pytest.approx(expected, rel=tolerance, abs=tolerance / 5)
        assert distance(rank[case]["weights"], ranks[0][case]["weights"]) == 0
    # Sharded, a rank has only some masters, and clips only their gradients.
    for kind, most in {"masters": tolerance / 10, "gradients": tolerance}.items():
        if alone[kind]:
            assert distance({name: x for rank in ranks for name, x in rank[case][kind].items()}, alone[kind]) < most


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return launch(2, tmp_path_factory.mktemp("ranks"), CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")


@pytest.mark.parametrize("case", CASES)
def test_two_processes_train_as_one_does(two_ranks, case, tmp_path):
    assert_same_as_alone(two_ranks, case, "cpu", tmp_path)


def test_sharded_state_is_held_by_one_rank_each(two_ranks):
    first, second = (rank["sharded"]["masters"].keys() for rank in two_ranks)
    assert first and second and not first & second


@pytest.mark.parametrize("kind", sharding.MODELS)
def test_sharding_changes_no_bit_of_what_is_stored_and_only_the_first_rank_has_files(two_ranks, kind):
    (plain, *mixed), written_by_the_second = (rank[kind] for rank in two_ranks)
    for stored in mixed:
        torch.testing.assert_close(stored, plain, atol=0, rtol=0)
    assert not any(written_by_the_second)


def test_one_process_loads_what_two_sharded_ones_saved(two_ranks, tmp_path):
    updater, folder = make_updater(small_model(seed=1)), Path(two_ranks[0]["folder"], "sharded")
    updater.load_state(folder)
    assert distance(masters(updater), two_ranks[0]["sharded"]["masters"] | two_ranks[1]["sharded"]["masters"]) == 0
    updater.save_state(tmp_path)
    torch.testing.assert_close(load_file(tmp_path / STATE_FILE), load_file(folder / STATE_FILE), atol=0, rtol=0)


def test_a_rank_holds_six_bytes_a_parameter_and_its_share_of_twelve(two_ranks):
    for rank in two_ranks:
        plain, sharded = rank["bytes"]
        assert plain == pytest.approx([18, 18], abs=0.2)
        assert sharded == pytest.approx([6 + 12 / 2] * 2, abs=0.2)


@pytest.mark.gpu
def test_nccl_on_one_gpu(tmp_path):
    ranks = launch(1, tmp_path)
    assert "nccl" in ranks[0]["backend"]
    for case in CASES:
        assert_same_as_alone(ranks, case, "cuda", tmp_path / "alone")
    for kind in sharding.MODELS:
        plain, *mixed = ranks[0][kind]
        assert all(distance(stored, plain) < 5e-2 for stored in mixed)  # A GPU's sums may round differently each time.


def test_shares_cover_everything_once_and_evenly():
    for size in range(1, 6):
        for count in range(12):
            items = list(range(count))
            shares = [items[World(rank, size).share(items)] for rank in range(size)]
            assert [item for share in shares for item in share] == items
            assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_without_torchrun_a_process_stands_alone(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    world = World.from_env()
    assert (world.rank, world.size, world.is_main, world.gather_objects("x")) == (0, 1, True, ["x"])
    assert not torch.distributed.is_initialized()


def device_of_rank_1(monkeypatch, *, gpus, current=0, joined=False, bound=None, **environment):
    """With the GPUs and the group mocked."""
    chosen = [current]
    for name in ("LOCAL_RANK", "CUDA_VISIBLE_DEVICES", "TORCHELASTIC_RUN_ID"):
        monkeypatch.delenv(name, raising=False)
    for name, value in ({"RANK": 1, "WORLD_SIZE": 2} | environment).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: chosen[-1])
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: chosen.append(torch.cuda._get_device_index(device)))
    monkeypatch.setattr(torch.distributed, "group", SimpleNamespace(WORLD=SimpleNamespace(bound_device_id=bound)))
    for name, value in {
        "is_initialized": joined,
        "init_process_group": None,
        "get_rank": 1,
        "get_world_size": 2,
    }.items():
        monkeypatch.setattr(torch.distributed, name, lambda *_, value=value: value)
    index = World.from_env().device.index
    assert index == chosen[-1]
    return index


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({"gpus": 2, "LOCAL_RANK": 1}, 1),
        ({"gpus": 2, "LOCAL_RANK": 1, "joined": True}, 1),
        ({"gpus": 4, "current": 3, "joined": True}, 3),
        ({"gpus": 4, "current": 3}, 3),
        ({"gpus": 4, "current": 3, "joined": True, "LOCAL_RANK": 1}, 3),
        ({"gpus": 2, "joined": True, "bound": torch.device("cuda", 0), "LOCAL_RANK": 1}, 0),
        ({"gpus": 1, "LOCAL_RANK": 1}, 0),
        ({"gpus": 1, "LOCAL_RANK": 1, "CUDA_VISIBLE_DEVICES": 1, "TORCHELASTIC_RUN_ID": "a"}, 0),
    ],
)
def test_the_callers_gpu_stands_and_otherwise_the_launchers(monkeypatch, machine, expected):
    assert device_of_rank_1(monkeypatch, **machine) == expected


@pytest.mark.parametrize("gpus", [1, 2])
def test_more_processes_than_gpus_are_refused(monkeypatch, gpus):
    with pytest.raises(UsageError, match=f"--nproc-per-node {gpus}"):
        device_of_rank_1(monkeypatch, gpus=gpus, LOCAL_RANK=gpus, TORCHELASTIC_RUN_ID="a")


if __name__ == "__main__":
    folder, world = Path(sys.argv[1]), World.from_env()
    results = {case: train(case, world, folder) for case in CASES}
    for kind in sharding.MODELS:
        orders = (False, False), (True, False), (False, True)
        results[kind] = [sharding.stored_after_two_steps(kind, world, folder, order) for order in orders]
    if world.size > 1:
        results["bytes"] = [sharding.bytes_a_parameter(world, folder / "bytes", sharded) for sharded in (False, True)]
    results |= {"backend": str(torch.distributed.get_backend()), "folder": str(folder)}
    torch.save(results, folder / f"{world.rank}.pt")
    world.close()

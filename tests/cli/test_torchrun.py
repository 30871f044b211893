import contextlib
import json
import socket
import subprocess
import sys

import pytest
import torch

from drgrpo.cli import main
from tests.agents.locked import play_locked
from tests.cli import two_ranks
from tests.train import test_sft
from tests.training import (
    REFILLING,
    assert_same_run,
    checkpoints,
    final_weights,
    make_trainer,
    read_lines,
    save_byte_model,
    start,
    without_usage,
    write_job,
)

ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


def torchrun(processes, *arguments, folders=(".",), **environment):
    """A node in each of `folders`, with that many processes each."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        rendezvous = ["--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    command = ["-m", "torch.distributed.run", "--nnodes", len(folders), "--nproc-per-node", processes, *rendezvous]
    with contextlib.ExitStack() as running:
        nodes = []
        for rank, folder in enumerate(folders):
            with contextlib.chdir(folder):
                nodes.append(running.enter_context(start(*command, "--node-rank", rank, *arguments, **environment)))
        try:
            output = "".join(node.communicate(timeout=300)[0] for node in nodes)
        except subprocess.TimeoutExpired:
            unfinished = [node for node in nodes if node.returncode is None]
            for node in unfinished:
                node.terminate()
            pytest.fail("the processes hang:\n" + "".join(node.communicate()[0] for node in unfinished))
    assert not any(node.returncode for node in nodes), output
    return output


def on_two_nodes(folder, *arguments, **environment):
    """The first works in `folder`. The second works in an empty one, and must leave it so."""
    (elsewhere := folder / "second node").mkdir()
    output = torchrun(1, *arguments, folders=(folder, elsewhere), **ON_CPU | environment)
    assert not list(elsewhere.iterdir())
    return output


@pytest.mark.skipif(torch.cuda.is_available(), reason="the run to compare with would be on the GPU")
def test_two_processes_give_the_result_of_one(tmp_path):
    # Three prompts split unevenly, and one evaluation prompt leaves a process with none.
    # The large epsilon keeps AdamW from blowing up the rounding of gradients near zero.
    objective = {"beta": 0.1, "num_iterations": 2, "loss_type": "bnpo", "scale_rewards": "batch"}
    objective["teacher"] = str(save_byte_model(tmp_path / "teacher", seed=1))
    job = write_job(tmp_path, eval_size=1, adam_epsilon=1e-3, completions_steps=1, **objective)
    one, two = tmp_path / "one", tmp_path / "two"
    assert main(["train", job, "--output-dir", str(one)]) == 0
    output = torchrun(2, "-m", "drgrpo", "train", job, "--output-dir", two, "--shard-optimizer", **ON_CPU)

    assert output.count("step 3 (100%)") == output.count("Before:") == 1
    assert json.loads((two / "config.json").read_text())["processes"] == 2
    assert read_lines(two / "completions.jsonl") == read_lines(one / "completions.jsonl")
    assert without_usage(read_lines(two / "evaluations.jsonl")) == without_usage(read_lines(one / "evaluations.jsonl"))
    for got, expected in zip(*(without_usage(read_lines(run / "metrics.jsonl")) for run in (two, one)), strict=True):
        assert got == pytest.approx(expected, rel=1e-3, abs=1e-5)
    torch.testing.assert_close(final_weights(two), final_weights(one), atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """The first node's folder, and each rank's outcomes."""
    folder = tmp_path_factory.mktemp("nodes")
    write_job(folder, **two_ranks.JOB)
    (folder / "model" / "chat_template.jinja").write_text("{{ strftime_now('%Y') }} {{ messages[0].content }}")
    save_byte_model(folder / "base", hidden_size=64, intermediate_size=64)
    on_two_nodes(folder, "-m", "tests.cli.two_ranks", folder)
    return folder, *(json.loads((folder / f"rank-{rank}.json").read_text()) for rank in (0, 1))


def test_two_nodes_stop_and_resume_with_the_folder_on_the_first_alone(scenes):
    folder, first, second = scenes
    assert first["commands"] == second["commands"] == ["SystemExit: 143", 0, 0]
    assert checkpoints(folder / "stopped") == ["checkpoint-1", "checkpoint-3"]
    assert_same_run(folder / "stopped", folder / "straight")
    assert (folder / "stopped" / "final" / "merged" / "model.safetensors").is_file()


def test_what_one_node_lacks_is_named_on_both(scenes):
    _, first, second = scenes
    for name in first["lacks"]:
        assert name in first["lacks"][name] and name in second["lacks"][name]
        assert "process 1 can't start" in first["lacks"][name]
    for outcomes in (first, second):
        assert "nowhere holds no run to resume" in outcomes["no run"]
        assert "process 1 has other prompts" in outcomes["other prompts"]
        assert "process 1 has other frozen weights" in outcomes["other base"]
        assert "process 1 has learning_rate = 1.1, and process 0 has 0.1" in outcomes["other rate"]
        assert "process 1 has other weights" in outcomes["other weights"]


def test_two_nodes_evaluate_a_run_that_both_can_read(scenes):
    folder, first, second = scenes
    assert first["evaluated"] == second["evaluated"] == 0
    found, logged = read_lines(folder / "evaluated.jsonl"), read_lines(folder / "straight" / "eval_completions.jsonl")
    assert [{"step": 3} | line for line in found] == logged[-2:]


def test_each_process_plans_for_its_own_card_and_one_refusal_reaches_all(scenes):
    folder, first, second = scenes
    assert "process 1 can't start" in first["small card"] and not (folder / "small").exists()
    assert all("this job needs at least" in outcomes["small card"] for outcomes in (first, second))
    assert first["ample"] == [True, False]
    if not torch.cuda.is_available():
        make_trainer(folder / "one card", model=str(folder / "base"), **two_ranks.IN_FOUR_BITS).train()
        torch.testing.assert_close(*(final_weights(folder / run) for run in ("unlike", "one card")), atol=1e-5, rtol=0)


def test_the_first_process_alone_can_save_a_sharded_model(scenes):
    folder, first, _ = scenes
    final, during, after = (final_weights(folder / name) for name in ("callback", "during", "after"))
    torch.testing.assert_close(after, final, atol=0, rtol=0)
    torch.testing.assert_close(during, {name: x.bfloat16().float() for name, x in final.items()}, atol=0, rtol=0)
    assert first["saves that warned"] == [1, 0] and not all(during[name].equal(final[name]) for name in final)


def test_what_stops_one_process_stops_both(scenes):
    tmp_path, first, second = scenes
    assert first | {"lacks": None, "small card": None} == second | {"lacks": None, "small card": None}
    assert (first["signal"], checkpoints(tmp_path / "signal")) == ("SystemExit: 143", ["checkpoint-1", "checkpoint-5"])
    assert_same_run(tmp_path / "signal", tmp_path / "unbroken")
    assert first["reward"].startswith("RewardError: The reward reward raised ZeroDivisionError")
    assert checkpoints(tmp_path / "reward") == ["checkpoint-1"]
    assert first["overlap fails"].startswith("RewardError")
    assert_same_run(tmp_path / "overlap", tmp_path / "overlap unbroken")
    assert first["time"] <= 2
    assert "already holds a run" in first["taken"]
    assert "prompts_per_step of at least 2" in first["one prompt"]
    assert first["episodes"] == 2 and "Broken.reset raised OSError: no server" in first["reset fails"]

    if not torch.cuda.is_available():  # Refilled groups pass between the processes, and the result is that of one.
        make_trainer(tmp_path / "alone", **REFILLING).train()
        assert any(line["refill/batches"] for line in read_lines(tmp_path / "refill" / "metrics.jsonl"))
        torch.testing.assert_close(*(final_weights(tmp_path / run) for run in ("refill", "alone")), atol=1e-5, rtol=0)
        assert first["sft"] == pytest.approx(test_sft.train_in(tmp_path / "sft alone"), rel=1e-4)
        weights = (final_weights(tmp_path / job / "run") for job in ("sft", "sft alone"))
        torch.testing.assert_close(*weights, atol=1e-5, rtol=0)

        play_locked(tmp_path / "played alone")
        runs = tmp_path / "episodes", tmp_path / "played alone"
        for log in ("completions.jsonl", "eval_completions.jsonl"):
            assert read_lines(runs[0] / log) == read_lines(runs[1] / log)
        torch.testing.assert_close(*map(final_weights, runs), atol=1e-5, rtol=0)


@pytest.mark.gpu
def test_one_process_trains_under_nccl(tmp_path):
    job = write_job(tmp_path, dtype="bfloat16", shard_optimizer=True)
    torchrun(1, "-m", "drgrpo", "train", job, "--output-dir", tmp_path / "run")
    metrics = read_lines(tmp_path / "run" / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2, 3]
    assert all(line["grad_norm"] > 0 for line in metrics)
    assert json.loads((tmp_path / "run" / "config.json").read_text())["device"] == torch.cuda.get_device_name()
    assert checkpoints(tmp_path / "run") == ["checkpoint-3"]
    torchrun(1, "-m", "drgrpo", "train", "--resume", "--output-dir", tmp_path / "run", "--max-steps", 4)
    assert checkpoints(tmp_path / "run") == ["checkpoint-3", "checkpoint-4"]

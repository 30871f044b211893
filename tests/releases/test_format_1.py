"""What release 3839e08 stored still opens, and what it offered is still there. `record.py` wrote the folder."""

import json
import pkgutil
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from drgrpo.cli import main
from tests.releases.record import RUNS, help_of, parameters
from tests.training import final_weights, read_lines, without_usage

RECORDED = Path(__file__).with_name("format-1")
SURFACE = json.loads((RECORDED / "surface.json").read_text())
COMMANDS = [name for name in SURFACE if " " in name]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RECORDED, tmp_path / "stored"))


def test_every_name_takes_the_arguments_that_it_took():
    for name in SURFACE.keys() - COMMANDS:
        value, before = pkgutil.resolve_name(name), SURFACE[name]
        if before is None:
            continue
        now = parameters(value)
        positional = [each for each in before if each[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[: len(positional)] == positional, name
        assert all(each in now for each in before), name
        assert all(default is not None for *_, default in (each for each in now if each not in before)), name


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_the_flags_that_it_had(command):
    assert set(SURFACE[command]) <= set(re.findall(r"^  (--[\w-]+)", help_of(command.split()[1]), re.M))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it was recorded on a CPU")
@pytest.mark.parametrize("run", RUNS)
def test_a_stopped_run_goes_on_as_it_did_under_its_release(stored, run):
    baseline = read_lines(f"{run}/evaluations.jsonl")[0]
    assert main(["train", "--resume", "--output-dir", run]) == 0

    expected = without_usage(read_lines(f"{run}-resumed.jsonl"))
    assert len(expected) == 4
    for line, then in zip(read_lines(f"{run}/metrics.jsonl"), expected, strict=True):
        assert {key: line[key] for key in then} == pytest.approx(then, rel=1e-3, abs=1e-5)
    torch.testing.assert_close(final_weights(run), load_file(f"{run}-resumed.safetensors"), rtol=0, atol=1e-5)
    assert json.loads(Path(run, "summary.json").read_text())["before"].items() >= baseline.items()
    assert main(["eval", "job.toml", "--model", f"{run}/final", "--eval-data", "sums.jsonl"]) == 0


def test_runs_and_a_study_are_reported_with_their_figures(stored):
    assert main(["report", *RUNS, "--output", "runs.html"]) == 0
    assert all(run in Path("runs.html").read_text() for run in RUNS)
    assert main(["report", "study", "--output", "now.md"]) == 0
    counts = [
        line for line in Path("study.md").read_text().splitlines() if re.match(r"\| (Runs|Steps|Sampled t)", line)
    ]
    assert len(counts) == 3 and set(counts) <= set(Path("now.md").read_text().splitlines())


def test_a_study_gains_a_seed_and_keeps_its_runs(stored, forked_workers):
    assert main(["compare", "study.toml", "--output-dir", "study", "--seeds", "0", "1"]) == 0
    for variant in ("dr_grpo", "grpo"):
        metrics = f"study/{variant}-seed0/metrics.jsonl"
        assert Path(metrics).read_bytes() == (RECORDED / metrics).read_bytes()
        assert json.loads(Path(f"study/{variant}-seed1/summary.json").read_text())["status"] == "finished"


@pytest.mark.skipif(torch.cuda.is_available(), reason="it was recorded on a CPU")
@pytest.mark.parametrize("run", RUNS)
def test_a_stopped_run_is_evaluated_from_its_checkpoint(stored, run, capsys):
    assert main(["eval", run, "--eval-samples", "16", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record.pop("model").endswith("checkpoint-2") and record["prompts"] == 4
    assert main(["train", "--resume", "--output-dir", run, "--max-steps", "1", "--eval-samples", "16"]) == 0
    exported = read_lines(f"{run}/evaluations.jsonl")[-1]
    assert exported["step"] == 2
    assert all(record[key] == exported[key] for key in ("greedy_rewards", "sampled_rewards"))

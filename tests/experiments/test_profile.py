import json

import pytest
import torch

from drgrpo.cli import main
from drgrpo.experiments.profile import PHASES, profile_step, split_trace
from tests.training import make_trainer, write_job


def event(category, name, start, end, correlation=None):
    return {
        "cat": category,
        "name": name,
        "ts": start * 1e6,
        "dur": (end - start) * 1e6,
        "args": {"correlation": correlation},
    }


def test_gpu_work_goes_to_the_phase_that_launched_it_and_overlaps_count_once():
    ranges = [("step", 0, 100), ("rollout", 0, 50), ("prefill", 1, 5), ("decode", 5, 20), ("decode", 25, 45)]
    events = [
        *(event("user_annotation", f"drgrpo.{name}", start, end) for name, start, end in ranges),
        event("gpu_user_annotation", "drgrpo.prefill", 0, 90),
        event("cuda_driver", "cuLaunchKernel", 4, 5, 1),
        event("kernel", "late", 6, 9, 1),
        event("cuda_runtime", "cudaGraphLaunch", 7, 8, 2),
        event("kernel", "replayed", 10, 14, 2),
        event("kernel", "overlapping", 12, 16, 2),
        event("cuda_runtime", "cudaMemcpyAsync", 60, 61, 3),
        event("gpu_memcpy", "copy", 61, 62, 3),
        {"ph": "M", "name": "process_name"},
    ]
    phases = {name: (phase.host_seconds, phase.gpu_seconds) for name, phase in split_trace(events).items()}
    assert phases == dict.fromkeys(PHASES, (0, 0)) | {"prefill": (4, 3), "decode": (35, 6), "other": (61, 1)}


@pytest.mark.parametrize("implementation", ["fused", "stock"])
def test_every_phase_is_found_and_they_add_up_to_the_step(tmp_path, capsys, monkeypatch, implementation):
    monkeypatch.setenv("DRGRPO_STRICT", "1")  # Profiling must not leave the path that it measures.
    job, trace = write_job(tmp_path, dtype="auto"), tmp_path / "trace.json"
    assert main(["profile", job, f"--implementation={implementation}", f"--trace={trace}", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert list(found["phases"]) == [*PHASES, "other"]
    assert all(phase["host_seconds"] > 0 for phase in found["phases"].values())
    assert bool(found["phases"]["decode"]["gpu_seconds"]) == torch.cuda.is_available()
    events = json.loads(trace.read_text(errors="replace"), strict=False)["traceEvents"]
    (step,) = (each for each in events if (each.get("cat"), each.get("name")) == ("user_annotation", "drgrpo.step"))
    assert sum(phase["host_seconds"] for phase in found["phases"].values()) == pytest.approx(
        step["dur"] / 1e6, rel=1e-3
    )
    assert found["peak_memory_gib"] > 0


def test_a_step_that_skipped_its_backward_pass_says_so(tmp_path):
    found = profile_step(make_trainer(rewards=lambda prompts, **_: [0] * len(prompts)), tmp_path / "trace.json")
    assert "No group had contrast" in "\n".join(found.lines())

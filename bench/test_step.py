"""Whole training steps at 64 rows, the `gsm8k` recipe under a memory cap, and the demo on a CPU."""

import contextlib

import pytest

from bench import step_peers as peers
from bench.harness import Contender, selected
from bench.update_peers import set_up_side_by_side
from bench.workload import DRY_RUN

CAPS_GIB = {"gsm8k_step": 22, "gsm8k_lora_step": 7}
# In order of memory: each is closed once it is timed, which leaves the last the whole card.
CONTENDERS = {
    "step": (peers.drgrpo_step,),
    "gsm8k_step": (peers.drgrpo_step, "gsm8k", CAPS_GIB["gsm8k_step"]),
    "gsm8k_lora_step": (peers.drgrpo_step, "gsm8k", CAPS_GIB["gsm8k_lora_step"], 16),
    "trl_step": (peers.trl_step,),
    "hf_static_and_plain_update": (peers.hf_static_and_plain_update,),
}


class TestOnTheGpu:
    pytestmark = [] if DRY_RUN else pytest.mark.gpu

    @pytest.fixture(scope="class")
    def contenders(self, request):
        with set_up_side_by_side(selected(request, CONTENDERS)) as contenders:
            yield contenders

    @pytest.mark.parametrize("name", CONTENDERS)
    def test_step(self, benchmark, figures, contenders, name):
        """Over its cap, a contender fails."""
        with contextlib.closing(contenders[name]) as contender:
            # A step of TRL's is long, and its set-up took one.
            if name != "trl_step":
                contender.run()
            peak = figures.time(benchmark, name, contender.run, rounds=1 if name == "trl_step" else 3)
        benchmark.extra_info["peak_gib"] = peak
        cap = f" (under a cap of {CAPS_GIB[name]})" if name in CAPS_GIB else ""
        figures.lines.append(f"{name}, peak GiB: {peak:.3g}{cap}")

    @pytest.mark.parametrize(("peer", "target"), [("trl_step", 25), ("hf_static_and_plain_update", 3.5)])
    def test_target(self, figures, peer, target):
        figures.hold(f"step, times as fast as {peer}", figures[peer] / figures["step"], at_least=target)


@pytest.mark.hub
class TestOnTheCpu:
    @pytest.mark.parametrize("make", [peers.drgrpo_demo, peers.trl_demo], ids=lambda make: make.__name__)
    def test_first_steps_of_the_demo(self, benchmark, figures, monkeypatch, make):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        with contextlib.closing(Contender(make, warm_ups=0)) as contender:
            contender.wait()
            figures.time(benchmark, make.__name__, contender.run, rounds=1)

    def test_target(self, figures):
        figures.hold("the demo, times as fast as TRL", figures["trl_demo"] / figures["drgrpo_demo"], at_least=2)

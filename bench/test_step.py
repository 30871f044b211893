"""Whole training steps at 64 rows, some under a memory cap, and the demo on a CPU."""

import contextlib

import pytest

from bench import step_peers as peers
from bench.harness import Contender, side_by_side
from bench.training_contenders import CAPS_GIB, STEPS, take_turn


@pytest.mark.gpu
class TestOnTheGpu:
    @pytest.mark.parametrize("name", STEPS)
    def test_step(self, request, benchmark, figures, name):
        """Over its cap, a contender fails."""
        with take_turn(request.session, name) as contender:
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

    def test_target_under_7_gib(self, figures):
        figures.hold("the gsm8k recipe with LoRA under 7 GiB, seconds a step", figures["gsm8k_lora_step"], at_most=1.5)

    def test_target_under_22_gib(self, figures):
        ratio = figures["capped_4b_lora_step"] / figures["4b_lora_step"]
        figures.hold("a step of Qwen3-4B with LoRA under 22 GiB, over one with no cap", ratio, at_most=2)


@pytest.mark.gpu
class TestWithASlowReward:
    @pytest.fixture(scope="class")
    def contenders(self):
        with side_by_side({overlap: (peers.slow_reward_steps, overlap) for overlap in (False, True)}) as contenders:
            yield contenders

    @pytest.mark.parametrize("overlap", [False, True])
    def test_step(self, benchmark, figures, contenders, overlap):
        figures.time(benchmark, f"slow_reward_step-{overlap}", contenders[overlap].run, rounds=3, per=4)

    def test_target(self, figures):
        ratio = figures["slow_reward_step-False"] / figures["slow_reward_step-True"]
        figures.hold("steps a second with overlap_rewards, over those without", ratio, at_least=1.5)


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

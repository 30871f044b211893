"""The update alone, with contrast in every group, beta 0 and one inner epoch."""

import contextlib

import pytest

from bench import update_peers as peers
from bench.harness import selected
from bench.workload import DRY_RUN

pytestmark = [] if DRY_RUN else pytest.mark.gpu

# In order of memory: each is closed once it is timed, which leaves the last the whole card.
CONTENDERS = {
    "update-64": (peers.drgrpo_update, 64),
    "update-640": (peers.drgrpo_update, 640),
    "compiled_update-64": (peers.padded_update, 64, True),
    "plain_update-64": (peers.padded_update, 64, False),
}


@pytest.fixture(scope="module")
def contenders(request):
    with peers.set_up_side_by_side(selected(request, CONTENDERS)) as contenders:
        yield contenders


@pytest.fixture(scope="module")
def peak_gib():
    return {}


@pytest.mark.parametrize("name", CONTENDERS)
def test_update(benchmark, figures, contenders, peak_gib, name):
    with contextlib.closing(contenders[name]) as contender:
        contender.run()
        peak = figures.time(benchmark, name, contender.run, rounds=3 if name == "update-640" else 9)
    peak_gib[name] = benchmark.extra_info["peak_gib"] = peak
    figures.lines.append(f"{name}, peak GiB: {peak:.3g}")


def test_against_the_compiled_update(figures):
    speed = figures["compiled_update-64"] / figures["update-64"]
    figures.hold("update-64, times as fast as compiled_update-64", speed, at_least=1.2)


def test_peak_memory(figures, peak_gib):
    assert figures["update-64"]
    figures.hold("update-64, peak GiB", peak_gib["update-64"], at_most=16)


def test_time_at_ten_times_the_rows(figures):
    figures.hold("ten times the rows, times the time", figures["update-640"] / figures["update-64"], at_most=10)


def test_memory_at_ten_times_the_rows(figures, peak_gib):
    assert figures["update-640"] and figures["update-64"]
    figures.hold("ten times the rows, times the memory", peak_gib["update-640"] / peak_gib["update-64"], at_most=1.5)

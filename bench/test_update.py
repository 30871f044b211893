"""The update alone, with contrast in every group, beta 0 and one inner epoch."""

import pytest

from bench.training_contenders import UPDATES, take_turn

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def peak_gib():
    return {}


@pytest.mark.parametrize("name", UPDATES)
def test_update(request, benchmark, figures, peak_gib, name):
    with take_turn(request.session, name) as contender:
        contender.run()
        peak = figures.time(benchmark, name, contender.run, rounds=3 if name == "update-640" else 9)
    peak_gib[name] = benchmark.extra_info["peak_gib"] = peak
    figures.lines.append(f"{name}, peak GiB: {peak:.3g}")


def test_against_the_compiled_update(figures):
    speed = figures["compiled_update-64"] / figures["update-64"]
    figures.hold("update-64, times as fast as compiled_update-64", speed, at_least=1.35)


def test_peak_memory(figures, peak_gib):
    assert figures["update-64"]
    figures.hold("update-64, peak GiB", peak_gib["update-64"], at_most=16)


def test_time_at_ten_times_the_rows(figures):
    figures.hold("ten times the rows, times the time", figures["update-640"] / figures["update-64"], at_most=10)


def test_memory_at_ten_times_the_rows(figures, peak_gib):
    assert figures["update-640"] and figures["update-64"]
    figures.hold("ten times the rows, times the memory", peak_gib["update-640"] / peak_gib["update-64"], at_most=1.5)

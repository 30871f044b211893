import math
import re

import numpy as np
import pytest
from scipy.stats import ttest_1samp, ttest_ind

from drgrpo.experiments import noise
from drgrpo.experiments.results import read_results
from drgrpo.experiments.table import tabulate
from drgrpo.utils.files import write_record
from tests.experiments.folders import write_run, write_study


def table_of(folder, variants, **keys):
    table = tabulate(read_results([write_study(folder, variants, **keys)]))
    return {row[0]: row[1:] for row in table.rows}, " ".join(table.findings + table.notes)


def ending(*finals, **run):
    return [{"correct": [20, 40, final], **run} for final in finals]


@pytest.mark.parametrize("seed", range(5))
def test_intervals_are_scipys(seed):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=3).tolist(), rng.normal(1, 3, size=2 + seed).tolist()
    for (value, margin), test in [
        (noise.mean(a), ttest_1samp(a, 0)),
        (noise.difference(a, b), ttest_ind(a, b, equal_var=False)),
    ]:
        assert (value - margin, value + margin) == pytest.approx(tuple(test.confidence_interval()))


def test_every_figure_is_as_worked_out_here(tmp_path):
    variants = {"slow": ending(60, 62, 64), "fast": ending(80, 82, 84, step_time=2.5)}
    rows, words = table_of(tmp_path, variants, target_accuracy=0.4)
    # The deviation is 2, and Student's t for three seeds is 4.303.
    assert rows["Greedy accuracy after, %"] == ["62 ± 5", "82 ± 5"]
    assert rows["Gain, points per accelerator-hour"] == ["7,600 ± 900", "45,000 ± 4,000"]
    assert rows["Time to 40%, s"] == ["10.0 ± 0.0", "2.5 ± 0.0"]
    assert (rows["Rollout, ms a step"], rows["Update, ms a step"]) == (["6,000", "1,500"], ["3,000", "750"])
    labels = ["Peak memory, GiB", "Completion length, tokens", "Truncated, %", "Groups without contrast, %"]
    assert [rows[label][0] for label in labels] == ["2.00", "50.0", "10.0", "25.0"]
    assert re.search(r"\+20 points \(95% interval \+1\d to \+2\d\)", words)
    assert "4.00 times as fast" in words
    assert "within noise" not in words
    assert "shared" not in words


@pytest.mark.parametrize(
    ("margin", "places"),
    [(0.004, 2), (0.04, 2), (0.29, 2), (0.31, 1), (2.9, 1), (3.1, 0), (29, 0), (31, -1), (0, 2), (math.inf, 2)],
)
def test_a_figure_has_no_more_digits_than_its_margin_supports(margin, places):
    assert noise.places_within(margin, at_most=2) == places


def test_an_uncertain_ratio_has_few_digits(tmp_path):
    variants = {"a": ending(60, 60, 60), "b": [*ending(60, step_time=1), *ending(60, step_time=2), *ending(60)]}
    # 10, 5 and 1 times as fast, whose geometric mean is 3.68.
    assert (
        "time to 40%: 4 times as fast (95% interval 0.20 to 70)" in table_of(tmp_path, variants, target_accuracy=0.4)[1]
    )


def test_a_lower_bound_is_rounded_down(tmp_path):
    variants = {"a": ending(50, step_time=3.8), "b": ending(70)}
    assert "more than 0.3 times as fast" in table_of(tmp_path, variants, target_accuracy=0.6)[1]


@pytest.mark.parametrize(
    ("baseline", "step_times", "verdict"),
    [
        (ending(50, 50, 50), (1, 1.1, 1.2), "is beyond noise"),
        (ending(50, 50, 50), (1, 9, 12), "may be noise"),
        (ending(50, 50) + ending(70, step_time=9), (1, 1.1, 1.2), "is beyond noise"),
        (ending(50, 50) + ending(70, step_time=1), (1, 1.1, 1.2), "may be noise"),
        (ending(50, 50, 50), (40, 41, 42), "may be noise"),  # Far slower, but the baseline may be slower still.
        (ending(50), (1,), "may be noise"),
    ],
)
def test_a_lower_bound_says_whether_it_is_beyond_noise(tmp_path, baseline, step_times, verdict):
    ours = [{"correct": [20, 40, 70], "step_time": time} for time in step_times]
    words = table_of(tmp_path, {"a": baseline, "b": ours}, target_accuracy=0.6)[1]
    assert f"baseline runs never reached it), which {verdict}." in words


def test_start_up_is_added_to_every_runs_time_to_the_target(tmp_path):
    write_record(tmp_path / "startup.json", {"seconds": 5.0})
    variants = {"slow": ending(60, 62, 64), "fast": ending(80, 82, 84, step_time=2.5)}
    rows, words = table_of(tmp_path, variants, target_accuracy=0.4)
    assert rows["Time to 40%, s"] == ["10.0 ± 0.0", "2.5 ± 0.0"]
    assert rows["Time to 40% with start-up, s"] == ["15.0 ± 0.0", "7.5 ± 0.0"]
    assert "40%: 4.00 times" in words and "with start-up: 2.00 times" in words and "Start-up took 5.0 s" in words


@pytest.mark.parametrize(
    ("baseline", "other", "verdict"),
    [
        ((50, 60, 70), (58, 68, 78), "within noise"),
        ((99, 99, 99), (100, 100, 100), "within noise"),
        ((60, 60, 60), (60, 60, 60), "within noise"),
        ((80, 81, 82), (50, 51, 52), "beyond noise"),
        ((10,), (90,), "can't tell from noise"),
    ],
)
def test_noise_is_called_noise(tmp_path, baseline, other, verdict):
    assert verdict in table_of(tmp_path, {"a": ending(*baseline), "b": ending(*other)})[1]


def test_a_target_that_is_missed_gives_a_bound_or_no_ratio(tmp_path):
    variants = {"a": ending(50, 50, 70), "b": ending(70, 70, 70, step_time=1), "c": ending(50, 50, 50)}
    rows, words = table_of(tmp_path, variants, target_accuracy=0.6)
    assert rows["Time to 60%, s"] == ["20.0 (1 of 3 reached it)", "2.0 ± 0.0", "not reached"]
    assert "b against a, time to 60%: more than 10.00 times as fast" in words
    assert "c against a, time to 60%: no ratio" in words


def test_failed_and_unfinished_runs_stay_in_the_table_and_out_of_the_means(tmp_path):
    variants = {"a": [*ending(60), *ending(0, status="failed"), *ending(0, status="interrupted")], "b": [None] * 3}
    rows, words = table_of(tmp_path, variants, failures={"a-seed1": "no memory", "b-seed0": "killed"}, jobs=4)
    assert rows["Runs"] == ["1 finished, 1 failed, 1 unfinished", "1 failed, 2 unfinished"]
    assert rows["Greedy accuracy after, %"] == ["60.0", "-"]
    assert all(
        text in words for text in ("a-seed1 failed", "no memory", "killed", "can't be compared", "4 runs shared")
    )


def test_runs_with_one_name_stay_apart(tmp_path):
    table = tabulate(
        read_results([write_run(tmp_path / name / "run", [10, end]) for name, end in [("a", 30), ("b", 50)]])
    )
    assert ["Greedy accuracy after, %", "30.0", "50.0"] in table.rows
    assert "may be noise" in table.notes[0]

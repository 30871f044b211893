"""Loading grows linearly to a million rows, and no completion is slow to judge."""

import csv
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from drgrpo.rewards import math_answer

SIZES = [100_000, 1_000_000]
MOST_GROWTH = 1.5  # in time and in memory a row, from the smaller size to the larger

# In a fresh process, so that the peak is this load's alone and counts Arrow's memory too.
MEASURE = """
import json, re, sys, time
from drgrpo.data import load_examples
if sys.argv[1].endswith(".parquet"):
    import pyarrow.parquet
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
memory, start = peak(), time.process_time()
rows = len(load_examples(sys.argv[1]))
print(json.dumps({"rows": rows, "cpu_seconds": time.process_time() - start, "peak_bytes": peak() - memory}))
"""


def write_rows(path, count):
    question = "A shop has {} boxes with 12 pens in each, and sells 7 pens. How many pens does it have left?"
    rows = ({"question": question.format(i), "answer": 12 * i - 7, "level": i % 5} for i in range(count))
    if path.suffix == ".parquet":
        import pyarrow.parquet

        return pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer", "level"])
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def measure(path):
    return json.loads(subprocess.check_output([sys.executable, "-c", MEASURE, path], cwd=Path(__file__).parents[1]))


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_million_rows(benchmark, tmp_path, suffix):
    paths = [tmp_path / f"{size}.{suffix}" for size in SIZES]
    for path, size in zip(paths, SIZES, strict=True):
        write_rows(path, size)
    small, large = measure(paths[0]), benchmark.pedantic(measure, [paths[1]], rounds=1)
    for path in paths:
        path.unlink()
    benchmark.extra_info.update(small=small, large=large)
    assert [small["rows"], large["rows"]] == SIZES
    for cost in ("cpu_seconds", "peak_bytes"):
        assert large[cost] / large["rows"] <= MOST_GROWTH * small[cost] / small["rows"], cost


def test_math_answer_on_a_usual_completion(benchmark):
    completion = "Each box holds 12 pens, so \\(9 \\times 12 = 108\\) in all.\n" * 12 + "So $\\boxed{108}$ are left."
    assert benchmark(math_answer, [completion], ["108"]) == [1.0]


@pytest.mark.parametrize("piece", ["9", "9^", "1 ", "{", "\\boxed{", "\\boxed{1}", "answer is ", "#### 1 "])
def test_math_answer_on_a_megabyte(benchmark, piece):
    completion = piece * (2**20 // len(piece))
    start = time.process_time()
    assert benchmark.pedantic(math_answer, [[completion], ["18"]], rounds=1) == [0.0]
    assert time.process_time() - start < 1

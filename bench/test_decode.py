"""Whole rollouts, prefill included."""

import contextlib

import pytest

from bench import decode_peers as peers
from bench.harness import Contender, caches_in, selected, side_by_side
from bench.workload import SAMPLING_OPTIONS, SHAPES, STANDARD

pytestmark = pytest.mark.gpu

ROWS = (8, 64, 256)
SIZES = [*((rows, STANDARD) for rows in ROWS), *((64, shape) for shape in SHAPES if shape != STANDARD)]
RAGGED_BATCHES = (256, 512, 1024)
CONTENDERS = {
    **{f"hf_static-{rows}": (peers.generate, rows, "sdpa", "static") for rows in ROWS},
    **{f"hf_loop_drgrpo-{rows}": (peers.generate, rows, "drgrpo", "static") for rows in ROWS},
    **{f"plain_generate_drgrpo-{rows}": (peers.generate, rows, "drgrpo", None) for rows in ROWS},
    **{f"options_generate_drgrpo-{name}": (peers.generate_with, 64, name) for name in SAMPLING_OPTIONS},
    **{f"tuned_pytorch-{rows}-{shape}": (peers.tuned_pytorch, rows, shape) for rows, shape in SIZES},
    **{f"engine-{rows}-{shape}": (peers.engine, rows, shape) for rows, shape in SIZES},
    **{f"ragged_tuned_pytorch-{rows}": (peers.ragged_tuned_pytorch, rows) for rows in RAGGED_BATCHES},
    "ragged_engine": (peers.ragged_engine,),
}
# Ours, its peers (the fastest counts), and how many times as fast ours must be.
TARGETS = [
    *((f"hf_loop_drgrpo-{rows}", [f"hf_static-{rows}"], x) for rows, x in zip(ROWS, (1.0, 1.25, 1.7), strict=True)),
    *((f"plain_generate_drgrpo-{rows}", [f"hf_static-{rows}"], x) for rows, x in zip(ROWS, (3.5, 4.5, 6), strict=True)),
    *(
        (f"engine-{rows}-{shape}", [f"tuned_pytorch-{rows}-{shape}"], x)
        for (rows, shape), x in zip(SIZES, (1.8, 1.8, 1.8, 1.25, 1.25), strict=True)
    ),
    *((f"options_generate_drgrpo-{name}", ["plain_generate_drgrpo-64"], 0.9) for name in SAMPLING_OPTIONS),
    ("ragged_engine", [f"ragged_tuned_pytorch-{rows}" for rows in RAGGED_BATCHES], 2.5),
]


class TestSideBySide:
    @pytest.fixture(scope="class")
    def contenders(self, request):
        with side_by_side(selected(request, CONTENDERS)) as contenders:
            yield contenders

    @pytest.mark.parametrize("name", CONTENDERS)
    def test_rollout(self, benchmark, figures, contenders, name):
        figures.time(benchmark, name, contenders[name].run, rounds=1 if "ragged_tuned" in name else 3)

    @pytest.mark.parametrize(("ours", "theirs", "target"), TARGETS, ids=[target[0] for target in TARGETS])
    def test_target(self, figures, ours, theirs, target):
        best = min(theirs, key=figures.__getitem__)
        figures.hold(f"{ours}, times as fast as {best}", figures[best] / figures[ours], at_least=target)


@pytest.fixture(scope="module")
def kernel_caches(tmp_path_factory):
    return caches_in(tmp_path_factory.mktemp("caches"))


@pytest.mark.parametrize(("caches", "seconds"), [("empty", 20), ("filled", 8)])
def test_first_rollout(benchmark, figures, kernel_caches, caches, seconds):
    """From a loaded model, in a new process. The first run fills the caches for the second."""
    with contextlib.closing(Contender(peers.engine, 64, STANDARD, warm_ups=0, environment=kernel_caches)) as fresh:
        fresh.wait()
        figures.time(benchmark, f"first_rollout-{caches}", fresh.run, rounds=1)
    figures.hold(f"seconds to the first rollout, caches {caches}", figures[f"first_rollout-{caches}"], at_most=seconds)


def test_mixed_rollouts(benchmark, figures):
    with contextlib.closing(Contender(peers.mixed_rollouts, warm_ups=0)) as contender:
        contender.wait()
        grown, captures = figures.time(benchmark, "200_mixed_rollouts", contender.run, rounds=1)
    figures.hold("bytes grown in 200 mixed rollouts", grown, at_most=0)
    figures.hold("graphs captured in 200 mixed rollouts", captures, at_most=0)

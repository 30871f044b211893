"""Our products against cuBLAS's: in a decode layer, and in whole rollouts of shapes that the rule was not fitted to."""

import functools
from unittest import mock

import pytest
import torch

import drgrpo
from bench import workload
from bench.layers import MODELS, Layers
from bench.workload import GROUP, NEW_TOKENS, UNFITTED_SHAPES
from drgrpo.rollout.capacity import BATCH_SIZES

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs have no dry run")]

# Where the rule chooses cuBLAS, both sides are the same and differ by noise.
NO_SLOWER = 0.97
on_cublas = functools.partial(mock.patch, "custom_ops.tiling.choose", return_value=None)


@pytest.mark.parametrize("model", MODELS)
def test_no_batch_size_is_slower(figures, model):
    ratios = {}
    for rows in BATCH_SIZES:
        layers = Layers(model, rows)
        with on_cublas():
            library = layers.seconds(replays=20)
        ratios[rows] = library / layers.seconds(replays=20)
    figures.lines.append(
        f"a layer of {model}, times as fast: " + ", ".join(f"{x:.2f} at {n}" for n, x in ratios.items())
    )
    figures.hold(f"a layer of {model} at its worst batch size", min(ratios.values()), at_least=NO_SLOWER)


@functools.lru_cache(maxsize=1)
def engines(shape):
    """Each records its graphs for the largest batch and all smaller ones."""
    model = workload.random_model(shape)
    both = {"ours": drgrpo.Engine(model), "cublas": drgrpo.Engine(model)}
    both["ours"].generate(workload.prompts(256), GROUP, NEW_TOKENS)
    with on_cublas():
        both["cublas"].generate(workload.prompts(256), GROUP, NEW_TOKENS)
    return both


@pytest.mark.parametrize("products", ["cublas", "ours"])
@pytest.mark.parametrize("rows", [8, 64, 256])
@pytest.mark.parametrize("shape", UNFITTED_SHAPES)
def test_rollout(benchmark, figures, monkeypatch, shape, rows, products):
    monkeypatch.setenv("DRGRPO_STRICT", "1")
    engine, prompts = engines(shape)[products], workload.prompts(rows)
    name = f"engine_on_{products}-{shape}-{rows}"
    figures.time(benchmark, name, lambda: engine.generate(prompts, GROUP, NEW_TOKENS, eos_token_id=()).tokens.cpu(), 1)
    if products == "ours":
        ratio = figures[f"engine_on_cublas-{shape}-{rows}"] / figures[name]
        target = 1.25 if rows == 64 and shape.endswith("M") else NO_SLOWER
        figures.hold(f"rollout of {shape} at {rows} rows, times as fast as on cuBLAS", ratio, at_least=target)

"""A decode layer with the products that the table chooses, against the same layer with cuBLAS's."""

import pytest
import torch

from bench.layers import MODELS, Layers, products
from drgrpo.rollout.capacity import BATCH_SIZES

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs have no dry run")]


@pytest.mark.parametrize("model", MODELS)
def test_no_batch_size_is_slower(figures, model):
    ratios = {}
    for rows in BATCH_SIZES:
        layers = Layers(model, rows)
        ratios[rows] = layers.seconds(dict.fromkeys(products(model)), replays=20) / layers.seconds(replays=20)
    figures.lines.append(
        f"a layer of {model}, times as fast: " + ", ".join(f"{x:.2f} at {n}" for n, x in ratios.items())
    )
    # Where the table has no entry both sides are cuBLAS, and differ by noise.
    figures.hold(f"a layer of {model} at its worst batch size", min(ratios.values()), at_least=0.97)

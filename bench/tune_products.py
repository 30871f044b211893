"""Searches for tilings that beat the rule's, and writes them to custom_ops/tilings.json. Needs an H100 SXM or an H200.

    python -m bench.tune_products [MODEL ...]

The models are those of `bench/layers.py`. One product changes at a time, from the tilings as they stand.
"""

import itertools
import json
import os
import sys
from unittest import mock

import torch

from bench.layers import MODELS, Layers, products
from custom_ops import tiling
from custom_ops.cute_kernels.linear import Linear
from custom_ops.cute_kernels.workers import Workers
from custom_ops.tiling import MEASURED_PROCESSORS

# Each serves the batches up to it. Every further one is more builds before a first rollout.
ROWS = (8, 32, 64, 128, 192, 256, 384, 512)
TILES = 10
# A change must save this share, so that noise does not steer the search.
GAIN = 0.004


def promising(rows, kind, columns, inner):
    return tiling.ranked(kind, rows, columns, inner, MEASURED_PROCESSORS)[:TILES]


def tune(model, rows):
    """A tiling for each product, or None where cuBLAS stays the best."""
    layers = Layers(model, rows)

    def seconds(tilings):
        with mock.patch.object(tiling, "choose", lambda kind, _rows, *size: tilings[kind, *size[:2]]):
            return layers.seconds()

    best = {shape: tiling.choose(shape[0], rows, *shape[1:], MEASURED_PROCESSORS) for shape in products(model).values()}
    least = before = seconds(best)
    for shape in [*best] * 2:
        for spec, most_stages in promising(rows, *shape):
            for stages in {max(round(share * most_stages), 2) for share in (0.5, 0.75, 1)}:
                tried = best | {shape: tiling.Tiling(spec, stages)}
                if (found := seconds(tried)) < (1 - GAIN) * least:
                    best, least = tried, found
    print(f"{model}, {rows} rows: from {1e6 * before:.1f} us a layer to {1e6 * least:.1f}", flush=True)
    return best


def build_side_by_side(models):
    builders, matrix = Workers(len(os.sched_getaffinity(0))), (torch.bfloat16, 2)
    for model, rows in itertools.product(models, ROWS):
        for name, shape in products(model).items():
            bias = (torch.bfloat16, 1) if name == "qkv" and MODELS[model][-1] == "qwen2" else None
            for spec, _ in promising(rows, *shape):
                builders.add((Linear, spec, (matrix, matrix, bias, matrix, float, int), 90))
    builders.wait()


def main(models):
    build_side_by_side(models)
    table = dict(tiling.table())
    for model in models:
        results = {rows: tune(model, rows) for rows in ROWS}
        for shape in products(model).values():
            found = {str(rows): best[shape] for rows, best in results.items()}
            table[tiling.name(*shape)] = {rows: x and [*x.spec[:3], x.stages] for rows, x in found.items()}
        lines = (f"  {json.dumps(name)}: {json.dumps(entries)}" for name, entries in sorted(table.items()))
        tiling.TABLE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1:] or list(MODELS))

"""The decode op, with RoPE and the cache write, against attention alone, at the standard model's heads.

Each is timed in a CUDA graph over 24 separate caches, as in a decode step, so that L2 does not hold them.
"""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import custom_ops

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs have no dry run")]

SHAPES = ["8x384", "64x384", "256x384", "64x2048", "8x8192"]
LAYERS, REPLAYS = 24, 50


def layer(kernel, shape):
    rows, length = map(int, shape.split("x"))

    def random(*size):
        return torch.randn(rows, *size, 64, dtype=torch.bfloat16, device="cuda")

    q, keys, values = random(14), random(2, length), random(2, length)
    if kernel == "drgrpo":
        slot, mask = torch.tensor(length - 1, device="cuda"), torch.ones(rows, length, dtype=torch.bool, device="cuda")
        arguments = q, random(2), random(2), random(), random(), keys, values, slot, mask, 0.125
        return lambda: custom_ops.decode_attention(*arguments)

    def attend():
        with sdpa_kernel({"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}[kernel]):
            F.scaled_dot_product_attention(q[:, :, None], keys, values, enable_gqa=True)

    return attend


def replayer(kernel, shape):
    layers, graph = [layer(kernel, shape) for _ in range(LAYERS)], torch.cuda.CUDAGraph()
    layers[0]()
    with torch.cuda.graph(graph):
        for attend in layers:
            attend()

    def replay(_keep_alive=layers):
        for _ in range(REPLAYS):
            graph.replay()
        torch.cuda.synchronize()

    replay()
    return replay


@pytest.mark.parametrize("kernel", ["drgrpo", "cudnn", "flash"])
@pytest.mark.parametrize("shape", SHAPES)
def test_attention(benchmark, figures, monkeypatch, kernel, shape):
    monkeypatch.setenv("DRGRPO_STRICT", "1")
    benchmark.group = f"attention {shape}, {LAYERS * REPLAYS} calls"
    figures.time(benchmark, f"attention_{kernel}-{shape}", replayer(kernel, shape), per=LAYERS * REPLAYS)


@pytest.mark.parametrize("shape", SHAPES)
def test_target(figures, shape):
    ratio = figures[f"attention_drgrpo-{shape}"] / figures[f"attention_cudnn-{shape}"]
    figures.hold(f"attention at {shape}, times cuDNN's time", ratio, at_most=1.0)

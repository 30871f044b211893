"""The decode op, with RoPE and the cache write, against attention alone and transformers' own, at the standard heads.

Each is timed in a CUDA graph over 24 separate caches, as in a decode step, so that L2 does not hold them.
"""

import functools

import pytest
import torch
from torch.nn.attention import SDPBackend

import custom_ops
from bench.attention_peers import attention_alone, hf_attention

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs have no dry run")]

SHAPES = ["8x384", "64x384", "256x384", "64x2048", "8x8192"]
LAYERS, REPLAYS = 24, 50
KERNELS = {
    "drgrpo": custom_ops.decode_attention,
    "cudnn": functools.partial(attention_alone, SDPBackend.CUDNN_ATTENTION),
    "flash": functools.partial(attention_alone, SDPBackend.FLASH_ATTENTION),
    "hf_compiled": torch.compile(hf_attention, fullgraph=True, dynamic=False),
}


def layer(kernel, shape):
    rows, length = map(int, shape.split("x"))

    def random(*size):
        return torch.randn(rows, *size, 64, dtype=torch.bfloat16, device="cuda")

    slot, mask = torch.tensor(length - 1, device="cuda"), torch.ones(rows, length, dtype=torch.bool, device="cuda")
    new_token = random(14), random(2), random(2), random(), random()
    return functools.partial(KERNELS[kernel], *new_token, random(2, length), random(2, length), slot, mask, 0.125)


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


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("shape", SHAPES)
def test_attention(benchmark, figures, monkeypatch, kernel, shape):
    monkeypatch.setenv("DRGRPO_STRICT", "1")
    benchmark.group = f"attention {shape}, {LAYERS * REPLAYS} calls"
    figures.time(benchmark, f"attention_{kernel}-{shape}", replayer(kernel, shape), per=LAYERS * REPLAYS)


@pytest.mark.parametrize("shape", SHAPES)
def test_target(figures, shape):
    ratio = figures[f"attention_drgrpo-{shape}"] / figures[f"attention_cudnn-{shape}"]
    figures.hold(f"attention at {shape}, times cuDNN's time", ratio, at_most=1.0)

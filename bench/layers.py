"""A model's decode layers alone, in a CUDA graph: the setting in which products are tuned and held against cuBLAS.

Rows are halfway through the standard workload. There are enough layers that L2 does not hold their weights.
"""

import functools
import math

import torch

import custom_ops as ops
from bench.workload import GROUP, SHAPES
from drgrpo.models.spec import LayerShape, Shape
from drgrpo.rollout.decoder import Decoder, Places
from drgrpo.rollout.pages import shared_pages
from drgrpo.rollout.weights import Layer, Weights

# Hidden, MLP, query heads, KV heads, head size, and the family.
MODELS = {name: (*shape[1:3], *shape[4:7], shape[0]) for name, shape in SHAPES.items()} | {
    "Qwen2.5-1.5B": (1536, 8960, 12, 2, 128, "qwen2"),
    "Qwen3-0.6B": (1024, 3072, 16, 8, 128, "qwen3"),
    "Qwen3-4B": (2560, 9728, 32, 8, 128, "qwen3"),
    "Qwen3-8B": (4096, 12288, 32, 8, 128, "qwen3"),
}
OWN_PAGES, REPLAYS = 4, 6


def products(model):
    """Each one's kind, columns and inner size, the largest first."""
    hidden, mlp, heads, kv_heads, size, _ = MODELS[model]
    return {
        "gate_up": ("gated", mlp, hidden),
        "down": ("added", hidden, mlp),
        "qkv": ("normed", (heads + 2 * kv_heads) * size, hidden),
        "output": ("added", hidden, heads * size),
    }


@functools.cache
def _capture_setting():
    return torch.cuda.Stream(), torch.cuda.graph_pool_handle()


class Layers:
    _last_graph = None

    def __init__(self, model, rows, prompt_pages=4):
        hidden, mlp, heads, kv_heads, size, family = MODELS[model]
        self.shapes = products(model)
        sizes = {name: (columns << (kind == "gated"), inner) for name, (kind, columns, inner) in self.shapes.items()}
        count = max(4, math.ceil(200e6 / sum(2 * math.prod(size) for size in sizes.values())))

        def random(*shape):
            return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

        bias = random(sizes["qkv"][0]) if family == "qwen2" else None
        gains = random(heads + kv_heads, size) if family == "qwen3" else None
        layers = [
            Layer(**{name: random(*x) / (2 * x[1] ** 0.5) for name, x in sizes.items()}, qkv_bias=bias, qk_norm=gains)
            for _ in range(count)
        ]
        self.residual = random(rows, hidden)
        with torch.device("cuda"):
            shared = torch.arange(rows // GROUP * prompt_pages).view(-1, prompt_pages).repeat_interleave(GROUP, 0)
            own = shared.max() + 1 + torch.arange(rows * OWN_PAGES).view(rows, -1)
            table = torch.nn.functional.pad(
                torch.cat((shared, own), 1),
                (0, max(1 << (prompt_pages + OWN_PAGES).bit_length(), 16) - prompt_pages - OWN_PAGES),
            )
            last = (prompt_pages + OWN_PAGES) * ops.PAGE_SIZE - 1
            common = torch.tensor(shared_pages(table.cpu().numpy()))
            positions = torch.arange(rows)
            places = Places(table[None], common[None], torch.full((rows,), ops.PAGE_SIZE), torch.full((rows,), last))
        pages = int(own.max()) + 1, kv_heads, ops.PAGE_SIZE, size
        caches = [(random(*pages), random(*pages)) for _ in range(count)]
        shape = Shape(0, hidden, 1e-6, (LayerShape(heads, kv_heads, size, mlp, 0.125, 1e-6, 1e-6, 1e-6),) * count)
        rope = random(rows, 1, 2, size) / 2
        self.decoder = Decoder(shape, Weights(layers, None, None, None), rope, caches, [0] * count)
        self.attend = self.decoder.paged_attention(positions, places)

    def run(self):
        self.decoder.run_layers(self.residual, self.attend)

    def seconds(self, replays=REPLAYS):
        """For one layer."""
        (stream, pool), graph = _capture_setting(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self.run()
            graph.capture_begin(pool)
            self.run()
            graph.capture_end()
        # The pool lives as long as one of its graphs.
        Layers._last_graph = graph
        torch.cuda.synchronize()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / replays / len(self.decoder.cache)

"""CUDA graphs of one function at a few sizes, in one memory pool."""

from collections.abc import Callable
from typing import TypeVar

import torch

Size = TypeVar("Size")


def capture(steps: dict[Size, Callable[[], None]]) -> dict[Size, Callable[[], None]]:
    """Runs each step once, to build its kernels, and returns what replays it. Only one may replay at a time.

    The steps come from the smallest to the largest.
    """
    graphs = {size: torch.cuda.CUDAGraph() for size in steps}
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    for step in steps.values():
        step()
    torch.cuda.synchronize()
    # torch.compile frees cuBLAS's workspaces whenever it records, so the graphs must have theirs in their own pool.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        with torch.cuda.stream(stream):
            # The largest comes first, so that the others fit in its memory.
            for size in reversed(steps):
                # Not `torch.cuda.graph`, which empties the allocator's cache every time.
                graphs[size].capture_begin(pool, capture_error_mode="thread_local")
                try:
                    steps[size]()
                finally:
                    graphs[size].capture_end()
    finally:
        torch._C._cuda_clearCublasWorkspaces()
    return {size: graph.replay for size, graph in graphs.items()}

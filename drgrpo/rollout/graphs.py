"""CUDA graphs of one function at a few batch sizes, in one memory pool."""

from collections.abc import Callable, Sequence

import torch


def capture(step: Callable[[int], None], sizes: Sequence[int]) -> dict[int, torch.cuda.CUDAGraph]:
    """Runs `step` once at each size, to build its kernels, and records it. Only one graph may replay at a time."""
    graphs, pool, stream = {}, torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    for size in sizes:
        step(size)
    torch.cuda.synchronize()
    # torch.compile frees cuBLAS's workspaces whenever it records, so the graphs must have theirs in their own pool.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        with torch.cuda.stream(stream):
            # The largest comes first, so that the others fit in its memory.
            for size in sorted(sizes, reverse=True):
                graphs[size] = torch.cuda.CUDAGraph()
                # Not `torch.cuda.graph`, which empties the allocator's cache every time.
                graphs[size].capture_begin(pool, capture_error_mode="thread_local")
                try:
                    step(size)
                finally:
                    graphs[size].capture_end()
    finally:
        torch._C._cuda_clearCublasWorkspaces()
    return graphs

"""CUDA graphs that share their memory."""

import weakref
from collections.abc import Callable
from typing import TypeVar

import torch

Work = Callable[[], None]
Size = TypeVar("Size")

_pools: weakref.WeakSet["Pool"] = weakref.WeakSet()


class Pool:
    """Graphs on the current device, of which only one may replay at a time. They last as long as their replays."""

    def __init__(self) -> None:
        self._handle, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self.device, self.bytes = self._stream.device, 0
        _pools.add(self)

    def record(self, step: Work) -> Work:
        """What replays `step`, which does not run now. Record the largest first, so that the rest fit in its memory."""
        graph, reserved = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved()
        # torch.compile frees cuBLAS's workspaces whenever it records, so a graph must have its own in its pool.
        torch._C._cuda_clearCublasWorkspaces()
        with torch.cuda.stream(self._stream):
            # Not `torch.cuda.graph`, which empties the allocator's cache every time.
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
                torch._C._cuda_clearCublasWorkspaces()
        self.bytes += torch.cuda.memory_reserved() - reserved

        def replay(_counted: Pool = self) -> None:
            graph.replay()

        return replay


def capture(steps: dict[Size, Work]) -> dict[Size, Work]:
    """What replays each step, whose kernels must have run before. They come from the smallest up."""
    pool = Pool()
    replays = {size: pool.record(steps[size]) for size in reversed(steps)}
    return {size: replays[size] for size in steps}


def pooled_bytes(device: torch.device) -> int:
    """What graphs use as they replay. The allocator counts none of it as allocated."""
    return sum(pool.bytes for pool in _pools if device.index in (None, pool.device.index))

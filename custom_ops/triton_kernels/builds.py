"""Starts Triton's kernels, and builds them side by side before they are first needed.

One after another, their builds would hold up the first step. Most of a build is spent in LLVM, ptxas and the C
compiler, none of which holds Python's lock, so threads can do it.
"""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from typing import Any

import torch
from triton.runtime import driver

# For every kernel. Triton's default is changing, and our speeds and error bounds are those of fused multiply-adds.
OPTIONS = {"enable_fp_fusion": True}

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]
"""A kernel, its arguments and its options."""

_rehearsed: ContextVar[dict[tuple[Any, ...], Call] | None] = ContextVar("rehearsed", default=None)
_pending: list[Future[None]] = []


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Run on the device of the first argument."""
    if (calls := _rehearsed.get()) is not None:
        calls.setdefault((kernel.fn, _kind(arguments), *options.items()), (kernel, arguments, options))
        return
    if _pending:
        # A build that failed is tried again by its launch, which raises the error where it can be understood.
        wait(_pending)
        _pending.clear()
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **options, **OPTIONS)


@contextlib.contextmanager
def rehearsing() -> Iterator[None]:
    """Inside, `launch` runs nothing and leaves its outputs unwritten. At the end, its kernels' builds start."""
    calls: dict[tuple[Any, ...], Call] = {}
    token = _rehearsed.set(calls)
    try:
        yield
    finally:
        _rehearsed.reset(token)
    driver.active.get_current_target()  # Triton sets its driver up on first use, without a lock.
    builders = ThreadPoolExecutor(thread_name_prefix="drgrpo-build")
    for call in calls.values():
        # The first build hashes all of Triton, which the others would each do again if they did not wait for it.
        _pending.append(builders.submit(_build, *call, after=_pending[:1]))
    builders.shutdown(wait=False)


def _kind(x: Any) -> Any:
    """Equal for arguments that one build serves."""
    if isinstance(x, tuple):
        return tuple(map(_kind, x))
    return x.dtype if isinstance(x, torch.Tensor) else float if isinstance(x, float) else x


def _build(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any], after: list[Future[None]]) -> None:
    """Loads nothing onto the GPU, since another thread may be recording a CUDA graph."""
    wait(after)
    with torch.cuda.device_of(arguments[0]):
        built = kernel.warmup(*arguments, grid=(1,), **options, **OPTIONS)
    # Before Triton 3.7 each kernel has a launcher in C, which this leaves in the cache on disk.
    driver.active.launcher_cls(built.src, built.metadata)

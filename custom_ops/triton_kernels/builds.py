"""Starts the update's kernels, and builds them side by side before they are first needed.

One after another, their builds would hold up the first update. Most of a build is spent in LLVM, ptxas and the C
compiler, none of which holds Python's lock, so threads can do it while the first rollout runs.
"""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from typing import Any

import torch
from triton.runtime import driver

from .launching import OPTIONS

_builders: ContextVar[ThreadPoolExecutor | None] = ContextVar("builders", default=None)
_pending: list[Future[None]] = []


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Run on the device of the first argument."""
    if builders := _builders.get():
        _pending.append(builders.submit(_build, kernel, arguments, options | OPTIONS))
        return
    if _pending:
        # A build that failed is tried again by its launch, which raises the error where it can be understood.
        wait(_pending)
        _pending.clear()
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **options, **OPTIONS)


@contextlib.contextmanager
def rehearsing() -> Iterator[None]:
    """Inside, `launch` runs nothing and leaves its outputs unwritten. It starts the kernel's build, and returns."""
    driver.active.get_current_target()  # Triton sets itself up on first use, without a lock.
    builders = ThreadPoolExecutor(thread_name_prefix="drgrpo-build")
    token = _builders.set(builders)
    try:
        yield
    finally:
        _builders.reset(token)
        builders.shutdown(wait=False)


def _build(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """Loads nothing onto the GPU, since another thread may be recording a CUDA graph."""
    with torch.cuda.device_of(arguments[0]):
        built = kernel.warmup(*arguments, grid=(1,), **options)
    # Before Triton 3.7 each kernel has a launcher in C, which this leaves in the cache on disk.
    driver.active.launcher_cls(built.src, built.metadata)

"""Builds all the kernels of some work at once."""

import contextlib
from collections.abc import Iterator

from .cute_kernels.workers import building_in_workers


@contextlib.contextmanager
def building_ahead() -> Iterator[None]:
    """In here, on a GPU, a kernel may be built instead of run. Its result is then garbage."""
    from .triton_kernels.builds import rehearsing

    # Triton's builds wait until the end, so that all of CuteDSL's, which take longer, have started by then.
    with building_in_workers(), rehearsing():
        yield

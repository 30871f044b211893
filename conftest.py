"""What `tests/`, `compile_tests/` and `bench/` share."""

import os

import pytest
import torch

# Triton reads this as it is imported. Its interpreter runs the kernels' own source on the CPU.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available() or os.environ.get("DRGRPO_BENCH_DRY_RUN"):
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)

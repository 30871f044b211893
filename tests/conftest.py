import gc

import pytest
import torch

from tests import forks


def pytest_collection_finish():
    # Or every full collection walks all that the imports made, and trainers collect often.
    gc.freeze()


@pytest.fixture
def forked_workers(monkeypatch):
    """A study's workers then skip their imports, which take far longer than a tiny run."""
    if not torch.cuda.is_available():
        monkeypatch.setattr("drgrpo.experiments.workers._SPAWN", forks.context())

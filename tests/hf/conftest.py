from types import SimpleNamespace

import pytest
import torch

import custom_ops
import drgrpo


@pytest.fixture
def op_calls(monkeypatch):
    """The dtypes and the cache address of each call of the op."""
    calls, op = [], custom_ops.decode_attention

    def spy(q, k, v, cos, sin, k_cache, v_cache, *rest):
        dtypes = {tensor.dtype for tensor in (q, k, v, k_cache, v_cache)}
        calls.append(SimpleNamespace(dtypes=dtypes, address=k_cache.data_ptr()))
        return op(q, k, v, cos, sin, k_cache, v_cache, *rest)

    monkeypatch.setattr(custom_ops, "decode_attention", spy)
    return calls


@pytest.fixture
def engine_calls(monkeypatch):
    """The arguments of each call of an engine, and the autocast dtype that it ran under."""
    calls, generate = [], drgrpo.Engine.generate

    def spy(engine, prompt_ids, **options):
        autocast = [torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        calls.append(SimpleNamespace(prompt_ids=prompt_ids, autocast=autocast, **options))
        return generate(engine, prompt_ids, **options)

    monkeypatch.setattr(drgrpo.Engine, "generate", spy)
    return calls


@pytest.fixture
def nothing_reported_yet(monkeypatch):
    """A slow path is reported once in a process."""
    monkeypatch.delenv("DRGRPO_STRICT", raising=False)
    monkeypatch.setattr(custom_ops.backends, "_reported", set())

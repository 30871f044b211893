"""With `compile_layers`, the update's layers compile once, for all layers and all lengths."""

import contextlib
import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

from drgrpo.update import forward
from tests.update.helpers import distance, gradients, make_updater, saved_batch, small_model, varlen_on_the_cpu

OTHER_SHAPES = [
    {"prompt_lengths": [40, 17], "lengths": [[9, 9], [2, 8]], "rewards": [[1.0, 0.0]] * 2},
    {"prompt_lengths": [1], "lengths": [[1, 1]], "rewards": [[1.0, 0.0]]},
]


@pytest.fixture
def counter(monkeypatch):
    """Traces and partitions as Inductor does, and generates no code."""
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compile = functools.partial(torch.compile, backend=counter, fullgraph=True)
    monkeypatch.setattr(forward, "_compiled_steps", lambda: (compile(forward._run_layer), compile(forward._read_out)))
    return counter


@pytest.mark.parametrize(
    ("family", "layout", "settings", "graphs"),
    [
        ("qwen2", contextlib.nullcontext, {}, 2),
        # The reference takes a second pair, with no backward pass.
        ("qwen3", varlen_on_the_cpu, {"lora_rank": 4, "beta": 0.1, "gradient_checkpointing": True}, 4),
        # A layer with a window is another graph.
        ("gemma3_text", contextlib.nullcontext, {}, 3),
        ("gemma3_text", varlen_on_the_cpu, {}, 3),
    ],
)
def test_a_layer_and_the_read_out_compile_once(counter, family, layout, settings, graphs):
    def model():
        # The padding id's embedding is zero, and a prompt of it alone would give an adapter no gradient.
        types = {"layer_types": ["sliding_attention"] * 2 + ["full_attention"]} if "gemma" in family else {}
        return small_model(family, attn_implementation="drgrpo", num_hidden_layers=3, pad_token_id=None, **types)

    with layout():
        compiled, eager = (make_updater(model(), compile_layers=on, **settings) for on in (True, False))
    for shape in [{}, *OTHER_SHAPES]:
        batch = saved_batch(model(), **shape)
        batch.advantages += 0.25  # Or two equal answers would cancel.
        batch.step(compiled), batch.step(eager)
        assert distance(gradients(compiled), gradients(eager)) < 1e-4
        assert counter.frame_count == graphs
    batch.advantages.zero_()
    batch.step(compiled)
    assert counter.frame_count == graphs


def test_the_count_catches_lengths_that_are_compiled_in(counter, monkeypatch):
    monkeypatch.setattr(torch._dynamo, "maybe_mark_dynamic", lambda *_: None)
    updater = make_updater(small_model(), compile_layers=True)
    for shape in ({}, OTHER_SHAPES[0]):
        saved_batch(small_model(), **shape).step(updater)
    assert counter.frame_count > 2


@pytest.mark.gpu
def test_inductor_with_the_attention_kernels_compiles_once_and_agrees():
    torch._dynamo.reset()
    counters.clear()
    fast = make_updater(small_model(device="cuda"), dtype="bfloat16", compile_layers=True)
    plain = make_updater(small_model(device="cuda"), implementation="stock")
    long = {"prompt_lengths": [200, 129], "lengths": [[300, 150], [2, 257]], "rewards": [[1.0, 0.0]] * 2}
    for shape in [{}, long, OTHER_SHAPES[0]]:
        batch = saved_batch(small_model(device="cuda"), **shape)
        batch.step(fast), batch.step(plain)
        assert distance(gradients(fast), gradients(plain)) < 0.1
        assert counters["stats"]["unique_graphs"] == 2

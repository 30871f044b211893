"""The engine's decode step, from the embedding to the decision to stop, is one graph of registered ops."""

import contextlib
from collections import Counter

import torch
from torch._dynamo.testing import CompileCounterWithBackend

import custom_ops
import drgrpo
from drgrpo.rollout.runner import Runner
from drgrpo.utils import cuda_graphs
from tests.models import tiny_model


def test_the_step_compiles_whole_and_gives_the_same_rollout(device, monkeypatch):
    model = tiny_model("qwen3", device=device, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32)

    def roll_out():
        return drgrpo.Engine(model).generate([[5, 6, 7], [8]], n=2, max_new_tokens=6, seed=0, eos_token_id=())

    expected = roll_out()
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(Runner, "step", torch.compile(Runner.step, backend=counter, fullgraph=True))
    # On either device the engine takes a GPU's path, and calls the steps in the place of their graphs.
    monkeypatch.setattr(custom_ops, "has_kernels", lambda _: True)
    monkeypatch.setattr(custom_ops, "building_ahead", contextlib.nullcontext)
    monkeypatch.setattr(cuda_graphs, "capture", lambda steps: steps)
    found = roll_out()

    assert torch.equal(found.tokens, expected.tokens)
    torch.testing.assert_close(found.logprobs, expected.logprobs)
    # Once for the warm-up's layer and once for the whole, of a single row and of any number.
    assert len(counter.graphs) <= 4
    graph = counter.graphs[-1]
    ops = Counter(str(node.target).split(".")[1] for node in graph.graph.nodes if str(node.target).startswith("drgrpo"))
    assert ops == {"norm_linear": 4, "add_linear": 4, "paged_attention": 2, "rms_norm": 1, "sample": 1, "advance": 1}

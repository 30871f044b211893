"""The ops of recurrent layers pass `opcheck`, build for each card with no GPU, and keep a decode step one graph."""

from collections import Counter

import pytest
import torch

from compile_tests.triton_builds import built_by
from tests.custom_ops.recurrent_cases import call_every_kernel, every_case

ARCHITECTURES = 80, 90, 120
NAMES = list(every_case())


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(device, name):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    arguments = tuple(every_case(dtype=dtype, device=device)[name][-1])
    arguments[0].requires_grad_(f"{name}_backward" in NAMES)
    torch.library.opcheck(getattr(torch.ops.drgrpo, name).default, arguments)


def test_a_hybrids_step_is_one_graph_of_ops():
    from drgrpo import Engine
    from tests.models import tiny_model

    engine, ops = Engine(tiny_model("qwen3_5_text")), Counter()
    engine.generate([[5, 6, 7]], max_new_tokens=1)

    def count(graph, _):
        ops.update(str(node.target).split(".")[1] for node in graph.graph.nodes if "drgrpo" in str(node.target))
        return graph

    torch.compile(engine._fused.runner.step, backend=count, fullgraph=True)(2)
    once = "causal_conv", "gated_delta", "gated_norm", "paged_attention", "rms_norm", "sample", "advance"
    assert ops == {"norm_linear": 4, "add_linear": 4} | dict.fromkeys(once, 1)


def test_the_kernels_build():
    pytest.importorskip("triton")
    kernels = *NAMES[:-1], "conv_total_grad", "conv_input_grad"
    built = built_by(call_every_kernel, ARCHITECTURES)
    assert built == {f"{name}_kernel-{arch}" for name in kernels for arch in ARCHITECTURES}

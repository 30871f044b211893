"""The ops of recurrent layers pass `opcheck`, build for each card with no GPU, and keep a decode step one graph."""

import os
import subprocess
import sys
from collections import Counter
from unittest import mock

import pytest
import torch

from custom_ops import backends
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


def build_for_each_card():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    from custom_ops.triton_kernels.builds import OPTIONS

    built = []

    def build(kernel, _grid, *arguments, num_warps=4, **constants):
        given = dict(zip(kernel.arg_names, arguments, strict=False))
        # A kernel's first case is built for every card, and its others for Hopper.
        for arch in [90] if kernel in built else ARCHITECTURES:
            fixed = constants | {name: None for name, x in given.items() if x is None} | {"DEPENDENT": arch >= 90}
            signature = {name: "constexpr" if name in fixed else mangle_type(given[name]) for name in kernel.arg_names}
            source = ASTSource(kernel, signature, fixed)
            assert triton.compile(source, GPUTarget("cuda", arch, 32), OPTIONS | {"num_warps": num_warps}).asm["cubin"]
            print(f"{kernel.__name__}-{arch}")
        built.append(kernel)

    backends.triton_or_torch = lambda _: "triton"
    with mock.patch("custom_ops.triton_kernels.launching.launch", build):
        call_every_kernel("cpu")


def test_the_kernels_build():
    """In a new process, since this one may have Triton's interpreter on."""
    pytest.importorskip("triton")
    environment = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-P", __file__], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    kernels = *NAMES[:-1], "conv_total_grad", "conv_input_grad"
    assert set(done.stdout.split()) == {f"{name}_kernel-{arch}" for name in kernels for arch in ARCHITECTURES}


if __name__ == "__main__":
    build_for_each_card()

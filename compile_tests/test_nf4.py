"""The NF4 ops pass `opcheck`, and build for each card with no GPU."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from custom_ops import backends
from tests.custom_ops.nf4_cases import call_every_kernel, every_case

ARCHITECTURES = 80, 90, 120
NAMES = list(every_case())


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(device, name):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    torch.library.opcheck(getattr(torch.ops.drgrpo, name).default, every_case(dtype=dtype, device=device)[name])


def build_for_each_card():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    from custom_ops.triton_kernels.builds import OPTIONS

    built = []

    def build(kernel, _grid, *arguments, **constants):
        given = dict(zip(kernel.arg_names, arguments, strict=False))
        # As at a launch. Only aligned loads are pipelined.
        aligned = {(place,): [["tt.divisibility", 16]] for place, x in enumerate(arguments) if torch.is_tensor(x)}
        # A kernel's first case is built for every card, and its other for Hopper.
        for arch in [90] if kernel in built else ARCHITECTURES:
            fixed = constants | {name: None for name, x in given.items() if x is None} | {"DEPENDENT": arch >= 90}
            signature = {name: "constexpr" if name in fixed else mangle_type(given[name]) for name in kernel.arg_names}
            result = triton.compile(ASTSource(kernel, signature, fixed, aligned), GPUTarget("cuda", arch, 32), OPTIONS)
            assert result.asm["cubin"] and result.metadata.shared <= 99 << 10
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
    kernels = "dequantize", "nf4_linear", "add_splits"
    assert set(done.stdout.split()) == {f"{name}_kernel-{arch}" for name in kernels for arch in ARCHITECTURES}


if __name__ == "__main__":
    build_for_each_card()

"""The NF4 ops pass `opcheck`, and build for each card with no GPU."""

import pytest
import torch

from compile_tests.triton_builds import built_by
from tests.custom_ops.nf4_cases import call_every_kernel, every_case

ARCHITECTURES = 80, 90, 120
NAMES = list(every_case())


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(device, name):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    torch.library.opcheck(getattr(torch.ops.drgrpo, name).default, every_case(dtype=dtype, device=device)[name])


def test_the_kernels_build():
    pytest.importorskip("triton")
    kernels = "dequantize", "nf4_linear", "add_splits"
    built = built_by(call_every_kernel, ARCHITECTURES, aligned=True)
    assert built == {f"{name}_kernel-{arch}" for name in kernels for arch in ARCHITECTURES}

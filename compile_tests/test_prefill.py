"""The kernels of `prefill_attention` build for each card with no GPU, within the least shared memory of any."""

import pytest
import torch

import custom_ops
from compile_tests.triton_builds import built_by
from tests.custom_ops.cases import prefill_case

ARCHITECTURES = 80, 90, 120


def call_every_kernel(device):
    custom_ops.prefill_attention(*prefill_case(size=128, dtype=torch.bfloat16, device=device))


def test_the_kernels_build():
    pytest.importorskip("triton")
    built = built_by(call_every_kernel, ARCHITECTURES, aligned=True)
    assert built == {f"{name}_kernel-{arch}" for name in ("store", "prefill") for arch in ARCHITECTURES}

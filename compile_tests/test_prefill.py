"""The kernels of `prefill_attention` build for each card with no GPU, within the least shared memory of any."""

import pytest
import torch

import custom_ops
from compile_tests.triton_builds import build_for_each_card, built_by
from tests.custom_ops.cases import prefill_case

ARCHITECTURES = 80, 90, 120


def call_every_kernel(device):
    custom_ops.prefill_attention(*prefill_case(size=128, dtype=torch.bfloat16, device=device))


def test_the_kernels_build():
    pytest.importorskip("triton")
    assert built_by(__file__) == {f"{name}_kernel-{arch}" for name in ("store", "prefill") for arch in ARCHITECTURES}


if __name__ == "__main__":
    build_for_each_card(call_every_kernel, ARCHITECTURES, aligned=True)

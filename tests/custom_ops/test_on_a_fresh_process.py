"""What needs a process of its own on a GPU: compute-sanitizer, and the cache of compiled kernels."""

import sys

import pytest
import torch

import custom_ops
from custom_ops import backends, linear
from tests.custom_ops import cases
from tests.custom_ops.sanitizer import assert_clean, run_module

pytestmark = pytest.mark.gpu
MODULE = "tests.custom_ops.test_on_a_fresh_process"
ON_GPU = {"dtype": torch.bfloat16, "device": "cuda"}


def attend():
    print(custom_ops.decode_attention(*cases.dense_case(2, length=2001, slot=2000, **ON_GPU)).float().sum().item())


def call_every_kernel():
    attend()
    custom_ops.decode_attention(*cases.dense_case(3, length=33, slot=32, **ON_GPU))
    custom_ops.paged_attention(*cases.paged_case(group=13, size=128, width=40, **ON_GPU))
    for rows, width in ((128, 34), (1024, 2)):
        custom_ops.paged_attention(*cases.grouped_case(rows, width=width, **ON_GPU))
    custom_ops.paged_attention(*cases.grouped_case(8, group=4, size=256, **ON_GPU))
    custom_ops.prefill_attention(*cases.prefill_case(size=96, window=40, **ON_GPU))
    x, weight, bias = (torch.randn(shape, **ON_GPU) for shape in ((21, 712), (400, 712), (400,)))
    custom_ops.rms_norm(x, weight[0], 0.1)
    custom_ops.add_rms_norm(x, weight[0], 0.1, x.clone())
    custom_ops.sample(*cases.sampling_case(torch.randn(3, 5001, **ON_GPU), top_p=0.9, top_k=50))
    custom_ops.advance(*cases.advance_case("cuda"))
    custom_ops.accumulate(x.float(), x)
    rows, targets = backends.triton_or_reference("logprob", x.device), torch.arange(3, device="cuda")
    for logits in (torch.randn(3, vocabulary, **ON_GPU) for vocabulary in (9001, 9008)):
        scores, _, logsumexp = rows.score_rows(logits, targets, 0.7)
        rows.differentiate_rows(logits, targets, logsumexp, scores, 0.7)
    for tile in [(16, 24, 1), (64, 32, 4)] if torch.cuda.get_device_capability()[0] == 9 else []:
        linear._tiling = cases.tiled_as(tile)
        custom_ops.norm_linear(x, weight, bias, 0.1, True)
        custom_ops.plain_linear(x, weight, None)
        custom_ops.add_linear(x, weight, None, torch.zeros(21, 400, **ON_GPU))
    torch.cuda.synchronize()


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_clean_under_compute_sanitizer(tool):
    assert_clean(MODULE, tool, "call_every_kernel")


def test_a_build_is_kept_on_disk_and_made_again_if_damaged(tmp_path):
    first = run_module(MODULE, "attend", DRGRPO_CACHE_DIR=str(tmp_path))
    (library,) = tmp_path.iterdir()
    written = library.stat().st_mtime_ns
    assert run_module(MODULE, "attend", DRGRPO_CACHE_DIR=str(tmp_path)).stdout == first.stdout
    assert library.stat().st_mtime_ns == written
    library.write_bytes(b"damaged")
    third = run_module(MODULE, "attend", DRGRPO_CACHE_DIR=str(tmp_path))
    assert third.stdout == first.stdout and "again, because it did not load" in third.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]]()

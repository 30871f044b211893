"""`opcheck` holds each op's schema, declared mutation and fake implementation against what it does."""

import pytest
import torch

import custom_ops
from tests.custom_ops import cases, nf4_cases, recurrent_cases
from tests.custom_ops.training_cases import OPS


def arguments_for(device):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32

    def random(*shape):
        return torch.randn(shape, device=device).to(dtype)

    def without_nan(case):
        return case._replace(k_cache=case.k_cache.nan_to_num(), v_cache=case.v_cache.nan_to_num())

    dense = without_nan(cases.dense_case(dtype=dtype, device=device))
    paged = cases.paged_case, cases.grouped_case
    return {
        "decode_attention": [dense, dense._replace(mask=None)],
        "paged_attention": [without_nan(make(dtype=dtype, device=device)) for make in paged],
        "prefill_attention": [without_nan(cases.prefill_case(dtype=dtype, device=device))],
        "norm_linear": [(random(8, 96), random(64, 96), random(64), 0.1, gated) for gated in (False, True)],
        "add_linear": [(random(8, 96), random(64, 96), None, random(8, 64))],
        "plain_linear": [(random(8, 96), random(64, 96), random(64))],
        "rms_norm": [(random(3, 4, 16), random(4, 16), 0.1)],
        "add_rms_norm": [(random(3, 16), random(16), 0.1, random(3, 16))],
        "accumulate": [(random(8, 96).float(), random(8, 96))],
        "sample": [cases.sampling_case(random(4, 1500), top_p=0.9)],
        "advance": [cases.advance_case(device)],
    }


NAMES = list(arguments_for(torch.device("cpu")))


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(device, name):
    for arguments in arguments_for(device)[name]:
        torch.library.opcheck(getattr(custom_ops, name), tuple(arguments))


def test_no_op_is_left_out():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("drgrpo::")}
    # Those of the update have tests of their own, with gradients.
    names = *NAMES, *OPS, *recurrent_cases.every_case(), *nf4_cases.every_case()
    assert {name for name in registered if "logprobs" not in name} == {f"drgrpo::{name}" for name in names}

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import custom_ops
from custom_ops import backends
from tests.custom_ops.cases import BFLOAT16, KERNEL_DEVICE, assert_within_twice

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BFLOAT16])


@pytest.fixture(params=["torch", "triton"], autouse=True)
def backend(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(backends, "triton_or_torch", lambda _: request.param)


def random(*shape, dtype):
    return (3 * torch.randn(shape, device=KERNEL_DEVICE)).to(dtype)


def stock_norm(x, weight):
    return torch.func.functional_call(LlamaRMSNorm(1, eps=0.1), {"weight": weight}, x)


def test_add_rms_norm(dtype):
    x, residual, weight = random(5, 896, dtype=dtype), random(5, 896, dtype=dtype), random(896, dtype=dtype)
    total = x + residual
    result = custom_ops.add_rms_norm(x, residual, weight, 0.1)
    assert torch.equal(residual, total)
    assert_within_twice(result, stock_norm(total, weight), stock_norm(total.float(), weight.float()))


def test_rms_norm_of_each_head_in_a_view(dtype):
    x, weight = random(3, 8, 24, dtype=dtype)[:, :6], random(6, 24, dtype=dtype)
    result = custom_ops.rms_norm(x, weight, 0.1)
    assert_within_twice(result, stock_norm(x, weight), stock_norm(x.float(), weight.float()))


def test_swiglu(dtype):
    gate, up = random(2, 3, 1100, dtype=dtype)
    result = custom_ops.swiglu(torch.cat((gate, up), dim=1))
    assert_within_twice(result, F.silu(gate) * up, F.silu(gate.double()) * up.double())

import pytest
import torch

import custom_ops
from custom_ops import backends
from tests.custom_ops.cases import KERNEL_DEVICE


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (32, 64), (71, 59)])
def test_the_sum_is_exact_in_float32_and_its_neighbours_are_left_alone(monkeypatch, backend, dtype, shape):
    monkeypatch.setattr(backends, "triton_or_torch", lambda _: backend)
    generator = torch.Generator().manual_seed(0)
    addend = torch.randn(shape[::-1], generator=generator).to(KERNEL_DEVICE, dtype).T
    buffer = torch.randn(addend.numel() + 8, generator=generator).to(KERNEL_DEVICE)
    expected = buffer + torch.nn.functional.pad(addend.float().flatten(), (4, 4))
    custom_ops.accumulate(buffer[4:-4].view(shape), addend)
    assert torch.equal(buffer, expected)


@pytest.mark.parametrize("total", [torch.zeros(3, 2), torch.zeros(2, 3).bfloat16(), torch.zeros(3, 2).T])
def test_a_total_of_another_shape_or_dtype_or_with_gaps_is_refused(total):
    with pytest.raises(ValueError, match="total must be"):
        custom_ops.accumulate(total, torch.zeros(2, 3))

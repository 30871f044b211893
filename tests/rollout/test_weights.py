import pytest
import torch

from drgrpo.rollout import weights


@pytest.mark.parametrize("has_gains", [False, True])
@pytest.mark.parametrize("target_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("adapter_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_several_adapters_are_merged_to_the_targets_precision(device, adapter_dtype, target_dtype, has_gains):
    torch.manual_seed(0)

    def drawn(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, device=device).to(dtype)

    base, order, gains = drawn(12, 16), torch.randperm(12, device=device)[:8], drawn(16) if has_gains else None
    adapters = tuple((r / 16, drawn(12, r, dtype=adapter_dtype), drawn(r, 16, dtype=adapter_dtype)) for r in (2, 3))
    target = torch.full((8, 16), torch.nan, dtype=target_dtype, device=device)
    weights._merge(target, weights._Part(base, adapters, gains, order=order))

    expected = base.double() + sum(scale * up.double() @ down.double() for scale, up, down in adapters)
    expected = expected[order] * (gains if has_gains else 1)
    assert (target - expected).norm() < torch.finfo(target_dtype).eps * expected.norm()

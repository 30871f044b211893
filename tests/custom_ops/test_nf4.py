"""The NF4 ops, against bitsandbytes and against each other."""

import pytest
import torch

import custom_ops
from custom_ops import backends
from drgrpo.models.nf4 import nf4_of
from tests.custom_ops.cases import BFLOAT16, KERNEL_DEVICE, assert_within_twice
from tests.custom_ops.nf4_cases import every_case, nf4_weight
from tests.custom_ops.sanitizer import assert_clean


def written_out(weight, dtype):
    out = torch.full(weight.shape, torch.nan, dtype=dtype, device=weight.codes.device)
    custom_ops.dequantize_nf4(out, *weight)
    return out


def check_product(weight, rows, dtype):
    """Into the middle columns of a wider matrix."""
    (columns, inner), options = weight.shape, {"dtype": dtype, "device": KERNEL_DEVICE}
    x, before = torch.randn(rows, inner, **options), torch.randn(rows, columns + 32, **options)
    matrix, after = written_out(weight, dtype), before.clone()
    custom_ops.add_nf4_linear(x, after[:, 16:-16], *weight)
    start = before[:, 16:-16]
    assert_within_twice(after[:, 16:-16], start + x @ matrix.T, start.double() + x.double() @ matrix.double().T)
    assert after[:, :16].equal(before[:, :16]) and after[:, -16:].equal(before[:, -16:])


@pytest.mark.parametrize("backend", ["torch", "triton"])
class TestEachBackend:
    @pytest.fixture(autouse=True)
    def serve(self, backend, monkeypatch):
        monkeypatch.setattr(backends, "triton_or_torch", lambda _: backend)
        torch.manual_seed(0)

    @pytest.mark.parametrize(("is_double", "storage"), [(True, torch.uint8), (False, torch.bfloat16)])
    def test_weights_are_those_of_bitsandbytes(self, is_double, storage):
        bnb = pytest.importorskip("bitsandbytes")
        layer = bnb.nn.LinearNF4(320, 70, compress_statistics=is_double, quant_storage=storage).to(KERNEL_DEVICE)
        expected = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        torch.testing.assert_close(written_out(nf4_of(layer), torch.float32), expected, rtol=1e-6, atol=0)

    @pytest.mark.parametrize("dtype", [torch.float16, BFLOAT16])
    @pytest.mark.parametrize(("rows", "is_double"), [(1, True), (17, False), (70, True), (129, True)])
    def test_product(self, rows, is_double, dtype):
        check_product(nf4_weight(is_double=is_double, device=KERNEL_DEVICE), rows, dtype)

    def test_product_in_float32(self):
        check_product(nf4_weight(8, 128, device=KERNEL_DEVICE), 3, torch.float32)

    @pytest.mark.parametrize("dtype", [torch.float16, BFLOAT16])
    def test_the_product_multiplies_by_the_very_weights_that_are_written_out(self, dtype):
        weight, identity = nf4_weight(40, 128, device=KERNEL_DEVICE), torch.eye(128, dtype=dtype, device=KERNEL_DEVICE)
        out = identity.new_zeros(128, 40)
        custom_ops.add_nf4_linear(identity, out, *weight)
        assert out.T.equal(written_out(weight, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1024, 4096), (12288, 4096), (4096, 12288)], ids=str)
def test_product_at_the_shapes_of_an_8b_model(shape):
    torch.manual_seed(0)
    weight = nf4_weight(*shape, device="cuda")
    for rows in (8, 64):
        check_product(weight, rows, torch.bfloat16)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, torch.zeros(3, 512), "x must be"),
        (1, torch.zeros(136, 3).T, "a row of out must be contiguous"),
        (2, torch.zeros(136, 40, dtype=torch.uint8), "whole blocks"),
        (4, torch.zeros(1224), "scales must be"),
        (6, torch.zeros(4), "group_scales must be"),
        (7, None, "must come with"),
    ],
)
def test_a_shape_that_a_kernel_would_trust_is_checked(place, value, message):
    case = list(every_case()["add_nf4_linear"])
    case[place] = value
    with pytest.raises(ValueError, match=message):
        custom_ops.add_nf4_linear(*case)


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_clean_under_compute_sanitizer(tool):
    assert_clean("tests.custom_ops.nf4_cases", tool)

"""The products and the norm, against transformers' modules."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import custom_ops
from custom_ops import backends, linear, tiling
from tests.custom_ops.cases import BFLOAT16, KERNEL_DEVICE, ON_GPU, assert_within_twice, tiled_as

EPS = 0.1
needs_sm_90 = pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability()[0] != 9, reason="needs sm_90")


def random(*shape, dtype):
    return (3 * torch.randn(shape, device=KERNEL_DEVICE)).to(dtype)


def stock_norm(x, weight):
    return torch.func.functional_call(LlamaRMSNorm(1, eps=EPS), {"weight": weight}, x)


def stock(kind, x, weight, bias, residual):
    if kind in ("added", "plain"):
        return residual * (kind == "added") + F.linear(x, weight, bias)
    product = F.linear(stock_norm(x, torch.ones_like(x[0])), weight, bias)
    gate, up = product.chunk(2, 1)
    return product if kind == "normed" else (F.gelu(gate, approximate="tanh") if kind == "gelu" else F.silu(gate)) * up


def ours(kind, x, weight, bias, residual):
    if kind == "added":
        custom_ops.add_linear(x, weight, bias, residual)
        return residual
    if kind == "plain":
        return custom_ops.plain_linear(x, weight, bias)
    return custom_ops.norm_linear(x, weight, bias, EPS, kind != "normed", kind == "gelu")


def check_product(kind, rows, columns, inner, dtype=torch.bfloat16, biased=True):
    torch.manual_seed(0)
    x, weight = (
        random(rows, inner, dtype=dtype),
        random(columns * (1 + (kind in ("gated", "gelu"))), inner, dtype=dtype),
    )
    # A residual stream has a few dimensions that dwarf the rest, and rows of very different sizes.
    x[::3, 5] *= 100
    x[1::3] /= 30
    case = (
        x,
        weight / inner**0.5,
        random(len(weight), dtype=dtype) if biased else None,
        random(rows, columns, dtype=dtype),
    )
    plain, exact = stock(kind, *case), stock(kind, *(None if t is None else t.double() for t in case))
    result = ours(kind, *case)
    for part in range(min(rows, 3)):
        assert_within_twice(result[part::3], plain[part::3], exact[part::3])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BFLOAT16])
@pytest.mark.parametrize("backend", ["torch", "triton"])
class TestAroundTheLibrarysProduct:
    @pytest.fixture(autouse=True)
    def serve(self, backend, monkeypatch):
        monkeypatch.setattr(backends, "triton_or_torch", lambda _: backend)
        monkeypatch.setattr(linear, "_tiling", lambda *_: None)

    @pytest.mark.parametrize("kind", ["normed", "gated", "gelu", "added", "plain"])
    def test_product(self, kind, dtype):
        check_product(kind, 4, 1100, 72, dtype)

    def test_rms_norm_of_each_head_in_a_view(self, dtype):
        x, weight = random(3, 8, 24, dtype=dtype)[:, :6], random(6, 24, dtype=dtype)
        result = custom_ops.rms_norm(x, weight, EPS)
        assert_within_twice(result, stock_norm(x, weight), stock_norm(x.float(), weight.float()))

    def test_rms_norm_added_to_a_residual(self, dtype):
        x, weight, residual = (random(*shape, dtype=dtype) for shape in ((3, 72), (72,), (3, 72)))
        plain, exact = residual + stock_norm(x, weight), residual + stock_norm(x.float(), weight.float())
        custom_ops.add_rms_norm(x, weight, EPS, residual)
        assert_within_twice(residual, plain, exact)


@pytest.mark.gpu
@needs_sm_90
@pytest.mark.parametrize("kind", ["normed", "gated", "gelu", "added", "plain"])
class TestCuteKernel:
    @pytest.fixture(autouse=True)
    def strict(self, monkeypatch):
        monkeypatch.setenv("DRGRPO_STRICT", "1")

    @pytest.mark.parametrize("tile", [(8, 24, 1), (32, 32, 4), (128, 64, 8)], ids=str)
    def test_edges_and_a_ring_that_wraps(self, kind, tile, monkeypatch):
        monkeypatch.setattr(linear, "_tiling", tiled_as(tile))
        for rows, columns, inner in [(1, 256, 8), (5, 200, 72), (67, 8, 896), (300, 1160, 2056)]:
            check_product(kind, rows, columns, inner)

    @pytest.mark.parametrize("rows", [8, 64, 256])
    def test_as_chosen_for_a_real_layer(self, kind, rows):
        shape = {"normed": (1152, 896), "gated": (4864, 896), "gelu": (2560, 960)}.get(kind, (896, 4864))
        assert tiling.choose({"gelu": "gated", "plain": "added"}.get(kind, kind), rows, *shape, 132)
        check_product(kind, rows, *shape, biased=kind == "normed")


@pytest.mark.parametrize("processors", [16, 78, 114, 132])
def test_any_shape_gets_a_tiling_that_the_kernel_can_run(processors):
    kinds, sizes = ("normed", "gated", "added"), (8, 72, 960, 2560, 28_672)
    for kind, rows, columns, inner in itertools.product(kinds, (1, 24, 128), sizes, sizes):
        spec, stages = tiling.choose(kind, rows, columns, inner, processors)
        assert (spec.normed, spec.gated) == (kind != "added", kind == "gated")
        assert spec.rows % 8 == spec.columns % (8 * spec.splits) == 0 and spec.parts * spec.columns <= 256
        assert 2 <= stages <= 63 and stages * spec.stage_bytes + max(spec.inbox_bytes, 16 << 10) < 226 << 10


def test_the_table_holds_only_what_the_kernel_can_run_and_serves_only_its_card():
    for name, entries in tiling.table().items():
        kind, (columns, inner) = name.split()[0], map(int, name.split()[1].split("x"))
        assert list(entries) == sorted(entries, key=int)
        for rows, entry in ((int(rows), entry) for rows, entry in entries.items() if entry):
            spec, stages = tiling.choose(kind, rows, columns, inner, 132)
            assert [*spec[:3], stages] == entry
            assert spec.rows % 8 == spec.columns % (8 * spec.splits) == 0 and 2 <= stages <= 63
        assert tiling.choose(kind, 8, columns, inner, 114) == tiling.ranked(kind, 8, columns, inner, 114)[0]


def test_what_arithmetic_bounds_or_the_kernel_cannot_store_goes_to_cublas():
    assert tiling.choose("gated", 256, 4864, 896, 132)
    for rows, columns, inner in [(4096, 64, 64), (256, 12_288, 4096), (8, 4866, 896)]:
        assert tiling.choose("gated", rows, columns, inner, 132) is None


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 8), (4, 9), (4,), (2, 4)], r"weight must be torch.float32 \[4, 8\]"),
        ([(2, 8), (4, 8), (3,), (2, 4)], "bias must be"),
        ([(2, 8), (4, 8), (4,), (3, 4)], "residual must be"),
    ],
)
def test_bad_arguments_are_named(shapes, message):
    with pytest.raises(ValueError, match=message):
        custom_ops.add_linear(*map(torch.zeros, shapes))

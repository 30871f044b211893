import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import custom_ops
from custom_ops import backends
from custom_ops.reference import attention as reference
from custom_ops.reference import prefill
from tests.custom_ops.cases import (
    BFLOAT16,
    KERNEL_DEVICE,
    Dense,
    Paged,
    Prefill,
    assert_within_twice,
    dense_case,
    grouped_case,
    paged_case,
    prefill_case,
    widened,
)
from tests.models import SMOLLM2

CUTE = pytest.param("cute", marks=pytest.mark.gpu)
OPS = {
    Dense: (custom_ops.decode_attention, reference.decode_attention),
    Paged: (custom_ops.paged_attention, reference.paged_attention),
    Prefill: (custom_ops.prefill_attention, prefill.attention),
}


@pytest.fixture
def serve(monkeypatch):
    """Makes a back end serve the ops. CuteDSL is the default on a GPU, so there leaving it is made an error."""

    def choose(backend):
        monkeypatch.setenv("DRGRPO_STRICT", "1")
        if backend != "cute":
            monkeypatch.setattr(backends, "cute_or_next", lambda *_: backend)

    return choose


def check_against_reference(case):
    op, oracle = OPS[type(case)]
    plain, exact = widened(case, None), widened(case)
    assert_within_twice(op(*case), oracle(*plain), oracle(*exact))
    assert torch.equal(case.k_cache.isnan(), exact.k_cache.isnan())
    assert_within_twice(*(x.k_cache.nan_to_num() for x in (case, plain, exact)))
    torch.testing.assert_close(case.v_cache, plain.v_cache, rtol=0, atol=0, equal_nan=True)


def test_reference_equals_transformers_rope_write_and_sdpa():
    case = dense_case()
    keys, values = case.k_cache.nan_to_num(), case.v_cache.nan_to_num()
    q, k = apply_rotary_pos_emb(case.q[:, :, None], case.k[:, :, None], case.cos[:, None], case.sin[:, None])
    keys[:, :, 70], values[:, :, 70] = k[:, :, 0], case.v
    mask = (case.mask & (torch.arange(80) <= 70))[:, None, None]
    expected = F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)[:, :, 0]
    torch.testing.assert_close(custom_ops.decode_attention(*case), expected)
    torch.testing.assert_close(case.k_cache.nan_to_num(), keys)


def test_paged_reference_equals_the_dense_one_row_by_row():
    case = paged_case()
    before = widened(case, None)
    result = custom_ops.paged_attention(*case)
    for row in range(3):
        caches = (x[case.page_table[row]].transpose(0, 1).flatten(1, 2)[None] for x in before[5:7])
        mask = torch.arange(128)[None] >= case.first[row]
        token = (x[row : row + 1] for x in case[:5])
        torch.testing.assert_close(
            result[row], reference.decode_attention(*token, *caches, case.slot[row], mask, 0.125)[0]
        )
    assert not result[3].any()


@pytest.mark.parametrize("window", [40, 1000])
def test_prefill_equals_decoding_a_token_at_a_time(window):
    case = prefill_case(window=window)
    other, expected = widened(case, None), torch.zeros_like(case.q)
    for row, (start, length) in enumerate(zip(case.starts.tolist(), case.lengths.tolist(), strict=True)):
        for step in range(length):
            token, slot = (x[start + step, None] for x in case[:5]), case.slot[row, None] + step
            places = case.page_table[row, None], case.first[row].maximum(slot - window + 1), slot
            expected[start + step] = reference.paged_attention(*token, *other[5:7], *places, 0.125, None, *case[-2:])
    torch.testing.assert_close(custom_ops.prefill_attention(*case), expected)
    torch.testing.assert_close(case[5:7], other[5:7], equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BFLOAT16])
@pytest.mark.parametrize(
    ("group", "size", "window", "normed"), [(2, 64, 1000, False), (1, 24, 5, True), (1, 256, 70, True)]
)
def test_prefill_kernels(monkeypatch, group, size, window, normed, dtype):
    monkeypatch.setattr(backends, "triton_or_torch", lambda _: "triton")
    check_against_reference(prefill_case(group, size, window, normed, dtype, KERNEL_DEVICE))


@pytest.mark.parametrize("make", [dense_case, paged_case])
@pytest.mark.parametrize(
    ("group", "size", "dtype"),
    [
        (7, 64, torch.float32),
        (1, 80, torch.float16),
        (20, 8, torch.float32),
        pytest.param(3, 96, torch.bfloat16, marks=pytest.mark.gpu),
        (4, 256, torch.float16),
    ],
)
def test_triton_kernel(serve, make, group, size, dtype):
    serve("triton")
    check_against_reference(make(group=group, size=size, dtype=dtype, device=KERNEL_DEVICE))


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_gains_are_a_norm_of_each_head_before_rope(serve, backend):
    serve(backend)
    case = grouped_case(rows=5, size=16, device=KERNEL_DEVICE)
    q, k = (F.rms_norm(x, (16,), eps=case.eps) * gains for x, gains in zip(case, case.gains.split(4), strict=False))
    by_hand = widened(case._replace(q=q, k=k, gains=None), None)
    torch.testing.assert_close(custom_ops.paged_attention(*case), reference.paged_attention(*by_hand))
    torch.testing.assert_close(case.k_cache, by_hand.k_cache, equal_nan=True)


def test_triton_kernel_takes_an_fp32_cache_under_autocast(serve):
    serve("triton")
    case = dense_case(device=KERNEL_DEVICE)
    check_against_reference(case._replace(q=case.q.half(), k=case.k.half(), v=case.v.half()))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("group", "size", "dtype"),
    [
        *((group, 64, torch.bfloat16) for group in (1, 7, 9, 16)),
        *((group, 128, torch.bfloat16) for group in (2, 13)),
        (3, 64, torch.float16),
        (8, 128, torch.float16),
        (4, 256, torch.bfloat16),
    ],
)
def test_cute_kernel(serve, group, size, dtype):
    serve("cute")
    shape = {"group": group, "size": size, "dtype": dtype, "device": "cuda"}
    # From one block with idle warps to keys split over many blocks, and many blocks on a multiprocessor.
    for rows, length, slot in [
        (1, 1, 0),
        (3, 33, 32),
        (2, 4096, 31),
        (2, 5001, 5000),
        (9, 3000, 1800),
        (300, 200, 150),
    ]:
        check_against_reference(dense_case(rows, length=length, slot=slot, **shape))
    for rows, width in [(3, 2), (4, 150), (300, 7)]:
        check_against_reference(paged_case(rows, width=width, **shape))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("bundle", "group", "size"),
    [(1, 2, 128), (2, 7, 64), (4, 3, 64), (4, 4, 128), (8, 1, 64), (8, 2, 128), (2, 4, 256)],
)
def test_cute_kernel_on_bundles_of_rows(serve, monkeypatch, bundle, group, size):
    from custom_ops.cute_kernels import attention

    serve("cute")
    monkeypatch.setattr(attention, "bundle_size", lambda *_: bundle)
    for rows, width in [(8, 2), (24, 70), (64, 9), (1200, 5)]:
        check_against_reference(grouped_case(rows, group, size, width, torch.bfloat16, "cuda"))
    # Idle rows at the end, and then also at the few places from which the kernel guesses where those begin.
    for idle in [*(slice(busy, None) for busy in (1, 9, 33, 41, 57)), slice(8, None, 8), slice(32, None, 8)]:
        case = grouped_case(64, group, size, 9, torch.bfloat16, "cuda")
        case.slot[idle] = -1
        check_against_reference(case)


@pytest.mark.gpu
def test_cute_kernel_reads_shared_pages_through_the_first_row_alone(serve):
    serve("cute")
    case = grouped_case(1024, dtype=torch.bfloat16, device="cuda")
    # Every row claims the first page of the row before, but only each bundle's first row has the one that is valid.
    table = 2 + torch.arange(1024 * 6, device="cuda").view(1024, 6)
    table[:, 0] = 0
    caches = {name: torch.randn_like(case.k_cache) for name in ("k_cache", "v_cache")}
    ones = torch.ones_like(case.slot)
    case = case._replace(**caches, page_table=table, first=3 * ones, slot=50 * ones, shared_pages=ones)
    expected = custom_ops.paged_attention(*case)
    case.v_cache[1], table[torch.arange(1024) % 8 > 0, 0] = torch.nan, 1
    assert torch.equal(custom_ops.paged_attention(*case), expected)


@pytest.mark.gpu
def test_cute_kernel_as_built_for_older_cards(serve, monkeypatch):
    from custom_ops.cute_kernels import attention

    serve("cute")
    monkeypatch.setattr(attention, "architecture", lambda _: 86)
    check_against_reference(dense_case(2, length=3000, slot=2900, dtype=torch.bfloat16, device="cuda"))


@pytest.mark.gpu
def test_split_keys_give_the_same_bits_at_every_launch(serve):
    serve("cute")
    case = dense_case(4, length=8192, slot=8000, dtype=torch.bfloat16, device="cuda")
    # More launches than there are sets of counters, so that each is used again.
    results = torch.stack([custom_ops.decode_attention(*case) for _ in range(1100)])
    assert (results == results[0]).all()


@pytest.mark.parametrize("backend", ["torch", "triton", CUTE])
class TestEveryBackend:
    @pytest.fixture
    def case(self, serve, backend):
        serve(backend)
        dtype = torch.bfloat16 if backend == "cute" else torch.float16
        return lambda **options: dense_case(dtype=dtype, device=KERNEL_DEVICE, **options)

    def test_no_mask_and_one_fp32_rope_for_all_rows(self, case):
        case = case(masked=False)
        check_against_reference(case._replace(cos=case.cos[:1].float(), sin=case.sin[:1].float()))

    @pytest.mark.parametrize("expanded", [False, True])
    def test_one_mask_for_all_rows(self, case, expanded):
        mask = torch.arange(80, device=KERNEL_DEVICE)[None] % 3 == 1
        check_against_reference(case(masked=False)._replace(mask=mask.expand(3, -1) if expanded else mask))

    def test_very_large_keys(self, case):
        case = case(rows=16)
        # As in Qwen's first layer: a few dimensions are huge in every key.
        case.k_cache[..., 30:32] += 200
        check_against_reference(case._replace(k_cache=case.k_cache * 20, k=case.k * 20))

    def test_a_row_that_attends_to_nothing_gives_zero(self, case):
        case = case()
        case.mask[1] = False
        result = custom_ops.decode_attention(*case)
        assert not result[1].any() and result[0].any()

    def test_queries_that_are_not_aligned(self, case):
        case = case()
        check_against_reference(case._replace(q=F.pad(case.q, (1, 0))[..., 1:]))


@pytest.mark.parametrize("backend", ["triton", CUTE])
def test_a_slot_past_the_cache_writes_nothing_and_gives_nan(serve, backend):
    serve(backend)
    case = dense_case(dtype=torch.bfloat16 if backend == "cute" else torch.float32, device=KERNEL_DEVICE)
    before = widened(case, None)
    assert custom_ops.decode_attention(*case._replace(slot=case.slot + 10)).isnan().all()
    torch.testing.assert_close(case[5:7], before[5:7], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"slot": torch.tensor(80)}, IndexError, "slot is 80, but the cache holds 80"),
        ({"slot": torch.tensor(3.0)}, ValueError, "slot must be torch.int64"),
        ({"mask": torch.ones(3, 79, dtype=torch.bool)}, ValueError, r"mask must be torch.bool \[3, 80\]"),
        ({"v_cache": torch.zeros(2, 2, 80, 64)}, ValueError, "the value cache must be"),
        ({"q": torch.zeros(3, 5, 64)}, ValueError, "not 5 for 2"),
        ({"cos": torch.zeros(3, 32)}, ValueError, "cos must be"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        custom_ops.decode_attention(*dense_case()._replace(**change))


def record_activations():
    """The op's arguments in four layers of SmolLM2, as it continues two padded prompts."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, attn_implementation="drgrpo", dtype=torch.float32)
    prompts = [
        "A train covers 180 km in two and a half hours, with a stop of ten minutes. " * 3,
        "The capital of Peru is",
    ]
    calls, op = [], custom_ops.decode_attention
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(custom_ops, "decode_attention", lambda *x: calls.append(widened(Dense(*x), None)) or op(*x))
        inputs = tokenizer(prompts, return_tensors="pt", padding=True)
        model.generate(**inputs, past_key_values=StaticCache(model.config, max_cache_len=96), max_new_tokens=2)
    return [list(call) for call in calls[::9]]


@pytest.fixture(scope="module")
def recorded(request):
    """Kept in pytest's cache, which can be copied to a GPU machine that reaches no model hub."""
    import drgrpo  # noqa: F401

    path = request.config.cache.mkdir("activations") / "smollm2.pt"
    if not path.exists():
        torch.save(record_activations(), path)
    return [Dense(*(x.to(KERNEL_DEVICE) if torch.is_tensor(x) else x for x in call)) for call in torch.load(path)]


@pytest.mark.hub
@pytest.mark.parametrize("dtype", [torch.float16, BFLOAT16])
@pytest.mark.parametrize("backend", ["triton", CUTE])
def test_activations_of_a_real_model(serve, recorded, backend, dtype):
    serve(backend)
    assert len(recorded) == 4
    for case in recorded:
        check_against_reference(widened(case, dtype))

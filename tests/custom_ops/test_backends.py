import sys
import sysconfig

import pytest
import torch

import custom_ops
from custom_ops import backends, linear, tiling
from custom_ops.attention import attention_backend
from custom_ops.reference import attention as reference
from tests.custom_ops.cases import KERNEL_DEVICE, dense_case, paged_case, widened

CUDA = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.delenv("DRGRPO_STRICT", raising=False)
    monkeypatch.delenv("DRGRPO_BACKEND", raising=False)
    monkeypatch.setattr(backends, "_reported", set())
    monkeypatch.setattr(backends, "why_unusable", backends.why_unusable.__wrapped__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: (8, 6))


def test_a_reason_is_given_once(recwarn):
    for reason in ("one", "one", "two"):
        custom_ops.leave_fast_path(reason)
    assert [str(w.message)[:11] for w in recwarn if w.category is custom_ops.SlowPathWarning] == [
        "drgrpo: one",
        "drgrpo: two",
    ]


def test_strict_mode_raises_every_time(monkeypatch):
    monkeypatch.setenv("DRGRPO_STRICT", "1")
    for _ in range(2):
        with pytest.raises(custom_ops.SlowPathError, match="the reason"):
            custom_ops.leave_fast_path("the reason")


@pytest.mark.parametrize(("missing", "expected"), [(["cutlass.cute"], "triton"), (["cutlass.cute", "triton"], "torch")])
def test_a_missing_package_leads_to_the_next_back_end(monkeypatch, missing, expected):
    for name in missing:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.warns(custom_ops.SlowPathWarning, match="can't be imported"):
        assert backends.cute_or_next(CUDA, None) == expected


def test_an_old_card_gets_plain_pytorch(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    with pytest.warns(custom_ops.SlowPathWarning, match="this is sm_75"):
        assert backends.cute_or_next(CUDA, None) == "torch"


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"dtype": torch.float32}, "not torch.float32"), ({"size": 96}, "not 96"), ({"group": 17}, "not 17")],
)
def test_what_cutedsl_refuses_goes_to_triton_with_the_reason(monkeypatch, options, reason):
    choose = backends.cute_or_next
    monkeypatch.setattr(backends, "cute_or_next", lambda _, refusal: choose(CUDA, refusal))
    assert attention_backend(*dense_case(dtype=torch.bfloat16)[:7]) == "cute"
    with pytest.warns(custom_ops.SlowPathWarning, match=f"{reason}, so Triton runs instead"):
        assert attention_backend(*dense_case(**{"dtype": torch.bfloat16} | options)[:7]) == "triton"


def test_triton_can_be_chosen_even_in_strict_mode(monkeypatch):
    monkeypatch.setenv("DRGRPO_STRICT", "1")
    monkeypatch.setenv("DRGRPO_BACKEND", "triton")
    assert backends.cute_or_next(CUDA, None) == backends.cute_or_next(CUDA, "refused") == "triton"
    monkeypatch.setenv("DRGRPO_BACKEND", "trition")
    with pytest.raises(ValueError, match="cute or triton, not 'trition'"):
        backends.cute_or_next(CUDA, None)


@pytest.mark.parametrize(
    ("missing", "fix"), [("PATH", "apt install gcc"), ("CC", "point CC at one"), ("headers", r"python3\.\d+-dev")]
)
def test_without_build_tools_the_fix_is_named(monkeypatch, tmp_path, missing, fix):
    monkeypatch.delenv("CC", raising=False)
    if missing == "headers":
        monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    else:
        monkeypatch.setenv(missing, str(tmp_path / "nothing"))
    monkeypatch.setattr(backends, "_triton_starts", lambda: False)
    with pytest.warns(custom_ops.SlowPathWarning, match=f"Triton needs.*{fix}"):
        assert backends.triton_or_torch(CUDA) == "torch"
    assert not custom_ops.has_kernels(CUDA)

    monkeypatch.setattr(backends, "_triton_starts", lambda: True)  # Its launcher was built before.
    assert custom_ops.has_kernels(CUDA)


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    """CuteDSL serves the ops on any device, and has built nothing yet."""
    pytest.importorskip("cutlass")
    from custom_ops.cute_kernels import attention, compiler

    monkeypatch.setenv("DRGRPO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(backends, "cute_or_next", lambda *_: "cute")
    monkeypatch.setattr(linear, "_tiling", lambda kind, *_: tiling.choose(kind, 8, 896, 896, 132))
    monkeypatch.setattr(torch.cuda.device, "__init__", lambda *_: None)
    monkeypatch.setattr(torch.cuda.device, "__enter__", lambda *_: None)
    monkeypatch.setattr(torch.cuda.device, "__exit__", lambda *_: None)
    monkeypatch.setattr(attention, "multiprocessors", lambda _: 132)
    for module in (attention, compiler):
        monkeypatch.setattr(module, "architecture", lambda _: 86)
    for name in ("_loaded", "failures"):
        monkeypatch.setattr(compiler, name, {})
    return compiler


@pytest.fixture
def failed_builds(compiler, monkeypatch):
    attempts = []

    def build(kernel, *_):
        attempts.append(kernel.__name__)
        raise RuntimeError("ptxas is\ntoo old")

    monkeypatch.setattr(compiler, "build", build)
    return attempts


@pytest.mark.parametrize(("backend", "name"), [("triton", "Triton"), ("torch", "plain PyTorch")])
@pytest.mark.parametrize(("op", "make"), [("decode_attention", dense_case), ("paged_attention", paged_case)])
def test_after_a_failed_build_the_next_back_end_attends(failed_builds, monkeypatch, backend, name, op, make):
    monkeypatch.setattr(backends, "triton_or_torch", lambda _: backend)
    case = make(group=1, dtype=torch.float16, device=KERNEL_DEVICE)
    expected = getattr(reference, op)(*widened(case))
    with pytest.warns(custom_ops.SlowPathWarning, match=f"can't build DecodeAttention.*ptxas is too old.*{name} runs"):
        result = getattr(custom_ops, op)(*case)
    torch.testing.assert_close(result.to(expected), expected, atol=0.02, rtol=0)

    monkeypatch.setenv("DRGRPO_STRICT", "1")
    with pytest.raises(custom_ops.SlowPathError, match="ptxas"):
        getattr(custom_ops, op)(*case)
    assert failed_builds == ["DecodeAttention"]


def test_after_a_failed_build_the_library_multiplies(failed_builds):
    x, weight, residual = torch.ones(8, 64), torch.ones(16, 64), torch.ones(8, 16)
    with pytest.warns(custom_ops.SlowPathWarning, match="can't build Linear"):
        normed = custom_ops.norm_linear(2 * x, weight, None, 0.0, False)
    custom_ops.add_linear(x, weight, None, residual)
    assert (normed.unique().tolist(), residual.unique().tolist(), failed_builds) == ([64], [65], ["Linear"] * 2)


def test_a_failed_launch_names_the_switch(compiler, monkeypatch):
    def kernel(*_):
        raise RuntimeError("no kernel image")

    monkeypatch.setattr(compiler, "load_or_build", lambda *_: kernel)
    with pytest.raises(RuntimeError, match=r"no kernel image\n.*DRGRPO_BACKEND=triton"):
        custom_ops.decode_attention(*dense_case(dtype=torch.float16))


def test_every_triton_launch_asks_for_fused_multiply_adds(monkeypatch):
    pytest.importorskip("triton")
    from custom_ops.triton_kernels import layers, logprob

    asked = []
    monkeypatch.setattr(
        type(logprob.score_kernel), "run", lambda *_, **options: asked.append(options["enable_fp_fusion"])
    )
    logits, targets = torch.zeros(2, 8), torch.zeros(2, dtype=torch.int64)
    layers.swiglu(logits)  # As all but the next two, through `launch`.
    logprob.score_rows(logits, targets, 1.0)
    logprob.differentiate_rows(logits, targets, logits[:, 0], logits[:, 0], 1.0)
    assert asked == [True] * 3

import sys

import pytest
import torch

import custom_ops
from custom_ops import backends
from custom_ops.attention import attention_backend
from tests.custom_ops.cases import dense_case

CUDA = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.delenv("DRGRPO_STRICT", raising=False)
    monkeypatch.setattr(backends, "_reported", set())
    monkeypatch.setattr(backends, "why_unusable", backends.why_unusable.__wrapped__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))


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

import dataclasses
import sys

import pytest
import torch
import transformers

import custom_ops
from custom_ops import backends
from custom_ops.reference import attention, prefill
from drgrpo.cli import main
from drgrpo.experiments import doctor
from drgrpo.rollout import Engine

CPU = torch.device("cpu")
CHECKS = ["attention", "cache write", "rollout"]


def facts(capsys):
    return {
        label: fact.strip() for label, fact in (line.split(":", 1) for line in capsys.readouterr().out.splitlines())
    }


def failures(capsys):
    return [label for label, fact in facts(capsys).items() if fact.startswith("FAILED")]


def test_the_command_reports_this_machine(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("DRGRPO_CACHE_DIR", str(tmp_path))
    assert main(["doctor"]) == 0
    shown = facts(capsys)
    assert shown["transformers"] == transformers.__version__
    assert shown["kernel cache"] == str(tmp_path) or shown["nvidia-cutlass-dsl"] == "not installed"
    assert [shown[name][:3] for name in CHECKS] == ["ok:"] * 3


def test_a_missing_compiler_is_named_with_its_fix(capsys, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(doctor, "check", lambda *_: True)
    doctor.main()
    assert "no-such-compiler is not found: `apt install gcc`" in facts(capsys)["build tools"]


@pytest.mark.gpu
def test_a_chosen_back_end_and_a_failed_build_are_reported(capsys, monkeypatch, tmp_path):
    from custom_ops.cute_kernels import compiler

    monkeypatch.setenv("DRGRPO_STRICT", "1")
    monkeypatch.setenv("DRGRPO_BACKEND", "triton")
    assert doctor.main() == 0
    assert facts(capsys)["back end"] == "Triton, because DRGRPO_BACKEND is triton"

    monkeypatch.delenv("DRGRPO_STRICT")
    monkeypatch.delenv("DRGRPO_BACKEND")
    monkeypatch.setenv("DRGRPO_CACHE_DIR", str(tmp_path))
    for name, value in {"_loaded": {}, "failures": {}, "load_or_build": lambda *_: 1 / 0}.items():
        monkeypatch.setattr(compiler, name, value)
    assert doctor.main() == 0
    assert facts(capsys)["back end"].startswith("Triton, because CuteDSL can't build DecodeAttention")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sound_kernels_pass(capsys, device, dtype):
    assert doctor.check(device, dtype)
    assert facts(capsys)["back end"].startswith("CuteDSL" if device.type == "cuda" else "plain PyTorch, because")


@pytest.mark.gpu
def test_without_cutedsl_the_reason_is_given_and_strict_mode_fails(capsys, monkeypatch):
    monkeypatch.delenv("DRGRPO_STRICT", raising=False)
    monkeypatch.setitem(sys.modules, "cutlass.cute", None)
    for module in (backends, doctor):
        monkeypatch.setattr(module, "why_unusable", module.why_unusable.__wrapped__)
    assert doctor.main() == 0
    assert facts(capsys)["back end"].startswith("Triton, because CuteDSL can't be imported")
    monkeypatch.setenv("DRGRPO_STRICT", "1")
    assert doctor.main() == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_op_that_forgets_rope_fails_every_check(capsys, monkeypatch, dtype):
    for module in (attention, prefill):  # Each has its own name for it.
        monkeypatch.setattr(module, "rotate", lambda x, cos, sin: x)
    assert not doctor.check(CPU, dtype)
    assert failures(capsys) == CHECKS


def test_an_op_that_ignores_the_mask_fails(capsys, monkeypatch):
    op = custom_ops.decode_attention
    monkeypatch.setattr(custom_ops, "decode_attention", lambda *arguments: op(*arguments[:8], None, arguments[9]))
    assert doctor.main() == 1
    assert failures(capsys) == ["attention"]


def test_nan_fails(capsys, monkeypatch):
    generate = Engine.generate

    def with_nan(*arguments, **options):
        rollout = generate(*arguments, **options)
        return dataclasses.replace(rollout, logprobs=rollout.logprobs * torch.nan)

    monkeypatch.setattr(Engine, "generate", with_nan)
    assert not doctor.check(CPU, torch.float32)
    assert failures(capsys) == ["rollout"]


def test_a_crash_is_reported_and_the_other_check_still_runs(capsys, monkeypatch):
    def crash(*_):
        raise RuntimeError("no kernel image")

    monkeypatch.setattr(custom_ops, "decode_attention", crash)
    assert not doctor.check(CPU, torch.float32)
    shown = facts(capsys)
    assert (shown["attention"], shown["rollout"][:3]) == ("FAILED: RuntimeError: no kernel image", "ok:")

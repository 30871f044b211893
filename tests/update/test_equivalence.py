"""From one saved batch, the fast update, the plain one and the formula give the same loss and gradients."""

import functools

import pytest
import torch

from custom_ops import SlowPathWarning, backends
from drgrpo.update.head import has_plain_head
from tests.models import FAMILIES, HYBRIDS
from tests.update.helpers import (
    backward_by_hand,
    distance,
    gradients,
    make_updater,
    saved_batch,
    small_model,
    varlen_on_the_cpu,
)

# Of each gradient tensor, relative to its norm; and of the loss.
TOLERANCE = {"float32": 1e-4, "bfloat16": 5e-2}
LOSS_TOLERANCE = {"float32": 1e-6, "bfloat16": 2e-3}
# With so large an epsilon AdamW is linear in the gradient. Otherwise it would turn rounding errors into whole steps.
RATE, ADAM_EPSILON = 0.3, 1.0


@pytest.mark.parametrize("implementation", ["fused", "stock"])
@pytest.mark.parametrize("family", [*FAMILIES, *HYBRIDS])
def test_gradients_are_those_of_each_row_alone(family, implementation):
    batch = saved_batch(small_model(family), temperature=0.7)
    loss, _, expected = backward_by_hand(small_model(family), batch, temperature=0.7)
    updater = make_updater(small_model(family), implementation=implementation, temperature=0.7)
    assert batch.step(updater)["loss"] == pytest.approx(loss, abs=LOSS_TOLERANCE["float32"])
    assert distance(gradients(updater), expected) < TOLERANCE["float32"]


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "qwen3_5_text"])
def test_the_layout_for_the_attention_kernels_gives_the_same_gradients(family):
    with varlen_on_the_cpu():
        batch, updater = saved_batch(small_model(family)), make_updater(small_model(family))
    batch.step(updater)
    assert distance(gradients(updater), backward_by_hand(small_model(family), batch)[2]) < TOLERANCE["float32"]


def clip_between(distances):
    """A clip that cuts some of these ratios and lies far from all, so that rounding moves no token across it."""
    ordered = distances[distances > 0].sort().values
    widest = ordered.diff().argmax()
    return float(ordered[widest : widest + 2].mean())


@pytest.mark.parametrize("beta", [0.0, 0.5])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_second_inner_epoch_with_clipping(device, dtype, beta):
    model, start = small_model(device=device), small_model(device=device)
    batch = saved_batch(model)
    first_loss, old, _ = backward_by_hand(model, batch, reference=start, beta=beta)
    torch.optim.AdamW(model.parameters(), RATE, eps=ADAM_EPSILON, weight_decay=0).step()
    moves = (torch.cat(backward_by_hand(model, batch)[1]) - torch.cat(old)).expm1().cpu()
    signs = batch.advantages.repeat_interleave(batch.rollout.lengths.cpu())
    low, high = clip_between(-moves[signs < 0]), clip_between(moves[signs > 0])
    second_loss, _, expected = backward_by_hand(model, batch, old, start, beta, low, high)

    found = {}
    settings = {"num_iterations": 2, "epsilon": low, "epsilon_high": high, "adam_epsilon": ADAM_EPSILON}
    for name in ("fused", "stock"):
        updater = make_updater(small_model(device=device), implementation=name, dtype=dtype, beta=beta, **settings)
        metrics = batch.step(updater, RATE)
        assert metrics["clip_ratio/low_mean"] > 0 and metrics["clip_ratio/high_mean"] > 0
        assert metrics["clip_ratio/region_mean"] < 0.5
        assert ("kl" in metrics and metrics["kl"] > 0) == (beta > 0)
        assert metrics["loss"] == pytest.approx((first_loss + second_loss) / 2, abs=LOSS_TOLERANCE[dtype])
        found[name] = gradients(updater)
        assert distance(found[name], expected) < TOLERANCE[dtype]
    assert distance(found["fused"], found["stock"]) < TOLERANCE[dtype]


@pytest.mark.parametrize(("family", "size"), [("qwen2", 64), ("qwen3", 64), ("phi3", 96), ("gemma3_text", 256)])
def test_bfloat16_error_is_within_twice_the_plain_updates(device, family, size):
    model = functools.partial(small_model, family, device=device, head_dim=size)
    batch = saved_batch(model())
    exact = backward_by_hand(model(), batch)[2]
    errors = {}
    for name in ("fused", "stock"):
        updater = make_updater(model(), implementation=name, dtype="bfloat16")
        batch.step(updater)
        errors[name] = distance(gradients(updater), exact)
    assert errors["fused"] < min(2 * errors["stock"], TOLERANCE["bfloat16"])


@pytest.mark.parametrize("loss_type", ["dr_grpo", "grpo", "dapo"])
@pytest.mark.parametrize(
    ("implementation", "dtype"), [("fused", "float32"), ("fused", "bfloat16"), ("stock", "float32")]
)
def test_the_gradient_is_the_same_for_any_micro_batch_size(implementation, dtype, loss_type):
    batch, found = saved_batch(small_model()), []
    for tokens in (10_000, 30, 12, 1):
        settings = {"implementation": implementation, "dtype": dtype, "loss_type": loss_type}
        updater = make_updater(small_model(), micro_batch_tokens=tokens, **settings)
        found.append((batch.step(updater)["loss"], gradients(updater)))
        assert found[-1][0] == pytest.approx(found[0][0], abs=1e-6)
        assert distance(found[-1][1], found[0][1]) < TOLERANCE[dtype]


def test_the_gradient_is_the_same_for_any_chunk_of_logits(monkeypatch):
    monkeypatch.setattr("custom_ops.logprob.CPU_SCRATCH_BYTES", 4 * 97 * 4)
    batch, updater = saved_batch(small_model()), make_updater(small_model(), micro_batch_tokens=20)
    batch.step(updater)
    assert distance(gradients(updater), backward_by_hand(small_model(), batch)[2]) < TOLERANCE["float32"]


@pytest.mark.parametrize("implementation", ["fused", "stock"])
def test_checkpointing_recomputes_each_layer_and_changes_nothing(implementation):
    model, calls = small_model(), []
    batch = saved_batch(model)
    model.model.layers[0].input_layernorm.register_forward_pre_hook(lambda *_: calls.append(1))
    updater = make_updater(model, implementation=implementation, gradient_checkpointing=True)
    batch.step(updater)
    assert len(calls) == 2
    assert distance(gradients(updater), backward_by_hand(small_model(), batch)[2]) < TOLERANCE["float32"]


@pytest.mark.parametrize("implementation", ["fused", "stock"])
def test_extra_padding_and_what_it_holds_change_nothing(implementation):
    tight, wide = saved_batch(small_model()), saved_batch(small_model(), width=20)
    wide.rollout.tokens[~wide.rollout.mask] = 10**6
    wide.rollout.logprobs[~wide.rollout.mask] = -100.0
    first, second = (make_updater(small_model(), implementation=implementation, importance_cap=2.0) for _ in range(2))
    assert tight.step(first) == wide.step(second)
    assert distance(gradients(first), gradients(second)) == 0


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("gpt2", {}, r"GPT2LMHeadModel, so the update runs on padded rows\."),
        ("lfm2", {"conv_L_cache": 1}, r"conv_L_cache is 1.*padded rows\."),
        ("granite", {"logits_scaling": 1.0}, r"padded rows\."),
        ("granite", {"logits_scaling": 1.01}, "with whole logits"),
        ("cohere", {}, "with whole logits"),
        ("phi", {}, "with whole logits"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping is set.* with whole logits"),
    ],
)
def test_what_cannot_be_packed_is_padded_with_a_warning(monkeypatch, family, overrides, reason):
    monkeypatch.delenv("DRGRPO_STRICT", raising=False)
    monkeypatch.setattr(backends, "_reported", set())
    batch = saved_batch(small_model(family, **overrides))
    with pytest.warns(SlowPathWarning, match=reason):
        updater = make_updater(small_model(family, **overrides).train())
        metrics = batch.step(updater)
    assert metrics["sampling/sampling_logp_difference/max"] < 1e-5
    expected = backward_by_hand(small_model(family, **overrides), batch)[2]
    assert distance(gradients(updater), expected) < TOLERANCE["float32"]


@pytest.mark.parametrize("settings", [{}, {"gradient_checkpointing": True}, {"lora_rank": 2}], ids=str)
@pytest.mark.filterwarnings("ignore:.*padded rows")
def test_another_model_forms_no_whole_logits(device, monkeypatch, settings):
    lean, whole = (
        make_updater(small_model("olmo2", device=device, tie_word_embeddings=True), implementation=name, **settings)
        for name in ("fused", "stock")
    )
    batch, shapes, linear = saved_batch(whole.model), [], torch.nn.functional.linear
    batch.step(whole)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *x: shapes.append(linear(*x).shape[1:]) or linear(*x))
    batch.step(lean)
    assert {shape for shape in shapes if shape[-1] == 97} == {(1, 97)}
    assert distance(gradients(lean), gradients(whole)) < TOLERANCE["float32"]


def test_a_compiled_model_keeps_its_whole_logits():
    model, in_place, by_forward = (small_model("gpt2") for _ in range(3))
    in_place.compile()
    by_forward.forward = torch.compile(by_forward.forward)
    assert has_plain_head(model) and not any(map(has_plain_head, (torch.compile(model), in_place, by_forward)))


@pytest.mark.parametrize("window", [2, 12, 16, 17])
def test_a_sliding_window_is_packed(monkeypatch, window):
    """The longest row reads 17 tokens, and the longest prompt has 11."""
    monkeypatch.setenv("DRGRPO_STRICT", "1")
    model = functools.partial(small_model, use_sliding_window=True, sliding_window=window, max_window_layers=1)
    batch, updater = saved_batch(model()), make_updater(model())
    batch.step(updater)
    assert distance(gradients(updater), backward_by_hand(model(), batch)[2]) < TOLERANCE["float32"]


@pytest.mark.parametrize("name", ["lm_head", "model.embed_tokens", "model.layers.1", "model.layers.1.mlp"])
@pytest.mark.filterwarnings("ignore:.*padded rows")
def test_a_forward_hook_is_not_bypassed(name):
    def hooked():
        model = small_model()
        model.get_submodule(name).register_forward_hook(lambda _, __, output: 3 * output)
        return model

    batch, updater = saved_batch(hooked()), make_updater(hooked())
    batch.step(updater)
    assert distance(gradients(updater), backward_by_hand(hooked(), batch)[2]) < TOLERANCE["float32"]

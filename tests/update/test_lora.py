import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, MambaConfig

from drgrpo.utils.errors import UsageError
from tests.update.helpers import backward_by_hand, distance, gradients, make_updater, masters, saved_batch, small_model

IDS = torch.tensor([[5, 6, 7, 8]])


def with_trained_adapter(**settings):
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_dropout=0.5, init_lora_weights=False, **settings)
    return get_peft_model(small_model("llama"), config).eval()


@pytest.mark.filterwarnings("ignore:.*padded rows")
@pytest.mark.parametrize(
    ("implementation", "targets"),
    [
        ("fused", "all-linear"),
        ("stock", "all-linear"),
        ("fused", ["embed_tokens", "v_proj"]),
        ("fused", ["lm_head", "q_proj"]),
    ],
)
def test_a_given_adapter_trains_against_its_start(monkeypatch, implementation, targets):
    monkeypatch.delenv("DRGRPO_STRICT", raising=False)
    model = with_trained_adapter(target_modules=targets)
    start = copy.deepcopy(model)
    updater = make_updater(model.train(), implementation=implementation, beta=0.5)
    for master in updater.optimizer.masters.values():
        master.data *= 0.9
    batch = saved_batch(model)
    loss, _, expected = backward_by_hand(copy.deepcopy(model), batch, reference=start, beta=0.5)
    for _ in range(2):
        assert batch.step(updater)["loss"] == pytest.approx(loss, rel=1e-4)
        assert distance(gradients(updater), expected) < 1e-4


def test_frozen_weights_have_no_master_and_no_second_copy():
    updater = make_updater(small_model(), lora_rank=4, beta=0.1, dtype="bfloat16")
    assert len(masters(updater)) == 2 * 7 * 2 and all("lora_" in name for name in masters(updater))
    assert {weight.dtype for weight in updater.model.parameters()} == {torch.bfloat16}
    assert updater._reference is updater._policy


def test_the_adapter_starts_from_the_seed_and_leaves_the_global_stream():
    state = torch.get_rng_state()
    first, again, other = (masters(make_updater(small_model(), lora_rank=4, seed=seed)) for seed in (1, 1, 2))
    assert distance(first, again) == 0 < distance(first, other)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore:.*off-policy")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_saved_adapter_and_merged_model_agree_and_merging_never_alters_the_base(tmp_path, dtype):
    def base():
        # As checkpoints are: every weight is exact in bfloat16.
        model = small_model()
        for weight in model.parameters():
            weight.data = weight.data.bfloat16().float()
        return model

    batch, updater = saved_batch(base()), make_updater(base(), lora_rank=4, lora_alpha=16.0, dtype=dtype)
    frozen = {name: weight.clone() for name, weight in updater.model.named_parameters() if not weight.requires_grad}
    for _ in range(3):
        batch.step(updater, 1e-2)
        updater.save_model(tmp_path / "merged", merge_lora=True)
    updater.save_model(tmp_path / "adapter")
    assert all(torch.equal(updater.model.get_parameter(name), weight) for name, weight in frozen.items())

    adapted = PeftModel.from_pretrained(base(), tmp_path / "adapter")
    assert all(torch.equal(adapted.get_parameter(name), master) for name, master in masters(updater).items())
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=1e-4)
    assert (merged(IDS).logits - base()(IDS).logits).abs().max() > 0.1


def test_a_second_adapter_is_refused():
    with pytest.raises(UsageError, match="already has an adapter"):
        make_updater(with_trained_adapter(target_modules="all-linear"), lora_rank=4)


def test_a_model_that_peft_cannot_adapt_whole_is_refused_with_the_way_out():
    model = AutoModelForCausalLM.from_config(MambaConfig(vocab_size=16, hidden_size=8, num_hidden_layers=1))
    with pytest.raises(UsageError, match=r"of a MambaForCausalLM .*out_proj.*: pass a PeftModel"):
        make_updater(model, lora_rank=2)


@pytest.mark.filterwarnings("ignore:.*padded rows")
@pytest.mark.parametrize("family", ["llama4_text", "phimoe"])
def test_a_router_that_is_a_linear_layer_gets_no_adapter(family):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "intermediate_size_mlp": 32, "head_dim": 16, "vocab_size": 97}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **counts, pad_token_id=0))
    batch, updater = saved_batch(model), make_updater(model, lora_rank=4)
    assert batch.step(updater)["grad_norm"] > 0
    assert not any("router" in name for name in masters(updater))

"""Recurrent layers in the packed update: a prompt hands its state to its own completions, and to nothing else."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from custom_ops import SlowPathWarning, backends
from tests.models import HYBRIDS
from tests.training import assert_same_run, byte_model, make_trainer
from tests.update.helpers import backward_by_hand, distance, gradients, make_updater, saved_batch, small_model
from tests.update.test_equivalence import TOLERANCE


def assert_gradients_of_each_row_alone(make_model, **settings):
    batch, updater = saved_batch(make_model()), make_updater(make_model(), **settings)
    batch.step(updater)
    tolerance = TOLERANCE[settings.get("dtype", "float32")]
    assert distance(gradients(updater), backward_by_hand(make_model(), batch)[2]) < tolerance


def with_lora(model, **options):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | options))


@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.filterwarnings("error::custom_ops.SlowPathWarning")
class TestPacked:
    @pytest.mark.parametrize("settings", [{"micro_batch_tokens": 1}, {"gradient_checkpointing": True}], ids=str)
    def test_with_less_memory(self, family, settings):
        options = {"conv_bias": True} if family == "lfm2" else {"attention_bias": True}
        assert_gradients_of_each_row_alone(lambda: small_model(family, **options), **settings)

    @pytest.mark.parametrize("use_dora", [False, True])
    def test_with_an_adapter_by_hand_and_in_transformers_layers(self, family, use_dora):
        assert_gradients_of_each_row_alone(lambda: with_lora(small_model(family), use_dora=use_dora))

    def test_in_bfloat16(self, device, family):
        options = {"device": device}
        if device.type == "cuda" and family == "qwen3_5_text":
            pytest.importorskip("fla")
            # The published heads, since fla-core tunes its kernels anew for any others.
            options |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
            options |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        assert_gradients_of_each_row_alone(lambda: small_model(family, **options), dtype="bfloat16")


@pytest.mark.parametrize(
    ("family", "name"),
    [("lfm2", "conv"), ("qwen3_5_text", "linear_attn.norm"), ("qwen3_5_text", "linear_attn.out_proj")],
)
@pytest.mark.filterwarnings("ignore:.*padded rows")
def test_a_forward_hook_is_not_bypassed(family, name):
    def hooked():
        model = small_model(family)
        model.model.layers[0].get_submodule(name).register_forward_hook(lambda _, __, output: 3 * output)
        return model

    assert_gradients_of_each_row_alone(hooked)


def test_an_adapter_on_a_convolution_is_named(monkeypatch):
    monkeypatch.setattr(backends, "_reported", set())
    with pytest.warns(SlowPathWarning, match="a convolution has an adapter"):
        make_updater(with_lora(small_model("lfm2"), target_modules=["conv.conv"], r=48))


@pytest.mark.skipif(torch.cuda.is_available(), reason="resuming is bit for bit on the CPU")
def test_a_resumed_run_with_lora_and_a_reference_is_the_same(tmp_path):
    def train(folder, steps, **settings):
        settings |= {"lora_rank": 2, "beta": 0.1, "save_steps": 1, "eval_size": 0, "max_steps": steps}
        make_trainer(tmp_path / folder, model=byte_model(family="qwen3_5_text"), **settings).train()

    train("whole", 2)
    train("parts", 1)
    train("parts", 2, resume=True)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")

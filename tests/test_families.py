"""What the published checkpoints of a family have, and its smallest models do not."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import drgrpo
from bench.workload import model_config
from drgrpo.cli import main
from drgrpo.models import loading, towers
from drgrpo.models.loading import load_model
from drgrpo.rollout import StockEngine
from drgrpo.rollout.engine import ModelEngine
from tests.hf.helpers import generate
from tests.models import HYBRIDS, tiny_model
from tests.rollout.test_engine import PROMPTS, assert_scored_alike, stock_logprobs
from tests.training import byte_model, byte_tokenizer, make_trainer, write_examples

GAP = "sampling/sampling_logp_difference/max"


@pytest.fixture
def strict(monkeypatch):
    monkeypatch.setenv("DRGRPO_STRICT", "1")
    # On a GPU, CuteDSL would refuse float32.
    monkeypatch.setenv("DRGRPO_BACKEND", "triton")


def gemma_with_vision():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = byte_model(family="gemma3_text").config.to_dict()
    text["rope_parameters"]["full_attention"] |= {"rope_type": "linear", "factor": 8.0}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision | {"image_size": 256})
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval()


def qwen_with_vision():
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 96}
    text = byte_model(family="qwen3_5_text", tie_word_embeddings=True).config.to_dict()
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision, tie_word_embeddings=True)
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config).eval()


def mistral_with_vision():
    """Not fused, and no class of `AutoModelForCausalLM`."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = byte_model(family="mistral").config.to_dict()
    torch.manual_seed(0)
    config = AutoConfig.for_model("mistral3", text_config=text, vision_config=vision, image_token_index=319)
    return AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.filterwarnings("ignore:.*Mistral3")
@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.parametrize("with_vision", [gemma_with_vision, qwen_with_vision, mistral_with_vision])
def test_a_model_with_a_vision_tower_trains_its_text_model_alone(tmp_path, strict, monkeypatch, with_vision, lora_rank):
    if with_vision is mistral_with_vision:
        monkeypatch.delenv("DRGRPO_STRICT")
    start = with_vision()
    start.save_pretrained(tmp_path / "start")
    trainer = make_trainer(model=load_model(str(tmp_path / "start")), lora_rank=lora_rank, weight_decay=0.1)
    adapted = {name for name, _ in trainer.model.named_parameters() if "lora_" in name}
    assert all("language_model" in name or "lm_head" in name for name in {*trainer.updater.optimizer.masters, *adapted})
    assert all(trainer.step().metrics[GAP] < 1e-4 for _ in range(2))
    trainer.save_model(tmp_path / "saved")

    saved = type(start).from_pretrained(tmp_path / ("start" if lora_rank else "saved"))
    saved = PeftModel.from_pretrained(saved, tmp_path / "saved").merge_and_unload() if lora_rank else saved
    changed = {name for name, weight in start.named_parameters() if not weight.equal(saved.get_parameter(name))}
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)
    rollout = trainer.collector.engine.generate(PROMPTS, max_new_tokens=8, seed=0)
    for model in (saved, load_model(str(tmp_path / "saved"))):
        assert_scored_alike(model.to(trainer.model.device), PROMPTS, rollout)


def test_an_adapter_of_the_text_model_alone_is_loaded_on_that(tmp_path):
    qwen_with_vision().save_pretrained(tmp_path / "base")
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model, ids = (
        get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), lora),
        torch.tensor(PROMPTS[:1]),
    )
    expected = model(ids).logits
    make_trainer(model=model).save_model(tmp_path / "adapter")
    assert not (tmp_path / "adapter" / "base").exists()
    assert load_model(str(tmp_path / "adapter"))(ids).logits.equal(expected)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_run_on_the_text_model_alone_as_in_format_1_resumes_and_is_evaluated(tmp_path, monkeypatch, lora_rank):
    qwen_with_vision().save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    settings = {"model": str(tmp_path / "base"), "lora_rank": lora_rank, "eval_size": 0, "save_steps": 1}
    with monkeypatch.context() as first_release:
        first_release.setattr(loading, "_loader_of", lambda _: AutoModelForCausalLM)
        make_trainer(tmp_path / "run", **settings, max_steps=1).train()
    assert make_trainer(tmp_path / "run", **settings, max_steps=2, resume=True).train()["step"] == 2
    data = str(write_examples(tmp_path / "data.jsonl"))
    assert not main(["eval", str(tmp_path / "run/checkpoint-2"), "--eval-data", data, "--reward", "math_answer"])


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_checkpoint_that_holds_a_tower_as_in_format_1_resumes_and_is_evaluated(tmp_path, monkeypatch, lora_rank):
    gemma_with_vision().save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    run, settings = tmp_path / "run", {"model": str(tmp_path / "base"), "lora_rank": lora_rank, "eval_size": 0}
    with monkeypatch.context() as first_release:
        first_release.setattr(towers, "TOWER_MODULES", "none")
        first = make_trainer(run, **settings, max_steps=1)
        first.train()
        assert any("vision_tower" in name for name in first.updater.optimizer.masters)
        first.step()
    resumed = make_trainer(run, **settings, max_steps=2, resume=True)
    resumed.train()
    for name, master in resumed.updater.optimizer.masters.items():
        torch.testing.assert_close(master, first.updater.optimizer.masters[name])
    data = ["--eval-data", str(write_examples(tmp_path / "data.jsonl")), "--limit", "1"]
    assert not main(["eval", str(run / "checkpoint-1"), *data, "--reward", "math_answer"])


def test_generate_runs_qwens_text_on_the_engine_beside_a_vision_tower(strict):
    model = qwen_with_vision()
    expected = generate(model)
    model.set_attn_implementation("drgrpo")
    assert generate(model).equal(expected) and ModelEngine.of(model)._fused.runner


def test_generate_runs_gemmas_text_on_the_engine_and_its_images_as_before(monkeypatch):
    model, reasons = gemma_with_vision(), []
    monkeypatch.setattr("drgrpo.hf.call.Call.report_slow_path", lambda _, reason: reasons.append(reason))
    model.config.image_token_id = 5
    ids = torch.tensor([[7, *[5] * model.config.mm_tokens_per_image, 8]])
    image = {"input_ids": ids, "token_type_ids": (ids == 5).long(), "pixel_values": torch.randn(1, 3, 256, 256)}
    expected, of_the_image = generate(model), model.generate(**image, max_new_tokens=3)
    with pytest.warns(drgrpo.SlowPathWarning, match="Siglip"):
        model.set_attn_implementation("drgrpo")
    assert generate(model).equal(expected) and ModelEngine.of(model)._fused.runner
    assert model.generate(**image, max_new_tokens=3).equal(of_the_image)
    assert generate(model, cache_implementation="static", disable_compile=True).equal(expected)
    assert len(reasons) == 2 and "is given" in reasons[0] and "prepares its own inputs" in reasons[1]


@pytest.mark.parametrize("family", ["phi3", "gemma3_text", *HYBRIDS])
def test_the_engine_follows_an_adapter_and_norms_without_a_new_runner(strict, family):
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(tiny_model(family), lora)
    engine, runners = drgrpo.Engine(model), set()
    for _ in range(2):
        assert_scored_alike(model, PROMPTS, engine.generate(PROMPTS, max_new_tokens=8, seed=0))
        runners.add(engine._fused.runner)
        for weight in model.parameters():
            weight.data *= 0.9
    assert len(runners) == 1


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*head sizes 64 and 128")
@pytest.mark.parametrize("shape", ["Gemma-3-1B", "SmolLM3-3B", "Phi-4-mini", "LFM2-1.2B", "Qwen3.5-0.8B"])
def test_six_layers_of_a_published_shape_are_within_twice_the_error_of_transformers(shape):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(model_config(shape, layers=6), dtype=torch.bfloat16).eval()
    ids = [list(range(2, 2 + length)) for length in (5, 500, 600)]
    engines = drgrpo.Engine(model), StockEngine(model)
    rollouts = [engine.generate(ids, n=2, max_new_tokens=24, seed=0, eos_token_id=()) for engine in engines]
    assert engines[0]._fused.runner
    model.float()
    fused, plain = ((rollout.logprobs - stock_logprobs(model, ids, rollout)).norm() for rollout in rollouts)
    assert fused <= 2 * plain

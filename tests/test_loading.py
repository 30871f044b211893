import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from drgrpo.cli import main
from drgrpo.models.loading import load_config, load_model, load_tokenizer
from drgrpo.rollout import Engine, StockEngine
from drgrpo.utils.errors import UsageError
from drgrpo.utils.files import to_json
from tests.models import FAMILIES
from tests.rollout.test_engine import assert_scored_alike
from tests.training import byte_model, make_trainer, read_lines, save_byte_model, write_job

IDS = torch.tensor([[5, 6, 7, 8]])
REMOTE_CODE = """
from transformers import Qwen2Config, Qwen2ForCausalLM

class OwnConfig(Qwen2Config):
    model_type = "own"

class OwnModel(Qwen2ForCausalLM):
    config_class = OwnConfig
"""


def cached_repository(cache, name, revision):
    """The folder of a revision, as a download leaves it."""
    repository, commit = cache / f"models--{name.replace('/', '--')}", revision.encode().hex().ljust(40, "0")
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs" / revision).write_text(commit)
    return repository / "snapshots" / commit


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_a_revision_and_a_subfolder_reach_the_config_the_tokenizer_and_the_weights(tmp_path):
    save_byte_model(cached_repository(tmp_path, "some/model", "main"))
    byte_model().save_pretrained(cached_repository(tmp_path, "some/model", "v1"))
    pinned = save_byte_model(cached_repository(tmp_path, "some/model", "v1") / "inner", seed=1, num_hidden_layers=1)
    hub = {"cache_dir": str(tmp_path), "local_files_only": True, "revision": "v1"}
    for name, place in (("some/model", hub), (str(pinned.parent), {})):
        kwargs = place | {"subfolder": "inner", "max_position_embeddings": 99, "torch_dtype": "torch.float64"}
        config, model = load_config(name, kwargs), load_model(name, kwargs)
        assert (config.num_hidden_layers, config.max_position_embeddings, model.dtype) == (1, 99, torch.float64)
        assert model.float()(IDS).logits.equal(byte_model(seed=1, num_hidden_layers=1)(IDS).logits)
        assert "max_position_embeddings" not in load_tokenizer(name, kwargs).init_kwargs


@pytest.mark.filterwarnings("ignore::custom_ops.SlowPathWarning")
def test_remote_code_runs_only_when_trusted_and_a_token_is_never_stored(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("DRGRPO_STRICT", raising=False)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    job, run = write_job(tmp_path, max_steps=1, eval_size=0), tmp_path / "run"
    (tmp_path / "model" / "own.py").write_text(REMOTE_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(tmp_path / "model", model_type="own", auto_map=classes)
    assert main(["train", job]) == 2 and 'model_kwargs to {"trust_remote_code": true}' in capsys.readouterr().err

    kwargs = json.dumps({"trust_remote_code": True, "token": "hf_made_up"})
    assert main(["train", job, "--output-dir", str(run), "--model-kwargs", kwargs]) == 0
    assert main(["train", "--resume", "--output-dir", str(run), "--max-steps", "2"]) == 0
    assert main(["train", "--resume", "--output-dir", str(run), "--model-kwargs", kwargs]) == 0
    assert not [path for path in run.rglob("*") if path.is_file() and b"hf_made_up" in path.read_bytes()]
    assert type(load_model(str(run / "final"), {"trust_remote_code": True})).__name__ == "OwnModel"


def test_no_record_holds_a_secret_at_any_depth():
    kwargs = {"revision": "v1", "token": "a", "proxies": {"https": "b"}, "adapter_kwargs": {"token": "c"}}
    stored = json.loads(to_json({"study": {"base": {"model_kwargs": kwargs}}}))
    assert stored["study"]["base"]["model_kwargs"] == {"revision": "v1", "adapter_kwargs": None}


def test_an_argument_that_from_pretrained_does_not_take_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"revison.*check model_kwargs"):
        load_model(str(save_byte_model(tmp_path)), {"revison": "v1"})


def test_an_adapter_finds_its_base_from_another_directory(tmp_path, monkeypatch):
    base = save_byte_model(tmp_path / "base")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("base", "~/base"):
        monkeypatch.chdir(tmp_path)
        make_trainer(model=name, lora_rank=2).save_model("adapter")
        monkeypatch.chdir(tmp_path / "adapter")
        assert Path(load_model("~/adapter").name_or_path).samefile(base)


@pytest.mark.parametrize("damage", ["cut short", "a weight missing", "a weight of another shape"])
def test_damaged_weights_are_refused(tmp_path, damage):
    path = save_byte_model(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    load_model(str(tmp_path))
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    norm = weights.pop("model.norm.weight")
    if damage == "cut short":
        path.write_bytes(path.read_bytes()[:-100])
    else:
        save_file(weights | ({} if "missing" in damage else {"model.norm.weight": norm[:-1]}), path, {"format": "pt"})
    with pytest.raises(UsageError, match="can't load the weights"):
        load_model(str(tmp_path))


def test_a_gpu_that_fills_as_a_model_loads_is_not_blamed_on_the_checkpoint(tmp_path, monkeypatch):
    def fill(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    save_byte_model(tmp_path)
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", fill)
    with pytest.raises(UsageError, match=r"\(CUDA out of memory\): free some memory"):
        load_model(str(tmp_path))


def test_a_runs_folder_is_answered_with_final(tmp_path):
    make_trainer(tmp_path, max_steps=1, eval_size=0).train()
    for folder in (tmp_path, tmp_path / "checkpoint-1"):
        with pytest.raises(UsageError, match="final/"):
            load_config(str(folder))


def save_fp8(folder, quantization):
    """Returns the plain model that the checkpoint stands for."""
    model = byte_model()
    weights = model.state_dict()
    for name in [name for name in weights if name.endswith("proj.weight")]:
        blocks = [size // 32 for size in weights[name].shape]
        small = (weights[name] * 64).to(torch.float8_e4m3fn)
        weights[name].copy_(small.float() / 64)
        weights |= {name: small, f"{name}_scale_inv": torch.full(blocks, 1 / 64)}
    save_file(weights, save_byte_model(folder) / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=quantization)
    return model


def test_fp8_is_dequantized_by_name_and_refused_as_an_object_on_a_gpu_that_could_run_it(tmp_path, monkeypatch):
    plain = save_fp8(tmp_path / "fp8", {"quant_method": "fp8", "weight_block_size": [32, 32]})
    with monkeypatch.context() as gpu:
        gpu.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
        make_trainer(model=tmp_path / "fp8").save_model(tmp_path / "whole")
        quantized = AutoModelForCausalLM.from_pretrained(tmp_path / "fp8")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "whole")(IDS).logits, plain(IDS).logits)
    with pytest.raises(UsageError, match="is quantized"):
        make_trainer(model=quantized, lora_rank=2)
    assert quantized.model.layers[0].mlp.up_proj.weight.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize("quantization", [None, {"quant_method": "made_up"}, {"quant_method": "gptq", "bits": 4}])
def test_weights_that_cannot_be_dequantized_are_refused(tmp_path, quantization):
    save_fp8(tmp_path, quantization)
    with pytest.raises(UsageError, match=r"\(.*quantiz.*\)"):
        load_model(str(tmp_path))


class Int8Linear(torch.nn.Linear):
    def forward(self, x):
        vars(self).setdefault("scale", vars(self.weight).pop("scale", 1))
        return x @ (self.weight.to(x.dtype) * self.scale).T


def int8_model(folder, is_trainable=True):
    """As bitsandbytes leaves one: a quantizer, and integer weights whose layer takes their scale at its first call."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    layer = model.model.layers[0].mlp.up_proj
    layer.__class__, layer.weight = Int8Linear, torch.nn.Parameter((layer.weight * 256).to(torch.int8), False)
    layer.weight.scale = 1 / 256
    model.hf_quantizer = SimpleNamespace(is_trainable=is_trainable, is_compileable=False)
    return model


@pytest.mark.filterwarnings("ignore::custom_ops.SlowPathWarning")
def test_an_adapter_trains_on_a_quantized_base(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("DRGRPO_STRICT", raising=False)
    folder = save_byte_model(tmp_path / "model")
    model = get_peft_model(int8_model(folder), LoraConfig(r=2, target_modules=["up_proj"]))
    trainer = make_trainer(tmp_path / "run", model=model, beta=0.04, learning_rate=0.01)
    trainer.train()
    assert read_lines(tmp_path / "run/metrics.jsonl")[0]["kl"] == 0
    saved = PeftModel.from_pretrained(int8_model(folder), tmp_path / "run/final")
    torch.testing.assert_close(saved(IDS).logits, trainer.model(IDS).logits)
    assert not torch.allclose(saved(IDS).logits, int8_model(folder)(IDS).logits)
    assert "same quantization" in capsys.readouterr().err

    for settings in ({}, {"lora_rank": 2, "save_merged": True}):
        with pytest.raises(UsageError, match="takes an adapter"):
            make_trainer(model=int8_model(folder), **settings)
    with pytest.raises(UsageError, match="can't be trained"):
        make_trainer(model=int8_model(folder, is_trainable=False), lora_rank=2)


def test_an_object_that_lost_its_scales_is_refused(tmp_path):
    save_fp8(tmp_path, {"quant_method": "made_up"})
    with pytest.raises(UsageError, match="is quantized"):
        make_trainer(model=AutoModelForCausalLM.from_pretrained(tmp_path))


SLIDING = {"sliding_window": 3}


@pytest.mark.filterwarnings("ignore::custom_ops.SlowPathWarning")
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        *((family, SLIDING) for family in ("llama", "mistral", "qwen2", "qwen3", "olmo2", "gemma3_text")),
        ("qwen2", SLIDING | {"use_sliding_window": True, "max_window_layers": 1}),
        ("llama", SLIDING | {"layer_types": ["full_attention", "sliding_attention"]}),
        ("llama", {"attention_chunk_size": 3}),
        ("llama", {"num_kv_shared_layers": 1}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"final_logit_softcapping": 1.0, "logits_scaling": 4.0, "residual_multiplier": 0.5}),
        ("llama", {"attn_logit_softcapping": 1.0}),
        ("llama", {"attention_dropout": 0.5, "pretraining_tp": 2, "use_cache": False}),
        ("qwen2", {"output_hidden_states": True}),
    ],
    ids=str,
)
def test_a_field_means_what_the_models_own_forward_pass_makes_of_it(monkeypatch, family, fields):
    monkeypatch.delenv("DRGRPO_STRICT", raising=False)
    model, prompts = byte_model(family=family, **fields), [[5, 6, 7, 8, 9, 10], [11, 12]]
    for engine in (Engine, StockEngine):
        assert_scored_alike(model, prompts, engine(model).generate(prompts, max_new_tokens=6, seed=0))
    for implementation in ("fused", "stock"):
        trainer = make_trainer(model=model, implementation=implementation, learning_rate=0.0, eval_size=0)
        assert trainer.step().metrics["sampling/sampling_logp_difference/max"] < 1e-4
    if family in FAMILIES:
        model.set_attn_implementation("drgrpo")
        for as_dict in (False, True):  # The engine, and transformers' loop.
            output = model.generate(IDS, max_new_tokens=8, eos_token_id=None, return_dict_in_generate=as_dict)
            tokens = getattr(output, "sequences", output)
            assert tokens[0, 4:].equal(model(tokens, use_cache=False).logits[0, 3:-1].argmax(-1))

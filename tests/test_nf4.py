"""A base in NF4 on the engine and the lean update, against stock transformers, peft and bitsandbytes."""

import json
import warnings
from collections import Counter

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from custom_ops import SlowPathWarning, backends
from drgrpo import Config, Engine, UsageError
from drgrpo.cli import main
from drgrpo.experiments.toy_model import byte_tokenizer
from drgrpo.models.checks import why_not_plain
from drgrpo.models.loading import load_model
from drgrpo.models.nf4 import NF4_SETTINGS, is_nf4
from tests.models import FAMILIES, HYBRIDS, tiny_model
from tests.rollout.test_engine import PROMPTS, assert_scored_alike, stock_logprobs
from tests.training import assert_same_run, byte_model, make_trainer, read_lines, write_examples, write_job
from tests.update.helpers import backward_by_hand, distance, gradients, make_updater, saved_batch
from tests.update.test_equivalence import TOLERANCE

bnb = pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*CuteDSL attention kernel takes", "error:.*(transformers' loop|padded)"
)

# Rows of whole blocks, with more than one group of scales in some weights.
SIZES = {"hidden_size": 64, "intermediate_size": 320, "num_attention_heads": 2, "num_key_value_heads": 1}
OPTIONS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen3_5_text": {"linear_value_head_dim": 16},
}
IDS = torch.tensor([[5, 6, 7, 8]])


def stock_4bit(folder, device="cpu", dtype=torch.float32, **settings):
    settings = BitsAndBytesConfig(**NF4_SETTINGS | {"bnb_4bit_compute_dtype": dtype} | settings)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, device_map=device, dtype=dtype)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # It would round the oracle's scales to bfloat16.
    return model


def with_lora(model, **options):
    torch.manual_seed(0)
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | options
    return get_peft_model(model, LoraConfig(**options)).eval()


def saved(folder, family="qwen3", **overrides):
    tiny_model(family, **SIZES | OPTIONS.get(family, {}) | overrides).save_pretrained(folder)
    return folder


def assert_like_stock(make_model, **settings):
    """The engine's log-probabilities, and the update's gradients, with every layer by hand."""
    oracle, model = make_model(), make_model()
    rollout = Engine(model).generate(PROMPTS[:3], n=2, max_new_tokens=8, seed=0)
    assert_scored_alike(oracle, PROMPTS[:3], rollout)
    batch = saved_batch(oracle, [[1.0, 0.0, 0.5]], [[1, 9, 4]], [5])
    updater = make_updater(model, **settings)
    assert all(layer.plain for layer in updater._policy._scorer.decoder.layers)
    batch.step(updater)
    assert distance(gradients(updater), backward_by_hand(oracle, batch)[2]) < TOLERANCE["float32"]


@pytest.mark.parametrize("family", [family for family in FAMILIES + HYBRIDS if family not in ("mistral", "smollm3")])
def test_each_form_of_layer(tmp_path, family):
    folder = saved(tmp_path, family)
    assert_like_stock(lambda: with_lora(stock_4bit(folder)))


def test_some_modules_adapted_some_unquantized_and_plain_scales(tmp_path, device):
    folder, settings = saved(tmp_path), {"llm_int8_skip_modules": ["lm_head", "k_proj", "down_proj"]}

    def make_model():
        model = stock_4bit(folder, device, bnb_4bit_use_double_quant=False, **settings)
        return with_lora(model, target_modules=["k_proj", "v_proj", "down_proj"])

    assert sum(map(is_nf4, make_model().modules())) == 10
    assert_like_stock(make_model, gradient_checkpointing=True)


def test_the_engine_follows_the_adapter_in_place_and_copies_no_base(tmp_path, device):
    model = with_lora(stock_4bit(saved(tmp_path), device))
    engine, prompt = Engine(model), torch.tensor(PROMPTS[:1], device=device)

    def greedy():
        tokens = engine.generate(PROMPTS[:1], max_new_tokens=6, temperature=0, eos_token_id=()).tokens
        assert tokens.equal(model.generate(prompt, max_new_tokens=6, do_sample=False, eos_token_id=None)[:, -6:])
        return tokens

    before, runner = greedy(), engine._fused.runner
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.neg_().add_(0.1)
    assert not greedy().equal(before) and engine._fused.runner is runner
    layers = runner.decoder.weights.layers
    read = {base.codes.data_ptr() for layer in layers for product in layer[:4] for base in product.bases}
    assert read == {module.weight.data_ptr() for module in filter(is_nf4, model.modules())}
    with model.disable_adapter():
        assert not greedy().equal(before)


def test_in_bfloat16(tmp_path, device):
    """Each is within twice stock's error in that precision."""
    folder = saved(tmp_path, dtype=torch.bfloat16)
    exact, stock, model = (with_lora(stock_4bit(folder, device, x)) for x in (torch.float32, *[torch.bfloat16] * 2))
    for weight, same in zip(stock.parameters(), exact.parameters(), strict=True):
        if weight.requires_grad:
            weight.data = same.data.bfloat16()
    updater = make_updater(model, dtype="bfloat16")
    rollout = Engine(model).generate(PROMPTS, n=4, max_new_tokens=8, seed=0)
    truth, plain = (stock_logprobs(each, PROMPTS, rollout) for each in (exact, stock))
    assert (rollout.logprobs - truth).norm() <= 2 * (plain - truth).norm()
    batch = saved_batch(exact)
    batch.step(updater)
    truth, plain = (backward_by_hand(each, batch)[2] for each in (exact, stock))
    assert distance(gradients(updater), truth) <= 2 * distance(plain, truth)


def test_a_step_is_one_graph_of_ops(tmp_path):
    engine, ops = Engine(with_lora(stock_4bit(saved(tmp_path)))), Counter()
    engine.generate([[5, 6, 7]], max_new_tokens=1)

    def count(graph, _):
        ops.update(str(node.target).split(".")[1] for node in graph.graph.nodes if "drgrpo" in str(node.target))
        return graph

    torch.compile(engine._fused.runner.step, backend=count, fullgraph=True)(2)
    of_layers = {"add_nf4_linear": 14, "gated_activation": 2, "paged_attention": 2}
    assert ops == of_layers | {"rms_norm": 5, "sample": 1, "advance": 1}


@pytest.mark.parametrize(
    ("sizes", "settings", "reason"),
    [
        ({}, {"bnb_4bit_quant_type": "fp4"}, "quantized in FP4, and not with bnb_4bit_quant_type"),
        ({}, {"llm_int8_skip_modules": ["down_proj"]}, "head is quantized"),
        ({"intermediate_size": 96}, {}, "not whole blocks of 64"),
    ],
)
def test_what_the_ops_cannot_read_takes_the_slow_path(tmp_path, monkeypatch, sizes, settings, reason):
    monkeypatch.delenv("DRGRPO_STRICT", raising=False)
    monkeypatch.setattr(backends, "_reported", set())
    model = stock_4bit(saved(tmp_path, **sizes), **settings)
    with pytest.warns(SlowPathWarning, match=reason):
        rollout = Engine(model).generate(PROMPTS[:1], max_new_tokens=2, seed=0)
    assert_scored_alike(model, PROMPTS[:1], rollout)


def test_codes_that_were_rearranged_for_a_cpu_are_not_read(tmp_path):
    model = stock_4bit(saved(tmp_path))
    model.model.layers[1].mlp.up_proj.weight.quant_state.packing_format_for_cpu = True
    assert "up_proj has had its codes rearranged" in why_not_plain(model, 8)


@pytest.fixture
def folder(tmp_path):
    byte_model(**SIZES).save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def test_each_way_to_ask_gives_the_same_model(folder, tmp_path, device):
    expected = stock_4bit(folder, device)
    expected.save_pretrained(tmp_path / "nf4")
    recorded = Config(model_kwargs={"quantization_config": BitsAndBytesConfig(**NF4_SETTINGS)}).model_kwargs
    place = {"device_map": device}
    for model in (
        load_model(folder, place, in_4bit=True),
        load_model(folder, place | json.loads(json.dumps(recorded))),
        load_model(folder, place | {"quantization_config": NF4_SETTINGS}),
        load_model(str(tmp_path / "nf4"), place),
        load_model(str(tmp_path / "nf4"), place, in_4bit=True),
    ):
        with torch.no_grad():
            torch.testing.assert_close(model(IDS.to(device)).logits, expected(IDS.to(device)).logits)
        assert why_not_plain(model, 8) is None
    assert why_not_plain(load_model(str(tmp_path / "nf4"), place | {"dtype": "bfloat16"}), 8) is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU repeats a run bit for bit")
def test_a_run_resumes_is_evaluated_and_loads_in_stock_peft(tmp_path, folder, capsys):
    job = write_job(tmp_path, load_in_4bit=True, lora_rank=2, beta=0.1, learning_rate=0.03, eval_samples=0)
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert main(["train", job, "--model", folder, "--output-dir", str(whole)]) == 0
    assert main(["train", job, "--model", folder, "--output-dir", str(parts), "--max-steps", "1"]) == 0
    assert main(["train", "--resume", "--output-dir", str(parts), "--max-steps", "3"]) == 0
    assert_same_run(parts, whole)
    metrics = read_lines(whole / "metrics.jsonl")
    assert max(line["sampling/sampling_logp_difference/max"] for line in metrics) < 1e-4
    assert metrics[0]["kl"] == 0 < metrics[-1]["kl"]

    stock = PeftModel.from_pretrained(stock_4bit(folder), whole / "final")
    expected = [line["completions"] for line in read_lines(whole / "eval_completions.jsonl")[-4:]]
    for part in ("final", "checkpoint-3"):
        assert main(["eval", str(whole / part), "--completions", str(tmp_path / part)]) == 0
        assert [line["completions"] for line in read_lines(tmp_path / part)] == expected
    ours = load_model(str(whole / "final"), in_4bit=True)
    assert_scored_alike(stock, PROMPTS[:1], Engine(ours).generate(PROMPTS[:1], max_new_tokens=4, seed=0))
    assert "same quantization" in capsys.readouterr().err
    assert main(["eval", str(whole / "checkpoint-3"), "--no-load-in-4bit"]) == 2
    assert "leave load_in_4bit on" in capsys.readouterr().err


def test_the_base_of_a_warm_start_has_the_loss_of_step_0(tmp_path, folder, capsys):
    run, data = tmp_path / "run", write_examples(tmp_path / "d.jsonl")
    flags = f"--model {folder} --load-in-4bit --lora-rank 2 --train-data {data} --max-steps 1 --output-dir {run}"
    assert main(["sft", *flags.split(), "--reward"]) == main(["eval", str(run), "--model", folder, "--json"]) == 0
    found, before = json.loads(capsys.readouterr().out.splitlines()[-1]), read_lines(run / "evaluations.jsonl")[0]
    assert found["cross_entropy"] == pytest.approx(before["cross_entropy"], rel=1e-5)


def test_fp4_which_is_the_default_of_transformers_has_stock_gradients_after_a_rollout(folder, monkeypatch):
    monkeypatch.delenv("DRGRPO_STRICT", raising=False)
    warnings.simplefilter("ignore", SlowPathWarning)
    oracle = with_lora(stock_4bit(folder, bnb_4bit_quant_type="fp4"))
    settings = {"quantization_config": NF4_SETTINGS | {"bnb_4bit_quant_type": "fp4"}, "device_map": "cpu"}
    updater, batch = make_updater(with_lora(load_model(folder, settings))), saved_batch(oracle)
    Engine(updater.model).generate(PROMPTS[:1], max_new_tokens=1)
    batch.step(updater)
    assert distance(gradients(updater), backward_by_hand(oracle, batch)[2]) < TOLERANCE["float32"]


def test_a_trainer_steps_and_saves_what_it_trained(folder, tmp_path):
    """On a GPU if there is one."""
    trainer = make_trainer(model=folder, load_in_4bit=True, lora_rank=2, learning_rate=0.03, eval_size=0)
    assert all(trainer.step().metrics["sampling/sampling_logp_difference/max"] < 1e-4 for _ in range(2))
    trainer.save_model(tmp_path / "adapter")
    ids, base = IDS.to(trainer.model.device), stock_4bit(folder, trainer.model.device)
    before, stock = base(ids).logits, PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(stock(ids).logits, trainer.model(ids).logits)
    assert not torch.allclose(stock(ids).logits, before)


def test_trls_quantization_config_is_fused(folder, tmp_path):
    from tests.trl.helpers import build

    arguments = {"quantization_config": BitsAndBytesConfig(**NF4_SETTINGS), "peft_config": LoraConfig(r=2)}
    trainer = build(folder, tmp_path / "run", arguments=arguments, max_steps=1)
    trainer.train()
    assert sum(map(is_nf4, trainer.model.modules())) == 14 and trainer.state.log_history[0]["grad_norm"] > 0


def test_mistakes_are_named(folder, tmp_path):
    with pytest.raises(UsageError, match="turn off save_merged"):
        Config(load_in_4bit=True, save_merged=True)
    with pytest.raises(UsageError, match="give one of them"):
        Config(load_in_4bit=True, model_kwargs={"quantization_config": NF4_SETTINGS})
    with pytest.raises(UsageError, match="takes an adapter"):
        make_trainer(model=folder, load_in_4bit=True)
    with pytest.raises(UsageError, match="loaded already"):
        make_trainer(load_in_4bit=True, lora_rank=2)
    stock_4bit(folder, bnb_4bit_quant_type="fp4").save_pretrained(tmp_path / "fp4")
    with pytest.raises(UsageError, match="has another quantization"):
        load_model(str(tmp_path / "fp4"), in_4bit=True)

import gc
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import drgrpo
from custom_ops import backends
from drgrpo.rollout import StockEngine, prefill, runner
from drgrpo.utils import cuda_graphs
from tests.custom_ops.test_sampling import assert_drawn_from, exact_distribution
from tests.models import EOS, FAMILIES, HYBRIDS, PAD, tiny_model

# One token, and lengths on either side of a page's end.
PROMPTS = [[(7 * length + 3 * i) % 90 + 2 for i in range(length)] for length in (5, 1, 33, 34, 70)]

pytestmark = pytest.mark.filterwarnings("ignore:.*CuteDSL attention kernel takes all bfloat16")


@pytest.fixture(autouse=True)
def every_warning_is_new(monkeypatch):
    monkeypatch.setattr(backends, "_reported", set())


@torch.no_grad()
def stock_logprobs(model, prompts, rollout, temperature=1.0):
    """From one forward pass for each completion, with no padding and no cache."""
    result, n = torch.zeros_like(rollout.logprobs), len(rollout.tokens) // len(prompts)
    for row, tokens in enumerate(rollout.token_lists()):
        ids = torch.tensor([prompts[row // n] + tokens], device=result.device)
        logprobs = (model(input_ids=ids).logits[0, -len(tokens) - 1 : -1].float() / temperature).log_softmax(1)
        result[row, : len(tokens)] = logprobs.gather(1, ids[0, -len(tokens) :, None])[:, 0]
    return result


def assert_scored_alike(model, prompts, rollout, temperature=1.0):
    torch.testing.assert_close(
        rollout.logprobs, stock_logprobs(model, prompts, rollout, temperature), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in (*FAMILIES, *HYBRIDS)),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 35, "max_window_layers": 1}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
    ],
)
@pytest.mark.filterwarnings("error:.*transformers' loop")
def test_logprobs_equal_a_stock_forward_pass(device, family, options):
    model = tiny_model(family, device=device, **options)
    rollout = drgrpo.Engine(model).generate(PROMPTS, n=2, max_new_tokens=40, temperature=0.7, top_p=0.9, seed=0)
    assert rollout.tokens.shape == rollout.logprobs.shape == (10, rollout.lengths.max())
    assert_scored_alike(model, PROMPTS, rollout, 0.7)


# A shape at which a GPU has the CuteDSL products.
REAL_LAYER = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "initializer_range": 0.03}


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("qwen2", {}),
        ("qwen3", {"head_dim": 128}),
        ("phi3", {"head_dim": 128}),
        ("gemma3_text", {}),
        *((family, {}) for family in HYBRIDS),
        pytest.param("qwen2", REAL_LAYER, marks=pytest.mark.gpu),
    ],
)
def test_bfloat16_is_within_twice_the_error_of_transformers_decode(device, family, shape, monkeypatch):
    monkeypatch.setenv("DRGRPO_STRICT", "1")
    model, exact = (tiny_model(family, dtype=torch.bfloat16, device=device, **shape) for _ in range(2))
    errors = []
    for engine in (drgrpo.Engine, StockEngine):
        rollout = engine(model).generate(PROMPTS, n=2, max_new_tokens=40, seed=0, eos_token_id=())
        errors.append((rollout.logprobs - stock_logprobs(exact.float(), PROMPTS, rollout)).norm())
    assert errors[0] <= 2 * errors[1]


def test_greedy_equals_transformers(device):
    model = tiny_model(device=device)
    rollout = drgrpo.Engine(model).generate(PROMPTS, max_new_tokens=20, temperature=0)
    for prompt, tokens in zip(PROMPTS, rollout.token_lists(), strict=True):
        assert model.generate(torch.tensor([prompt], device=device), max_new_tokens=20)[0].tolist() == prompt + tokens


@pytest.mark.parametrize("settings", [(1.0, 1.0, 0), (0.7, 0.9, 20)])
def test_samples_follow_the_models_distribution(device, settings):
    model, (temperature, top_p, top_k) = tiny_model(device=device), settings
    rollout = drgrpo.Engine(model).generate(PROMPTS[:1], 3000, 1, temperature, top_p, top_k=top_k, seed=0)
    logits = model(torch.tensor(PROMPTS[:1], device=device)).logits[0, -1].detach().cpu()
    assert_drawn_from(rollout.tokens[:, 0], exact_distribution(logits, *settings))


def test_scheduling_changes_no_completion(device, monkeypatch):
    model, limits = tiny_model(device=device), [3, 40, 17, 1, 33] * 3
    options = {"n": 3, "max_new_tokens": limits, "seed": 5}
    expected = drgrpo.Engine(model).generate(PROMPTS, **options).token_lists()
    assert len({tuple(tokens) for tokens in expected}) == 15

    monkeypatch.setattr(runner.Runner, "burst", 7)
    cramped = drgrpo.Engine(model, memory_budget=550_000)
    assert cramped.generate(PROMPTS, **options).token_lists() == expected
    assert cramped._fused.runner.capacity.rows < 5
    assert StockEngine(model).generate(PROMPTS, **options).token_lists() == expected
    share = cramped.generate(PROMPTS[3:], 3, limits[9:], seed=5, prompt_indices=[3, 4])
    assert share.token_lists() == expected[9:]
    assert cramped.generate(PROMPTS, **options | {"seed": 6}).token_lists() != expected


def test_without_a_seed_torchs_generator_decides():
    engine, results = drgrpo.Engine(tiny_model()), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(engine.generate(PROMPTS[:1], max_new_tokens=8).token_lists())
    assert results[0] == results[1] != results[2]


class Letters:
    """Token i is two letters, so that a stop string can lie across tokens. The model has more tokens than this."""

    eos_token_id, pad_token_id = 9, None

    def __len__(self):
        return 90

    def decode(self, ids, **_):
        return "".join(["abc"[i % 3] + "abcd"[i % 4] for i in range(90)][i] for i in ids)


@pytest.mark.parametrize("engine", [drgrpo.Engine, StockEngine])
class TestBothEngines:
    def test_every_eos_id_ends_a_completion(self, device, engine):
        model = tiny_model(device=device)
        model.generation_config.eos_token_id = [4, 5]
        rollout = engine(model, Letters()).generate(PROMPTS, n=10, max_new_tokens=20, seed=0)
        ends = {EOS, 4, 5, 9}
        assert {tokens[-1] for tokens in rollout.token_lists()} > ends
        for tokens, truncated in zip(rollout.token_lists(), rollout.truncated, strict=True):
            assert not ends & set(tokens[:-1])
            assert truncated == (tokens[-1] not in ends) and (len(tokens) == 20 or not truncated)
        assert (rollout.tokens[~rollout.mask] == PAD).all() and not rollout.logprobs[~rollout.mask].any()

    def test_a_stop_string_ends_a_completion_with_the_token_that_completes_it(self, device, engine, monkeypatch):
        monkeypatch.setattr(runner.Runner, "burst", 5)
        engine, stops = engine(tiny_model(device=device), Letters()), ["dab", "ccc"]
        options = {"n": 4, "max_new_tokens": 24, "seed": 0, "eos_token_id": ()}
        whole, cut = engine.generate(PROMPTS, **options), engine.generate(PROMPTS, stop_strings=stops, **options)
        for tokens, kept, truncated in zip(whole.token_lists(), cut.token_lists(), cut.truncated, strict=True):
            texts = [Letters().decode([i for i in tokens[:end] if i < 90]) for end in range(25)]
            end = next((end for end, text in enumerate(texts) if any(stop in text for stop in stops)), None)
            assert kept == tokens[:end] and truncated == (end is None)
        assert 0 < cut.truncated.sum() < 20

    def test_the_checkpoints_settings_and_training_mode_change_nothing(self, engine):
        model = tiny_model(attention_dropout=0.5)
        expected = engine(model).generate(PROMPTS, max_new_tokens=12, seed=0).token_lists()
        settings = {"do_sample": True, "top_k": 2, "repetition_penalty": 5.0, "min_new_tokens": 9, "num_beams": 2}
        model.generation_config.update(**settings)
        model.train().gradient_checkpointing_enable()
        assert engine(model).generate(PROMPTS, max_new_tokens=12, seed=0).token_lists() == expected
        assert model.training and model.generation_config.top_k == 2

    def test_no_prompts_give_no_rows(self, engine):
        assert engine(tiny_model()).generate([], n=4).tokens.shape == (0, 0)

    def test_weights_that_are_nan_are_an_error(self, device, engine):
        model = tiny_model(device=device)
        model.model.norm.weight.data[0] = torch.nan
        with pytest.raises(FloatingPointError, match="logits are not finite"):
            engine(model).generate(PROMPTS, max_new_tokens=4)


def nudge(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            # Through `data`, which no version counter sees.
            parameter.data += 0.03 * torch.randn_like(parameter)


def test_weights_are_never_stale_and_an_update_needs_no_new_runner(device):
    model = tiny_model("qwen3", device=device)
    engine = drgrpo.Engine(model)
    engine.generate(PROMPTS, max_new_tokens=6)
    first = engine._fused.runner
    nudge(model)
    assert_scored_alike(model, PROMPTS[:2], engine.generate(PROMPTS[:2], max_new_tokens=6))
    assert engine._fused.runner is first
    assert first.decoder.weights.head.data_ptr() == model.lm_head.weight.data_ptr()
    model.load_state_dict(tiny_model("qwen3", device=device, seed=1).state_dict(), assign=True)
    assert_scored_alike(model, PROMPTS, engine.generate(PROMPTS, max_new_tokens=6))


def test_the_epsilon_is_the_norms_own_and_not_the_configurations():
    model = tiny_model()
    model.config.rms_norm_eps = 0.1
    assert_scored_alike(model, PROMPTS, drgrpo.Engine(model).generate(PROMPTS, max_new_tokens=2))


@pytest.mark.filterwarnings("error:.*transformers' loop")
def test_each_layer_has_its_own_scale_and_epsilon():
    model = tiny_model()
    model.model.layers[1].self_attn.scaling, model.model.layers[0].input_layernorm.variance_epsilon = 2.0, 0.1
    assert_scored_alike(model, PROMPTS, drgrpo.Engine(model).generate(PROMPTS, max_new_tokens=4))


def test_a_change_of_rope_between_calls_is_seen():
    model = tiny_model()
    engine = drgrpo.Engine(model)
    engine.generate(PROMPTS, max_new_tokens=2)
    model.model.rotary_emb.inv_freq.div_(4)
    assert_scored_alike(model, PROMPTS, engine.generate(PROMPTS, max_new_tokens=2))


@pytest.mark.gpu
def test_a_gpu_without_the_kernels_rolls_out_in_plain_pytorch(monkeypatch):
    monkeypatch.setattr(backends, "why_unusable", lambda *_: "this card is too old")
    model = tiny_model(device="cuda")
    with pytest.warns(drgrpo.SlowPathWarning, match="too old"):
        assert_scored_alike(model, PROMPTS, drgrpo.Engine(model).generate(PROMPTS, max_new_tokens=6, top_p=0.9))


@pytest.mark.filterwarnings("error:.*transformers' loop")
def test_lora_keeps_the_fast_path_and_the_base_weights(device):
    model = get_peft_model(tiny_model(device=device), LoraConfig(r=2, target_modules=["q_proj", "v_proj", "down_proj"]))
    base = {name: x.clone() for name, x in model.state_dict().items() if "lora" not in name}
    engine = drgrpo.Engine(model)
    for _ in range(2):
        nudge(model)
        assert_scored_alike(model, PROMPTS, engine.generate(PROMPTS, max_new_tokens=6))
    with model.disable_adapter():
        assert_scored_alike(model, PROMPTS, engine.generate(PROMPTS, max_new_tokens=6))
    assert all(torch.equal(model.state_dict()[name], x) for name, x in base.items())


def test_autocast_and_inference_mode(device):
    engine, options = drgrpo.Engine(tiny_model(device=device)), {"max_new_tokens": 6, "seed": 0}
    expected = drgrpo.Engine(tiny_model(device=device).bfloat16()).generate(PROMPTS[:2], **options)
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        engine.generate(PROMPTS[:2], **options)
    with torch.autocast(device.type, torch.bfloat16):
        rollout = engine.generate(PROMPTS[:2], **options)
    assert engine._fused.runner.decoder.weights.head.dtype == torch.bfloat16
    assert rollout.token_lists() == expected.token_lists()


def hooked():
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: 2 * output)
    return model


def with_dora():
    model = get_peft_model(tiny_model(), LoraConfig(r=2, target_modules=["q_proj"], use_dora=True))
    nudge(model)
    return model.eval()


def gpt2():
    config = AutoConfig.for_model("gpt2", vocab_size=97, n_embd=32, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1)
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (gpt2, "GPT2LMHeadModel"),
        (hooked, "layers.0.mlp has a forward hook"),
        (with_dora, "variant of LoRA"),
        (lambda: tiny_model("gemma3_text", final_logit_softcapping=1.0), "final_logit_softcapping is set"),
        (lambda: tiny_model(hidden_act="gelu"), "act_fn is a GELUActivation"),
    ],
)
def test_a_model_that_cannot_be_fused_still_rolls_out(make, reason):
    model = make()
    with pytest.warns(drgrpo.SlowPathWarning, match=reason):
        rollout = drgrpo.Engine(model).generate(PROMPTS, n=2, max_new_tokens=8, seed=0)
    assert_scored_alike(model, PROMPTS, rollout)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt_ids": [[3], []]}, "prompt 1 is empty"),
        ({"prompt_ids": [[3, 97]]}, "prompt 0 has id 97, outside the model's vocabulary of 97"),
        ({"prompt_ids": [[-1]]}, "prompt 0 has id -1"),
        ({"prompt_ids": [3, 4]}, "prompt 0 must be a list of whole numbers"),
        ({"prompt_ids": ["text"]}, "prompt 0 must be a list of whole numbers"),
        (
            {"prompt_ids": [[3], [3] * 510]},
            "prompt 1 is too long: its 510 tokens and 4 new ones exceed the model's 512",
        ),
        ({"prompt_ids": None}, "prompt_ids must be a list of lists"),
        ({"n": 0}, "n must be"),
        ({"n": 10**9}, "at most 1,048,576 completions"),
        ({"prompt_ids": [], "n": 10**7}, "at most 1,048,576 completions"),
        ({"max_new_tokens": [[4], 4]}, "max_new_tokens must be a list of whole numbers"),
        ({"max_new_tokens": iter([4, 4])}, "one for each of 1 completions, not 2"),
        ({"min_p": 2}, "min_p must be"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
        ({"min_new_tokens": -1}, "min_new_tokens must be"),
        ({"max_new_tokens": 2**63 - 1}, "max_new_tokens must be at most"),
        ({"top_k": 10**50}, "top_k must be at most"),
        ({"stop_strings": None}, "stop_strings must be text"),
        ({"max_new_tokens": 0}, "max_new_tokens must be"),
        ({"max_new_tokens": [4, 4]}, "one for each of 1 completions, not 2"),
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"top_p": 0}, "top_p must be"),
        ({"top_k": 1.5}, "top_k must be"),
        ({"seed": "1"}, "seed must be"),
        ({"eos_token_id": 200}, "eos_token_id has id 200"),
        ({"stop_strings": ["x"]}, "need a tokenizer"),
        ({"stop_strings": [""]}, "none of them empty"),
        ({"prompt_indices": [0, 1]}, "one index for each of 1 prompts"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(drgrpo.UsageError, match=message):
        drgrpo.Engine(tiny_model()).generate(**{"prompt_ids": [[3]], "max_new_tokens": 4} | arguments)


@pytest.mark.parametrize("params", [0, 0.7, {"temperature": 0.7}])
def test_a_temperature_in_the_place_of_params_is_refused(params):
    with pytest.raises(drgrpo.UsageError, match="params must be a drgrpo"):
        drgrpo.Engine(tiny_model()).add([[3]], 1, 4, params)


def test_a_budget_too_small_for_one_row_says_what_would_do():
    model = tiny_model()
    with pytest.raises(drgrpo.UsageError, match="too small for one row, which needs 332,389"):
        drgrpo.Engine(model, memory_budget=332_388).generate(PROMPTS, max_new_tokens=4)
    assert_scored_alike(model, PROMPTS, drgrpo.Engine(model, memory_budget=332_389).generate(PROMPTS, max_new_tokens=4))


def test_release_frees_the_cache_and_the_engine_still_works(device):
    engine = drgrpo.Engine(tiny_model(device=device))
    expected = engine.generate(PROMPTS, max_new_tokens=4, seed=0).token_lists()
    held = [
        weakref.ref(x)
        for x in (engine._fused.runner.decoder.cache[0][0], engine._fused.runner.decoder.weights.layers[0].qkv)
    ]
    gc.disable()
    try:
        engine.release()
        assert [reference() for reference in held] == [None, None]
    finally:
        gc.enable()
    assert engine.generate(PROMPTS, max_new_tokens=4, seed=0).token_lists() == expected


def test_a_prompt_is_prefilled_once_for_its_group(monkeypatch):
    seen, run = [], prefill.Prefiller.run
    monkeypatch.setattr(prefill.Prefiller, "run", lambda self, new: seen.extend(new) or run(self, new))
    drgrpo.Engine(tiny_model(), memory_budget=600_000).generate(PROMPTS, n=8, max_new_tokens=2)
    assert [prompt.tokens.tolist() for prompt in seen] == [prompt[:-1] for prompt in PROMPTS if prompt[:-1]]


def test_prompts_of_every_length_reach_the_cache_over_several_batches(device):
    model = tiny_model(device=device, max_position_embeddings=1024)
    lengths = [600, 514, *range(513, 100, -32), 129, 130, 2]
    prompts = [[(length + 5 * i) % 90 + 2 for i in range(length)] for length in lengths]
    assert_scored_alike(model, prompts, drgrpo.Engine(model).generate(prompts, max_new_tokens=2))


@pytest.mark.gpu
def test_one_replay_a_token_and_one_wait_a_burst(monkeypatch):
    engine = drgrpo.Engine(tiny_model(dtype=torch.bfloat16, device="cuda"))
    options = {"n": 4, "max_new_tokens": 160, "eos_token_id": ()}
    engine.generate(PROMPTS, **options)
    monkeypatch.setattr(cuda_graphs, "capture", None)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        engine.generate(PROMPTS, **options)
    names = [event.name for event in profile.events()]
    assert names.count("cudaGraphLaunch") == 1 + 160
    assert sum("decode_attention" in name for name in names) == 2 * 160
    # One before, to see whether RoPE has changed, and four after, to hand over the result.
    assert names.count("cudaStreamSynchronize") == 1 + 4
    assert names.count("cudaEventSynchronize") == 160 // runner.BURST + 1

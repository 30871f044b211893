"""The plan's sizes against live tensors, its choices at real shapes, and runs on a CPU that poses as a small card."""

import dataclasses
import gc
import re
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model

from bench import fits
from drgrpo.config import Config
from drgrpo.train import plan as planning
from drgrpo.train.fitting import describe_plan, refusal
from drgrpo.train.plan import least_bytes, make_plan
from drgrpo.train.sizes import Sizes, Workload, bytes_on, weight_bytes
from drgrpo.update.lora import with_adapter
from drgrpo.utils import memory
from drgrpo.utils.errors import UsageError
from tests.memory import gpu_with_room_for
from tests.models import tiny_model
from tests.test_families import gemma_with_vision
from tests.training import EXAMPLES, ROOT, SETTINGS, byte_model, make_trainer, read_lines, save_byte_model

GIB, CPU = 1 << 30, torch.device("cpu")
LONGEST_PROMPT = max(len(example["prompt"]) for example in EXAMPLES)


def workload(model, **settings):
    config = Config(**SETTINGS | settings)
    return Workload(model, config, getattr(torch, config.dtype), CPU, LONGEST_PROMPT)


def stored(tensors):
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())


def with_adapter_on_the_values():
    return get_peft_model(byte_model(), LoraConfig(r=4, target_modules=["v_proj", "down_proj"]))


@pytest.mark.parametrize(
    ("make_model", "settings"),
    [
        (byte_model, {"beta": 0.1}),
        (byte_model, {"beta": 0.1, "dtype": "bfloat16", "teacher": True}),
        (gemma_with_vision, {"beta": 0.1, "dtype": "bfloat16"}),
        (gemma_with_vision, {"lora_rank": 8}),
        (with_adapter_on_the_values, {"beta": 0.1, "dtype": "bfloat16"}),
        (lambda: tiny_model("qwen3_5_text", vocab_size=320), {"beta": 0.1, "lora_rank": 8, "dtype": "bfloat16"}),
    ],
)
def test_sizes_are_those_of_the_live_tensors(tmp_path, make_model, settings):
    teacher = byte_model(num_hidden_layers=3) if settings.get("teacher") else None
    settings = settings | {"teacher": teacher and str(save_byte_model(tmp_path, num_hidden_layers=3))}
    sizes = Sizes.of(dataclasses.replace(workload(make_model(), **settings), teacher=teacher))

    trainer = make_trainer(model=make_model(), examples=EXAMPLES[-3:], eval_size=0, **settings)
    trainer.step()
    updater, loop = trainer.updater, trainer.collector.engine._fused
    moments = [x for state in updater.optimizer.adamw.state.values() for x in state.values()]
    weights = *trainer.model.parameters(), *updater._frozen, *updater._starting_adapter.values()
    held = stored([*weights, *updater.optimizer.masters.values(), updater.optimizer._buffer, *moments])
    assert sum(sizes.held.values()) == pytest.approx(held, rel=0.01)
    assert sizes.engine.copies == pytest.approx(stored(loop._reader._copies.values()), rel=0.02)
    assert sizes.engine.wanted._replace(row_pages=0) == loop.runner.capacity._replace(row_pages=0)
    cache = stored(x for pair in loop.runner.decoder.cache for x in pair)
    assert sizes.engine.wanted.bytes(sizes.engine.costs._replace(row=0)) == cache


def test_an_adapter_on_experts_is_counted():
    model = tiny_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    work = workload(model, lora_rank=4, dtype="bfloat16")
    counted = Sizes.of(work).held["optimizer"]
    assert counted == 16 * with_adapter(model, work.config).num_parameters(only_trainable=True)


def test_a_sharded_optimizer_holds_the_largest_share():
    work = dataclasses.replace(workload(byte_model(), dtype="bfloat16", shard_optimizer=True), processes=2)
    count = sum(weight.numel() for weight in work.model.parameters())
    assert sum(Sizes.of(work).held.values()) / count == pytest.approx(12, rel=0.02)


def test_four_bit_weights_count_with_their_scales():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    layer = bitsandbytes.nn.Linear4bit(128, 256, bias=False, quant_type="nf4", compress_statistics=False).to(CPU)
    assert weight_bytes(layer, torch.bfloat16) == bytes_on(CPU, layer) == 128 * 256 * (1 / 2 + 4 / 64)


@pytest.fixture(scope="module")
def qwen_4b():
    return fits.workload("Qwen3-4B", 128, lora_rank=16, max_completion_length=1024).with_settings(model="Qwen3-4B")


@pytest.fixture
def kernels():
    with fits.with_the_kernels():
        yield


@pytest.mark.usefixtures("kernels")
class TestAtRealShapes:
    def test_ample_memory_is_left_alone_even_under_a_generous_limit(self, qwen_4b):
        plan = make_plan(Sizes.of(qwen_4b), 78 * GIB)
        assert (plan.cache_limit, plan.lends, plan.micro_batches[:2]) == (None, False, (9216, False))
        assert make_plan(Sizes.of(qwen_4b.with_settings(max_completion_length=16384)), 78 * GIB).is_ample

    def test_a_24_gb_card_takes_a_smaller_cache_and_recomputes_with_no_lending(self, qwen_4b):
        plan = make_plan(Sizes.of(qwen_4b), 22 * GIB)
        assert 4 * GIB < plan.cache_limit < 5 * GIB
        assert (plan.lends, plan.micro_batches[:2]) == (False, (2560, True))

    @pytest.mark.parametrize(("pages", "share"), [(1040, "50% of the rows"), (2079, "99% of"), (2080, "every row")])
    def test_the_caches_share_is_of_what_the_rows_fill(self, qwen_4b, pages, share):
        """8 prompts of 4 pages, and 64 completions of 32."""
        plan = make_plan(Sizes.of(qwen_4b), 22 * GIB)
        engine = plan.sizes.engine
        plan = plan._replace(cache=engine.wanted._replace(pages=pages).bytes(engine.costs))
        assert f"a cache of {32 * pages:,} tokens ({share}" in describe_plan(plan)["Plan"]

    @pytest.mark.parametrize("limit", [256, 1024, 16384])
    def test_from_the_least_memory_up_both_phases_fit(self, qwen_4b, limit):
        sizes = Sizes.of(qwen_4b.with_settings(max_completion_length=limit))
        least, engine = least_bytes(sizes), sizes.engine
        assert make_plan(sizes, least - 1) is None
        plans = [make_plan(sizes, size) for size in range(least, 80 * GIB, GIB // 8)]
        for plan in plans:
            spare, batches = plan.memory - sum(sizes.held.values()) - planning.RESERVE, plan.micro_batches
            assert plan.cache >= engine.wanted.least_bytes(engine.costs)
            assert plan.engine_bytes <= spare
            assert batches.hold(sizes.longest, 1) or batches.tokens == 9216
            assert batches.footprint.bytes(sizes.longest) + plan.engine_bytes * (not plan.lends) <= spare
        assert plans[-1].is_ample

    def test_the_settings_override_the_choices(self, qwen_4b):
        def chosen(gib, **settings):
            return make_plan(Sizes.of(qwen_4b.with_settings(**settings)), gib * GIB).micro_batches[:2]

        assert chosen(78, gradient_checkpointing=True) == (9216, True)
        assert chosen(78, micro_batch_tokens=12000) == (12000, False)
        assert chosen(22, micro_batch_tokens=4000) == (4000, True)

    @pytest.mark.parametrize(
        ("settings", "gib", "remedy"),
        [
            ({}, 15, "load_in_4bit = true"),
            ({"model": None}, 15, "a model that is loaded in NF4"),
            ({"save_merged": True}, 15, "load_in_4bit = true and save_merged = false"),
            ({"lora_rank": None}, 22, "lora_rank = 16"),
            ({"lora_rank": None}, 7, "lora_rank = 16 and load_in_4bit = true"),
            ({"lora_rank": None, "beta": 0.1}, 78, r"lora_rank = 16 \(.*\), or with beta = 0"),
            (
                {"max_completion_length": 32000},
                20,
                r"load_in_4bit = true \(.*\), or with max_completion_length = 16000",
            ),
        ],
    )
    def test_a_refusal_names_just_what_would_fit(self, qwen_4b, settings, gib, remedy):
        work = qwen_4b.with_settings(**settings)
        message = refusal(work, gib * GIB)
        assert message.startswith(f"this job needs at least {least_bytes(Sizes.of(work)) / GIB:.1f} GiB")
        assert float(re.search(rf"It would fit with {remedy} \((.*) GiB\)$", message)[1]) <= gib

    def test_long_prompts_are_blamed_if_nothing_else_would_do(self, qwen_4b):
        work = dataclasses.replace(qwen_4b, prompt_length=32000, in_four_bits=True)
        length = int(re.search(r"fit with max_prompt_length = (\d+) \(", refusal(work, 7 * GIB))[1])
        fitting, too_long = (Sizes.of(dataclasses.replace(work, prompt_length=x)) for x in (length, 2 * length))
        assert make_plan(fitting, 7 * GIB) and not make_plan(too_long, 7 * GIB)

    def test_several_processes_are_told_to_shard_and_a_hopeless_job_gets_no_advice(self, qwen_4b):
        work = dataclasses.replace(qwen_4b.with_settings(lora_rank=None), processes=8)
        assert "It would fit with shard_optimizer = true" in refusal(work, 40 * GIB)
        assert "no setting" in refusal(qwen_4b, 2 * GIB)

    def test_the_table_in_the_docs_is_the_plans(self):
        assert fits.row("Qwen3-4B") in (ROOT / "docs/memory.md").read_text()


def run_in(monkeypatch, free, folder, **settings):
    """The free memory is the same whenever it is asked for."""
    monkeypatch.setattr(memory, "gpu_free_bytes", lambda _: free)
    trainer = make_trainer(folder, **settings)
    trainer.train()
    return trainer


def test_a_run_in_the_least_memory_lends_it_says_so_and_trains_alike(tmp_path, monkeypatch, capsys):
    # Or else a prefill would leave more room than this model's update needs.
    monkeypatch.setattr("drgrpo.train.sizes.PREFILL_TOKENS", 1)
    settings = {"max_steps": 2, "eval_size": 0, "max_completion_length": 12, "lora_rank": 4}
    model = byte_model()
    least = least_bytes(Sizes.of(workload(model, **settings))) - bytes_on(CPU, model)
    monkeypatch.setattr(memory, "gpu_free_bytes", lambda _: least - 1)
    with pytest.raises(UsageError, match="this job needs at least"):
        make_trainer(tmp_path / "refused", model=model, **settings)
    assert not (tmp_path / "refused").exists()
    assert all(weight.requires_grad for weight in model.parameters())

    tight = run_in(monkeypatch, least, tmp_path / "tight", **settings)
    assert tight.plan.lends
    assert re.search(r"Plan: +a cache of 64 tokens .* lent to each update", capsys.readouterr().out)
    ample = run_in(monkeypatch, 80 * GIB, tmp_path / "ample", **settings)
    assert ample.plan.is_ample
    assert ample.collector.engine._budget is None
    for found, expected in zip(*(read_lines(tmp_path / x / "metrics.jsonl") for x in ("tight", "ample")), strict=True):
        assert found["reward"] == expected["reward"]
        assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)


@pytest.mark.parametrize("lends", [False, True])
def test_an_update_has_the_engines_memory_only_if_it_is_lent(monkeypatch, lends):
    monkeypatch.setattr(memory, "gpu_free_bytes", lambda _: 80 * GIB)
    trainer = make_trainer(eval_size=0)
    trainer.step()
    loop, learn, alive = trainer.collector.engine._fused, trainer.updater.learn, []
    held = [weakref.ref(x) for x in (loop.runner.decoder.cache[0][0], *loop._reader._copies.values())]
    del loop
    trainer.plan = trainer.plan._replace(lends=lends)
    trainer.updater.learn = lambda *arguments: alive.extend(x() is not None for x in held) or learn(*arguments)
    gc.disable()
    try:
        trainer.step()
    finally:
        gc.enable()
    assert set(alive) == {not lends}


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*out of memory")
@pytest.mark.parametrize("lends", [False, True])
def test_a_capped_gpu_keeps_to_its_plan(lends):
    settings = {"dtype": "bfloat16", "lora_rank": 8, "max_completion_length": 256, "eval_size": 0, "num_generations": 8}
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 16, "initializer_range": 0.02}
    model = byte_model(**sizes, num_attention_heads=16, num_key_value_heads=8)
    need = least_bytes(Sizes.of(dataclasses.replace(workload(model, **settings), device=torch.device("cuda"))))
    with gpu_with_room_for(need + (200 << 20)):
        trainer = make_trainer(model=model, **settings)
        assert not trainer.plan.is_ample
        trainer.plan = trainer.plan._replace(lends=lends)
        assert all(trainer.step().metrics["grad_norm"] > 0 for _ in range(2))

"""LoRA on a 4-bit base of Qwen3-8B's shape: a layer's products, and a step of 64 rows against TRL's without vLLM."""

import contextlib
import gc
import os

import pytest
import torch
from transformers import BitsAndBytesConfig

import custom_ops
import drgrpo
from bench import step_peers
from bench.harness import Contender
from bench.step_peers import ROWS, alternating, examples, numbers_tokenizer
from bench.update_peers import LEARNING_RATE, with_peak_memory
from bench.workload import DEVICE, GROUP, NEW_TOKENS, random_model
from drgrpo.models.nf4 import NF4_SETTINGS, is_nf4, nf4_of
from drgrpo.utils import cuda_graphs

bnb = pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.gpu

SHAPE, LIMIT, RANK, CAP_GIB = "Qwen3-8B", 2 * NEW_TOKENS, 16, 15
REPLAYS = 20


def quantized_model(layers=None, cap_gib=None):
    """As from a checkpoint in bfloat16, which is never on the card once the cap is."""
    whole = random_model(SHAPE, layers=layers).cpu()
    gc.collect()
    torch.cuda.empty_cache()
    if cap_gib and DEVICE == "cuda":
        torch.cuda.set_per_process_memory_fraction(cap_gib * 2**30 / torch.cuda.mem_get_info()[1])
    settings = BitsAndBytesConfig(**NF4_SETTINGS, bnb_4bit_compute_dtype=torch.bfloat16)
    source = {"config": whole.config, "state_dict": whole.state_dict(), "dtype": torch.bfloat16}
    return type(whole).from_pretrained(None, **source, quantization_config=settings)


def drgrpo_step():
    os.environ["DRGRPO_STRICT"] = "1"
    model, seconds = quantized_model(cap_gib=CAP_GIB), {}
    batch = {"prompts_per_step": ROWS // GROUP, "num_generations": GROUP, "max_completion_length": LIMIT}
    config = drgrpo.Config(**batch, lora_rank=RANK, chat_template="never", eval_size=0)
    trainer = drgrpo.Trainer(model, alternating, config, examples(), processing_class=numbers_tokenizer(model))

    def step():
        metrics = trainer.step().metrics
        assert metrics["frac_reward_zero_std"] == 0
        seconds.update({key: metrics[key] for key in ("rollout_time", "update_time")})

    step()
    measured = with_peak_memory(step)
    return lambda: {"peak_gib": measured()} | seconds


def trl_step():
    """With no cap. A step is long, so a short one of a small model warms it up."""
    from peft import LoraConfig

    def steps(model, limit):
        lora = LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=RANK, target_modules="all-linear")
        batches = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": ROWS // 16}
        settings = {"bf16": True, "max_completion_length": limit, "learning_rate": LEARNING_RATE, "peft_config": lora}
        return step_peers.trl_steps(model, numbers_tokenizer(model), alternating, examples(), **batches, **settings)

    steps(quantized_model(layers=2), 4)()
    measured = with_peak_memory(steps(quantized_model(), LIMIT))
    return lambda: {"peak_gib": measured()}


def in_registers(x, out, layer):
    custom_ops.add_nf4_linear(x, out, *nf4_of(layer))


def written_out(x, out, layer):
    matrix = x.new_empty(layer.out_features, layer.in_features)
    custom_ops.dequantize_nf4(matrix, *nf4_of(layer))
    out.addmm_(x, matrix.T)


def bitsandbytes(x, _out, layer):
    bnb.matmul_4bit(x, layer.weight, layer.weight.quant_state)


@pytest.fixture(scope="module")
def layers():
    return list(filter(is_nf4, quantized_model(layers=1).modules()))


class TestProducts:
    @pytest.mark.parametrize("rows", [8, 64, 128])
    @pytest.mark.parametrize("product", [in_registers, written_out, bitsandbytes], ids=lambda x: x.__name__)
    def test_a_layers_seven(self, benchmark, figures, layers, product, rows):
        options = {"dtype": torch.bfloat16, "device": DEVICE}
        calls = [(*(torch.randn(rows, n, **options) for n in (x.in_features, x.out_features)), x) for x in layers]

        def work():
            for call in calls * REPLAYS:
                product(*call)

        work()
        replay = cuda_graphs.capture({rows: work})[rows] if DEVICE == "cuda" else work

        def run():
            replay()
            torch.get_device_module(DEVICE).synchronize()

        figures.time(benchmark, f"nf4_products-{product.__name__}-{rows}", run, per=REPLAYS)


class TestStep:
    @pytest.mark.parametrize(("make", "rounds"), [(drgrpo_step, 2), (trl_step, 1)], ids=["drgrpo", "trl"])
    def test_step(self, benchmark, figures, make, rounds):
        """Over its cap, a contender fails."""
        name = f"nf4_{make.__name__}"
        with contextlib.closing(Contender(make, warm_ups=0)) as contender:
            contender.wait()
            details = figures.time(benchmark, name, contender.run, rounds=rounds)
        figures.lines.append(f"{name}: " + ", ".join(f"{key} {value:.3g}" for key, value in details.items()))

    def test_target(self, figures):
        ratio = figures["nf4_trl_step"] / figures["nf4_drgrpo_step"]
        figures.hold(f"a 4-bit step under {CAP_GIB} GiB, times as fast as TRL", ratio, at_least=3)

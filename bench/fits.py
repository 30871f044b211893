"""Prints the table of docs/memory.md: `python -m bench.fits`. It reads shapes only, and needs no GPU."""

import dataclasses
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

from bench.workload import model_config
from drgrpo.config import Config
from drgrpo.train.plan import least_bytes, make_plan
from drgrpo.train.sizes import Sizes, Workload

MODELS = (
    *("SmolLM2-360M", "Qwen2.5-0.5B", "Qwen3.5-0.8B", "Gemma-3-1B", "LFM2-1.2B", "Llama-3.2-1B", "Qwen3-1.7B"),
    *("SmolLM3-3B", "Llama-3.2-3B", "Phi-4-mini", "Qwen3-4B", "Qwen3-8B", "Qwen3-14B", "Qwen3-32B"),
)
# By a card's GB: about the GiB that are free once CUDA has started.
CARDS = {8: 7, 16: 15, 24: 22, 80: 78}
PROMPT_LENGTH = 256


def hollow_model(shape):
    """Every weight is a view of one number. On the meta device it would count as offloaded, and not be fused."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(model_config(shape), dtype=torch.bfloat16)
    for weight in model.parameters():
        torch.utils.swap_tensors(weight, torch.nn.Parameter(torch.zeros((), dtype=weight.dtype).expand(weight.shape)))
    return model


def workload(shape, prompt_length=PROMPT_LENGTH, **settings):
    return Workload(hollow_model(shape), Config(**settings), torch.bfloat16, torch.device("cuda"), prompt_length)


def with_the_kernels():
    return mock.patch("custom_ops.backends.has_kernels", return_value=True)


def row(shape):
    whole = workload(shape)
    lora = whole.with_settings(lora_rank=16)
    ways = {"full": whole, "LoRA": lora, "4-bit": dataclasses.replace(lora, in_four_bits=True)}
    with with_the_kernels():
        sizes = {name: Sizes.of(work) for name, work in ways.items()}

    def best_in(gib):
        plans = ((name, make_plan(each, gib << 30)) for name, each in sizes.items())
        return next((name + "†" * _is_cramped(plan) for name, plan in plans if plan), "no")

    needs = [f"{least_bytes(each) / 2**30:.1f}" for each in sizes.values()]
    return f"| {' | '.join([shape, *needs, *map(best_in, CARDS.values())])} |"


def _is_cramped(plan):
    engine = plan.sizes.engine
    return plan.lends or 2 * plan.cache < engine.filled.bytes(engine.costs)


if __name__ == "__main__":
    print(*map(row, MODELS), sep="\n")

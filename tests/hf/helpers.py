"""What the tests of the attention back end share."""

import inspect

import torch
from transformers import LlamaForCausalLM

import drgrpo  # noqa: F401  (registers the name)
from tests.models import PAD, tiny_model

CACHE = "cache" if "cache" in inspect.signature(LlamaForCausalLM.forward).parameters else "past_key_values"
STATIC = {"cache_implementation": "static"}
LAYERS = 2


def model_with(attention, family="qwen2", **overrides):
    return tiny_model(family, attention, **{"num_hidden_layers": LAYERS} | overrides)


def pair(family="qwen2", **overrides):
    """The same weights with sdpa and with drgrpo."""
    return model_with("sdpa", family, **overrides), model_with("drgrpo", family, **overrides)


def prompts(lengths=(7, 4, 6), seed=0, device="cpu"):
    """Left-padded, as keyword arguments of `generate`."""
    width = max(lengths)
    ids = torch.randint(2, 97, (len(lengths), width), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(width) >= width - torch.tensor(lengths)[:, None]
    return {"input_ids": ids.masked_fill(~mask, PAD).to(device), "attention_mask": mask.long().to(device)}


def generate(model, inputs=None, **options):
    """Seeded, so that sampling in transformers' loop is comparable too."""
    torch.manual_seed(0)
    return model.generate(**(inputs or prompts()), **{"max_new_tokens": 8} | options)


def is_fused(model):
    return [type(layer.self_attn).__name__.startswith("Fused") for layer in model.model.layers] == [True] * LAYERS

"""The standard workload. Weights are random, which changes no timing: every contender does the same work."""

import os

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

GROUP = 8
LONGEST_PROMPT = 128
# DRGRPO_BENCH_DRY_RUN=1 shrinks everything, to check the benchmarks' own code on a CPU. Its figures mean nothing.
DRY_RUN = bool(os.environ.get("DRGRPO_BENCH_DRY_RUN"))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NEW_TOKENS = 4 if DRY_RUN else 256
RAGGED_COMPLETIONS = 16 if DRY_RUN else 1024
STANDARD = "Qwen2.5-0.5B"

# Family, hidden, MLP, layers, query heads, KV heads, head size, vocabulary.
SHAPES = {
    STANDARD: ("qwen2", 896, 4864, 24, 14, 2, 64, 151_936),
    "Qwen3-1.7B": ("qwen3", 2048, 6144, 28, 16, 8, 128, 151_936),
    "Llama-3.2-1B": ("llama", 2048, 8192, 16, 32, 8, 64, 128_256),
}
PAD, EOS = 0, 1


def random_model(shape=STANDARD, attn_implementation="sdpa", dtype=torch.bfloat16):
    family, *sizes = SHAPES[shape]
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
    sizes = dict(
        zip((*names, "head_dim", "vocab_size"), (64, 64, 2, 4, 2, 16, 1000) if DRY_RUN else sizes, strict=True)
    )
    ids = {"pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": None}
    config = AutoConfig.for_model(family, **sizes, **ids, tie_word_embeddings=True, max_position_embeddings=32768)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, attn_implementation=attn_implementation, dtype=dtype).eval()


def prompts(rows):
    """One prompt of 65 to 128 tokens for every `GROUP` rows."""
    random = np.random.default_rng(0)
    lengths = random.integers(65, LONGEST_PROMPT + 1, rows // GROUP)
    return [random.integers(2, 1000, length).tolist() for length in lengths]


def left_padded(prompt_ids):
    """`generate`'s inputs."""
    input_ids = torch.tensor([[PAD] * (LONGEST_PROMPT - len(ids)) + ids for ids in prompt_ids], device=DEVICE)
    return {"input_ids": input_ids, "attention_mask": (input_ids != PAD).long()}


def ragged_lengths():
    """Log-normal with median 150 and sigma 0.6, up to 512."""
    lengths = np.random.default_rng(0).lognormal(np.log(150), 0.6, RAGGED_COMPLETIONS)
    return lengths.round().clip(1, 2 * NEW_TOKENS).astype(int).tolist()

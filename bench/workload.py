"""The workloads. All but the real one have random weights, which changes no timing: contenders do the same work."""

import itertools
import os
import string
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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
# The rule in `custom_ops/tiling.py` was not fitted to these.
UNFITTED_SHAPES = {
    "SmolLM2-135M": ("llama", 576, 1536, 30, 9, 3, 64, 49_152),
    "SmolLM2-360M": ("llama", 960, 2560, 32, 15, 5, 64, 49_152),
    "Llama-3.2-3B": ("llama", 3072, 8192, 28, 24, 8, 128, 128_256),
}
# These meet only vLLM.
OTHER_SHAPES = {
    "Qwen3-4B": ("qwen3", 2560, 9728, 36, 32, 8, 128, 151_936),
    "Qwen3-8B": ("qwen3", 4096, 12288, 36, 32, 8, 128, 151_936),
    "Gemma-3-1B": ("gemma3_text", 1152, 6912, 26, 4, 1, 256, 262_144),
    "SmolLM3-3B": ("smollm3", 2048, 11008, 36, 16, 4, 128, 128_256),
    "Phi-4-mini": ("phi3", 3072, 8192, 32, 24, 8, 128, 200_064),
    "LFM2-1.2B": ("lfm2", 2048, 12288, 16, 32, 8, 64, 65_536),
    "Qwen3.5-0.8B": ("qwen3_5_text", 1024, 3584, 24, 8, 2, 256, 248_320),
}
# These are only planned, by `bench.fits`.
LARGE_SHAPES = {
    "Qwen3-14B": ("qwen3", 5120, 17408, 40, 40, 8, 128, 151_936),
    "Qwen3-32B": ("qwen3", 5120, 25600, 64, 64, 8, 128, 151_936),
}
# Where a published model departs from its family's defaults in a way that changes the work.
OPTIONS = {
    "Gemma-3-1B": {"sliding_window": 512},
    "Phi-4-mini": {"partial_rotary_factor": 0.75, "sliding_window": 262_144},
    "LFM2-1.2B": {"full_attn_idxs": [1] if DRY_RUN else [2, 5, 8, 10, 12, 14]},
    "Qwen3.5-0.8B": {"linear_num_value_heads": 16, "full_attention_interval": 2 if DRY_RUN else 4},
}
PAD, EOS = 0, 1

# The real workload is this recipe. Without a network, name folders for its model and for `{train,test}.jsonl`.
REAL = "smollm2-gsm8k"
REAL_MODEL, REAL_DATA = os.environ.get("DRGRPO_BENCH_MODEL"), os.environ.get("DRGRPO_BENCH_GSM8K")


class Rollouts(NamedTuple):
    shape: str
    rows: int
    longest_prompt: int = LONGEST_PROMPT
    limit: int = NEW_TOKENS
    stop_every: int | None = None
    """One id in this many ends a completion. With none, all run to the limit."""


# What the engine and vLLM roll out, in the order of their turns, and the GiB of cache that each has for it.
ROLLOUTS = {
    **{f"Qwen3-4B-{rows}": Rollouts("Qwen3-4B", rows) for rows in (64, 256)},
    **{f"{shape}-64": Rollouts(shape, 64) for shape in ("Gemma-3-1B", "SmolLM3-3B", "Phi-4-mini", "Qwen3-8B")},
    **{f"{shape}-64": Rollouts(shape, 64) for shape in ("LFM2-1.2B", "Qwen3.5-0.8B")},
    **{f"{STANDARD}-{rows}": Rollouts(STANDARD, rows) for rows in (8, 64, 256)},
    **{f"Qwen3-1.7B-{rows}": Rollouts("Qwen3-1.7B", rows) for rows in (64, 256)},
    "long_prompts": Rollouts("Qwen3-1.7B", 128, longest_prompt=256 if DRY_RUN else 2048),
    "long_limit": Rollouts("Qwen3-1.7B", 256, limit=16 * NEW_TOKENS, stop_every=10 if DRY_RUN else 600),
}
CACHE_GIB = {STANDARD: 2, "Qwen3-1.7B": 16, "Qwen3-4B": 12, "Qwen3-8B": 3}
CACHE_GIB |= {"Gemma-3-1B": 2, "SmolLM3-3B": 3, "Phi-4-mini": 4, "LFM2-1.2B": 2, "Qwen3.5-0.8B": 4}


class Steps(NamedTuple):
    shape: str | None
    """None is the real workload, which its recipe describes."""
    trl_micro_batch: int
    trl_cache_gib: int
    """Enough that no row waits."""
    limit: int = NEW_TOKENS
    lora_rank: int | None = None
    count: int = 2 if DRY_RUN else 4
    """The first is not counted."""


# What the trainer and TRL with vLLM train on.
TRAININGS = {
    STANDARD: Steps(STANDARD, 16, 1),
    REAL: Steps(None, 32, 3, count=2 if DRY_RUN else 7),
    "Qwen3-1.7B": Steps("Qwen3-1.7B", 4, 8, limit=4 * NEW_TOKENS),
    "Qwen3-4B-lora": Steps("Qwen3-4B", 16, 4, lora_rank=16),
    "Gemma-3-1B": Steps("Gemma-3-1B", 16, 2),
    "Qwen3.5-0.8B": Steps("Qwen3.5-0.8B", 16, 4),
}
# Qwen2.5-Instruct's defaults, and then the other options that reach the engine.
SAMPLING_OPTIONS = {
    "qwen_defaults": {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.1},
    "min_p": {"min_p": 0.05},
    "min_new_tokens": {"min_new_tokens": NEW_TOKENS, "eos_token_id": 1},
    "stop_strings": {"stop_strings": ["</answer>", "Question:"], "eos_token_id": 1},
}


def model_config(shape, layers=None):
    family, *sizes = (SHAPES | UNFITTED_SHAPES | OTHER_SHAPES | LARGE_SHAPES)[shape]
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
    sizes = dict(
        zip((*names, "head_dim", "vocab_size"), (64, 64, 2, 4, 2, 16, 1000) if DRY_RUN else sizes, strict=True)
    )
    ids = {"pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": None}
    sizes["num_hidden_layers"] = layers or sizes["num_hidden_layers"]
    is_tied = shape not in ("Qwen3-8B", *LARGE_SHAPES)
    options = {"tie_word_embeddings": is_tied, "max_position_embeddings": 32768} | OPTIONS.get(shape, {})
    return AutoConfig.for_model(family, **sizes, **ids, **options)


def random_model(shape=STANDARD, attn_implementation="sdpa", dtype=torch.bfloat16, layers=None):
    config = model_config(shape, layers)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, attn_implementation=attn_implementation, dtype=dtype).eval()


def small_model(shape, **options):
    """Enough layers to build every kernel that the whole needs. A hybrid's first are all recurrent."""
    return random_model(shape, layers=4 if shape in ("LFM2-1.2B", "Qwen3.5-0.8B") else 2, **options)


def prompts(rows, longest=LONGEST_PROMPT, seed=0):
    """One prompt for every `GROUP` rows, more than half as long as `longest`."""
    random = np.random.default_rng(seed)
    lengths = random.integers(longest // 2 + 1, longest + 1, rows // GROUP)
    return [random.integers(2, 1000, length).tolist() for length in lengths]


def left_padded(prompt_ids):
    """`generate`'s inputs."""
    input_ids = torch.tensor([[PAD] * (LONGEST_PROMPT - len(ids)) + ids for ids in prompt_ids], device=DEVICE)
    return {"input_ids": input_ids, "attention_mask": (input_ids != PAD).long()}


def ragged_lengths():
    """Log-normal with median 150 and sigma 0.6, up to 512."""
    lengths = np.random.default_rng(0).lognormal(np.log(150), 0.6, RAGGED_COMPLETIONS)
    return lengths.round().clip(1, 2 * NEW_TOKENS).astype(int).tolist()


def random_tokenizer(size):
    """Tokens of three printable characters, so that about one in a hundred can end a stop string."""
    triples = ["".join(triple) for triple in itertools.product(string.printable[:95], repeat=3)]
    # transformers spells this word to find out how tokens join.
    words = ["abcdef", *np.random.default_rng(0).choice(triples, size - 1, replace=False).tolist()]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="abcdef"))
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)

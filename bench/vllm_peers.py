"""vLLM's rollouts at their best: CUDA graphs, with no detokenizing and no log-probabilities.

Prefix caching is left at its default, which is on for all but hybrids.

DRGRPO_BENCH_PEER_PATH, if set, is the PYTHONPATH of the processes that load vLLM.
"""

import importlib.machinery
import os
import sys
import tempfile

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from bench import workload
from bench.workload import CACHE_GIB, GROUP, ROLLOUTS

PEER_PATH = os.environ.get("DRGRPO_BENCH_PEER_PATH", os.environ.get("PYTHONPATH", ""))
HAS_VLLM = bool(importlib.machinery.PathFinder.find_spec("vllm", [*PEER_PATH.split(os.pathsep), *sys.path]))
ENVIRONMENT = {
    "PYTHONPATH": PEER_PATH,
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # That sampler serves only top-k and top-p, which are off.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}
RANDOM_WEIGHTS = {"load_format": "dummy", "skip_tokenizer_init": True}
# Leave out the vision tower. The default prefill of the delta rule is FlashInfer's, which takes minutes to build.
OPTIONS = {"Qwen3.5-0.8B": {"language_model_only": True, "gdn_prefill_backend": "triton"}}
# Given its cache in bytes, vLLM only checks that this share of the card is free. So several can share one.
MEMORY_SHARE = 0.05


def config_folder(shape):
    """All that vLLM needs for random weights."""
    config, folder = workload.model_config(shape), tempfile.mkdtemp()
    config.architectures, config.dtype = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]], "bfloat16"
    if config.model_type == "lfm2":
        # Published configs repeat the size under the names that vLLM reads.
        config.block_dim = config.conv_dim = config.hidden_size
    if config.model_type == "qwen3_5_text":
        # As published, and as ours is.
        config.mamba_ssm_dtype = "float32"
        # vLLM knows it only as part of a model that also sees.
        whole = {"architectures": ["Qwen3_5ForConditionalGeneration"], "dtype": config.dtype}
        config = AutoConfig.for_model("qwen3_5", text_config=config, tie_word_embeddings=True, **whole)
    config.save_pretrained(folder)
    return folder


def vllm_rollouts(shape):
    """As `engine_rollouts`. It is told each row's `lengths`, if they differ: a long list of stop ids would slow it."""
    from vllm import LLM, SamplingParams

    works = [work for work in ROLLOUTS.values() if work.shape == shape]
    llm = LLM(
        config_folder(shape),
        **RANDOM_WEIGHTS | OPTIONS.get(shape, {}),
        max_num_seqs=max(work.rows for work in works),
        max_model_len=max(work.longest_prompt + work.limit for work in works),
        kv_cache_memory_bytes=CACHE_GIB[shape] << 30,
        gpu_memory_utilization=MEMORY_SHARE,
    )

    def sampling(n, length):
        return SamplingParams(n=n, max_tokens=length, temperature=1.0, ignore_eos=True, detokenize=False)

    def roll_out(name, seed, lengths=None):
        work = ROLLOUTS[name]
        prompts = [{"prompt_token_ids": ids} for ids in workload.prompts(work.rows, work.longest_prompt, seed)]
        if lengths:
            rows = [prompt for prompt in prompts for _ in range(GROUP)]
            groups = llm.generate(rows, [sampling(1, length) for length in lengths], use_tqdm=False)
        else:
            groups = llm.generate(prompts, sampling(GROUP, work.limit), use_tqdm=False)
        return [len(completion.token_ids) for group in groups for completion in group.outputs]

    return roll_out

"""Every way to roll out the workload, ours and the peers'. Each function sets one up and returns what is timed."""

import functools
import gc
import os

import torch

import drgrpo
from bench import workload
from bench.tuned_pytorch import TunedPyTorch
from bench.workload import CACHE_GIB, GROUP, NEW_TOKENS, RAGGED_COMPLETIONS, ROLLOUTS, STANDARD, random_model


def generate(rows, attn_implementation, cache_implementation):
    # A benchmark of our own code that left the fast path would measure something else.
    os.environ["DRGRPO_STRICT"] = "1"
    model, inputs = random_model(STANDARD, attn_implementation), workload.left_padded(workload.prompts(rows))
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP, "max_new_tokens": NEW_TOKENS}
    return lambda: model.generate(**inputs, **options, cache_implementation=cache_implementation).shape


def generate_with(rows, options):
    """Plain `generate` with one of `SAMPLING_OPTIONS`."""
    os.environ["DRGRPO_STRICT"] = "1"
    model, inputs = random_model(STANDARD, "drgrpo"), workload.left_padded(workload.prompts(rows))
    options = {"top_k": 0} | workload.SAMPLING_OPTIONS[options]
    if "stop_strings" in options:
        options["tokenizer"] = workload.random_tokenizer(model.config.vocab_size)

    def run():
        ids = model.generate(**inputs, **options, do_sample=True, num_return_sequences=GROUP, max_new_tokens=NEW_TOKENS)
        assert ids.shape[1] == inputs["input_ids"].shape[1] + NEW_TOKENS

    return run


def tuned_pytorch(rows, shape):
    decoder, prompts = TunedPyTorch(random_model(shape), rows, NEW_TOKENS), workload.prompts(rows)
    return lambda: decoder.generate(prompts, NEW_TOKENS)[0].shape


def engine(rows, shape):
    os.environ["DRGRPO_STRICT"] = "1"
    engine, prompts = drgrpo.Engine(random_model(shape)), workload.prompts(rows)
    return lambda: engine.generate(prompts, GROUP, NEW_TOKENS).tokens.shape


def engine_rollouts(shape):
    """Any of that shape's `ROLLOUTS`, by name. Returns each completion's length."""
    os.environ["DRGRPO_STRICT"] = "1"
    vocabulary, budget = workload.model_config(shape).vocab_size, CACHE_GIB[shape] << 30

    def roll_out(engine, name, seed):
        work = ROLLOUTS[name]
        prompts = workload.prompts(work.rows, work.longest_prompt, seed)
        stop_ids = list(range(0, vocabulary, work.stop_every)) if work.stop_every else ()
        return engine.generate(prompts, GROUP, work.limit, seed=seed, eos_token_id=stop_ids).lengths.tolist()

    # The whole model comes with its turn, when there is room for it.
    small = drgrpo.Engine(workload.small_model(shape), memory_budget=budget // 8)
    for name, work in ROLLOUTS.items():
        if work.shape == shape:
            roll_out(small, name, seed=0)
    del small
    gc.collect()
    torch.cuda.empty_cache()
    whole = functools.cache(lambda: drgrpo.Engine(random_model(shape), memory_budget=budget))
    return lambda name, seed: roll_out(whole(), name, seed)


def ragged_tuned_pytorch(rows):
    """Each batch stops at its longest completion, which it is told in advance."""
    rows, lengths = min(rows, RAGGED_COMPLETIONS), workload.ragged_lengths()
    decoder, prompts = TunedPyTorch(random_model(), rows, max(lengths)), workload.prompts(RAGGED_COMPLETIONS)

    def run():
        for start in range(0, RAGGED_COMPLETIONS, rows):
            decoder.generate(prompts[start // GROUP : (start + rows) // GROUP], max(lengths[start : start + rows]))

    return run


def ragged_engine():
    os.environ["DRGRPO_STRICT"] = "1"
    engine, prompts = drgrpo.Engine(random_model()), workload.prompts(RAGGED_COMPLETIONS)
    lengths = workload.ragged_lengths()

    def run():
        assert engine.generate(prompts, GROUP, lengths, eos_token_id=()).lengths.tolist() == lengths

    return run


def mixed_rollouts():
    """200 rollouts of mixed sizes with updates between, after the largest. Returns bytes grown and graphs made."""
    model, random, captures = random_model(), torch.Generator().manual_seed(0), []
    engine, prompts = drgrpo.Engine(model), workload.prompts(256)
    engine.generate(prompts, GROUP, 32)
    begin = torch.cuda.CUDAGraph.capture_begin
    torch.cuda.CUDAGraph.capture_begin = lambda *args, **kwargs: captures.append(1) or begin(*args, **kwargs)

    def run():
        allocated = torch.cuda.memory_allocated()
        for _ in range(200):
            count, n, new_tokens = (int(torch.randint(1, most + 1, (), generator=random)) for most in (32, GROUP, 32))
            engine.generate(prompts[-count:], n, new_tokens)
            torch._foreach_mul_([parameter.data for parameter in model.parameters()], 0.99)
        return torch.cuda.memory_allocated() - allocated, len(captures)

    return run

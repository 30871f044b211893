"""Every way to update on the workload, ours and the peers'. Each function sets one up and returns what is timed.

What is timed returns its peak memory in GiB. Together they would not fit on a card, so a set-up warms only what
compiles, and the contenders then take the card in turn.
"""

import functools
import gc
import math
import os
import warnings

import torch

from bench import workload
from bench.workload import DEVICE, GROUP, NEW_TOKENS, random_model
from drgrpo import Config, Rollout
from drgrpo.update import Updater
from drgrpo.utils.distributed import World
from drgrpo.utils.memory import peak_bytes

LEARNING_RATE, EPSILON = 1e-6, 0.2


def with_peak_memory(work):
    """Ends a set-up, whose spare memory goes back to the card."""
    gc.collect()
    torch.cuda.empty_cache()

    def run():
        if DEVICE == "cpu":
            work()
            return math.nan
        torch.cuda.reset_peak_memory_stats()
        work()
        return peak_bytes(torch.device("cuda")) / 2**30

    return run


def rehearsed(make, shape=workload.STANDARD):
    """`make(model)` gives the work. Two layers compile all that it needs, and the whole is built when it first runs."""
    make(workload.small_model(shape))()
    whole = functools.cache(lambda: make(random_model(shape)))
    return with_peak_memory(lambda: whole()())


def completions(model, rows):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, model.config.vocab_size, (rows, NEW_TOKENS), generator=generator).to(DEVICE)


def advantages(rows):
    """Every row has one, so none is skipped."""
    return torch.tensor([0.5, -0.5] * (rows // 2), device=DEVICE)


def update_of(model, rows, **settings):
    # These tokens were not sampled from the model.
    warnings.filterwarnings("ignore", ".*off-policy")
    prompts, advantage = workload.prompts(rows), advantages(rows)
    tokens, lengths = completions(model, rows), torch.full((rows,), NEW_TOKENS, device=DEVICE)
    rollout = Rollout(tokens, torch.zeros(tokens.shape, device=DEVICE), lengths, lengths > 0)
    config = Config(dtype="bfloat16", max_completion_length=NEW_TOKENS, beta=0.0, num_iterations=1, **settings)
    updater = Updater(model, config, World.from_env())
    return lambda: updater.step(prompts, rollout, advantage, LEARNING_RATE)


def drgrpo_update(rows):
    os.environ["DRGRPO_STRICT"] = "1"
    return rehearsed(lambda model: update_of(model, rows))


def head_logprobs(hidden, weight, targets):
    return (hidden @ weight.T).float().log_softmax(-1).gather(-1, targets[..., None]).squeeze(-1)


class PaddedUpdate:
    """Padded rows in bf16, whole logits, one backward pass and fused AdamW, with no master weights."""

    def __init__(self, model, compiled=False):
        self.model, self.head = model, torch.compile(head_logprobs) if compiled else head_logprobs
        self.optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, (0.9, 0.95), weight_decay=0, fused=True)
        for layer in model.model.layers if compiled else ():
            layer.compile()

    def __call__(self, prompts, tokens, advantage):
        ids = torch.cat([prompts["input_ids"].repeat_interleave(GROUP, 0), tokens], 1)
        mask = torch.cat([prompts["attention_mask"].repeat_interleave(GROUP, 0), torch.ones_like(tokens)], 1)
        hidden = self.model.model(input_ids=ids, attention_mask=mask, use_cache=False).last_hidden_state
        logprobs = self.head(hidden[:, -tokens.shape[1] - 1 : -1].contiguous(), self.model.lm_head.weight, tokens)
        ratio = (logprobs - logprobs.detach()).exp()
        gains = torch.minimum(ratio * advantage[:, None], ratio.clamp(1 - EPSILON, 1 + EPSILON) * advantage[:, None])
        (-gains.sum() / (len(tokens) * NEW_TOKENS)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def padded_update(rows, compiled):
    model = random_model()
    update = PaddedUpdate(model, compiled)
    batch = workload.left_padded(workload.prompts(rows)), completions(model, rows), advantages(rows)
    if compiled:
        # Two layers compile all that the others need, in a fraction of the memory.
        layers, model.config.num_hidden_layers = model.config.num_hidden_layers, 2
        update(*batch)
        model.config.num_hidden_layers = layers
    return with_peak_memory(lambda: update(*batch))

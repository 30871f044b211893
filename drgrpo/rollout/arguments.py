"""From the arguments of `Engine.add` to sequences, or to an error that names the one at fault."""

import dataclasses
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

import custom_ops

from ..config import MOST_COMPLETIONS
from ..models import limits
from ..trajectory import SamplingParams, is_one
from ..utils.errors import UsageError, whole_number, whole_numbers
from .sequence import Request, Sequence, Stops, StringStops


def make_requests(
    model: Any, tokenizer: Any, prompt_ids: Iterable[Iterable[int]], params: SamplingParams, keep_cache: bool
) -> list[Request]:
    if not isinstance(prompt_ids, Iterable):
        raise UsageError(f"prompt_ids must be a list of lists of ids, not {prompt_ids!r:.60}")
    if not isinstance(params, SamplingParams):
        raise UsageError(f"params must be a drgrpo.SamplingParams or None, not {params!r:.60}")
    vocabulary = limits.vocabulary(model)
    prompts = [token_ids(ids, f"prompt {index}", vocabulary) for index, ids in enumerate(prompt_ids)]
    for index, prompt in enumerate(prompts):
        if not len(prompt):
            raise UsageError(f"prompt {index} is empty. Give it at least one token, such as BOS.")

    if params.eos_token_id is None:
        params = dataclasses.replace(params, eos_token_id=limits.eos_ids(model, tokenizer))
    eos_ids = token_ids(params.eos_token_id, "eos_token_id", vocabulary).tolist()
    if params.stop_strings and tokenizer is None:
        raise UsageError("stop_strings need a tokenizer: use Engine(model, tokenizer)")
    stops = StringStops(eos_ids, tuple(params.stop_strings), tokenizer) if params.stop_strings else Stops(eos_ids)
    return [Request(prompt, params, stops, keep_cache) for prompt in prompts]


def make_sequences(
    model: Any,
    requests: list[Request],
    n: int,
    max_new_tokens: int | Iterable[int],
    seed: int | None,
    prompt_indices: Iterable[int] | None,
) -> list[Sequence]:
    """`n` for each request, side by side."""
    n, positions = whole_number(n, "n", least=1), limits.max_length(model)
    # With no prompts, `n` still sizes an array.
    if (asked := max(len(requests), 1) * n) > MOST_COMPLETIONS:
        raise UsageError(f"one call takes at most {MOST_COMPLETIONS:,} completions, not {asked:,}")
    new_tokens = _limits(max_new_tokens, len(requests) * n)
    indices = range(len(requests)) if prompt_indices is None else prompt_indices
    sequences = []
    for row, (limit, stream) in enumerate(zip(new_tokens, _streams(seed, indices, len(requests), n), strict=True)):
        request = requests[row // n]
        if len(request.prompt) + limit > positions:
            raise UsageError(
                f"prompt {row // n} is too long: its {len(request.prompt)} tokens and {limit} new ones exceed the "
                f"model's {positions:.0f} positions. Shorten it, or lower max_new_tokens."
            )
        sequences.append(Sequence(request, limit, stream, has_siblings=n > 1))
    return sequences


def token_ids(values: Any, name: str, vocabulary: int) -> np.ndarray:
    ids = whole_numbers(values, name)
    if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
        stray = min(ids) if min(ids) < 0 else max(ids)
        raise UsageError(
            f"{name} has id {stray}, outside the model's vocabulary of {vocabulary}. Is the tokenizer its own?"
        )
    return np.array(ids, np.int64)


def _limits(max_new_tokens: Any, completions: int) -> list[int]:
    if is_one(max_new_tokens):
        return [whole_number(max_new_tokens, "max_new_tokens", least=1)] * completions
    given = whole_numbers(max_new_tokens, "max_new_tokens")
    if len(given) != completions:
        raise UsageError(
            f"max_new_tokens must be one number, or one for each of {completions} completions, not {len(given)}"
        )
    return [whole_number(limit, "max_new_tokens", least=1) for limit in given]


def _streams(seed: int | None, prompt_indices: Iterable[int], prompts: int, n: int) -> list[int]:
    """The key of each completion's random numbers, from the seed, its prompt's index and its own."""
    indices = whole_numbers(prompt_indices, "prompt_indices")
    if len(indices) != prompts:
        raise UsageError(f"prompt_indices must have one index for each of {prompts} prompts, not {len(indices)}")
    if seed is None:
        seed = int(torch.randint(1 << 62, (), device="cpu"))
    if not isinstance(seed, numbers.Integral):
        raise UsageError(f"seed must be a whole number or None, not {seed!r}")
    signed_seed = np.array([int(seed) % (1 << 64)], dtype=np.uint64).view(np.int64)
    key = custom_ops.scramble(torch.from_numpy(signed_seed), 0)
    for counters in (np.array(indices, dtype=np.int64), np.arange(n)):
        key = custom_ops.scramble(key[:, None], torch.from_numpy(counters)).flatten()
    return key.tolist()

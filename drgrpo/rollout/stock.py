"""Rollouts through transformers' own loop: for models that the engine can't fuse, and as the baseline of studies."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import custom_ops

from ..hf.driven import drive
from .request import Request
from .transcript import Transcript

# The loop's cache and prefill grow with its rows, so it takes this many at a time.
_ROWS = 256


def run(model: Any, request: Request, transcript: Transcript) -> None:
    for start in range(0, len(request.limits), _ROWS):
        _run_batch(model, request, transcript, np.arange(start, min(start + _ROWS, len(request.limits))))


def _run_batch(model: Any, request: Request, transcript: Transcript, completions: np.ndarray) -> None:
    device = next(model.parameters()).device
    prompts = [request.prompts[completion // request.n] for completion in completions]
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
    longest = max(map(len, prompts))
    input_ids = torch.tensor([[request.pad_id] * (longest - len(prompt)) + prompt for prompt in prompts], device=device)
    attention_mask = torch.arange(longest, 0, -1, device=device) <= lengths[:, None]
    sampling = torch.tensor(request.sampling, dtype=torch.float32, device=device)
    streams, positions = torch.from_numpy(request.streams[completions]).to(device), lengths - 1
    ended = np.zeros(len(completions), bool)

    def choose(logits: Tensor) -> Tensor:
        tokens, logprobs = custom_ops.sample(logits, sampling, streams, positions)
        positions.add_(1)
        live = ~ended
        new = (x.cpu().numpy()[live, None] for x in (tokens, logprobs))
        ended[live] = transcript.extend(completions[live], np.ones(live.sum(), np.int64), *new)
        return tokens

    steps = int(request.limits[completions].max())
    drive(model, input_ids, attention_mask.long(), steps, choose, lambda: torch.from_numpy(ended).to(device))

"""The trajectories that a step learns from, end to end on the device, and the micro-batches that they are cut into."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..trajectory import Trajectory
from ..utils.transfers import upload

# A group is adjacent rows with one prompt and temperature. A row's `length` ends with its last sampled token.
_ROW = np.dtype(
    [
        *((name, np.int64) for name in ("group", "start", "prompt_length", "length", "first_target", "targets")),
        ("temperature", np.float64),
    ]
)


@dataclass(frozen=True)
class Batch:
    """A target is a token that the policy sampled. `batch[a:b]` is some of the rows, over the same tokens."""

    rows: np.ndarray
    """On the host: a record of `_ROW` for each trajectory."""
    tokens: Tensor
    is_target: np.ndarray
    """On the host, for each of `tokens`."""
    sampled_logprobs: Tensor
    """For each target, as the engine gave it."""

    @classmethod
    def of(cls, trajectories: Sequence[Trajectory], device: torch.device) -> "Batch":
        """Each must have a target."""
        rows, group, start, first_target, previous = [], 0, 0, 0, None
        for trajectory in trajectories:
            targets = np.flatnonzero(trajectory.sampled)
            temperature = trajectory.params.scoring_temperature
            prompt = trajectory.tokens[: targets[0]].tobytes(), temperature
            group += prompt != previous
            rows.append((group, start, targets[0], targets[-1] + 1, first_target, len(targets), temperature))
            start, first_target, previous = start + len(trajectory.tokens), first_target + len(targets), prompt

        def joined(field: str, dtype: type) -> np.ndarray:
            return np.concatenate([np.empty(0, dtype), *(getattr(x, field) for x in trajectories)], dtype=dtype)

        is_target = joined("sampled", bool)
        tokens, logprobs = joined("tokens", np.int64), joined("logprobs", np.float32)[is_target]
        return cls(np.array(rows, _ROW), upload(tokens, device), is_target, upload(logprobs, device))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice) -> "Batch":
        return replace(self, rows=self.rows[rows])

    @property
    def temperature(self) -> float:
        """Of a micro-batch, whose rows agree on it."""
        return float(self.rows["temperature"][0])

    @property
    def target_span(self) -> slice:
        """The place of these rows' targets among those of the whole batch."""
        first = int(self.rows["first_target"][0])
        return slice(first, first + int(self.rows["targets"].sum()))

    @property
    def opens_group(self) -> np.ndarray:
        groups = self.rows["group"]
        return groups != np.concatenate(([-1], groups))[:-1]

    def for_each_target(self, values: Tensor) -> Tensor:
        """From a value a row, on the host."""
        return upload(values.numpy().repeat(self.rows["targets"]), self.tokens.device)


def packed_tokens(batch: Batch) -> int:
    """Each prompt counts once. A row's last token is predicted but never read."""
    prompts, lengths = batch.rows["prompt_length"], batch.rows["length"]
    return int(prompts[batch.opens_group].sum() + (lengths - prompts - 1).sum())


def padded_tokens(batch: Batch) -> int:
    return len(batch) * int(batch.rows["length"].max())


def split(batch: Batch, fits: Callable[[Batch], bool]) -> list[Batch]:
    """Runs of rows, in order, that each have one temperature and fit.

    A group is divided only if it does not fit by itself. A row that does not fit goes alone.
    """
    if not len(batch):
        return []
    edges: list[int] = []
    for start, end in itertools.pairwise([*np.flatnonzero(batch.opens_group).tolist(), len(batch)]):
        edges += [start] if fits(batch[start:end]) else range(start, end)
    cuts, temperatures = [0], batch.rows["temperature"]
    for start, end in itertools.pairwise([*edges[1:], len(batch)]):
        if temperatures[start] != temperatures[start - 1] or not fits(batch[cuts[-1] : end]):
            cuts.append(start)
    return [batch[start:end] for start, end in itertools.pairwise([*cuts, len(batch)])]

"""Cutting a batch into pieces that fit in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np


@dataclass(frozen=True)
class Row:
    """One completion, on the host."""

    group: int
    prompt: Sequence[int]
    completion: np.ndarray

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.completion)


def groups_of(rows: Sequence[Row]) -> list[list[Row]]:
    return [list(group) for _, group in groupby(rows, lambda row: row.group)]


def packed_tokens(rows: Sequence[Row]) -> int:
    """Each prompt counts once. A completion's last token is predicted but never read."""
    return sum(len(group[0].prompt) + sum(len(row.completion) - 1 for row in group) for group in groups_of(rows))


def padded_tokens(rows: Sequence[Row]) -> int:
    return len(rows) * max(row.length for row in rows)


def split(rows: Sequence[Row], budget: int, cost: Callable[[Sequence[Row]], int]) -> list[list[Row]]:
    """Runs of rows, in order, that each cost at most `budget`.

    A group is divided only if it is over the budget by itself. A row that is over it goes alone.
    """
    runs: list[list[Row]] = []
    for group in groups_of(rows):
        for piece in [group] if cost(group) <= budget else [[row] for row in group]:
            if runs and cost(runs[-1] + piece) <= budget:
                runs[-1] += piece
            else:
                runs.append(piece)
    return runs

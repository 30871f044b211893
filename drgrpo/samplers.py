"""Which training prompts a step gets."""

import functools
import random
from collections.abc import Sequence
from typing import Any

from .schedule import derive_seed


class UniformSampler:
    """Every prompt once an epoch, in an order that depends on the seed and the epoch alone."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed, self._position = size, seed, 0

    def peek(self, count: int) -> list[int]:
        """The next prompts' indices. Nothing moves until `advance`, so a step that fails is taken again."""
        places = (divmod(position, self._size) for position in range(self._position, self._position + count))
        return [_shuffled(self._size, self._seed, epoch)[offset] for epoch, offset in places]

    def advance(self, indices: Sequence[int]) -> None:
        self._position += len(indices)

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position = state["position"]


@functools.lru_cache(maxsize=1)
def _shuffled(size: int, seed: int, epoch: int) -> list[int]:
    order = list(range(size))
    random.Random(derive_seed(seed, "epoch", epoch)).shuffle(order)
    return order

"""Rounds of samples of the same prompts, of which the later start in the rows that the earlier leave free.

A rollout's tail has few rows, and a token costs little less there. So a round starts before the rewards say whether it
is needed, and is dropped if it is not. Its random numbers follow from its place alone, so that changes no sample.
"""

import itertools
from collections.abc import Iterator

from ..rollout import Engine
from ..rollout.sequence import Sequence
from ..trajectory import Trajectory


class Lookahead:
    """A row is a place among `firsts`, the first round's sequences. No more than those are ever in flight."""

    def __init__(self, engine: Engine, firsts: list[Sequence], rounds: int) -> None:
        self._engine, self._firsts, self._rounds = engine, firsts, rounds
        self._started = {(0, row): sequence for row, sequence in enumerate(firsts)}
        self._running = set(firsts)
        self._awaited: list[tuple[int, int]] = []
        self._waiting: Iterator[tuple[int, int]] = iter(())

    def begin(self, number: int, rows: list[int]) -> None:
        """Await this round of these rows, which were all in the round before. The others are done for good."""
        wanted = set(rows)
        self._drop([key for key in self._started if key[1] not in wanted])
        self._awaited = [(number, row) for row in rows]
        keys = ((later, row) for later in range(number, self._rounds) for row in rows)
        self._waiting = (key for key in keys if key not in self._started)

    @property
    def has_work(self) -> bool:
        return bool(self._awaited)

    def step(self) -> dict[int, Trajectory]:
        """By row, those of this round that have ended."""
        if keys := list(itertools.islice(self._waiting, len(self._firsts) - len(self._running))):
            siblings = self._engine.add_siblings([(self._firsts[row], number) for number, row in keys])
            self._started.update(zip(keys, siblings, strict=True))
            self._running.update(siblings)
        self._running.difference_update(self._engine.step())
        ended = {key for key in self._awaited if key in self._started and self._started[key] not in self._running}
        trajectories = {key[1]: self._started[key].trajectory() for key in self._awaited if key in ended}
        self._awaited = [key for key in self._awaited if key not in ended]
        return trajectories

    def cancel(self) -> None:
        self._drop(list(self._started))

    def _drop(self, keys: list[tuple[int, int]]) -> None:
        for sequence in map(self._started.pop, keys):
            if sequence in self._running:
                self._running.remove(sequence)
                self._engine.drop(sequence)

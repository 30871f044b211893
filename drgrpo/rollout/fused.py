"""Rollouts on the fused kernels: the host's scheduler and the device's runner, a burst at a time."""

from typing import Any

import numpy as np
import torch
from torch.profiler import record_function

import custom_ops

from ..models.spec import describe
from ..utils.memory import free_bytes
from .capacity import Capacity, Costs, costs_of
from .pages import pages_for
from .runner import Runner
from .scheduler import Scheduler
from .sequence import Sequence, check_finite
from .weights import WeightReader

_CPU_BUDGET = 4 << 30


class FusedLoop:
    """All that it holds can be made again from the sequences, whose random numbers depend on no schedule."""

    def __init__(self, memory_budget: int | None) -> None:
        self._budget, self._ceiling = memory_budget, 1 << 63
        self._reader, self._demand = WeightReader(), Capacity()
        self._identity: tuple[Any, ...] = ()
        self._bytes = self._least_bytes = 0
        self.runner: Runner | None = None
        self._scheduler: Scheduler | None = None

    def prepare(self, model: Any, dtype: torch.dtype, sequences: list[Sequence]) -> None:
        """Read the weights, make room for these sequences, and queue the new ones among them."""
        spec = describe(model)
        weights, shape = self._reader.read(spec, dtype), spec.shape
        if self._identity != (weights.identity, shape, spec.rope_identity()):
            self.runner = self._scheduler = None
        capacity = self._capacity_for(sequences, costs_of(shape, dtype), weights.head.device)
        if not self.runner or self.runner.capacity != capacity:
            self.runner = self._scheduler = None
            # Or else the cache would be cut from larger blocks, and keep them all.
            torch.cuda.empty_cache()
            rope = spec.rope_tables(capacity.row_pages * custom_ops.PAGE_SIZE, dtype)
            self.runner = Runner(shape, weights, rope, capacity)
            self._identity = weights.identity, shape, spec.rope_identity()
        if not self._scheduler:
            self._scheduler = Scheduler(capacity, self.runner.burst + self.runner.lead, self.runner.layout.windows)
        self._scheduler.add(sequences)

    def step(self) -> None:
        """Wait for the burst that is under way, and record its tokens while the device runs the next."""
        runner, scheduler = self.runner, self._scheduler
        assert runner and scheduler
        sequences, burst = scheduler.running.tolist(), None
        if sequences:
            with record_function("drgrpo.decode"):
                burst = runner.finish(scheduler.state)
            scheduler.retire()
        with record_function("drgrpo.prefill"):
            runner.prefiller.run(scheduler.schedule())
        with record_function("drgrpo.decode"):
            if len(scheduler.running):
                runner.start(scheduler)
            if burst:
                self._record(sequences, *burst)

    def join(self, sequences: list[Sequence]) -> bool:
        """Queue them with no new look at the model. False if nothing runs here, or if one is too long for the cache."""
        if not (self._scheduler and self.runner):
            return False
        room = min(self.runner.capacity.pages, self.runner.capacity.row_pages)
        if any(pages_for(sequence, sequence.max_length) > room for sequence in sequences):
            return False
        self._scheduler.add(sequences)
        return True

    def resume(self, sequence: Sequence, stored: int) -> bool:
        """False if the sequence has no cache here."""
        if not self._scheduler or sequence not in self._scheduler.paused:
            return False
        self._scheduler.resume(sequence, stored)
        return True

    def stop(self, sequence: Sequence, pause: bool = False) -> None:
        if self._scheduler:
            self._scheduler.stop(sequence, pause)

    def set_all_aside(self) -> None:
        self._scheduler = None

    def shrink(self) -> str | None:
        """After running out of memory: what was given up, or None if nothing is left to give."""
        if self._bytes <= self._least_bytes:
            return None
        self._bytes = self._ceiling = max(self._bytes // 2, self._least_bytes)
        self.runner = self._scheduler = None
        return f"the engine now takes at most {self._ceiling / 2**20:,.0f} MiB"

    def _record(self, sequences: list[Sequence], counts: np.ndarray, tokens: np.ndarray, logprobs: np.ndarray) -> None:
        check_finite(logprobs[np.arange(logprobs.shape[1]) < counts[:, None]])
        for row, (sequence, count) in enumerate(zip(sequences, counts.tolist(), strict=True)):
            if sequence:
                sequence.append_sampled(tokens[row, :count], logprobs[row, :count])
                # The device saw any other end for itself.
                if sequence.has_ended and sequence.request.stops.has_strings:
                    self.stop(sequence, pause=sequence.request.keeps_cache)

    def _capacity_for(self, sequences: list[Sequence], costs: Costs, device: torch.device) -> Capacity:
        """It changes only when more is wanted than ever before, and can be had."""
        if self._scheduler and self._scheduler.is_empty:
            self._scheduler = None
        paused = self._scheduler.paused if self._scheduler else {}
        wanted = Capacity.wanted_by([*sequences, *paused], has_states=costs.state > 0)
        self._least_bytes, demand = wanted.least_bytes(costs), self._demand.union(wanted)
        if self.runner:
            # Growing loses the cache, so while that is in use it waits until it is worth it.
            if demand == self._demand or (self._scheduler and self.runner.capacity.can_do_for(wanted)):
                return self.runner.capacity
        else:
            demand = wanted
        budget = min(self._budget or self._default_budget(device), max(self._ceiling, demand.least_bytes(costs)))
        capacity = demand.within(budget, costs)
        self._demand, self._bytes, self._least_bytes = demand, capacity.bytes(costs), demand.least_bytes(costs)
        return capacity

    def _default_budget(self, device: torch.device) -> int:
        if device.type != "cuda":
            return _CPU_BUDGET
        return (free_bytes(device) + (self._bytes if self.runner else 0)) // 2

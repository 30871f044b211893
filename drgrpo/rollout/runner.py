"""The device's side of a rollout: the cache, the rows' state, and the step that moves them on."""

import functools

import numpy as np
import torch
from torch import Tensor

import custom_ops as ops

from ..models.recurrence import RecurrenceShape
from ..models.spec import Shape
from ..trajectory import SamplingParams
from ..utils import cuda_graphs
from ..utils.transfers import Download, upload
from .capacity import BATCH_SIZES, Capacity, state_dtype
from .decoder import Decoder, Places
from .layout import Layout, layout_of
from .pages import shared_pages
from .prefill import Prefiller
from .scheduler import Rows, Scheduler
from .sequence import seen_places
from .states import EMPTY_STATE
from .weights import Weights

# Steps between two looks at the rows. A row that has ended waits for the next.
BURST = 16
# Of those, the steps that the device takes while the host looks, so that it never idles.
_LEAD = 2
# The last few rows of a rollout are its longest. In a graph of their own, each has more blocks to read its cache.
_TAIL_SIZES = (1, 2, 4)
_IDLE_ROW = np.array([-1 if field == "slot" else 0 for field in Rows._fields])


def _new_cache(shape: Shape, layout: Layout, capacity: Capacity, like: Tensor) -> list[tuple[Tensor, ...]]:
    pages = (capacity.pages + 1) * len(layout.windows)
    sizes = {store: (pages, store.kv_heads, ops.PAGE_SIZE, store.head_size) for store in layout.stores.values()}
    stores = {store: (like.new_empty(size), like.new_empty(size)) for store, size in sizes.items()}
    return [
        _new_states(layer.recurrence, capacity, like) if layer.recurrence else stores[layout.stores[index]]
        for index, layer in enumerate(shape.layers)
    ]


def _new_states(recurrence: RecurrenceShape, capacity: Capacity, like: Tensor) -> tuple[Tensor, ...]:
    histories = like.new_empty(capacity.states + 1, *recurrence.history)
    states = like.new_empty(capacity.states + 1, *recurrence.state, dtype=state_dtype(like.dtype))
    backlogs = states.new_empty(len(states), *ops.backlog_shape(*recurrence.state))
    histories[EMPTY_STATE] = states[EMPTY_STATE] = backlogs[EMPTY_STATE] = 0
    return histories, states, backlogs


class Runner:
    def __init__(self, shape: Shape, weights: Weights, rope: Tensor, capacity: Capacity) -> None:
        self.capacity, self.layout, device = capacity, layout_of(shape), rope.device
        self.decoder = Decoder(shape, weights, rope, _new_cache(shape, self.layout, capacity, rope), self.layout.tables)
        tables = len(self.layout.windows)

        def zeros(*size: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=device)

        self._state = upload(_IDLE_ROW[:, None].repeat(capacity.rows, axis=1), device)
        self._tables = zeros(tables, capacity.rows, capacity.row_pages)
        self._shared_pages = zeros(tables, capacity.rows)
        self._counts = zeros(capacity.rows)
        self._tokens, self._logprobs = zeros(capacity.rows, BURST), zeros(capacity.rows, BURST, dtype=torch.float32)
        self._params = SamplingParams(eos_token_id=())
        self._settings = torch.tensor(self._params.settings, dtype=torch.float32, device=device)
        self._is_eos = zeros(shape.vocabulary, dtype=torch.bool)
        self._seen = zeros(capacity.rows, shape.vocabulary, dtype=torch.bool)
        self._rows = self._steps_ahead = 0
        self._sizes = [*(size for size in (*_TAIL_SIZES, *BATCH_SIZES) if size < capacity.rows), capacity.rows]
        self.prefiller = Prefiller(self.decoder, capacity, tables)
        self._replays: dict[int, cuda_graphs.Work] = {}
        # The ops' plain PyTorch reads values back to the host, which a graph can't.
        if ops.has_kernels(device):
            self._warm_up()
            self._replays = cuda_graphs.capture({size: functools.partial(self.step, size) for size in self._sizes})
            self.prefiller.replays = cuda_graphs.capture(self.prefiller.steps(self.decoder))

    def _warm_up(self) -> None:
        """Build and load every kernel, which can't be done while a graph records."""
        abridged = self.decoder.abridged()
        steps: list[cuda_graphs.Work] = [functools.partial(self.step, size, abridged) for size in self._sizes]
        prefills = list(self.prefiller.steps(abridged).values())
        with ops.building_ahead():
            for step in (*steps, *prefills[:1]):
                step()
        for step in (*steps, *prefills):
            step()
        # Graphs record into a pool of their own, which can't use what the allocator has cached.
        torch.cuda.empty_cache()

    @property
    def burst(self) -> int:
        """Without graphs a look at the rows costs nothing."""
        return BURST if self._replays else 1

    @property
    def lead(self) -> int:
        return min(_LEAD, self.burst // 2)

    def step(self, size: int, decoder: Decoder | None = None) -> None:
        """One token for each of the first `size` rows, from the embedding to the decision to stop."""
        token, slot, first_slot, last_slot, stream, min_position, state_index = self._state[:, :size]
        positions = (slot - first_slot).clamp(min=0)
        places = Places(self._tables[:, :size], self._shared_pages[:, :size], first_slot, slot)
        logits = (decoder or self.decoder).decode(token, positions, places, state_index)
        seen = self._seen[:size]
        sampled, logprob = ops.sample(logits, self._settings, stream, positions, seen, self._is_eos, min_position)
        results = self._counts[:size], self._tokens[:size], self._logprobs[:size]
        ops.advance(sampled, logprob, self._is_eos, last_slot, token, slot, *results, seen)

    def start(self, scheduler: Scheduler) -> None:
        """Have the device decode a burst of the scheduler's rows, report on them, and go `lead` steps further.

        So rows that go on from the burst before are already ahead of what the scheduler knows. Those that end idle.
        """
        rows = len(scheduler.running)
        if scheduler.params and scheduler.params != self._params:
            self._configure(scheduler.params)
        if not self._rows == rows == len(scheduler.carried):
            self._rearrange(scheduler)
        self._tables[:, :rows] = upload(scheduler.table, self._tables.device).movedim(-1, 0)
        self._shared_pages[:, :rows] = upload(shared_pages(scheduler.table), self._tables.device).T

        steps_left = scheduler.rows.last_slot - scheduler.rows.slot + 1
        steps_left[: len(scheduler.carried)] -= self._steps_ahead
        steps = min(max(int(steps_left.max()), 0), self.burst)
        self._rows, self._steps_ahead = rows, max(steps - (self.burst - self.lead), 0)
        self._decode(steps - self._steps_ahead)
        self._report = Download(self._state, self._counts[:rows], self._tokens[:rows], self._logprobs[:rows])
        self._counts.zero_()
        self._decode(self._steps_ahead)

    def finish(self, state: np.ndarray) -> list[np.ndarray]:
        """Update `state`, and return each row's count of new tokens, those tokens and their log-probabilities."""
        new_state, *results = self._report.wait()
        state[:] = new_state[:, : self._rows]
        return results

    def _decode(self, steps: int) -> None:
        size = next(size for size in self._sizes if size >= self._rows)
        for _ in range(steps):
            self._replays[size]() if self._replays else self.step(self._rows)

    def _configure(self, params: SamplingParams) -> None:
        is_eos = np.zeros(len(self._is_eos), bool)
        is_eos[np.array(params.eos_token_id, int)] = True
        self._is_eos[:] = upload(is_eos, self._is_eos.device)
        self._settings[:] = upload(np.array(params.settings, np.float32), self._settings.device)
        self._params = params

    def _rearrange(self, scheduler: Scheduler) -> None:
        """Rows that go on close ranks, new ones follow them, and the rest idle."""
        device, carried, rows = self._state.device, len(scheduler.carried), len(scheduler.running)
        is_penalized = self._params.repetition_penalty != 1
        if carried and scheduler.carried[-1] >= carried:
            sources = upload(scheduler.carried, device)
            for by_row in (self._state.T, self._counts, self._tokens, self._logprobs, *[self._seen] * is_penalized):
                by_row[:carried] = by_row[sources]
        idle = _IDLE_ROW[:, None].repeat(self.capacity.rows - rows, axis=1)
        self._state[:, carried:] = upload(np.concatenate((scheduler.state[:, carried:], idle), axis=1), device)
        self._counts[carried:].zero_()
        if is_penalized and rows > carried:
            new_rows, ids = (upload(x, device) for x in seen_places(scheduler.running[carried:]))
            self._seen[carried:rows].zero_()[new_rows, ids] = self._seen.new_ones(())

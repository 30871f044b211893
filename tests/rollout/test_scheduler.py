import math
import random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from custom_ops import PAGE_SIZE
from drgrpo import SamplingParams
from drgrpo.rollout.capacity import Capacity, Costs
from drgrpo.rollout.pages import SPARE_PAGE, first_slot
from drgrpo.rollout.scheduler import Scheduler
from drgrpo.rollout.sequence import Request, Sequence, Stops
from drgrpo.rollout.states import EMPTY_STATE

EOS = 1


def group(index, length, limits, keeps_cache=False, temperature=1.0):
    prompt, params = 1000 * (index + 1) + np.arange(length), SamplingParams(temperature=temperature)
    request = Request(prompt, params, Stops([EOS]), keeps_cache)
    return [Sequence(request, limit, stream, len(limits) > 1) for stream, limit in enumerate(limits)]


class Device:
    """A cache of token ids, so that a page or a state that is shared or reused too early shows as a wrong id."""

    def __init__(self, capacity, burst, rng, windows):
        self.cache, self.burst, self.rng = np.full((capacity.pages * len(windows) + 1, PAGE_SIZE), -1), burst, rng
        self.prefilled, self.windows, self.states = 0, windows, {EMPTY_STATE: []}
        # Each table's layers store other values for a token.
        self.marks = 10**10 * np.arange(len(windows))

    def prefill(self, prefills):
        for tokens, start, first, pages, source, state in sorted(prefills, key=lambda prefill: prefill.start):
            if state != EMPTY_STATE:
                self.states[state] = self.states[source] + tokens.tolist()
            slots = first + start + np.arange(len(tokens))
            for table, window, mark in zip(pages.T, self.windows, self.marks, strict=True):
                assert SPARE_PAGE not in table[max(first + start + 1 - window, 0) // PAGE_SIZE :]
                self.cache[table[slots // PAGE_SIZE], slots % PAGE_SIZE] = tokens + mark
            self.prefilled += len(tokens)

    def decode(self, scheduler):
        token, slot, first, last, *_, state = scheduler.rows
        for row, sequence in enumerate(scheduler.running):
            assert sequence.request.params == scheduler.params and first[row] == first_slot(sequence)
            assert last[row] - slot[row] + 1 == sequence.room
            for _ in range(self.burst):
                page, offset = divmod(slot[row], PAGE_SIZE)
                for table, window, mark in zip(scheduler.table[row].T, self.windows, self.marks, strict=True):
                    assert table[page] != SPARE_PAGE
                    self.cache[table[page], offset] = token[row] + mark
                    read = self.cache[table].ravel()[first[row] : slot[row] + 1] - mark
                    oldest = max(sequence.length - window, 0)
                    assert read[oldest:].tolist() == sequence.tokens[oldest : sequence.length].tolist()
                if state[row] != EMPTY_STATE:
                    self.states[state[row]].append(token[row])
                    assert self.states[state[row]] == sequence.tokens[: sequence.length].tolist()
                token[row] = EOS if self.rng.random() < 0.03 else self.rng.randrange(10**6, 10**9)
                sequence.append_sampled(token[row : row + 1], np.zeros(1))
                slot[row] = -1 if sequence.has_ended else slot[row] + 1
                if sequence.has_ended:
                    break


windows = st.lists(st.integers(1, 80) | st.just(math.inf), min_size=1, max_size=3)
# Each table's window, and the bytes of a state.
models = st.tuples(st.just([math.inf]), st.sampled_from([0, 10, 500])) | st.tuples(windows, st.just(0))
limits = st.lists(st.integers(1, 150), min_size=1, max_size=4)
groups = st.lists(st.tuples(st.integers(1, 130), limits, st.booleans(), st.sampled_from([1, 1, 1, 2])), min_size=1)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(groups, st.integers(0, 400) | st.integers(0, 9000), st.integers(1, 16), models, st.integers())
def test_every_row_reads_its_own_history_as_work_is_added_extended_and_dropped(shapes, spare, burst, model, seed):
    to_add, rng = [group(index, *shape) for index, shape in enumerate(shapes[:10])], random.Random(seed)
    windows, costs = model[0], Costs(row=30, page=100, state=model[1])
    wanted = Capacity.wanted_by([sequence for each in to_add for sequence in each], has_states=costs.state > 0)
    budget = wanted.least_bytes(costs) + spare
    capacity = wanted.within(budget, costs)
    assert capacity.bytes(costs) <= budget
    scheduler, device, live = Scheduler(capacity, burst, windows), Device(capacity, burst, rng, windows), []

    while to_add or live:
        while to_add and (not live or rng.random() < 0.7):
            live += to_add.pop()
        scheduler.add(sequence for sequence in live if not sequence.has_ended)
        device.prefill(scheduler.schedule())
        assert len(scheduler.running) <= capacity.rows
        assert len(scheduler.running) or all(sequence.has_ended for sequence in live)
        device.decode(scheduler)
        if rng.random() < 0.05:
            scheduler.stop(live.pop(rng.randrange(len(live))), pause=False)
        scheduler.retire()
        for sequence in [each for each in live if each.has_ended and rng.random() < 0.5]:
            if sequence.room > 1 and rng.random() < 0.7:
                if sequence in scheduler.paused:
                    scheduler.resume(sequence, sequence.length - 1)
                sequence.append_given(500 + np.arange(rng.randrange(min(sequence.room, 70))))
            else:
                live.remove(sequence)
                scheduler.stop(sequence, pause=False)
    assert scheduler.is_empty and scheduler._pool.free == capacity.pages * len(windows)
    assert not costs.state or scheduler._states.free == capacity.states


def test_a_prompt_with_one_completion_takes_no_state_of_its_own():
    scheduler = Scheduler(Capacity(rows=4, pages=24, row_pages=4, states=4), burst=16)
    scheduler.add(sequence for index in range(4) for sequence in group(index, 40, [9]))
    assert len(scheduler.schedule()) == len(scheduler.running) == 4


def test_pages_are_granted_as_rows_grow():
    scheduler = Scheduler(Capacity(rows=8, pages=24, row_pages=128), burst=16)
    scheduler.add(group(0, 40, [4000] * 8))
    scheduler.schedule()
    assert len(scheduler.running) == 8 and scheduler._pool.free == 24 - 2 - 8


def test_a_waiting_sequence_takes_a_finished_rows_place_and_shares_its_prompt():
    scheduler, sequences = Scheduler(Capacity(rows=2, pages=3, row_pages=2), burst=16), group(0, 2, [9, 9, 9])
    scheduler.add(sequences)
    scheduler.schedule()
    scheduler.rows.slot[0] = -1
    scheduler.retire()
    assert scheduler.schedule() == []
    assert scheduler.running.tolist() == sequences[1:]
    assert scheduler.table[0, 0] == scheduler.table[1, 0]

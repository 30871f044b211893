import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from custom_ops import PAGE_SIZE
from drgrpo.rollout.capacity import Capacity
from drgrpo.rollout.request import Request
from drgrpo.rollout.scheduler import SPARE_PAGE, Scheduler

ROW_BYTES, PAGE_BYTES = 30, 100


@st.composite
def workloads(draw):
    """A request, where each completion meets its EOS, and a budget from the least that works upwards."""
    lengths, n = draw(st.lists(st.integers(1, 130), min_size=1, max_size=12)), draw(st.integers(1, 4))
    limits = draw(st.lists(st.integers(1, 100), min_size=len(lengths) * n, max_size=len(lengths) * n))
    prompts = [[1000 * index + i for i in range(length)] for index, length in enumerate(lengths)]
    request = Request(prompts, n, np.array(limits), np.arange(len(limits)), (1.0, 1.0, 0), [], (), 0, None)
    least = (Capacity.wanted_by(request).row_pages + 1) * PAGE_BYTES + ROW_BYTES
    ends = [draw(st.integers(1, limit)) for limit in limits]
    return request, ends, least + draw(st.integers(0, 60) | st.integers(0, 9000)), draw(st.integers(1, 16))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(workloads())
def test_every_row_reads_its_own_history_within_the_budget(workload):
    """A cache of token ids plays the device, so a page that is shared or reused too early shows as a wrong id."""
    request, ends, budget, burst = workload
    capacity = Capacity.wanted_by(request).within(budget, ROW_BYTES, PAGE_BYTES)
    assert capacity.rows * ROW_BYTES + (capacity.pages + 1) * PAGE_BYTES <= budget
    scheduler, cache = Scheduler(request, capacity), np.full((capacity.pages + 1, PAGE_SIZE), -1)
    histories = [list(prompt) for prompt in request.prompts for _ in range(request.n)]
    produced, prefilled = [0] * len(ends), []

    while not scheduler.is_done:
        for tokens, pages in scheduler.admit():
            assert SPARE_PAGE not in pages
            cache[pages] = np.pad(tokens, (-len(tokens) % PAGE_SIZE, 0)).reshape(-1, PAGE_SIZE)
            prefilled.append(tokens)
        assert 0 < len(scheduler.completions) <= capacity.rows
        assert scheduler.table.shape[1] <= capacity.row_pages
        token, slot, first_slot, last_slot, stream = scheduler.rows
        assert stream.tolist() == scheduler.completions.tolist()
        for row, completion in enumerate(scheduler.completions):
            assert last_slot[row] - slot[row] + 1 == request.limits[completion] - produced[completion]
            for _ in range(min(burst, ends[completion] - produced[completion])):
                page, offset = divmod(slot[row], PAGE_SIZE)
                assert scheduler.table[row, page] != SPARE_PAGE
                cache[scheduler.table[row, page], offset] = token[row]
                assert (
                    cache[scheduler.table[row]].ravel()[first_slot[row] : slot[row] + 1].tolist()
                    == histories[completion]
                )
                produced[completion] += 1
                token[row], slot[row] = -1000 * completion - produced[completion], slot[row] + 1
                histories[completion].append(token[row])
        scheduler.retire(np.array([produced[c] == ends[c] for c in scheduler.completions]))

    assert produced == ends
    assert prefilled == [prompt[:-1] for prompt in request.prompts if len(prompt) > 1]
    assert sorted(scheduler._free_pages) == list(range(1, capacity.pages + 1))


def test_a_waiting_completion_takes_a_finished_rows_place():
    request = Request([[5, 6]], 3, np.array([9, 9, 9]), np.arange(3), (1.0, 1.0, 0), [], (), 0, None)
    scheduler = Scheduler(request, Capacity(rows=2, pages=3, row_pages=2))
    scheduler.admit()
    scheduler.retire(np.array([True, False]))
    assert scheduler.admit() == []
    assert scheduler.completions.tolist() == [1, 2]
    assert scheduler.table[0, 0] == scheduler.table[1, 0]

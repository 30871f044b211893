"""The threads behind tools, and behind `asyncio.to_thread` in a tool or a reward."""

import asyncio
import decimal
import threading

import pytest

from drgrpo.utils.threads import DaemonPool, event_loop

PATIENCE = 30


def test_calls_that_hang_hold_up_neither_later_ones_nor_the_exit():
    ended = threading.Event()

    def to_thread(work):
        return asyncio.run_coroutine_threadsafe(asyncio.to_thread(work), event_loop())

    hung = [to_thread(ended.wait) for _ in range(40)]
    try:
        assert to_thread(lambda: threading.current_thread().daemon).result(PATIENCE)
    finally:
        ended.set()
    assert all(each.result(PATIENCE) for each in hung)


def test_a_job_whose_thread_can_not_start_never_runs(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    pool, ran = DaemonPool(), []
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="can't start"):
        patch.setattr(threading.Thread, "start", refuse)
        pool.submit(ran.append, "refused")
    pool.submit(ran.append, "later").result(PATIENCE)
    assert ran == ["later"]


def test_a_jobs_context_does_not_reach_the_next_on_its_thread():
    def take_precision():
        found, decimal.getcontext().prec = decimal.getcontext().prec, 2
        return threading.get_ident(), found

    pool = DaemonPool()
    threads, precisions = zip(*(pool.submit(take_precision).result(PATIENCE) for _ in range(50)), strict=True)
    assert len(set(threads)) < 50 and set(precisions) == {decimal.DefaultContext.prec}

"""Processes that do a study's runs. One does run after run, so imports and kernel builds are paid once."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pebble

from ..config import Config
from ..run.signals import exception_for
from ..utils.errors import UsageError
from ..utils.files import discard, write_record
from .study import Trial

_SPAWN: Any = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
_SECONDS_TO_SAVE = 24 * 3600
# In a worker: the variants whose kernels it has built.
_warm_variants: set[str] = set()


@dataclass(frozen=True)
class Job:
    trial: Trial
    config: Config
    log: Path
    needs_toy_model: bool
    startup: Path | None
    """Where to record how long its process takes to start, if this is the job to do so."""


def run_jobs(jobs: Sequence[Job], count: int) -> Generator[tuple[Job, str | None], None, None]:
    """Each job as it ends, with the cause if it failed. When this is stopped, runs in flight save first."""
    waiting, running = deque(jobs), dict[Future[str | None], tuple[Job, pebble.ProcessPool]]()

    def start(worker: pebble.ProcessPool | None = None) -> None:
        # Each process is a pool of its own, so that it can be replaced alone.
        worker = worker or pebble.ProcessPool(1, initializer=_stop_with_parent, context=_SPAWN)
        job = waiting.popleft()
        running[worker.schedule(_attempt, [job, count])] = job, worker

    with _stopping_gently():
        try:
            while waiting or running:
                while waiting and len(running) < count:
                    start()
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    job, worker = running[future]
                    yield job, (failure := _failure(future))
                    if failure or not waiting:  # A CUDA error or a full memory would fail the next run too.
                        _dismiss(worker)
                    else:
                        start(worker)
                    del running[future]
        finally:
            for _, worker in running.values():
                _dismiss(worker)


@contextmanager
def _stopping_gently() -> Iterator[None]:
    """SIGTERM unwinds the stack, as Ctrl-C does. pebble would then kill a run that takes over 3 s to save."""

    def unwind(number: int, _: object) -> None:
        raise exception_for(number)

    handler = signal.signal(signal.SIGTERM, unwind) if threading.current_thread() is threading.main_thread() else None
    patience, pebble.CONSTS.term_timeout = pebble.CONSTS.term_timeout, _SECONDS_TO_SAVE
    try:
        yield
    finally:
        pebble.CONSTS.term_timeout = patience
        if handler is not None:
            signal.signal(signal.SIGTERM, handler)


def _dismiss(worker: pebble.ProcessPool) -> None:
    worker.stop()
    worker.join()


def _failure(future: Future[str | None]) -> str | None:
    """A signal that stopped the run is no failure, and stops the study too."""
    try:
        return future.result()
    except pebble.ProcessExpired as death:
        code = death.exitcode
    if abs(code) == signal.SIGTERM:  # pebble's handler exits with the signal's number.
        raise exception_for(signal.SIGTERM)
    return f"its process was killed by signal {-code}" if code < 0 else f"its process exited with status {code}"


def _stop_with_parent() -> None:
    def watch(parent: Any) -> None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()


def _attempt(job: Job, sharers: int) -> str | None:
    """The cause, if the run fails. A reward that calls `exit` fails its run alone."""
    with job.log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
    try:
        _train(job, sharers)
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM:
            raise
        traceback.print_exc()
        cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        return cause.strip().partition("\n")[0]
    finally:
        sys.stdout.flush()  # pebble ends a process without Python's own clean-up.
    return None


def _train(job: Job, sharers: int) -> None:
    """Only a worker imports torch, so a study starts at once and its own process holds no GPU memory."""
    started = time.perf_counter()
    import torch

    from ..models.loading import hide_progress_bars
    from ..run.checkpoint import list_checkpoints
    from ..run.usage import reset_peak_memory
    from ..train.trainer import Trainer
    from .toy_model import ensure_toy_model
    from .warmup import warm_up

    assert job.config.model and job.config.output_dir
    if not _warm_variants:
        hide_progress_bars()
        torch.set_num_threads(max(1, torch.get_num_threads() // sharers))
    importing = time.perf_counter() - started
    if job.needs_toy_model:
        ensure_toy_model(Path(job.config.model))
    if job.trial.variant not in _warm_variants:
        # On a model that is thrown away. Otherwise the first seed would pay for the kernels that all seeds use.
        started = time.perf_counter()
        warm_up(Trainer(args=replace(job.config, output_dir=None, resume=False)))
        if job.startup:
            write_record(job.startup, {"seconds": importing + time.perf_counter() - started})
        _warm_variants.add(job.trial.variant)
    gc.collect()
    reset_peak_memory()
    trainer = Trainer(args=job.config)
    if trainer.splits.eval is None:
        raise UsageError("there are too few prompts to hold any out, so nothing can be compared: give eval_data")
    trainer._saves_at_the_end = False  # It would be written only to be discarded.
    trainer.train()
    # Its budget is spent for good, and `final/` has the weights.
    for checkpoint in list_checkpoints(Path(job.config.output_dir)):
        discard(checkpoint)

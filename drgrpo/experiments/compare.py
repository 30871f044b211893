"""Runs whatever a study has not run yet."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from ..utils.errors import UsageError
from ..utils.files import is_draft
from ..utils.terminal import remark
from .study import Study
from .study_state import STATE_FILE, StudyState
from .workers import Job, run_jobs

_LOCK = ".lock"


def compare(study: Study, folder: Path, *, jobs: int = 1, retry_failed: bool = False) -> None:
    """A run that fails is recorded and the rest go on. Called again, this continues where it was stopped."""
    if jobs < 1:
        raise UsageError(f"--jobs must be at least 1, not {jobs}")
    if jobs > 1 and study.is_timed:
        raise UsageError("runs side by side slow each other, so a budget of time is not equal: use max_sampled_tokens")
    with _claimed(folder, study) as state:
        if retry_failed:
            state.failures.clear()
        waiting = [trial for trial in study.trials if state.status(trial) == "unfinished"]
        jobs = min(jobs, len(waiting))
        state.jobs = max(state.jobs, jobs)
        state.write()
        remark(f"{len(waiting)} of {len(study.trials)} runs to do. Each has its output in {folder}/NAME.log.")

        queue: list[Job] = []
        for trial in waiting:
            config = replace(study.config(trial), output_dir=str(folder / trial.name), resume=True)
            # The first job has a new process, which later ones find warm.
            startup = None if queue or state.startup_path.exists() else state.startup_path
            queue.append(Job(trial, config, state.log_path(trial), study.apprentice, startup))
        started = time.perf_counter()
        with closing(run_jobs(queue, jobs)) as outcomes:
            for number, (job, failure) in enumerate(outcomes, start=1):
                if failure:
                    state.failures[job.trial.name] = failure
                    state.write()
                outcome = f"failed: {failure}" if failure else "finished"
                remark(f"[{number}/{len(queue)}, {time.perf_counter() - started:.0f} s] {job.trial.name} {outcome}")


@contextmanager
def _claimed(folder: Path, study: Study) -> Iterator[StudyState]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        is_empty = all(entry.name == _LOCK or is_draft(entry) for entry in folder.iterdir())
        if not (is_empty or (folder / STATE_FILE).is_file()):
            raise UsageError(f"{folder} is not empty, and holds no study: choose another output_dir")
        lock = FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout:
        raise UsageError(f"another study is running in {folder}: stop it, or choose another output_dir") from None
    except OSError as error:
        raise UsageError(f"can't use {folder} ({error}): choose another output_dir") from error
    with lock:
        state = StudyState.read(folder) if (folder / STATE_FILE).is_file() else StudyState(folder, study)
        state.adopt(study)
        yield state

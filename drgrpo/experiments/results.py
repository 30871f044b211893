"""What runs have left in their folders, grouped by variant."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..run.folder import SUMMARY, record_path, saved_settings
from ..run.log import Log
from ..utils.errors import UsageError
from ..utils.files import read_record
from .study import Study
from .study_state import STATE_FILE, StudyState

Record = dict[str, Any]
_LOGS = ("metrics", "evaluations", "completions")


@dataclass(frozen=True)
class RunResult:
    name: str
    status: str
    error: str | None
    setting: Record
    """Its `config.json`. Empty if it never started."""
    metrics: list[Record]
    evaluations: list[Record]
    """Flat, as the metrics are: a reward's means are under `greedy_rewards/NAME` and `sampled_rewards/NAME`."""
    groups: list[Record]

    @classmethod
    def read(cls, folder: Path, name: str, status: str, error: str | None) -> Self:
        setting = read_record(record_path(folder)) if record_path(folder).is_file() else {}
        metrics, evaluations, groups = (Log(folder / f"{log}.jsonl").read() for log in _LOGS)
        # A score that had given only 0 and 1 at first was no accuracy then either.
        scores = {record.get("verifier") for record in evaluations if record.get("pass_fail") is False}
        is_in_doubt = bool(evaluations) and evaluations[-1].get("pass_fail", True) is None
        for record in evaluations:
            if is_in_doubt or record.get("verifier") in scores:
                record |= dict.fromkeys(("greedy_accuracy", "greedy_interval", "sampled_accuracy"))
            for key in ("greedy_rewards", "sampled_rewards"):
                record |= {f"{key}/{reward}": mean for reward, mean in (record.pop(key, None) or {}).items()}
        return cls(name, status, error, setting, metrics, evaluations, groups)

    @property
    def accelerator_hours(self) -> float:
        return self.evaluations[-1]["train_time"] * self.setting["processes"] / 3600

    def time_to(self, accuracy: float) -> float | None:
        """Seconds of training before the first evaluation that met it."""
        met = (each for each in self.evaluations if (each.get("greedy_accuracy") or 0) >= accuracy)
        return next((each["train_time"] for each in met), None)


@dataclass(frozen=True)
class Results:
    title: str
    variants: dict[str, list[RunResult]]
    """Outside a study, each run is a variant of its own."""
    study: Study | None = None
    jobs: int = 1
    startup: float | None = None
    """Seconds from a new process to the end of its warm-up, if the study has measured them."""

    @property
    def runs(self) -> list[RunResult]:
        return [run for runs in self.variants.values() for run in runs]

    @property
    def reward_names(self) -> list[str]:
        """Also those that a run had before it was resumed with others."""
        keys = dict.fromkeys(key for run in self.runs for line in (*run.metrics, *run.evaluations) for key in line)
        matches = (re.fullmatch(r"rewards/(.+)/mean|greedy_rewards/(.+)", key) for key in keys)
        return list(dict.fromkeys(match[1] or match[2] for match in matches if match))

    def counted(self, variant: str) -> list[RunResult]:
        """In a study, only a run that spent the whole budget is comparable."""
        return [run for run in self.variants[variant] if run.status == "finished" or not self.study]


def read_results(folders: Sequence[Path]) -> Results:
    folders = list(dict.fromkeys(folder.expanduser().resolve() for folder in folders))
    studies = [folder for folder in folders if (folder / STATE_FILE).is_file()]
    if studies and len(folders) > 1:
        raise UsageError(f"{studies[0]} is a study, which has a report to itself: give it alone, or name runs in it")
    if studies:
        return _read_study(StudyState.read(studies[0]))
    distinct = len({folder.name for folder in folders}) == len(folders)
    runs = [_read_run(folder, folder.name if distinct else str(folder)) for folder in folders]
    return Results(", ".join(run.name for run in runs), {run.name: [run] for run in runs})


def _read_run(folder: Path, name: str) -> RunResult:
    if not saved_settings(folder):
        raise UsageError(f"{folder} holds neither a run nor a study: give an output_dir of train or compare")
    summary = read_record(folder / SUMMARY) if (folder / SUMMARY).is_file() else {}
    return RunResult.read(folder, name, summary.get("status", "unfinished"), summary.get("error"))


def _read_study(state: StudyState) -> Results:
    variants: dict[str, list[RunResult]] = {name: [] for name in state.study.variants}
    for trial in state.study.trials:
        outcome = state.status(trial), state.failures.get(trial.name)
        variants[trial.variant].append(RunResult.read(state.folder / trial.name, trial.name, *outcome))
    startup = read_record(state.startup_path)["seconds"] if state.startup_path.is_file() else None
    return Results(state.folder.name, variants, state.study, state.jobs, startup)

"""A study's folder: `study.json`, `startup.json`, and a folder and a log for each run."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from ..run.folder import SUMMARY
from ..utils.errors import UsageError
from ..utils.files import DamagedError, read_record, to_json, write_record
from .study import Study, Trial

STATE_FILE = "study.json"
Status = Literal["finished", "failed", "unfinished"]


@dataclass
class StudyState:
    folder: Path
    study: Study
    failures: dict[str, str] = field(default_factory=dict)
    """Each failed run's cause, by its name."""
    jobs: int = 1
    """The most runs that have shared the device."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        record = read_record(folder / STATE_FILE)
        try:
            return cls(folder, Study(**record["study"]), record["failures"], record["jobs"])
        except (KeyError, TypeError) as error:
            raise DamagedError(f"{folder / STATE_FILE} is damaged ({error!r})") from error

    def write(self) -> None:
        record = {"study": asdict(self.study), "failures": self.failures, "jobs": self.jobs}
        write_record(self.folder / STATE_FILE, record)

    def adopt(self, study: Study) -> None:
        """A study may gain seeds and variants, but no run that has begun may change or go missing."""
        for trial in self.study.trials:
            if not (self.folder / trial.name).exists():
                if trial not in study.trials or _settings(study, trial) != _settings(self.study, trial):
                    self.failures.pop(trial.name, None)
                continue
            if trial not in study.trials:
                raise UsageError(f"the study in {self.folder} has {trial.name}: keep it, or choose another output_dir")
            before, now = (_settings(each, trial) for each in (self.study, study))
            for key in (key for key in now if now[key] != before[key]):
                change = f"{key} = {before[key]!r} for {trial.variant}, not {now[key]!r}"
                raise UsageError(f"the study in {self.folder} has {change}: use the same, or choose another output_dir")
        self.study = study

    def status(self, trial: Trial) -> Status:
        summary = self.folder / trial.name / SUMMARY
        if summary.is_file() and read_record(summary)["status"] == "finished":
            return "finished"
        return "failed" if trial.name in self.failures else "unfinished"

    @property
    def startup_path(self) -> Path:
        return self.folder / "startup.json"

    def log_path(self, trial: Trial) -> Path:
        return self.folder / f"{trial.name}.log"


def _settings(study: Study, trial: Trial) -> dict[str, Any]:
    return json.loads(to_json(asdict(study.config(trial))))

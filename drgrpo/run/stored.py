"""A run's folder as `eval` reads it. Nothing here writes, so the run may still be going."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..config import Config
from ..utils.errors import UsageError
from ..utils.files import read_record
from .checkpoint import list_checkpoints
from .folder import FINAL, SUMMARY, record_path, saved_settings
from .log import Log

_PLACES = re.compile(rf"\.|checkpoint-[0-9]+|{FINAL}|{FINAL}/merged")


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    record: dict[str, Any]
    """Its `config.json`."""
    part: Path | None
    """The checkpoint or the model that was named, if not the whole folder."""

    @classmethod
    def at(cls, name: str) -> Self | None:
        """The run whose folder, checkpoint or final model this is."""
        path = Path(os.path.abspath(os.path.expanduser(name)))
        for folder in (path, *path.parents[:2]) if path.is_dir() else ():
            if _PLACES.fullmatch(path.relative_to(folder).as_posix()) and saved_settings(folder):
                return cls(folder, read_record(record_path(folder)), None if folder == path else path)
        return None

    @property
    def config(self) -> Config:
        return Config(**self.record["config"])

    @property
    def starting_model(self) -> str:
        """Empty if it was built in memory."""
        return self.config.model or self.record["model"]

    @property
    def base_digest(self) -> str:
        """Of the weights beneath its adapter. Without a teacher, they are all the frozen ones."""
        return self.record.get("base_sha256", self.record["frozen_sha256"])

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        return Log(self.folder / "evaluations.jsonl").read()

    @property
    def agent(self) -> dict[str, list[str]]:
        """The names of its tools and of its environments."""
        return self.record["data"].get("agent", {"tools": [], "environments": []})

    @property
    def was_given_rows(self) -> bool:
        """As opposed to problems that its environment made up."""
        return not self.record.get("is_generated")

    def count(self, split: str) -> int:
        """The examples that it had there, with those that were too long."""
        identity = self.record["data"][split]
        return identity["prompts"] + identity["too_long"] if identity else 0

    def weights(self) -> Path:
        """The part that was named, or else the newest. A run that went on has a `final/` older than its checkpoints."""
        if self.part:
            return self.part
        summary = read_record(self.folder / SUMMARY) if (self.folder / SUMMARY).is_file() else {}
        checkpoints = list_checkpoints(self.folder)
        if (self.folder / FINAL).is_dir() and (summary.get("status") == "finished" or not checkpoints):
            return self.folder / FINAL
        if not checkpoints:
            raise UsageError(f"the run in {self.folder} has saved no weights: wait for a checkpoint, or give --model")
        return checkpoints[-1]

"""Who may write to a run's folder: one process, and only into an empty folder or the run that it continues."""

import itertools
import json
import platform
import time
from collections.abc import Iterator
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from .. import __version__
from ..config import Config
from ..utils.errors import UsageError
from ..utils.files import discard, is_draft, read_record, to_json, write_record
from ..utils.terminal import remark
from .callbacks import TRACKERS
from .checkpoint import list_checkpoints

CONFIG = "config.json"
_CONFIG_BESIDE_MODEL = "run.json"
SUMMARY = "summary.json"
FINAL = "final"
_LOCK = ".lock"
_BUDGET = ("max_steps", "max_minutes", "max_sampled_tokens")
_PACKAGES = ("torch", "transformers", "tokenizers", "peft", "datasets", "triton", "nvidia-cutlass-dsl", "math-verify")

# What may differ when a run is resumed: its budget, its reporting, how it fits in memory, where data and tools lie,
# and the rewards and what they read, since a failing one is a reason to resume. So is a long text from an environment's
# `reset`, and a limit that would change the rows is caught by their identity.
_MAY_CHANGE = frozenset(
    set(_BUDGET)
    | {"output_dir", "resume", "save_steps", "save_total_limit", "save_merged"}
    | {"eval_steps", "eval_samples", "completions_steps", "report_to"}
    | {"micro_batch_tokens", "gradient_checkpointing", "compile_layers", "shard_optimizer"}
    | {"train_data", "eval_data", "reward", "reward_weights", "reward_retries", "verifier"}
    | {"tools", "environment", "tool_timeout", "max_prompt_length"}
)


def record_path(folder: Path) -> Path:
    """The file that says what the run in `folder` is."""
    return folder / (_CONFIG_BESIDE_MODEL if (folder / _CONFIG_BESIDE_MODEL).is_file() else CONFIG)


def make_room_for_model(folder: Path) -> None:
    """transformers writes a config.json, and takes any that it finds for a model's. So a run gives up that name."""
    if _is_run(folder):
        record_path(folder).replace(folder / _CONFIG_BESIDE_MODEL)


def saved_settings(folder: Path) -> dict[str, Any]:
    """Those of the run in `folder`, or none if it holds no run."""
    return read_record(record_path(folder))["config"] if _is_run(folder) else {}


def check_folder(config: Config, data: dict[str, Any]) -> None:
    """Raise what `RunFolder` would, but write nothing: for use before the model loads."""
    if config.output_dir is None:
        return
    path = Path(config.output_dir).expanduser()
    if (path / _LOCK).is_file():
        _lock(path).release()
    _check_content(path, config, data)


def checkpoints_to_resume(config: Config) -> list[Path]:
    path = Path(config.output_dir or "").expanduser()
    return list_checkpoints(path) if config.resume and path.is_dir() else []


class RunFolder:
    """Holds a run's folder until `release`, or until the process dies."""

    def __init__(self, config: Config, data: dict[str, Any], setting: dict[str, Any]) -> None:
        """`data` identifies the prompts, and `setting` says what the run is on."""
        check_folder(config, data)
        self.path = _new_folder() if config.output_dir is None else Path(config.output_dir).expanduser()
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = _lock(self.path)
        try:
            _check_content(self.path, config, data)  # Another run may have come and gone since the first look.
            before = read_record(record_path(self.path)) if _is_run(self.path) else setting
            if (command := before.get("command", "train")) != setting.get("command", "train"):
                raise UsageError(
                    f"the run in {self.path} is of `drgrpo {command}`: resume it with that,"
                    f" or start from --model {self.path / FINAL} in another output_dir"
                )
            if before.get("replies_sha256") != setting.get("replies_sha256"):
                raise UsageError(f"the run in {self.path} had other replies: resume with the same data and tokenizer")
            if before["frozen_sha256"] != setting["frozen_sha256"]:
                raise UsageError(
                    f"the run in {self.path} began from other weights, which its adapter, KL term or teacher needs:"
                    " resume with each model as it was at step 0"
                )
            for leftover in filter(is_draft, self.path.iterdir()):
                discard(leftover)
        except BaseException:
            self.release()
            raise
        self._record = {"config": asdict(config), "data": data, **setting, "versions": _versions()}

    def begin(self, *, trains: bool) -> None:
        """Nothing of an earlier attempt changes before this. One that only exports leaves the budget as it was."""
        if _is_run(self.path):
            before = read_record(record_path(self.path))
            for change in _changes_in_scoring(before, self._record):
                remark(f"warning: {change}, so earlier figures are not comparable")
            if not trains:
                self._record["config"] |= {name: before["config"][name] for name in _BUDGET}
                self._record["budget"] = before["budget"]
        write_record(record_path(self.path), self._record)
        discard(self.path / SUMMARY)

    def release(self) -> None:
        self._lock.release()


def _new_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        path = Path("runs", stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path


def _lock(path: Path) -> Any:
    from filelock import FileLock, Timeout  # It brings asyncio, which `--help` need not wait for.

    lock = FileLock(path / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise UsageError(f"another run is using {path}: stop it, or choose another output_dir") from None
    return lock


def _check_content(path: Path, config: Config, data: dict[str, Any]) -> None:
    existing = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not existing.is_dir():
        raise UsageError(f"{existing} is a file: choose another output_dir")
    if not path.exists() or all(entry.name in (_LOCK, *TRACKERS) or is_draft(entry) for entry in path.iterdir()):
        return
    if not _is_run(path):
        raise UsageError(f"{path} is not empty, and holds no run: choose another output_dir")
    if not config.resume:
        raise UsageError(f"{path} already holds a run: continue it with --resume, or choose another output_dir")
    if (path / FINAL).exists() and not list_checkpoints(path):
        raise UsageError(
            f"{path} has a trained model and no checkpoint to resume from:"
            f" train on with --model {path / FINAL} and another output_dir"
        )
    saved = read_record(record_path(path))
    before = json.loads(to_json(asdict(Config(**saved["config"]))))
    for name, value in json.loads(to_json(asdict(config))).items():
        if name not in _MAY_CHANGE and value != before[name]:
            change = f"{name} = {before[name]!r}, not {value!r}"
            raise UsageError(f"the run in {path} has {change}: resume with the same, or choose another output_dir")
    if (agent := saved["data"].get("agent")) != data.get("agent"):
        had = ", ".join(agent["tools"] + agent["environments"]) if agent else "none"
        raise UsageError(f"the run in {path} had other tools or environments ({had}): resume with the same")
    for split, identity in data.items():
        if identity != saved["data"].get(split, identity):
            raise UsageError(f"the run in {path} had other {split} prompts: resume with the same data and tokenizer")


def _changes_in_scoring(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    if before["rewards"] != now["rewards"]:
        yield f"the rewards were {before['rewards']} and are now {now['rewards']}"
    for split, digest in now["columns_sha256"].items():
        if digest != before["columns_sha256"][split]:
            yield f"answers or other columns of the {split} data have changed"


def _is_run(path: Path) -> bool:
    """A model's folder has a config.json too."""
    return record_path(path).is_file() and b'"format_version"' in record_path(path).read_bytes()


def _versions() -> dict[str, str | None]:
    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    return {"drgrpo": __version__, "python": platform.python_version()} | {name: version(name) for name in _PACKAGES}

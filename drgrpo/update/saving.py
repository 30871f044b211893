"""The trained weights and the optimizer's state, in a checkpoint. Every rank must call; only the main one has files."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..models.towers import is_in_tower
from ..utils.agreement import on_main
from ..utils.distributed import World
from ..utils.errors import UsageError
from .adamw import MOMENTS
from .optimizer import MasterOptimizer
from .shards import transfer

STATE_FILE = "update.safetensors"
FORMAT_VERSION = "1"
_REFERENCE = "reference/"
_KINDS = ("master", "step", *MOMENTS)


def save_state(optimizer: MasterOptimizer, reference: Mapping[str, Tensor], world: World, folder: Path) -> None:
    """One file, the same for any number of ranks, sharded or not. `reference` is the adapter that the KL term needs."""
    tensors = {
        f"{kind}/{name}": value.detach().cpu()
        for kind in _KINDS
        for name, value in gather(optimizer, world, kind).items()
    }
    if world.is_main:
        tensors |= {_REFERENCE + name: weight.detach().cpu() for name, weight in reference.items()}
        folder.mkdir(parents=True, exist_ok=True)
        try:
            save_file(tensors, folder / STATE_FILE, {"format_version": FORMAT_VERSION})
        except SafetensorError as error:
            raise OSError(f"{folder / STATE_FILE} could not be written: {error}") from error


def gather(optimizer: MasterOptimizer, world: World, kind: str) -> dict[str, Tensor]:
    """On the main rank, each weight's tensor of this kind: its own where they are, and other ranks' on the CPU."""
    tensors = {}
    for name, weight in optimizer.weights.items():
        value, shape = _held(optimizer, kind, name), _shape(kind, weight)
        if owner := optimizer.owners.get(name, 0):
            into = torch.empty(shape, dtype=torch.float32, device="cpu") if world.is_main else None
            transfer(world, owner, shape.numel(), value, into)
            value = into
        if world.is_main and value is not None:
            tensors[name] = value
    return tensors


@torch.no_grad()
def load_state(optimizer: MasterOptimizer, reference: Mapping[str, Tensor], world: World, folder: Path) -> None:
    """Nothing changes unless the file fits this model."""
    path, file = folder / STATE_FILE, None

    def check() -> set[str]:
        nonlocal file
        try:
            file = files.enter_context(safe_open(path, "pt"))
        except (SafetensorError, OSError) as error:
            raise UsageError(f"{path} is missing or damaged ({error}): resume from another checkpoint.") from error
        return _checked_keys(file, path, optimizer)

    def read(key: str, shape: torch.Size, into: Tensor | None) -> None:
        transfer(world, 0, shape.numel(), None if file is None else file.get_tensor(key), into)

    with ExitStack() as files:
        stored = on_main(world, check)
        for name, weight in optimizer.weights.items():
            for kind in _KINDS:
                read(f"{kind}/{name}", _shape(kind, weight), _held(optimizer, kind, name))
            # The first release stored none. The reference then stays the adapter that the run is resumed with.
            if name in reference and _REFERENCE + name in stored:
                read(_REFERENCE + name, weight.shape, reference[name])
    optimizer.publish()


def stored_names(folders: Iterable[Path]) -> list[str]:
    """Of the tensors in the first of these checkpoints that opens. Damage is reported by whatever loads one."""
    for folder in folders:
        with suppress(SafetensorError, OSError), safe_open(folder / STATE_FILE, "pt") as file:
            return list(file.keys())
    return []


def _checked_keys(file: Any, path: Path, optimizer: MasterOptimizer) -> set[str]:
    if (version := (file.metadata() or {}).get("format_version")) != FORMAT_VERSION:
        raise UsageError(f"{path} has format {version}, not {FORMAT_VERSION}: use the drgrpo that wrote it.")
    # The first release stored a vision tower too.
    keys = {key for key in file.keys() if not is_in_tower(key.partition("/")[2])}  # noqa: SIM118
    found = {key: file.get_slice(key).get_shape() for key in keys if not key.startswith(_REFERENCE)}
    wanted = {f"{kind}/{name}": list(_shape(kind, x)) for name, x in optimizer.weights.items() for kind in _KINDS}
    if found != wanted:
        key = min(key for key in found | wanted if found.get(key) != wanted.get(key))
        raise UsageError(f"{path} does not fit this model, at {key}: resume with the same model and lora_rank.")
    return keys


def _held(optimizer: MasterOptimizer, kind: str, name: str) -> Tensor | None:
    return optimizer.masters.get(name) if kind == "master" else optimizer.state_of(name).get(kind)


def _shape(kind: str, weight: Tensor) -> torch.Size:
    return torch.Size() if kind == "step" else weight.shape


def base_digest(model: Any) -> str:
    """Of the weights beneath an adapter."""
    return digest([weight for weight in model.parameters() if not weight.requires_grad])


def digest(weights: Sequence[Tensor]) -> str:
    """From about 1,000 values of each, in bfloat16, so that it is quick and the same in either working precision."""
    hashed = hashlib.sha256()
    for weight in weights:
        sample = weight.detach().flatten()[:: (weight.numel() >> 10) | 1]
        hashed.update(sample.bfloat16().float().cpu().numpy().tobytes())
    return hashed.hexdigest()

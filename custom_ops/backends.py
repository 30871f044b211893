"""Which implementation serves an op, and what is said when it is not the fastest."""

import functools
import importlib
import os
import warnings
from types import ModuleType
from typing import Literal

import torch

Backend = Literal["cute", "triton", "torch"]

_PACKAGES = {"cute": ("cutlass.cute", "tvm_ffi"), "triton": ("triton",)}
_NAMES = {"cute": "CuteDSL", "triton": "Triton", "torch": "plain PyTorch"}
_reported: set[str] = set()


class SlowPathWarning(UserWarning):
    """Work left the fast path, and is correct but slower."""


class SlowPathError(RuntimeError):
    """Work would have left the fast path while `DRGRPO_STRICT=1`."""


def leave_fast_path(reason: str) -> None:
    """Warn once for each reason, or raise if `DRGRPO_STRICT` is set."""
    if os.environ.get("DRGRPO_STRICT", "").lower() not in ("", "0", "false", "no"):
        raise SlowPathError(f"{reason}. DRGRPO_STRICT makes this an error.")
    if reason not in _reported:
        _reported.add(reason)
        warnings.warn(f"drgrpo: {reason}. Set DRGRPO_STRICT=1 to make this an error.", SlowPathWarning, stacklevel=2)


@functools.cache
def why_unusable(backend: Backend, device: torch.device) -> str | None:
    """What keeps `backend` from running on a CUDA device, or None if nothing does."""
    if backend == "torch":
        return None
    for package in _PACKAGES[backend]:
        try:
            importlib.import_module(package)
        except (ImportError, OSError) as error:
            return f"{_NAMES[backend]} can't be imported ({error})"
    major, minor = torch.cuda.get_device_capability(device)
    if torch.version.hip or major < 8:
        return f"{_NAMES[backend]} kernels need an NVIDIA GPU of sm_80 or newer, and this is sm_{major}{minor}"
    return None


def has_kernels(device: torch.device) -> bool:
    """Whether no op will run in plain PyTorch there."""
    return device.type == "cuda" and why_unusable("triton", device) is None


def triton_or_torch(device: torch.device) -> Backend:
    """The back end of an op whose fastest kernel is Triton's."""
    if device.type != "cuda":
        return "torch"
    if reason := why_unusable("triton", device):
        leave_fast_path(f"{reason}, so plain PyTorch runs instead")
        return "torch"
    return "triton"


def cute_or_next(device: torch.device, unsupported: str | None) -> Backend:
    """The back end of an op whose fastest kernel is CuteDSL's. `unsupported` says why that kernel refuses the call."""
    if device.type != "cuda":
        return "torch"
    if reason := why_unusable("cute", device) or unsupported:
        backend = triton_or_torch(device)
        leave_fast_path(f"{reason}, so {_NAMES[backend]} runs instead")
        return backend
    return "cute"


def triton_or_reference(name: str, device: torch.device) -> ModuleType:
    """`triton_kernels.<name>` or `reference.<name>`, which have the same functions."""
    folder = "triton_kernels" if triton_or_torch(device) == "triton" else "reference"
    return importlib.import_module(f".{folder}.{name}", __package__)

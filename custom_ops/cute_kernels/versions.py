"""Saving and loading a build, in the one way that every supported CuteDSL release has."""

import ctypes
import functools
import importlib.metadata
import os
import platform
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm_ffi
from cutlass import cute


@functools.cache
def toolchain() -> tuple[str, ...]:
    """What a saved build depends on, besides its source. Its host code is tuned for the CPU that built it."""
    cpu = next((line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("flags")), "")
    return importlib.metadata.version("nvidia-cutlass-dsl"), tvm_ffi.__version__, platform.machine(), cpu


def save(compiled: Any, path: Path, name: str) -> None:
    """Link a shared library: 4.3 can't load an object file."""
    object_file = str(path.with_suffix(".o"))
    compiled.export_to_c(object_file, function_name=name)
    command = [os.environ.get("CC", "cc"), "-shared", "-o", str(path), object_file]
    linked = subprocess.run(command, capture_output=True, text=True)
    if linked.returncode:
        raise OSError(f"{command[0]} failed: {linked.stderr.strip()}")


def load(path: Path, name: str) -> Callable[..., None]:
    # The library names no paths, so that environments can share it. These give it its symbols.
    for library in cute.runtime.find_runtime_libraries(enable_tvm_ffi=True):
        ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)
    return tvm_ffi.load_module(str(path))[name]

"""Builds a kernel for its arguments' dtypes, once, and keeps the build on disk."""

import functools
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cutlass
import torch
from cutlass import cute

from ..arguments import is_aligned
from ..backends import BuildError
from . import versions, workers

# A tensor's dtype and rank, a scalar's type, or None. Sizes and strides are left to run time.
Kind = tuple[torch.dtype, int] | type | None

_DTYPES = {
    torch.bfloat16: cutlass.BFloat16,
    torch.float16: cutlass.Float16,
    torch.float32: cutlass.Float32,
    torch.int64: cutlass.Int64,
    torch.uint8: cutlass.Uint8,
}
_LONGEST_CAUSE = 500  # The compiler may quote a whole kernel.
_loaded: dict[tuple[Any, ...], Callable[..., None]] = {}
# Why each failed build failed. None is tried twice, so a CUDA graph records the kernels that its warm-up ran.
failures: dict[tuple[Any, ...], str] = {}


def launch(kernel: type, spec: tuple[Any, ...], *args: Any) -> None:
    """Run `kernel(spec)` on the current stream of the first argument's device."""
    device = args[0].device
    job = kernel, spec, kinds(args), architecture(device)
    with torch.cuda.device(device):
        if job not in _loaded and job not in failures:
            if (builders := workers.current.get()) and not _library(*job).exists():
                return builders.add(job)
            try:
                _loaded[job] = load_or_build(*job)
            except Exception as error:  # The compiler's errors have no common class.
                cause = " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_CAUSE]
                failures[job] = f"CuteDSL can't build {kernel.__name__} ({cause})"
        if job in failures:
            raise BuildError(failures[job])
        try:
            _loaded[job](*args)
        except Exception as error:  # It may have written part of its result, so no other kernel can stand in.
            error.add_note(f"CuteDSL's {kernel.__name__} failed to launch. DRGRPO_BACKEND=triton avoids CuteDSL.")
            raise


def kinds(args: Sequence[Any]) -> tuple[Kind, ...]:
    return tuple((x.dtype, x.ndim) if isinstance(x, torch.Tensor) else None if x is None else type(x) for x in args)


@functools.cache
def architecture(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def aligned(x: torch.Tensor) -> torch.Tensor:
    """`x`, or a copy if it can't be read 16 bytes at a time."""
    return x if is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "drgrpo"
    return Path(os.environ.get("DRGRPO_CACHE_DIR") or default)


def build(kernel: type, spec: tuple[Any, ...], arguments: Sequence[Kind], arch: int, options: str = "") -> Any:
    """Compile for `sm_<arch>`, which needs no GPU."""
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    options = f"--enable-tvm-ffi --gpu-arch sm_{arch}{'a' if arch == 90 else ''} {options}"
    return cute.compile(kernel(spec), *map(_placeholder, arguments), stream, options=options)


def _placeholder(kind: Kind) -> Any:
    if isinstance(kind, tuple):
        dtype, rank = kind
        shape, stride = (tuple(symbol() for _ in range(rank)) for symbol in (cute.sym_int32, cute.sym_int64))
        return cute.runtime.make_fake_tensor(_DTYPES[dtype], shape, stride, assumed_align=dtype.itemsize)
    return None if kind is None else {int: cutlass.Int32, float: cutlass.Float32}[kind](0)


@functools.cache
def _source_digest() -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))).digest()


def _library(kernel: type, spec: tuple[Any, ...], arguments: tuple[Kind, ...], arch: int) -> Path:
    identity = repr((spec, arguments, arch, versions.toolchain(), _source_digest()))
    return cache_folder() / f"{kernel.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:24]}.so"


def load_or_build(kernel: type, spec: tuple[Any, ...], arguments: tuple[Kind, ...], arch: int) -> Callable[..., None]:
    path = _library(kernel, spec, arguments, arch)
    if path.exists():
        try:
            return versions.load(path, path.stem)
        except (OSError, RuntimeError, AttributeError) as error:
            warnings.warn(f"drgrpo: building {path} again, because it did not load: {error}", stacklevel=2)
    compiled = build(kernel, spec, arguments, arch)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Another process may be building the same kernel, so the file appears whole or not at all.
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            versions.save(compiled, Path(scratch) / path.name, path.stem)
            os.replace(Path(scratch) / path.name, path)
    except OSError as error:
        warnings.warn(f"drgrpo: can't keep compiled kernels in {path.parent}: {error}", stacklevel=2)
    return compiled

"""Every kernel but the head's builds for each supported card, with no GPU, from the arguments that its op gives it."""

import importlib.metadata
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import custom_ops
from custom_ops import backends, linear, tiling
from custom_ops.cute_kernels.workers import Workers
from tests.custom_ops import cases
from tests.forks import output_of

BF16 = torch.bfloat16


def call_attention():
    custom_ops.decode_attention(*cases.dense_case(dtype=BF16))
    custom_ops.paged_attention(*cases.paged_case(group=9, size=128, dtype=torch.float16))
    custom_ops.paged_attention(*cases.grouped_case(rows=512, size=256, width=1, dtype=BF16))


def call_products():
    for rows in (8, 256):
        x, weight = torch.zeros(rows, 896, dtype=BF16), torch.zeros(9728, 896, dtype=BF16)
        custom_ops.norm_linear(x, weight[:1152], weight[0].repeat(2)[:1152], 0.1, False)
        custom_ops.add_linear(
            custom_ops.norm_linear(x, weight, None, 0.1, True, rows == 8), weight.view(-1, 4864)[:896], None, x
        )


def build_cute(arch):
    from custom_ops.cute_kernels import attention, compiler
    from custom_ops.cute_kernels import linear as cute_linear

    def build(kernel, spec, *arguments):
        try:
            compiler.build(kernel, spec, compiler.kinds(arguments), arch, "--keep-cubin --keep-ptx")
        except Exception:
            # CuteDSL 4.3 writes the build, and then misses the driver.
            if not any(Path().glob("*.cubin")):
                raise
        (ptx,), (cubin,) = Path().glob("*.ptx"), Path().glob("*.cubin")
        assert re.search(rf"\.target sm_{arch}", ptx.read_text()) and "mma" in ptx.read_text()
        assert ("griddepcontrol" in ptx.read_text()) == (arch >= 90)
        ptx.unlink(), cubin.unlink()
        print(kernel.__name__)

    backends.cute_or_next = lambda *_: "cute"
    attention.launch = cute_linear.launch = build
    attention.architecture, attention.multiprocessors = lambda _: arch, lambda _: 132
    call_attention()
    if arch == 90:
        linear._tiling = lambda kind, x, weight: tiling.choose(
            kind, len(x), len(weight) >> (kind == "gated"), x.shape[1], 132
        )
        call_products()


def build_triton(arch):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    from custom_ops.triton_kernels.builds import OPTIONS

    def type_of(x):
        return tuple(map(type_of, x)) if isinstance(x, tuple) else mangle_type(x)

    def build(kernel, _grid, *arguments, num_warps=4, **constants):
        given = dict(zip(kernel.arg_names, arguments, strict=False))
        constants |= {name: None for name, x in given.items() if x is None} | {"DEPENDENT": arch == 90}
        signature = {name: "constexpr" if name in constants else type_of(given[name]) for name in kernel.arg_names}
        source = ASTSource(kernel, signature, constants)
        assert triton.compile(source, GPUTarget("cuda", arch, 32), OPTIONS | {"num_warps": num_warps}).asm["cubin"]
        print(kernel.__name__)

    backends.cute_or_next = backends.triton_or_torch = lambda *_: "triton"
    with mock.patch("custom_ops.triton_kernels.launching.launch", build):
        call_attention()
        custom_ops.norm_linear(torch.zeros(8, 96, dtype=BF16), torch.zeros(64, 96, dtype=BF16), None, 0.1, True, True)
        custom_ops.rms_norm(torch.zeros(8, 3, 64, dtype=BF16), torch.zeros(3, 64, dtype=BF16), 0.1)
        custom_ops.add_rms_norm(*(torch.zeros(x, dtype=BF16) for x in ((8, 64), 64)), 0.1, torch.zeros(8, 64).to(BF16))
        custom_ops.sample(*cases.sampling_case(torch.zeros(2, 151_936, dtype=BF16)))
        custom_ops.advance(*cases.advance_case())
        custom_ops.accumulate(torch.zeros(8), torch.zeros(8, dtype=BF16))


def test_workers_fill_the_cache_on_disk(tmp_path, monkeypatch, device):
    """On a GPU too, since a driver is what a fork can break."""
    pytest.importorskip("cutlass")
    if importlib.metadata.version("nvidia-cutlass-dsl").startswith("4.3.") and not torch.cuda.is_available():
        pytest.skip("CuteDSL 4.3 can't finish a build without a driver")
    from custom_ops.cute_kernels.linear import Linear, Spec

    monkeypatch.setenv("DRGRPO_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_90a")
    builders, matrix = Workers(2), (BF16, 2)
    for columns in (8, 16, 8, 24, 32, 40):
        builders.add((Linear, Spec(8, columns, 1, False, False), (matrix, matrix, None, matrix, float, int), 90))
    builders.wait()
    assert [path.suffix for path in tmp_path.iterdir()] == [".so"] * 5


def built_in_a_new_process(build, arch, folder):
    """This one may have Triton's interpreter on, and CuteDSL reads its target once."""
    return set(output_of(build, arch, folder=folder, CUTE_DSL_ARCH=f"sm_{arch}{'a' * (arch == 90)}").split())


@pytest.mark.parametrize("arch", [80, 86, 90, 100, 120])
def test_cute_kernels(arch, tmp_path):
    pytest.importorskip("cutlass")
    assert built_in_a_new_process(build_cute, arch, tmp_path) == {"DecodeAttention", *["Linear"] * (arch == 90)}


@pytest.mark.parametrize("arch", [80, 86, 90])
def test_triton_kernels(arch, tmp_path):
    pytest.importorskip("triton")
    names = "attention", "rms_norm", "swiglu", "cutoff", "mass", "draw", "advance", "accumulate"
    assert built_in_a_new_process(build_triton, arch, tmp_path) == {f"{name}_kernel" for name in names}

"""Builds the Triton kernels that a function calls, for each card, with no GPU."""

from unittest import mock

import torch

from custom_ops import backends
from tests.forks import output_of


def build_for_each_card(call_every_kernel, architectures, aligned=False):
    """Prints each build. `aligned` takes every tensor to be so, as at a launch: only aligned loads are pipelined."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    from custom_ops.triton_kernels.builds import OPTIONS

    built = []

    def build(kernel, _grid, *arguments, num_warps=4, **constants):
        given, options = dict(zip(kernel.arg_names, arguments, strict=False)), OPTIONS | {"num_warps": num_warps}
        hints = {(place,): [["tt.divisibility", 16]] for place, x in enumerate(arguments) if torch.is_tensor(x)}
        # A kernel's first case is built for every card, and its others for Hopper.
        for arch in [90] if kernel in built else architectures:
            fixed = constants | {name: None for name, x in given.items() if x is None} | {"DEPENDENT": arch >= 90}
            signature = {name: "constexpr" if name in fixed else mangle_type(given[name]) for name in kernel.arg_names}
            source = ASTSource(kernel, signature, fixed, hints if aligned else None)
            result = triton.compile(source, GPUTarget("cuda", arch, 32), options)
            assert result.asm["cubin"] and result.metadata.shared <= 99 << 10
            print(f"{kernel.__name__}-{arch}")
        built.append(kernel)

    backends.triton_or_torch = lambda _: "triton"
    with mock.patch("custom_ops.triton_kernels.launching.launch", build):
        call_every_kernel("cpu")


def built_by(call_every_kernel, architectures, aligned=False):
    """In a new process, since this one may have Triton's interpreter on."""
    return set(output_of(build_for_each_card, call_every_kernel, architectures, aligned).split())

"""The update's ops pass `opcheck`, and their kernels build for each card with no GPU, once for all token counts."""

from unittest import mock

import pytest
import torch

from custom_ops import backends
from tests.custom_ops import training_cases as cases
from tests.forks import output_of

# The most that a program may have, in KB.
SHARED_MEMORY = {80: 163, 86: 99, 90: 227, 100: 227, 120: 99}
KERNELS = "norm", "norm_backward", "rope", "rope_backward", "activation", "adamw"
KERNELS += "varlen", "query_grad", "key_grad", "add_pieces"


@pytest.mark.parametrize("name", cases.OPS)
def test_opcheck(device, name):
    random = cases.drawing(torch.bfloat16 if device.type == "cuda" else torch.float32, device)
    arguments = dict(cases.all_calls(random))[name]
    if name == "varlen_attention":
        arguments[0].requires_grad_()
    torch.library.opcheck(cases.OPS[name], arguments)


def builder(arch, report):
    """Stands in for `launch`, and builds what Triton would for those arguments on such a card."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    from custom_ops.triton_kernels.builds import OPTIONS

    target, seen = GPUTarget("cuda", arch, 32), set()
    backend = make_backend(target)

    def build(kernel, _grid, *arguments, **options):
        options |= OPTIONS
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, rest = bind(*arguments, **options)
        if (key := (kernel.__name__, str(specialization), str(options))) not in seen:
            seen.add(key)
            _, *source = kernel._pack_args(backend, options, bound, specialization, rest)
            report(kernel, triton.compile(ASTSource(kernel, *source), target, options))

    return build


def build_all(arch):
    def report(kernel, built):
        assert built.asm["cubin"] and built.metadata.shared <= 1024 * SHARED_MEMORY[arch], kernel.__name__
        assert (built.metadata.tmem_size or 0) <= 512, kernel.__name__
        print(kernel.__name__)

    random = cases.drawing(torch.bfloat16, "cpu")
    backends.triton_or_torch = lambda _: "triton"
    with mock.patch("custom_ops.triton_kernels.builds.launch", builder(arch, report)):
        from custom_ops.triton_kernels import varlen_plan

        varlen_plan.OTHERS = varlen_plan.HOPPER if arch == 90 else varlen_plan.OTHERS
        calls = [*cases.norm_calls(random), *cases.rope_calls(random), *cases.activation_calls(random)]
        calls += cases.adamw_calls(random)
        for size, window in ((64, 0), (128, 0), (256, 512)):
            for groups in (cases.GROUPS, [(1, [])], [(16, [16])]):
                calls += cases.attention_calls(random, size=size, window=window, groups=groups)
        for name, arguments in calls:
            cases.OPS[name](*arguments)


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_kernels_build_and_fit(arch):
    pytest.importorskip("triton")
    # This process may have Triton's interpreter on.
    built = output_of(build_all, arch).split()
    assert set(built) == {f"{name}_kernel" for name in KERNELS}
    assert [built.count(f"{name}_kernel") for name in KERNELS[-4:]] == [3] * 4

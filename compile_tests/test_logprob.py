import pytest
import torch

from custom_ops.logprob import token_logprobs, token_logprobs_backward
from tests.forks import output_of


def inputs(tokens, device, dtype=torch.float32):
    hidden, weight = (torch.randn(rows, 16, device=device, dtype=dtype) for rows in (tokens, 40))
    return hidden, weight, torch.randint(40, (tokens,), device=device)


@pytest.mark.parametrize("trained", [True, False])
def test_opcheck(device, trained):
    hidden, weight, targets = inputs(5, device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    torch.library.opcheck(
        token_logprobs_backward, (torch.randn(5, device=device), hidden, weight, targets, 0.7, trained)
    )
    torch.library.opcheck(token_logprobs, (hidden.requires_grad_(), weight.requires_grad_(trained), targets, 0.7))


def test_one_graph_serves_every_length():
    from torch._dynamo.testing import CompileCounterWithBackend

    def loss(hidden, weight, targets):
        return token_logprobs(hidden, weight, targets, 0.7)[0].sum()

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(loss, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (5, 9, 33):
        hidden, weight, targets = inputs(tokens, "cpu")
        leaves = hidden.requires_grad_(), weight.requires_grad_()
        found, expected = (torch.autograd.grad(function(*leaves, targets), leaves) for function in (compiled, loss))
        torch.testing.assert_close(found, expected)
    assert counter.frame_count == 1


def build_kernels():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from custom_ops.triton_kernels import logprob as kernels
    from custom_ops.triton_kernels.builds import OPTIONS

    def build(kernel, capability, logits, vocabulary):
        constants = {"VOCABULARY": vocabulary, "BLOCK": kernels.BLOCK}
        types = {"logits": logits, "targets": "*i64", "scale": "fp32"} | dict.fromkeys(constants, "constexpr")
        signature = {name: types.get(name, "*fp32") for name in kernel.arg_names}
        source = ASTSource(kernel, signature, constants, attrs={(0,): [["tt.divisibility", 16]]})
        built = triton.compile(source, GPUTarget("cuda", capability, 32), OPTIONS | {"num_warps": kernels.WARPS}).asm
        assert built["cubin"] and "convert_layout" not in built["ttgir"], "no logit may pass between threads"
        return built

    for vocabulary in (32_001, 32_002, 32_004):
        build(kernels.score_kernel, 90, "*bf16", vocabulary)
    for kernel in (kernels.score_kernel, kernels.gradient_kernel):
        for capability, logits in ((80, "*fp32"), (80, "*bf16"), (86, "*bf16"), (90, "*bf16")):
            assert ".v4." in build(kernel, capability, logits, 151_936)["ptx"], "logits must be read 16 bytes at a time"
            print(kernel.__name__, capability)


def test_kernels_build_for_each_gpu_without_one():
    pytest.importorskip("triton")
    # In a process of its own, because this one may have Triton's interpreter on.
    built = set(output_of(build_kernels).splitlines())
    assert built == {f"{name}_kernel {sm}" for name in ("score", "gradient") for sm in (80, 86, 90)}

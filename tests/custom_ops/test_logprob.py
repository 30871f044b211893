import pytest
import torch

from custom_ops import logprob
from custom_ops.logprob import backpropagate_logprobs, token_logprobs


@pytest.fixture(params=["torch", "triton"])
def backend(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
    monkeypatch.setattr(logprob.backends, "triton_or_torch", lambda _: request.param)
    if request.param == "triton" and torch.cuda.is_available() and request.getfixturevalue("device").type == "cpu":
        pytest.skip("Triton's interpreter is off where there is a GPU")


def limit_scratch(monkeypatch, size):
    monkeypatch.setattr(logprob, "CPU_SCRATCH_BYTES", size)
    monkeypatch.setattr(logprob, "GPU_SCRATCH_BYTES", size)


def inputs(tokens, vocabulary, dtype=torch.float32, device="cpu", spread=1.0):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, 32, generator=generator) for rows in (tokens, vocabulary))
    targets = torch.randint(vocabulary, (tokens,), generator=generator)
    targets[:2] = torch.tensor([0, vocabulary - 1])[:tokens]
    grad = torch.randn(tokens, generator=generator)
    return (hidden * spread).to(device, dtype), (weight / 4).to(device, dtype), targets.to(device), grad.to(device)


def whole_logits(hidden, weight, targets, temperature):
    logits = hidden @ weight.T
    distribution = (logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature).log_softmax(-1)
    return distribution.gather(-1, targets[:, None])[:, 0], -(distribution.exp() * distribution).sum(-1)


def results(function, hidden, weight, targets, grad, temperature):
    hidden, weight = hidden.clone().requires_grad_(), weight.clone().requires_grad_()
    logprobs, entropy = function(hidden, weight, targets, temperature)
    return logprobs.detach(), entropy.detach(), *torch.autograd.grad((logprobs * grad).sum(), (hidden, weight))


@pytest.mark.parametrize(
    ("vocabulary", "temperature", "spread"), [(97, 1.0, 1), (9001, 0.7, 1), (9001, 1.0, 50), (9008, 0.7, 50)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_error_is_within_twice_that_of_whole_logits(
    backend, device, monkeypatch, dtype, vocabulary, temperature, spread
):
    limit_scratch(monkeypatch, 4 * vocabulary * dtype.itemsize)
    hidden, weight, targets, grad = inputs(11, vocabulary, dtype, device, spread)
    exact = results(whole_logits, hidden.double(), weight.double(), targets, grad, temperature)
    plain = results(whole_logits, hidden, weight, targets, grad, temperature)
    fused = results(token_logprobs, hidden, weight, targets, grad, temperature)
    for found, peer, expected in zip(fused, plain, exact, strict=True):
        assert found.dtype == peer.dtype
        assert (found - expected).norm() <= 2 * (peer - expected).norm() + 2e-5 * (1 + expected.norm())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_pass_adds_to_the_weight_gradient_in_float32(backend, device, monkeypatch, dtype):
    limit_scratch(monkeypatch, 4 * 104 * dtype.itemsize)
    hidden, weight, targets, grad = inputs(11, 104, dtype, device)
    *expected, weight_gradient = results(token_logprobs, hidden, weight, targets, grad, 0.7)
    # bfloat16 would round this sum to steps of 8.
    total = torch.full(weight.shape, 1024.0, device=device)
    found = backpropagate_logprobs(hidden, weight, targets, 0.7, lambda span, _: grad[span], total)
    torch.testing.assert_close(found, tuple(expected))
    torch.testing.assert_close(total - 1024, weight_gradient.float(), atol=1e-3, rtol=1e-2)


def test_the_entropy_is_zero_at_a_vanishing_temperature(backend, device):
    hidden, weight, targets, _ = inputs(3, 97, device=device)
    assert not token_logprobs(hidden, weight, targets, 1e-12)[1].any()


def test_a_frozen_weight_costs_no_product(monkeypatch):
    monkeypatch.setattr(logprob, "add_product", lambda *_: pytest.fail("the weight's gradient was computed"))
    hidden, weight, targets, grad = inputs(5, 97)
    token_logprobs(hidden.requires_grad_(), weight, targets, 1.0)[0].backward(grad)
    torch.testing.assert_close(hidden.grad, results(whole_logits, hidden.detach(), weight, targets, grad, 1.0)[2])


def test_no_allocation_grows_with_tokens_times_vocabulary(monkeypatch):
    limit_scratch(monkeypatch, 1 << 20)

    def largest_allocation(function, tokens):
        arguments = inputs(tokens, 2048)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            results(function, *arguments, 1.0)
        return max(event.cpu_memory_usage for event in profile.events() if not event.cpu_children)

    assert largest_allocation(token_logprobs, 2048) <= 1 << 20
    assert largest_allocation(whole_logits, 2048) >= 16 << 20


def test_the_entropy_has_no_gradient_and_says_so():
    hidden, weight, targets, _ = inputs(3, 97)
    assert not token_logprobs(hidden.requires_grad_(), weight, targets, 1.0)[1].requires_grad


def test_no_tokens():
    logprobs, _, hidden_gradient, weight_gradient = results(token_logprobs, *inputs(0, 97), 1.0)
    assert logprobs.shape == (0,) and hidden_gradient.shape == (0, 32) and not weight_gradient.any()


def test_the_kernel_reads_nothing_for_a_target_outside_the_vocabulary(device):
    if torch.cuda.is_available() and device.type == "cpu":
        pytest.skip("Triton's interpreter is off where there is a GPU")
    kernels = pytest.importorskip("custom_ops.triton_kernels.logprob")
    scores = kernels.score_rows(torch.zeros(3, 97, device=device), torch.tensor([-1, 5, 97], device=device), 1.0)
    assert scores[0].isnan().tolist() == [True, False, True]


def test_bad_arguments_are_named():
    hidden, weight, targets, _ = inputs(3, 97)
    for message, arguments in {
        "temperature": (hidden, weight, targets, 0.0),
        "weight": (hidden, weight.bfloat16(), targets, 1.0),
        "targets": (hidden, weight, targets[:2], 1.0),
    }.items():
        with pytest.raises(ValueError, match=message):
            token_logprobs(*arguments)


@pytest.mark.gpu
def test_rows_past_two_billion_logits_at_a_real_vocabulary(monkeypatch):
    limit_scratch(monkeypatch, 5 << 30)
    hidden, weight, targets, grad = inputs(14_400, 151_936, torch.bfloat16, "cuda")
    found = results(token_logprobs, hidden, weight, targets, grad, 1.0)
    expected = results(whole_logits, hidden[-8:], weight, targets[-8:], grad[-8:], 1.0)
    for ours, theirs in zip(found[:3], expected[:3], strict=True):
        torch.testing.assert_close(ours[-8:], theirs, atol=3e-2, rtol=2e-2)

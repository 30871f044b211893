"""The ops of recurrent layers, against transformers' formulas."""

import itertools
import sys

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated

import custom_ops
from custom_ops import backends
from tests.custom_ops.cases import BFLOAT16, KERNEL_DEVICE, assert_within_twice, widened
from tests.custom_ops.recurrent_cases import conv_case, delta_case, norm_case, packed_case
from tests.custom_ops.sanitizer import assert_clean
from tests.models import STOCK_DELTA_RULE


def busy_rows(case):
    lengths, starts = (case.lengths.clamp(max=1), range(3)) if case.starts is None else (case.lengths, case.starts)
    rows = zip(case.index.tolist(), map(int, starts), lengths.tolist(), strict=True)
    return [(slice(start, start + length), state, length) for state, start, length in rows if length]


def stock_conv(case):
    out, histories = case.x.new_zeros(len(case.x), len(case.weight)), case.histories.clone()
    for tokens, state, length in busy_rows(case):
        x = case.x[tokens]
        b, c, u = x.chunk(3, dim=1) if case.gated else (1, None, x)
        inputs = torch.cat((histories[state], b * u))
        total = F.conv1d(inputs.T, case.weight[:, None], case.bias, groups=len(case.weight)).T
        out[tokens], histories[state] = c * total if case.gated else F.silu(total), inputs[length:]
    return out, histories


def stock_delta(case):
    _, heads, value_size, key_size = case.states.shape
    out, states = case.qkv.new_zeros(len(case.qkv), heads, value_size), case.states.clone()
    for tokens, state, _ in busy_rows(case):
        qk, v = case.qkv[None, tokens].tensor_split([-heads * value_size], dim=2)
        q, k = qk.unflatten(2, (2, -1, key_size)).repeat_interleave(2, dim=3).unbind(2)
        b, a = case.gates[None, tokens].chunk(2, dim=2)
        decay = -case.log_rate.float().exp() * F.softplus(a.float() + case.step_bias)
        options = {"initial_state": states[None, state].mT, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        result, final = STOCK_DELTA_RULE(q, k, v.unflatten(2, (heads, -1)), decay, b.sigmoid(), **options)
        out[tokens], states[state] = result[0], final[0].mT
    return out, states


def stock_norm(x, gate, weight, eps):
    return torch.func.functional_call(Qwen3_5RMSNormGated(1, eps), {"weight": weight}, (x, gate))


def stock_packed(x, weight, bias, sources, _readers, _starts, gated):
    b, c, u = x.chunk(3, dim=1) if gated else (1, None, x)
    windows = (b * u)[sources].where(sources[:, :, None] >= 0, 0)
    total = F.conv1d(windows.mT, weight[:, None], bias, groups=len(weight))[:, :, 0]
    return c[sources[:, -1]] * total if gated else F.silu(total)


def with_gradients(function, arguments):
    """The result, and for a fixed gradient of it those of the arguments that are floats."""
    is_float = [isinstance(x, torch.Tensor) and x.is_floating_point() for x in arguments]
    leaves = [x.detach().requires_grad_() if wanted else x for x, wanted in zip(arguments, is_float, strict=True)]
    out = function(*leaves)
    grad = (torch.arange(out.numel(), device=out.device) * 37 % 17 - 8).view(out.shape).to(out.dtype) / 8
    return out, *torch.autograd.grad(out, list(itertools.compress(leaves, is_float)), grad)


def check_gradients(op, stock, case):
    results = with_gradients(op, case), with_gradients(stock, case), with_gradients(stock, widened(case))
    for each in zip(*results, strict=True):
        assert_within_twice(*each)


def check_step(op, stock, case, stored):
    before, plain, exact = stored.clone(), stock(case), stock(widened(case))
    out = op(*case)
    for each in zip((out, stored), plain, exact, strict=True):
        assert_within_twice(*each)
    # The second row idles, and two states are no row's.
    by_row = out.unflatten(0, (3, -1))
    assert stored[::2].equal(before[::2]) and not by_row[1].any() and not by_row[2, 2:].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BFLOAT16])
@pytest.mark.parametrize("backend", ["torch", "triton"])
class TestAgainstStock:
    @pytest.fixture(autouse=True)
    def serve(self, backend, monkeypatch):
        monkeypatch.setattr(backends, "triton_or_torch", lambda _: backend)
        monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # It would round float32 to TF32.
        torch.manual_seed(0)

    @pytest.mark.parametrize(("tokens", "gated", "taps"), [(1, True, 3), (1, False, 4), (19, True, 2), (19, False, 4)])
    def test_causal_conv(self, dtype, tokens, gated, taps):
        case = conv_case(tokens, gated, taps=taps, dtype=dtype, device=KERNEL_DEVICE)
        check_step(custom_ops.causal_conv, stock_conv, case, case.histories)

    def test_gated_delta(self, dtype):
        case = delta_case(3, dtype=dtype, device=KERNEL_DEVICE)
        check_step(custom_ops.gated_delta, stock_delta, case, case.states)

    def test_gated_delta_goes_on_from_its_backlog(self, dtype):
        """Decoding fills it and starts again, a row pauses, and prefill finds it part full and leaves it empty."""
        first = delta_case(dtype=dtype, device=KERNEL_DEVICE)
        before, plain, exact = first.states.clone(), first.states.clone(), widened(first).states.clone()
        for step, tokens in enumerate([1, 1, 1, 1, 1, 1, 2, 1, 2]):
            case = delta_case(tokens, dtype=dtype, device=KERNEL_DEVICE)
            case.lengths[2] *= step != 2
            stock_out, plain = stock_delta(case._replace(states=plain))
            exact_out, exact = stock_delta(widened(case)._replace(states=exact))
            out = custom_ops.gated_delta(*case._replace(states=first.states, backlogs=first.backlogs))
            assert_within_twice(out, stock_out, exact_out)
        assert_within_twice(first.states, plain, exact)
        assert first.states[::2].equal(before[::2]) and not first.backlogs[::2].any()

    def test_gated_norm(self, dtype):
        check_gradients(custom_ops.gated_norm, stock_norm, norm_case(dtype=dtype, device=KERNEL_DEVICE))

    @pytest.mark.parametrize(("gated", "taps"), [(True, 3), (False, 4)])
    def test_packed_conv(self, dtype, gated, taps):
        case = packed_case(gated, taps=taps, dtype=dtype, device=KERNEL_DEVICE)
        check_gradients(custom_ops.packed_conv, stock_packed, case)


def prompts_then_completions(rule):
    """Two prompts, of which the second hands its state to two completions and the first to one."""

    def run(q, k, v, log_decay, beta):
        prompts, completions = zip(*(x.split([73, 72]) for x in (q, k, v, log_decay, beta)), strict=True)
        first, states = rule(*prompts, None, [0, 3, 73])
        return torch.cat((first, rule(*completions, states[[0, 1, 1]], [0, 66, 67, 72])[0]))

    return run


@prompts_then_completions
def our_rule(*inputs):
    bounds = torch.tensor(inputs[-1])
    return custom_ops.delta_rule(inputs[:5], inputs[5], custom_ops.Bounds(bounds, bounds.to(inputs[0].device)))


@prompts_then_completions
def stock_rule(q, k, v, log_decay, beta, initial, bounds):
    inputs, results = (*(x.repeat_interleave(v.shape[1] // k.shape[1], dim=1) for x in (q, k)), v, log_decay, beta), []
    for run, (start, stop) in enumerate(itertools.pairwise(bounds)):
        state = None if initial is None else initial[None, run]
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        results.append(STOCK_DELTA_RULE(*(x[None, start:stop] for x in inputs), **options))
    return torch.cat([out[0] for out, _ in results]), torch.cat([final for _, final in results])


def rule_inputs(key_heads, heads, size, dtype, device):
    torch.manual_seed(0)
    q, k, v = (torch.randn(145, count, size, device=device).to(dtype) for count in (key_heads, key_heads, heads))
    log_decay, beta = torch.rand(2, 145, heads, device=device)
    return q, k, v, -0.1 * log_decay, beta.to(dtype)


def assert_rule_within(tolerance, inputs):
    found, exact = with_gradients(our_rule, inputs), with_gradients(stock_rule, [x.float() for x in inputs])
    errors = [float((a - b).detach().norm() / b.detach().norm()) for a, b in zip(found, exact, strict=True)]
    assert max(errors) < tolerance, errors


def test_the_delta_rule_hands_states_on_under_autograd(device):
    assert_rule_within(1e-5, rule_inputs(2, 4, 16, torch.float32, device))


@pytest.mark.gpu
def test_fla_serves_the_delta_rule_at_the_published_heads(monkeypatch):
    pytest.importorskip("fla")
    monkeypatch.setenv("DRGRPO_STRICT", "1")
    assert_rule_within(2e-2, rule_inputs(16, 16, 128, torch.bfloat16, "cuda"))


def test_without_fla_half_precision_on_a_gpu_says_what_to_install(monkeypatch):
    monkeypatch.setattr(backends, "triton_or_torch", lambda _: "triton")
    monkeypatch.setattr(backends, "_reported", set())
    module = sys.modules[custom_ops.delta_rule.__module__]
    monkeypatch.setattr(module, "_import_kernel", module._import_kernel.__wrapped__)
    monkeypatch.setitem(sys.modules, "fla", None)
    with pytest.warns(custom_ops.SlowPathWarning, match=r"pip install 'drgrpo\[fla\]'"):
        assert_rule_within(2e-2, rule_inputs(1, 1, 16, torch.bfloat16, "cpu"))


@pytest.mark.parametrize(
    ("op", "case", "message"),
    [
        ("causal_conv", conv_case()._replace(gated=True), "x must be"),
        ("causal_conv", conv_case()._replace(histories=torch.zeros(5, 2, 136)), "histories must be"),
        ("causal_conv", conv_case(taps=1), "at least 2 taps"),
        ("causal_conv", conv_case()._replace(index=torch.zeros(2, dtype=torch.int64)), "index must be"),
        ("gated_delta", delta_case()._replace(qkv=torch.zeros(3, 100)), "are not q, k and v"),
        ("gated_delta", delta_case()._replace(states=delta_case().states.half()), "states must be"),
        ("gated_delta", delta_case()._replace(backlogs=torch.zeros(5, 4, 4, 8)), "backlogs must be"),
        ("gated_norm", norm_case()._replace(weight=torch.zeros(5)), "weight must be"),
    ],
)
def test_a_shape_that_a_kernel_would_trust_is_checked(op, case, message):
    with pytest.raises(ValueError, match=message):
        getattr(custom_ops, op)(*case)


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_clean_under_compute_sanitizer(tool):
    assert_clean("tests.custom_ops.recurrent_cases", tool)

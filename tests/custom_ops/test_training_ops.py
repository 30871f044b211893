"""The update's kernels against their references, and the references against autograd."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from custom_ops import backends
from tests.custom_ops import training_cases as cases
from tests.custom_ops.cases import BFLOAT16, KERNEL_DEVICE, assert_within_twice
from tests.custom_ops.sanitizer import assert_clean
from tests.custom_ops.training_cases import OPS

CALLS = [
    (cases.norm_calls, {}),
    (cases.norm_calls, {"size": 1152, "offset": 0.0}),
    (cases.rope_calls, {}),
    (cases.rope_calls, {"size": 64, "turning": 64, "has_norms": False}),
    (cases.rope_calls, {"turning": 0}),
    (cases.activation_calls, {}),
    (cases.activation_calls, {"activation": "gelu_tanh", "is_merged": True}),
    (cases.attention_calls, {}),
    (cases.attention_calls, {"heads": 2, "kv_heads": 1, "size": 128, "window": 40}),
    (cases.attention_calls, {"heads": 1, "kv_heads": 1, "size": 256, "window": 1, "groups": [(33, [34])]}),
]
LONG = {"groups": [(700, [1023] * 3), (96, [255] * 8)]}
ON_A_GPU = [
    (cases.attention_calls, {"heads": 14, "size": 64, **LONG}),
    (cases.attention_calls, {"heads": 16, "kv_heads": 8, "size": 128, **LONG}),
    (cases.attention_calls, {"heads": 4, "kv_heads": 1, "size": 256, "window": 512, **LONG}),
]


def results(name, arguments, backend, dtype=None):
    """What the op returns, with partial sums added up, and then its arguments as it left them."""

    def copy(x):
        wanted = dtype if dtype and x.is_floating_point() else x.dtype
        return torch.empty_strided(x.shape, x.stride(), dtype=wanted, device=x.device).copy_(x)

    arguments = tree_map_only(torch.Tensor, copy, arguments)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "triton_or_torch", lambda _: backend)
        patch.setattr(backends, "has_kernels", lambda _: False)
        returned = [x for x in tree_leaves(OPS[name](*arguments)) if x is not None]
    first_sum = {"offset_rms_norm_backward": 2, "norm_rope_backward": 0}.get(name, len(returned))
    returned[first_sum:] = [x.sum(0) for x in returned[first_sum:]]
    return returned + [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]


@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT16], ids=str)
@pytest.mark.parametrize(("calls", "options"), [*CALLS, *(pytest.param(*x, marks=pytest.mark.gpu) for x in ON_A_GPU)])
def test_kernels_agree_with_their_references(calls, options, dtype):
    if calls is cases.attention_calls and dtype == torch.float32 and KERNEL_DEVICE == "cuda":
        dtype = torch.float16
    for name, arguments in calls(cases.drawing(dtype, KERNEL_DEVICE), **options):
        found, plain = (results(name, arguments, backend) for backend in ("triton", "torch"))
        exact = results(name, arguments, "torch", torch.float64)
        for each in zip(found, plain, exact, strict=True):
            if name.startswith("varlen") and dtype != torch.float32:
                # As in FlashAttention, the softmax's weights are rounded too.
                assert (each[0] - each[2]).double().norm() <= torch.finfo(dtype).eps * each[2].double().norm()
            else:
                assert_within_twice(*each)


@pytest.mark.parametrize("window", [0, 100])
def test_a_prompts_work_is_split_with_the_same_gradient_each_time(monkeypatch, window):
    from custom_ops.triton_kernels import varlen_plan

    monkeypatch.setattr(varlen_plan, "SHORTEST_PIECE", 64)
    dtype, groups = torch.bfloat16 if KERNEL_DEVICE == "cuda" else torch.float32, [(67, [40, 90 + window % 7])]
    _, (name, arguments) = cases.attention_calls(cases.drawing(dtype, KERNEL_DEVICE), 2, 1, 16, window, groups)
    first, again, plain = (results(name, arguments, backend)[0] for backend in ("triton", "triton", "torch"))
    assert len(varlen_plan.plan_for(cases.segments_of(groups), 1, 16, window, first.device).splits) >= 2
    assert first.equal(again) and (first - plain).norm() < max(torch.finfo(dtype).eps, 1e-5) * plain.norm()


@pytest.mark.parametrize("options", [{}, {"has_copies": False}, {"skip": 1.0}], ids=str)
def test_the_adamw_kernel_takes_pytorchs_step(options):
    dtype = torch.bfloat16 if KERNEL_DEVICE == "cuda" else torch.float16
    ((name, arguments),) = cases.adamw_calls(cases.drawing(dtype, KERNEL_DEVICE), **options)
    found, expected = (results(name, arguments, backend) for backend in ("triton", "torch"))
    assert found[0].equal(arguments[0][0]) == ("skip" in options)
    torch.testing.assert_close(found, expected)


def autograd_of(function, grad, *inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    return list(torch.autograd.grad(function(*leaves), leaves, grad))


def test_the_references_differentiate_as_autograd_does():
    random = cases.drawing(torch.float64, "cpu")
    _, (name, arguments), _ = cases.norm_calls(random)
    grad, x, weight, residual_grad, eps, offset = arguments
    x_grad, weight_grad = autograd_of(lambda x, w: F.rms_norm(x, w.shape, w + offset, eps), grad, x, weight)
    expected = [x_grad + residual_grad, F.rms_norm(x, weight.shape, weight + offset, eps), weight_grad]
    torch.testing.assert_close(results(name, arguments, "torch")[:3], expected)

    _, (name, arguments) = cases.activation_calls(random, "gelu_tanh")
    expected = autograd_of(lambda gate, up: F.gelu(gate, approximate="tanh") * up, *arguments[:3])
    torch.testing.assert_close(results(name, arguments, "torch")[1:], expected)


def test_a_completion_attends_as_if_it_alone_followed_its_prompt():
    (_, arguments), (name, backward) = cases.attention_calls(cases.drawing(torch.float64, "cpu"), groups=[(4, [2, 3])])

    def alone(qkv):
        rows = []
        for places, kept in (([0, 1, 2, 3, 4, 5], 6), ([0, 1, 2, 3, 6, 7, 8], 3)):
            heads = qkv[places].unflatten(1, (8, -1)).transpose(0, 1).split([4, 2, 2])
            rows.append(F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)[:, -kept:])
        return torch.cat(rows, dim=1).transpose(0, 1).flatten(1)

    torch.testing.assert_close(OPS["varlen_attention"](*arguments)[0], alone(arguments[0]))
    torch.testing.assert_close([OPS[name](*backward)], autograd_of(alone, backward[0], arguments[0]))


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("offset_rms_norm", 1, torch.ones(3), "weight must be"),
        ("norm_rope", 3, 5, "qkv must be"),
        ("norm_rope", 1, [torch.ones(3, 16)] * 2, "rope must be"),
        ("gated_activation", 2, "relu", "activation must be"),
        ("varlen_attention", 1, torch.tensor([[5, 0]]), "cover 339 tokens"),
        ("varlen_attention", 1, torch.tensor([[339, 1]]), "begin with a prompt"),
        ("adamw_step", 5, [torch.ones(1)] * 3, "copies must be"),
    ],
)
def test_what_a_kernel_could_not_trust_is_refused(name, place, value, message):
    arguments = list(dict(cases.all_calls(cases.drawing(torch.float32, "cpu")))[name])
    arguments[place] = value
    with pytest.raises(ValueError, match=message):
        OPS[name](*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_clean_under_compute_sanitizer(tool):
    assert_clean("tests.custom_ops.test_training_ops", tool)


if __name__ == "__main__":
    draw = cases.drawing(torch.bfloat16, "cuda")
    for op, call in (*cases.all_calls(draw), *cases.attention_calls(draw, size=128, window=40)):
        OPS[op](*call)
    torch.cuda.synchronize()

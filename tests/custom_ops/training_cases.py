"""Calls of the update's ops, for the tests of their results, registration, builds and use of memory."""

import torch

from custom_ops import adamw, rowwise, varlen

OPS = {
    "offset_rms_norm": rowwise.offset_rms_norm,
    "offset_rms_norm_backward": rowwise.offset_rms_norm_backward,
    "norm_rope": rowwise.norm_rope,
    "norm_rope_backward": rowwise.norm_rope_backward,
    "gated_activation": rowwise.gated_activation,
    "gated_activation_backward": rowwise.gated_activation_backward,
    "varlen_attention": varlen.varlen_attention,
    "varlen_attention_backward": varlen.varlen_attention_backward,
    "adamw_step": adamw.adamw_step,
}
# A prompt of several tiles with completions around a tile's length, one with none, and one of a single token.
GROUPS = [(70, [65, 1, 64, 130]), (5, []), (1, [3])]


def segments_of(groups):
    return torch.tensor(
        [(n, int(i > 0)) for prompt, completions in groups for i, n in enumerate([prompt, *completions])]
    )


def drawing(dtype, device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


def norm_calls(random, size=72, offset=1.0):
    x, weight = random(37, size), random(size)
    yield "offset_rms_norm", (x, weight, 0.1, offset)
    for residual_grad in (random(37, size), None):
        yield "offset_rms_norm_backward", (random(37, size), x, weight, residual_grad, 0.1, offset)


def rope_calls(random, size=24, turning=16, has_norms=True):
    angles = random(70, turning // 2).repeat(1, 2)
    rope, weights = [angles.cos(), angles.sin()] * (turning > 0), [random(size), random(size)] * has_norms
    arguments = random(70, 8 * size), rope, weights, 4, size, 0.1, 1.0
    yield "norm_rope", arguments
    yield "norm_rope_backward", (random(70, 8 * size), *arguments)


def activation_calls(random, activation="silu", is_merged=False, size=264):
    gate, up = (3 * random(11, 2 * size)).chunk(2, dim=1) if is_merged else (3 * random(11, size), random(11, size))
    yield "gated_activation", (gate, up, activation)
    yield "gated_activation_backward", (random(11, size), gate, up, activation)


def attention_calls(random, heads=4, kv_heads=2, size=24, window=0, groups=GROUPS):
    from custom_ops.reference.varlen import attend

    segments = segments_of(groups)
    arguments = (
        random(int(segments[:, 0].sum()), (heads + 2 * kv_heads) * size),
        segments,
        heads,
        size,
        size**-0.5,
        window,
    )
    yield "varlen_attention", arguments
    out, logsumexp = attend(*arguments)
    yield "varlen_attention_backward", (random(*out.shape), out, logsumexp, *arguments)


def adamw_calls(random, has_copies=True, skip=0.0):
    shapes = (3, 1500), (7,), (2048,)
    masters, grads, means, roots = ([random(*shape).float() for shape in shapes] for _ in range(4))
    *steps, divisor, skip = (masters[0].new_tensor(x) for x in (1.0, 7.0, 900.0, 1.5, skip))
    copies = [master.to(random(1).dtype, copy=True) for master in masters] * has_copies
    squares = [root.square() for root in roots]
    yield "adamw_step", (masters, grads, means, squares, steps, copies, divisor, skip, 0.1, 0.9, 0.999, 1e-3, 0.2)


def all_calls(random):
    for calls in (norm_calls, rope_calls, activation_calls, attention_calls, adamw_calls):
        yield from calls(random)

"""Inputs for the ops of recurrent layers. Rows have all, none and a part of their tokens, and states out of order."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import custom_ops

INDEX, STATES = [3, 0, 1], 5


class Conv(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    histories: Tensor
    index: Tensor
    lengths: Tensor
    starts: Tensor | None
    gated: bool


class Delta(NamedTuple):
    qkv: Tensor
    gates: Tensor
    log_rate: Tensor
    step_bias: Tensor
    states: Tensor
    backlogs: Tensor
    index: Tensor
    lengths: Tensor
    starts: Tensor | None


class Norm(NamedTuple):
    x: Tensor
    gate: Tensor
    weight: Tensor
    eps: float


class Packed(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    sources: Tensor
    readers: Tensor
    starts: Tensor
    gated: bool


def _view(*shape, **kind):
    """A part of a wider product, as in a model."""
    return torch.randn(*shape[:-1], shape[-1] + 16, **kind)[..., 8:-8]


def _rows(tokens, device):
    """Each has room for so many tokens."""
    if tokens == 1:
        return *torch.tensor([INDEX, [8, 0, 1]], device=device), None
    return torch.tensor([INDEX, [tokens, 0, 2], [0, tokens, 2 * tokens]], device=device)


def conv_case(tokens=1, gated=False, channels=136, taps=4, dtype=torch.float32, device="cpu"):
    kind = {"dtype": dtype, "device": device}
    x, bias = (
        _view(3 * tokens, channels * (3 if gated else 1), **kind),
        torch.randn(channels, **kind) if gated else None,
    )
    histories = torch.randn(STATES, taps - 1, channels, **kind)
    return Conv(x, torch.randn(channels, taps, **kind), bias, histories, *_rows(tokens, device), gated)


def delta_case(tokens=1, key_size=72, value_size=20, dtype=torch.float32, device="cpu"):
    """Four heads of v on two of k."""
    kind = {"dtype": dtype, "device": device}
    qkv, gates = torch.randn(3 * tokens, 4 * (key_size + value_size), **kind), _view(3 * tokens, 8, **kind)
    log_rate, step_bias = torch.tensor([[-2, 0, 5, -4], [0, 1, -7, 30]], **kind)
    states = torch.randn(STATES, 4, value_size, key_size, device=device)
    backlogs = states.new_zeros(STATES, *custom_ops.backlog_shape(*states.shape[1:]))
    return Delta(qkv, gates, log_rate, step_bias, states, backlogs, *_rows(tokens, device))


def norm_case(size=24, dtype=torch.float32, device="cpu"):
    kind = {"dtype": dtype, "device": device}
    gate = _view(3, 5 * size, **kind).unflatten(1, (5, size))
    return Norm(torch.randn(3, 5, size, **kind), gate, torch.randn(size, **kind), 0.1)


def packed_case(gated=False, channels=40, taps=4, dtype=torch.float32, device="cpu"):
    """Tokens are read in any order and by any number of others."""
    random, conv = np.random.default_rng(0), conv_case(35, gated, channels, taps, dtype, device)
    sources = np.column_stack((random.integers(-1, 9, (35, taps - 1)), random.permutation(35)))
    tables = (torch.tensor(x, device=device) for x in (sources, *custom_ops.readers_of(sources)))
    return Packed(conv.x[:35], conv.weight, conv.bias, *tables, gated)


def every_case(**kind):
    """By op: for decoding and for prefill, at odd sizes and at the published ones."""
    norm, packed = norm_case(**kind), [packed_case(**kind), packed_case(True, 2048, 3, **kind)]
    return {
        "causal_conv": [conv_case(1, True, 2048, 3, **kind), conv_case(19, **kind)],
        "gated_delta": [delta_case(1, 128, 128, **kind), delta_case(5, **kind)],
        "gated_norm": [norm],
        "gated_norm_backward": [(torch.randn_like(norm.x), *norm)],
        "packed_conv": packed,
        "packed_conv_backward": [(torch.randn(len(case.x), len(case.weight), **kind), *case) for case in packed],
    }


def call_every_kernel(device):
    for name, cases in every_case(dtype=torch.bfloat16, device=device).items():
        for case in cases:
            getattr(torch.ops.drgrpo, name)(*case)


def go_round_the_backlog(device):
    """Decoding uses each of its entries, and prefill finds it part full."""
    first = delta_case(dtype=torch.bfloat16, device=device)
    for tokens in (1, 1, 1, 1, 1, 5):
        case = delta_case(tokens, dtype=torch.bfloat16, device=device)
        custom_ops.gated_delta(*case._replace(states=first.states, backlogs=first.backlogs))


if __name__ == "__main__":
    call_every_kernel("cuda")
    go_round_the_backlog("cuda")
    torch.cuda.synchronize()

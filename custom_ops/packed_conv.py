"""`causal_conv` for training: over packed tokens, each of which is told where those before it are."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import backends
from .arguments import check


def readers_of(sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `sources`: its flat places, by the token that they name, and where each token's start."""
    flat = sources.ravel()
    readers = np.argsort(flat, kind="stable")
    return readers, np.searchsorted(flat[readers], np.arange(len(sources) + 1))


@torch.library.custom_op("drgrpo::packed_conv", mutates_args=())
def packed_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, sources: Tensor, readers: Tensor, starts: Tensor, gated: bool
) -> Tensor:
    """`x` is [tokens, columns]. It, `weight`, `bias` and `gated` are otherwise as in `causal_conv`.

    sources: int64 [tokens, taps]: the rows of `x` that a row of the result reads, the oldest first, or -1 for zeros.
        The last column is any order of all the tokens.
    readers, starts: `readers_of(sources)`, for the backward pass.
    """
    _check(x, weight, bias, sources, readers, starts, gated)
    return backends.triton_or_reference("packed_conv", x.device).convolve(x, weight, bias, sources, gated)


@torch.library.custom_op("drgrpo::packed_conv_backward", mutates_args=())
def packed_conv_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sources: Tensor,
    readers: Tensor,
    starts: Tensor,
    gated: bool,
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and in float32 those of `weight` and of a bias side by side: [channels, taps + 1]."""
    _check(x, weight, bias, sources, readers, starts, gated)
    check("grad", grad, x.dtype, (len(x), len(weight)))
    kernels = backends.triton_or_reference("packed_conv", x.device)
    return kernels.convolve_backward(grad, x, weight, bias, sources, readers, starts, gated)


@packed_conv.register_fake
def _(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


@packed_conv_backward.register_fake
def _(grad: Tensor, x: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(x.dtype, torch.float32)
    return x.new_empty(x.shape), x.new_empty(weight.shape[0], weight.shape[1] + 1, dtype=wide)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.gated = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, *tables = ctx.saved_tensors
    x_grad, sums = packed_conv_backward(grad, x, weight, bias, *tables, ctx.gated)
    return x_grad, sums[:, :-1], None if bias is None else sums[:, -1], None, None, None, None


packed_conv.register_autograd(_backward, setup_context=_remember)


def _check(
    x: Tensor, weight: Tensor, bias: Tensor | None, sources: Tensor, readers: Tensor, starts: Tensor, gated: bool
) -> None:
    tokens, (channels, taps) = len(x), weight.shape
    check("x", x, None, (tokens, channels * (3 if gated else 1)))
    check("sources", sources, torch.int64, (tokens, taps))
    check("readers", readers, torch.int64, (tokens * taps,))
    check("starts", starts, torch.int64, (tokens + 1,))
    if bias is not None:
        check("bias", bias, None, (channels,))

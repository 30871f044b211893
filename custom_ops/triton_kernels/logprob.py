"""The row steps of `token_logprobs`: an online softmax over each row of logits, and its gradient in their place.

Scoring takes one program a row, and the gradient one a block. Memory bounds both: the first reads the logits once,
and the second reads and writes them once.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .builds import launch

BLOCK, WARPS = 8192, 8
LN2 = tl.constexpr(math.log(2))


@triton.jit
def _rebased(weights: tl.tensor, moments: tl.tensor, shift: tl.tensor, bits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sums after `shift` is added to each of their gaps."""
    decay = tl.exp2(shift * bits)
    return decay * weights, decay * moments + decay * shift * weights


# A chunk's targets may start anywhere, which must not take another build.
@triton.jit(do_not_specialize_on_alignment=["targets"])
def score_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    logprobs: tl.tensor,
    entropy: tl.tensor,
    logsumexp: tl.tensor,
    scale: tl.float32,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    # A lane is one thread, with 32 logits of each block. It keeps its own peak, so threads meet only at the end.
    LANES: tl.constexpr = BLOCK // 32
    # The logits in one load: 16 bytes where rows are aligned. A longer run would be divided between threads.
    WIDEST: tl.constexpr = 128 // logits.dtype.element_ty.primitive_bitwidth
    RUN: tl.constexpr = min(WIDEST, VOCABULARY & -VOCABULARY)
    bits = scale / LN2  # in one unit of a logit
    # Finite, so that an empty sum times its distance from the next peak is 0.
    peaks = tl.full((LANES,), -1e30, tl.float32)
    # Sums of power and of power * gap, where a gap is a logit less the peak, and its power is exp(gap * scale).
    weights = tl.zeros((LANES,), tl.float32)
    moments = tl.zeros((LANES,), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z = tl.load(logits + columns, columns < VOCABULARY, other=0.0).to(tl.float32)
        z = tl.where(columns < VOCABULARY, z, -1e30).reshape(32 // RUN, LANES, RUN)
        new_peaks = tl.maximum(peaks, tl.max(tl.max(z, 2), 0))
        weights, moments = _rebased(weights, moments, peaks - new_peaks, bits)
        gaps = z - new_peaks[None, :, None]
        powers = tl.exp2(gaps * bits)
        weights += tl.sum(tl.sum(powers, 2), 0)
        moments += tl.sum(tl.sum(powers * gaps, 2), 0)
        peaks = new_peaks

    peak = tl.max(peaks)
    weights, moments = _rebased(weights, moments, peaks - peak, bits)
    total = tl.sum(weights)
    target = tl.load(targets + row)
    chosen = tl.load(logits + target, (target >= 0) & (target < VOCABULARY), other=float("nan")).to(tl.float32)
    tl.store(logprobs + row, (chosen - peak) * scale - tl.log(total))
    tl.store(entropy + row, tl.log(total) - scale * tl.sum(moments) / total)
    tl.store(logsumexp + row, peak * scale + tl.log(total))


@triton.jit(do_not_specialize_on_alignment=["targets", "grad"])
def gradient_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    logsumexp: tl.tensor,
    grad: tl.tensor,
    scale: tl.float32,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = (VOCABULARY + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    logits += row * VOCABULARY
    z = tl.load(logits + columns, columns < VOCABULARY, other=0.0).to(tl.float32) * scale
    probability = tl.exp(z - tl.load(logsumexp + row))
    is_target = (columns == tl.load(targets + row)).to(tl.float32)
    gradient = (is_target - probability) * (tl.load(grad + row) * scale)
    tl.store(logits + columns, gradient.to(logits.dtype.element_ty), columns < VOCABULARY)


def score_rows(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    rows, vocabulary = logits.shape
    logprobs, entropy, logsumexp = (logits.new_empty(rows, dtype=torch.float32) for _ in range(3))
    arguments = logits, targets, logprobs, entropy, logsumexp, 1 / temperature, vocabulary, BLOCK
    launch(score_kernel, (rows,), *arguments, num_warps=WARPS)
    return logprobs, entropy, logsumexp


def differentiate_rows(logits: Tensor, targets: Tensor, logsumexp: Tensor, grad: Tensor, temperature: float) -> None:
    rows, vocabulary = logits.shape
    arguments = logits, targets, logsumexp, grad, 1 / temperature, vocabulary, BLOCK
    launch(gradient_kernel, (rows * triton.cdiv(vocabulary, BLOCK),), *arguments, num_warps=WARPS)

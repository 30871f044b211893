"""The row steps of `token_logprobs`: an online softmax over each row of logits, and its gradient in their place.

Scoring takes one program a row, and the gradient one a block. Memory bounds both: the first reads the logits once,
and the second reads and writes them once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, WARPS = 4096, 8


@triton.jit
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
    # Finite, so that an empty sum times its distance from the next peak is 0.
    peak = tl.full((), -1e30, tl.float32)
    # Sums of exp(z - peak) and of exp(z - peak) * (z - peak), a lane at a time.
    weights = tl.zeros((BLOCK,), tl.float32)
    moments = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z = tl.load(logits + columns, columns < VOCABULARY, other=0.0).to(tl.float32) * scale
        z = tl.where(columns < VOCABULARY, z, -1e30)
        new_peak = tl.maximum(peak, tl.max(z))
        decay = tl.exp(peak - new_peak)
        weight = tl.exp(z - new_peak)
        moments = decay * (moments + (peak - new_peak) * weights) + weight * (z - new_peak)
        weights = decay * weights + weight
        peak = new_peak

    total = tl.sum(weights)
    target = tl.load(targets + row)
    chosen = tl.load(logits + target, (target >= 0) & (target < VOCABULARY), other=float("nan")).to(tl.float32)
    tl.store(logprobs + row, chosen * scale - peak - tl.log(total))
    tl.store(entropy + row, tl.log(total) - tl.sum(moments) / total)
    tl.store(logsumexp + row, peak + tl.log(total))


@triton.jit
def gradient_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    logsumexp: tl.tensor,
    slopes: tl.tensor,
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
    gradient = (is_target - probability) * (tl.load(slopes + row) * scale)
    tl.store(logits + columns, gradient.to(logits.dtype.element_ty), columns < VOCABULARY)


def score_rows(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    rows, vocabulary = logits.shape
    logprobs, entropy, logsumexp = (logits.new_empty(rows, dtype=torch.float32) for _ in range(3))
    with torch.cuda.device_of(logits):
        score_kernel[(rows,)](
            logits, targets, logprobs, entropy, logsumexp, 1 / temperature, vocabulary, BLOCK, num_warps=WARPS
        )
    return logprobs, entropy, logsumexp


def differentiate_rows(logits: Tensor, targets: Tensor, logsumexp: Tensor, slopes: Tensor, temperature: float) -> None:
    rows, vocabulary = logits.shape
    with torch.cuda.device_of(logits):
        gradient_kernel[(rows * triton.cdiv(vocabulary, BLOCK),)](
            logits, targets, logsumexp, slopes, 1 / temperature, vocabulary, BLOCK, num_warps=WARPS
        )

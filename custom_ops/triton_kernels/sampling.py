"""Sampling in two levels: a chunk of the vocabulary by its mass, then a token inside it, each by the Gumbel-max rule.

`mass_kernel` reads the logits once, four chunks a program, and that read bounds the speed. `draw_kernel`, a program a
row, reads back one chunk. So a row needs about a thousand random numbers, not one for every token.

Top-k and top-p are a lowest logit to keep, which `cutoff_kernel` finds by bisection, with a pass over the row (from
L2) for each step. Without them it reads nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference.sampling import CHUNK
from .launching import await_previous_kernel, launch

_INF = tl.constexpr(float("inf"))


@triton.jit
def _scramble(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    x = key.to(tl.uint64) + (counter + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _gumbel(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    uniform = ((_scramble(key, counter) & 0x7FFFFF).to(tl.float32) + 0.5) / 0x800000
    return -tl.log(-tl.log(uniform))


@triton.jit
def _inverse_temperature(settings: tl.tensor) -> tl.tensor:
    temperature = tl.load(settings)
    return 1.0 / tl.where(temperature == 0, 1.0, temperature)


@triton.jit
def _split(
    row: tl.tensor, pivot: tl.tensor, peak: tl.tensor, sharpness: tl.tensor, VOCABULARY: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The weight of the logits above `pivot`, the least of them, and the greatest of the rest.

    A logit weighs exp((logit - peak) * sharpness), so sharpness 0 counts them.
    """
    weight, above, below = tl.zeros([4096], tl.float32), tl.full([4096], _INF, tl.float32), tl.zeros([4096], tl.float32)
    below -= _INF
    for start in range(0, VOCABULARY, 4 * 4096):
        ids = start + tl.arange(0, 4)[:, None] * 4096 + tl.arange(0, 4096)[None, :]
        logits = tl.load(row + ids, ids < VOCABULARY, other=-_INF).to(tl.float32)
        weight += tl.sum(tl.where(logits > pivot, tl.exp((logits - peak) * sharpness), 0.0), 0)
        above = tl.minimum(above, tl.min(tl.where(logits > pivot, logits, _INF), 0))
        below = tl.maximum(below, tl.max(tl.where(logits <= pivot, logits, -_INF), 0))
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def cutoff_kernel(
    logits: tl.tensor, settings: tl.tensor, cutoffs: tl.tensor, VOCABULARY: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    """Stores the greatest logit that top-k and top-p drop, or -inf."""
    row = logits + tl.program_id(0).to(tl.int64) * VOCABULARY
    await_previous_kernel(DEPENDENT)
    top_p, top_k = tl.load(settings + 1), tl.load(settings + 2)
    dropped = tl.full([], -_INF, tl.float32)
    if (tl.load(settings) > 0) & ((top_k > 0) | (top_p < 1)):
        _, _, peak = _split(row, -dropped, 0.0, 0.0, VOCABULARY)
        # Stage 0 keeps a count and stage 1 a share of the mass that is left.
        for stage in range(2):
            if tl.where(stage == 0, top_k > 0, top_p < 1):
                sharpness = tl.where(stage == 0, 0.0, _inverse_temperature(settings))
                whole, low, _ = _split(row, dropped, peak, sharpness, VOCABULARY)
                wanted, high = tl.where(stage == 0, top_k, top_p * whole), peak
                # The last logit to keep lies in [low, high]. Both are logits of the row, so they meet.
                while low < high:
                    middle = 0.5 * low + 0.5 * high
                    weight, above, below = _split(
                        row, tl.where(middle < high, middle, low), peak, sharpness, VOCABULARY
                    )
                    dropped = tl.where(weight >= wanted, below, dropped)
                    low = tl.where(weight >= wanted, above, low)
                    high = tl.where(weight >= wanted, high, below)
    tl.store(cutoffs + tl.program_id(0), dropped)


@triton.jit
def mass_kernel(
    logits: tl.tensor,
    settings: tl.tensor,
    cutoffs: tl.tensor,
    masses: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Stores each chunk's greatest logit and, relative to that, its whole mass and the mass that is kept."""
    row, chunks = tl.program_id(0).to(tl.int64), tl.program_id(1) * 4 + tl.arange(0, 4)
    ids = chunks[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    await_previous_kernel(DEPENDENT)
    values = tl.load(logits + row * VOCABULARY + ids, ids < VOCABULARY, other=-_INF).to(tl.float32)
    peaks = tl.maximum(tl.max(values, 1), -3.0e38)
    weights = tl.exp((values - peaks[:, None]) * _inverse_temperature(settings))
    kept = tl.where(values > tl.load(cutoffs + row), weights, 0.0)
    record = masses + row * 3 * CHUNKS + chunks
    tl.store(record, peaks, chunks < CHUNKS)
    tl.store(record + CHUNKS, tl.sum(weights, 1), chunks < CHUNKS)
    tl.store(record + 2 * CHUNKS, tl.sum(kept, 1), chunks < CHUNKS)


@triton.jit
def draw_kernel(
    logits: tl.tensor,
    settings: tl.tensor,
    cutoffs: tl.tensor,
    masses: tl.tensor,
    streams: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNKS_BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    row, chunks, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNKS_BLOCK), tl.arange(0, CHUNK)
    await_previous_kernel(DEPENDENT)
    key = _scramble(tl.load(streams + row), tl.load(positions + row))
    greedy, sharpness = tl.load(settings) == 0, _inverse_temperature(settings)

    record = masses + row * 3 * CHUNKS + chunks
    peaks = tl.load(record, chunks < CHUNKS, other=-_INF)
    whole = tl.load(record + CHUNKS, chunks < CHUNKS, other=0.0)
    kept = tl.load(record + 2 * CHUNKS, chunks < CHUNKS, other=0.0)
    peak = tl.max(peaks)
    levels = (peaks - peak) * sharpness
    chunk = tl.argmax(tl.where(greedy, peaks, levels + tl.log(kept) + _gumbel(key, CHUNK + chunks)), 0)

    ids = chunk * CHUNK + offsets
    values = tl.load(logits + row * VOCABULARY + ids, ids < VOCABULARY, other=-_INF).to(tl.float32)
    scaled = (values - peak) * sharpness
    noisy = tl.where(values > tl.load(cutoffs + row), scaled + _gumbel(key, offsets), -_INF)
    offset = tl.argmax(tl.where(greedy, values, noisy), 0)
    # Logits that are NaN give a NaN log-probability, and still a token that can be looked up.
    tl.store(tokens + row, tl.minimum(chunk * CHUNK + offset, VOCABULARY - 1))
    tl.store(logprobs + row, tl.sum(tl.where(offsets == offset, scaled, 0.0)) - tl.log(tl.sum(whole * tl.exp(levels))))


@triton.jit
def advance_kernel(
    sampled: tl.tensor,
    logprob: tl.tensor,
    is_stop: tl.tensor,
    last_slot: tl.tensor,
    token: tl.tensor,
    slot: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    ROOM: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One warp a row."""
    row = tl.program_id(0)
    await_previous_kernel(DEPENDENT)
    new, at, column = tl.load(sampled + row), tl.load(slot + row), tl.load(count + row)
    goes_on = (at < tl.load(last_slot + row)) & (tl.load(is_stop + new) == 0)
    if at >= 0:
        tl.store(tokens + row * ROOM + column, new, column < ROOM)
        tl.store(logprobs + row * ROOM + column, tl.load(logprob + row), column < ROOM)
        tl.store(token + row, new)
        tl.store(count + row, column + 1)
        tl.store(slot + row, tl.where(goes_on, at + 1, -1))


def sample(logits: Tensor, settings: Tensor, streams: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    logits, settings, streams, positions = (x.contiguous() for x in (logits, settings, streams, positions))
    (rows, vocabulary), chunks = logits.shape, triton.cdiv(logits.shape[1], CHUNK)
    cutoffs, masses = settings.new_empty(rows), settings.new_empty(rows, 3, chunks)
    tokens, logprobs = streams.new_empty(rows), settings.new_empty(rows)
    sizes = {"VOCABULARY": vocabulary, "CHUNK": CHUNK, "CHUNKS": chunks}
    launch(cutoff_kernel, (rows,), logits, settings, cutoffs, VOCABULARY=vocabulary, num_warps=16)
    launch(mass_kernel, (rows, triton.cdiv(chunks, 4)), logits, settings, cutoffs, masses, **sizes)
    arguments = logits, settings, cutoffs, masses, streams, positions, tokens, logprobs
    launch(draw_kernel, (rows,), *arguments, **sizes, CHUNKS_BLOCK=triton.next_power_of_2(chunks))
    return tokens, logprobs


def advance(
    sampled: Tensor,
    logprob: Tensor,
    is_stop: Tensor,
    last_slot: Tensor,
    token: Tensor,
    slot: Tensor,
    count: Tensor,
    tokens: Tensor,
    logprobs: Tensor,
) -> None:
    arguments = sampled, logprob, is_stop.view(torch.uint8), last_slot, token, slot, count, tokens, logprobs
    launch(advance_kernel, (len(tokens),), *arguments, ROOM=tokens.shape[1], num_warps=1)

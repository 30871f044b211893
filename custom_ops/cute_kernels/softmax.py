"""A warp's online softmax over tiles of keys, in fp32, and the merge of several such partial results."""

import math
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute, range_constexpr, select_

from ..cute_kernels import ptx  # CuteDSL 4.3 fails on `from . import`.
from .attention_spec import Spec

# Stands in for -inf as a running maximum, so that the difference of two is never NaN.
_LOWEST = -3.0e38

Words = list[list[Int32]]


def _maximum(start: Float32, values: list[Float32]) -> Float32:
    for value in values:
        start = cute.arch.fmax(start, value)
    return start


class Softmax:
    def __init__(self, spec: Spec, scale: Float32, dtype: Any) -> None:
        self.spec, self.dtype, self.log2_scale = spec, dtype, scale * math.log2(math.e)
        self.weighted = cute.make_rmem_tensor((4, spec.head_size // (16 if spec.is_folded else 8)), Float32)
        self.peak, self.total = cute.make_rmem_tensor(2, Float32), cute.make_rmem_tensor(2, Float32)
        self.weighted.fill(0.0)
        self.peak.fill(_LOWEST)
        self.total.fill(0.0)

    def attend(self, queries: Words, keys: Words, values: Words, seen_bits: Int32) -> None:
        """Fold in one tile. `seen_bits` has a bit for each key that this lane's queries attend to."""
        weighted, peak, total, dtype = self.weighted, self.peak, self.total, self.dtype
        scores = [self._score(queries, key) for key in keys]
        own_bits = seen_bits >> (2 * (cute.arch.lane_idx() & 3))
        weights = [[Int32(0)] * len(keys)] * 2
        for half in range(self.spec.queries_per_lane):
            row = [
                Float32(select_(own_bits & (1 << (8 * eight + i)) != 0, score[2 * half + i], Float32(-math.inf)))
                for eight, score in enumerate(scores)
                for i in (0, 1)
            ]
            new_peak = ptx.across_quad(_maximum(peak[half], row), cute.arch.fmax)
            decay = ptx.exp2((peak[half] - new_peak) * self.log2_scale)
            row = [ptx.exp2((score - new_peak) * self.log2_scale) for score in row]
            peak[half], total[half] = new_peak, sum(row, total[half] * decay)
            for column in range(weighted.shape[1]):
                for i in range(4) if self.spec.is_folded else (2 * half, 2 * half + 1):
                    weighted[i, column] *= decay
            weights[half] = ptx.pack_all(row, dtype)

        for column in range(self.spec.head_size // 8):
            # Zeros in the place of the weights leave the other half of a folded head as it is.
            half, own = divmod(column, weighted.shape[1])
            upper, lower = weights[::-1] if half else weights
            word, side = divmod(column, 2)
            a = [upper[0], lower[0], upper[1], lower[1]]
            b = [ptx.interleave(values[j][word], values[j + 1][word], side) for j in (0, 2)]
            for j, x in enumerate(ptx.mma(a, b, [weighted[j, own] for j in range(4)], dtype)):
                weighted[j, own] = x

    def _score(self, queries: Words, key: list[Int32]) -> list[Float32]:
        """Against eight keys, laid out as an MMA's result."""
        parts = []
        for start in range(0, len(key), 2 * len(queries)):
            parts.append([Float32(0.0)] * 4)
            for i, query in enumerate(queries):
                parts[-1] = ptx.mma(query, key[start + 2 * i : start + 2 * i + 2], parts[-1], self.dtype)
        return [parts[0][i] + parts[1][2 + i] for i in (0, 1)] if self.spec.is_folded else parts[0]

    @cute.jit
    def share(self, records: Int32) -> None:
        """Write the warp's partial results to shared memory, with the dimensions back in order."""
        spec, lane = self.spec, cute.arch.lane_idx()
        for half in range_constexpr(spec.queries_per_lane):
            query, place = (lane >> 2) + 8 * half, lane & 3
            whole = ptx.across_quad(self.total[half], Float32.__add__)
            if query < spec.queries:
                record = records + query * spec.record_bytes
                for column in range_constexpr(0, spec.head_size // 8, 4):
                    for i in range_constexpr(2):
                        dimension = (column >> 3) * 64 + place * 16 + i * 8 + (column & 7)
                        ptx.store(record + dimension * 4, [self._weighted(half, i, column + j) for j in range(4)])
                if place == 0:
                    ptx.store(record + spec.head_size * 4, [self.peak[half], whole])

    def _weighted(self, half: int, i: int, column: int) -> Float32:
        fold, own = divmod(column, self.weighted.shape[1])
        return self.weighted[2 * (half + fold) + i, own]

    @cute.jit
    def merge(self, records: Any, parts: Int32, target: Int64, row_of: Any, overflows: Int32) -> None:
        """Combine `parts` partial results into one more, or with `row_of` into the output, four values a thread.

        `row_of` gives a member's row. That is NaN if the member has its quad's bits set in `overflows`.
        """
        spec = self.spec
        # Each round in global memory waits for L2.
        at_once = 4 if const_expr(records.dtype is Int32) else 8
        for item in range(cute.arch.thread_idx()[0] * 4, spec.queries * spec.head_size, cute.arch.block_dim()[0] * 4):
            query, dimension = ptx.divide(item, spec.head_size)
            sums = cute.make_rmem_tensor(5, Float32)
            sums.fill(0.0)
            peak = Float32(_LOWEST)
            for part in cutlass.range(0, parts, at_once, unroll=1):
                some = [part + i for i in range(at_once)]
                peak = self._fold(records + query * spec.record_bytes, dimension, some, parts, peak, sums)
            if const_expr(row_of is not None):
                head, member = ptx.divide(query, spec.bundle)
                inverse = Float32(select_(sums[4] == 0.0, Float32(0.0), cute.arch.rcp_approx(sums[4])))
                inverse = Float32(select_((overflows >> (4 * member)) & 1 != 0, Float32(math.nan), inverse))
                heads = spec.group * cute.arch.grid_dim()[1]
                at = target + Int64(row_of(member) * heads + head) * (spec.head_size * 2) + dimension * 2
                ptx.store(at, ptx.pack_all([sums[i] * inverse for i in range(4)], self.dtype))
            else:
                record = target + query * spec.record_bytes
                ptx.store(record + dimension * 4, [sums[i] for i in range(4)])
                if dimension == 0:
                    ptx.store(record + spec.head_size * 4, [peak, sums[4]])

    def _fold(
        self, records: Any, dimension: Int32, some: list[Int32], parts: Int32, peak: Float32, sums: cute.Tensor
    ) -> Float32:
        """Add `some` of the `parts` to `sums` and return the new maximum. All are loaded before the first is used."""
        spec, peaks, terms = self.spec, [], []
        for part in some:
            record = records + cutlass.min(part, parts - 1) * (spec.queries * spec.record_bytes)
            part_peak, part_total = ptx.load(record + spec.head_size * 4, 2, Float32, ".cg")
            peaks.append(Float32(select_(part < parts, part_peak, Float32(-math.inf))))
            terms.append([*ptx.load(record + dimension * 4, 4, Float32, ".cg"), part_total])
        new_peak = _maximum(peak, peaks)
        decay, *factors = [ptx.exp2((x - new_peak) * self.log2_scale) for x in (peak, *peaks)]
        for i in range(5):
            sums[i] = sum((factor * term[i] for factor, term in zip(factors, terms, strict=True)), sums[i] * decay)
        return new_peak

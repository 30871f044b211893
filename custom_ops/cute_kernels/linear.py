"""A layer's matrix product for few rows, with RMSNorm before it, and SwiGLU or the residual sum after it. For sm_90.

A block makes one tile of the output. One warp has the copy engine fill a ring of stages, each a chunk of the inner
dimension, and a warpgroup for every 64 rows multiplies them. Where tiles are too few to fill the GPU, a cluster of
blocks splits the inner dimension, and each then finishes a share of the tile's columns.

Products this small are bound by latency, and weights do not depend on the kernel before. So a block starts while that
one still runs and loads its weights, and only the activations are left to wait for. RMSNorm is a factor on each row
of the result, from squares that are summed as the chunks pass.
"""

import math
from typing import Any

import cutlass
import torch
from cutlass import BFloat16, Float32, Int32, const_expr, cute, range_constexpr

from ..cute_kernels import hopper, ptx  # CuteDSL 4.3 fails on `from . import`.
from .compiler import aligned, launch
from .hopper import TiledMatrix
from .linear_spec import BARRIER_BYTES, CHUNK, ROW_BYTES, Spec


class Block:
    """One block's work. Its shared memory holds barriers, then the ring, then an inbox for the cluster's sums."""

    def __init__(
        self, spec: Spec, x: TiledMatrix, weight: TiledMatrix, out: cute.Tensor, inner: Int32, stages: Int32
    ) -> None:
        self.spec, self.x, self.weight, self.out, self.stages = spec, x, weight, out, stages
        self.thread, self.warp = cute.arch.thread_idx()[0], cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self.split, column_tile, row_tile = cute.arch.block_idx()
        self.row, self.column = row_tile * spec.rows, column_tile * spec.columns
        # Of the first pair of values that this thread finishes.
        self.own_row = self.row + 16 * self.warp + ((self.thread >> 2) & 7)
        self.own_column = self.column + self.split * (8 * spec.own_groups) + 2 * (self.thread & 3)
        self.first, end = (ptx.divide((self.split + i) * cute.ceil_div(inner, CHUNK), spec.splits)[0] for i in (0, 1))
        self.chunks = end - self.first
        self.shared = Int32(cute.arch.get_dyn_smem(Float32, alignment=1024).toint())

    def filled(self, stage: Int32) -> Int32:
        """A stage's barrier. The inbox counts as the stage after the last."""
        return self.shared + 16 * stage

    def emptied(self, stage: Int32) -> Int32:
        return self.filled(stage) + 8

    def stage(self, stage: Int32) -> Int32:
        """Where its tile of x is, with those of the weight behind it."""
        return self.shared + BARRIER_BYTES + stage * self.spec.stage_bytes

    def following(self, stage: Int32, lap: Int32) -> tuple[Int32, Int32]:
        wraps = stage + 1 == self.stages
        return Int32(cutlass.select_(wraps, Int32(0), stage + 1)), lap + Int32(wraps)

    @cute.jit
    def run(self, bias: cute.Tensor | None, inner: Int32, eps: Float32) -> None:
        spec = self.spec
        if self.thread <= self.stages:
            hopper.make_barrier(self.filled(self.thread), 1)
            hopper.make_barrier(self.emptied(self.thread), spec.multiplying_warps)
        hopper.publish_barriers(in_cluster=spec.splits > 1)
        ptx.let_next_kernel_start()
        if self.warp == spec.multiplying_warps:
            self.fill()
        else:
            biases = self.load_biases(bias)
            ptx.await_previous_kernel()
            residuals = self.load_residuals()
            sums = cute.make_rmem_tensor(spec.parts * spec.columns // 2, Float32)
            squares = cute.make_rmem_tensor(2, Float32)
            self.multiply(sums, squares)
            if self.thread < spec.finishing_threads:
                groups, row_squares = self.exchange(sums, squares)
                inverse = cute.arch.rcp_approx(Float32(inner))
                factors = [cute.math.rsqrt(x * inverse + eps, fastmath=True) for x in row_squares]
                self.finish(groups, factors, biases, residuals)

    @cute.jit
    def fill(self) -> None:
        """Before the wait, the weights fill the ring."""
        cute.nvgpu.cpasync.prefetch_descriptor(self.x.atom)
        if const_expr(self.spec.splits > 1):
            hopper.arrive(self.filled(self.stages), self.spec.inbox_bytes)
        for chunk in cutlass.range(cutlass.min(self.chunks, self.stages), unroll=1):
            self.load_weights(self.first + chunk, chunk)
        ptx.await_previous_kernel()
        stage, lap = Int32(0), Int32(0)
        for chunk in cutlass.range(self.first, self.first + self.chunks, unroll=1):
            if lap > 0:
                hopper.wait(self.emptied(stage), (lap - 1) & 1)
                self.load_weights(chunk, stage)
            self.x.load(self.row, chunk, self.stage(stage), self.filled(stage))
            stage, lap = self.following(stage, lap)

    def load_weights(self, chunk: Int32, stage: Int32) -> None:
        spec = self.spec
        hopper.arrive(self.filled(stage), spec.stage_bytes)
        for part in range(spec.parts):
            target = self.stage(stage) + (spec.rows + part * spec.columns) * ROW_BYTES
            self.weight.load(self.column + part * self.out.shape[1], chunk, target, self.filled(stage))

    @cute.jit
    def multiply(self, sums: cute.Tensor, squares: cute.Tensor) -> None:
        sums.fill(0.0)
        squares.fill(0.0)
        stage, lap, previous = Int32(0), Int32(0), Int32(0)
        for chunk in cutlass.range(self.chunks, unroll=1):
            hopper.wait(self.filled(stage), lap & 1)
            tile = self.stage(stage)
            pieces = self.load_own_rows(tile)
            ptx.issue_loads()
            hopper.start_product(sums, tile + (self.warp >> 2) * (64 * ROW_BYTES), tile + self.spec.rows * ROW_BYTES)
            ptx.issue_loads()
            for i in range_constexpr(len(pieces)):
                squares[i // 2] += ptx.sum_of_squares(pieces[i])
            hopper.await_all_but_the_last_product()
            if chunk > 0:
                hopper.arrive(self.emptied(previous))
            previous = stage
            stage, lap = self.following(stage, lap)
        hopper.await_products(sums)

    def load_own_rows(self, tile: Int32) -> list[list[Int32]]:
        """For RMSNorm, a quarter of each of a lane's two rows. A sum does not mind that the swizzle reorders them."""
        # Neighbouring quads start in different halves of their rows, and so in different banks.
        start = tile + (self.own_row - self.row) * ROW_BYTES + (self.thread & 7) * 16
        # Warps past the tile's rows all read one place, which costs next to nothing.
        start = Int32(cutlass.select_(16 * self.warp < self.spec.rows, start, tile))
        return [ptx.load(at + row * ROW_BYTES) for row in (0, 8) for at in (start, start ^ 64) if self.spec.normed]

    def exchange(self, sums: cute.Tensor, squares: cute.Tensor) -> tuple[list[list[Float32]], list[Float32]]:
        """Over the cluster, the sums of this block's groups of columns, part after part, and of the rows' squares."""
        spec, row_squares = self.spec, [ptx.across_quad(squares[half], Float32.__add__) for half in range(2)]

        def message(block: int) -> list[list[Float32]]:
            starts = [part * spec.columns // 8 + block * spec.own_groups for part in range(spec.parts)]
            groups = [[sums[4 * (start + i) + j] for j in range(4)] for start in starts for i in range(spec.own_groups)]
            return groups + [row_squares * 2] * spec.normed

        def place(sender: Any, index: int) -> Int32:
            return self.stage(self.stages) + ((sender * len(total) + index) * spec.finishing_threads + self.thread) * 16

        total = message(0)
        if spec.splits > 1:
            for block in range(spec.splits):
                for index, values in enumerate(message(block)):
                    hopper.send(block, place(self.split, index), self.filled(self.stages), values)
            hopper.wait(self.filled(self.stages), 0)
            for index in range(len(total)):
                received = [ptx.load(place(sender, index), kind=Float32) for sender in range(spec.splits)]
                total[index] = [sum(terms[1:], terms[0]) for terms in zip(*received, strict=True)]
        return total[: spec.parts * spec.own_groups], total[-1][:2]

    def places(self) -> list[list[tuple[Any, Any]]]:
        """For each of its groups and its two rows, whether a lane's pair of values is in `out`, and where."""
        end = cutlass.min(self.row + self.spec.rows, self.out.shape[0])
        rows = [(self.own_row + i < end, ptx.address(self.out, self.own_row + i) + self.own_column * 2) for i in (0, 8)]
        return [
            [(inside & (self.own_column + 8 * group < self.out.shape[1]), at + 16 * group) for inside, at in rows]
            for group in range(self.spec.own_groups)
        ]

    def load_biases(self, bias: cute.Tensor | None) -> list[list[Int32]]:
        if bias is None:
            return []
        spec, width = self.spec, self.out.shape[1]
        columns = [cutlass.min(self.own_column + 8 * group, width - 2) for group in range(spec.own_groups)]
        return [2 * ptx.load(ptx.address(bias, part * width + i), 1) for part in range(spec.parts) for i in columns]

    def load_residuals(self) -> list[list[Int32]]:
        return [[ptx.load_if(*place) for place in group] for group in self.places()] if self.spec.adds else []

    def finish(self, groups: list[list[Float32]], factors: list[Float32], *addends: list[list[Int32]]) -> None:
        spec = self.spec
        if spec.normed:
            groups = [[x * factors[i // 2] for i, x in enumerate(values)] for values in groups]
        for addend in filter(None, addends):
            pairs = zip(groups, (ptx.unpack_all(words, BFloat16) for words in addend), strict=True)
            groups = [list(map(Float32.__add__, *pair)) for pair in pairs]
        if spec.gated:
            pairs = zip(groups[: spec.own_groups], groups[spec.own_groups :], strict=True)
            groups = [[_activated(gate, spec) * up for gate, up in zip(*pair, strict=True)] for pair in pairs]
        for places, values in zip(self.places(), groups, strict=True):
            for (inside, at), word in zip(places, ptx.pack_all(values, BFloat16), strict=True):
                ptx.store_if(inside, at, word)


def _activated(gate: Float32, spec: Spec) -> Float32:
    """Both are the gate times a sigmoid."""
    logit = math.sqrt(8 / math.pi) * gate * (1.0 + 0.044715 * gate * gate) if spec.gelu else gate
    return gate * cute.arch.rcp_approx(1.0 + ptx.exp2(logit * -math.log2(math.e)))


class Linear:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        weight: cute.Tensor,
        bias: cute.Tensor | None,
        out: cute.Tensor,
        eps: Float32,
        stages: Int32,
        stream: Any,
    ) -> None:
        spec = self.spec
        matrices = *hopper.describe(x, spec.rows), *hopper.describe(weight, spec.columns)
        # A product always reads 64 rows. Those past the tile give results that are never used, but must exist.
        tail = max(spec.inbox_bytes, spec.multiplying_warps * 16 * ROW_BYTES - spec.stage_bytes)
        self.linear(*matrices, bias, out, x.shape[1], eps, stages).launch(
            grid=(spec.splits, cute.ceil_div(out.shape[1], spec.columns), cute.ceil_div(out.shape[0], spec.rows)),
            cluster=(spec.splits, 1, 1) if const_expr(spec.splits > 1) else None,
            block=(32 * spec.multiplying_warps + 32, 1, 1),
            smem=BARRIER_BYTES + stages * spec.stage_bytes + tail,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def linear(
        self,
        x_atom: cute.CopyAtom,
        x_coordinates: cute.Tensor,
        weight_atom: cute.CopyAtom,
        weight_coordinates: cute.Tensor,
        bias: cute.Tensor | None,
        out: cute.Tensor,
        inner: Int32,
        eps: Float32,
        stages: Int32,
    ) -> None:
        x = TiledMatrix(x_atom, x_coordinates, self.spec.rows)
        weight = TiledMatrix(weight_atom, weight_coordinates, self.spec.columns)
        Block(self.spec, x, weight, out, inner, stages).run(bias, inner, eps)


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    eps: float,
    spec: Spec,
    stages: int,
) -> None:
    launch(Linear, spec, aligned(x), weight, None if bias is None else aligned(bias), out, float(eps), stages)

"""What sm_90 adds: the copy engine and its barriers, clusters of blocks, and products by a whole warpgroup.

Operands lie in shared memory as rows of `CHUNK` bfloat16 values, swizzled, in tiles aligned to 1,024 bytes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import BFloat16, Float32, Int32, Int64, cute
from cutlass._mlir.dialects.cute import AddressSpace
from cutlass.cute.nvgpu import cpasync, warpgroup

from .linear_spec import CHUNK
from .ptx import address, emit, vector


class TiledMatrix(NamedTuple):
    """A matrix as the copy engine reads it, `rows` x `CHUNK` at a time. What lies past its edges reads as 0."""

    atom: Any
    coordinates: cute.Tensor
    rows: int

    def tile(self, row: Int32, chunk: Int32, target: Int32) -> tuple[cute.Tensor, cute.Tensor]:
        layout = _tile_layout(self.rows)
        pointer = cute.make_ptr(BFloat16, target, AddressSpace.smem, assumed_align=1024)
        shared = cute.make_tensor(cute.recast_ptr(pointer, layout.inner, BFloat16), layout.outer)
        source = cute.local_tile(cute.domain_offset((row, 0), self.coordinates), (self.rows, CHUNK), (0, chunk))
        tiles = (cute.group_modes(x, 0, 2) for x in (shared, source))
        shared, source = cpasync.tma_partition(self.atom, 0, cute.make_layout(1), *tiles)
        return source, shared

    def load(self, row: Int32, chunk: Int32, target: Int32, barrier: Int32) -> None:
        """Start one copy for the warp, which counts its bytes at `barrier`."""
        barrier = cute.make_ptr(Int64, barrier, AddressSpace.smem, assumed_align=8)
        cute.copy(self.atom, *self.tile(row, chunk, target), tma_bar_ptr=barrier)


def _tile_layout(rows: int) -> Any:
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, BFloat16)
    return cute.tile_to_shape(atom, (rows, CHUNK), (0, 1))


def describe(matrix: cute.Tensor, rows: int) -> tuple[Any, cute.Tensor]:
    """On the host: the first two fields of a `TiledMatrix`. The matrix's rows start on 16-byte boundaries."""
    pointer = cute.make_ptr(matrix.element_type, address(matrix), AddressSpace.gmem, assumed_align=16)
    matrix = cute.make_tensor(pointer, cute.make_layout(matrix.shape, stride=(matrix.stride[0], 1)))
    layout = _tile_layout(rows)
    return cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), matrix, layout, (rows, CHUNK))


def make_barrier(barrier: Int32, arrivals: Any) -> None:
    emit("mbarrier.init.shared.b64 [$0], $1;", operands=[barrier, Int32(arrivals)])


def publish_barriers(in_cluster: bool) -> None:
    """Every thread calls this between making barriers and using them."""
    meet = "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" if in_cluster else ""
    emit(f"fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta; bar.sync 0; {meet}")


def arrive(barrier: Int32, expected_bytes: int = 0) -> None:
    """One arrival for the warp. The barrier's phase ends when all have arrived and all expected bytes have come."""
    operation = (
        f"arrive.expect_tx.shared.b64 _, [$0], {expected_bytes}" if expected_bytes else "arrive.shared.b64 _, [$0]"
    )
    emit(f"{{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.{operation}; }}", operands=[barrier])


def wait(barrier: Int32, parity: Any) -> None:
    """Until the phase with this parity has ended."""
    text = "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [$0], $1; @!p bra again; }"
    emit(text, operands=[barrier, Int32(parity)])


def send(block: int, target: Int32, barrier: Int32, values: Sequence[Float32]) -> None:
    """Store four values in the shared memory of a block of this cluster, and count their bytes at its barrier."""
    text = (
        f"{{ .reg .u32 to, at; mapa.shared::cluster.u32 to, $0, {block}; mapa.shared::cluster.u32 at, $1, {block};"
        f" st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {vector(2, 4)}, [at]; }}"
    )
    emit(text, operands=[target, barrier, *values])


def start_product(sums: cute.Tensor, a: Int32, b: Int32) -> None:
    """Start a warpgroup's `sums` += a[64, CHUNK] @ b[columns, CHUNK].T.

    Warp w has rows 16w to 16w + 15. A lane has four `sums` for every 8 columns, laid out as in `ptx.mma`.
    """
    count = cute.size(sums)
    # A descriptor: the address / 16, 1,024 bytes from one eight rows to the next, and the 128-byte swizzle.
    starts = [Int64((x & 0x3FFFF) >> 4) + (1 << 16 | 64 << 32 | 1 << 62) for x in (a, b)]
    descriptors = [start + 2 * step for step in range(4) for start in starts]
    products = [
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.bf16.bf16 {vector(0, count)},"
        f" ${2 * count + 2 * step}, ${2 * count + 2 * step + 1}, 1, 1, 1, 0, 0;"
        for step in range(4)
    ]
    _update(sums, " ".join(("wgmma.fence.sync.aligned;", *products, "wgmma.commit_group.sync.aligned;")), descriptors)


def await_all_but_the_last_product() -> None:
    emit("wgmma.wait_group.sync.aligned 1;")


def await_products(sums: cute.Tensor) -> None:
    _update(sums, "wgmma.wait_group.sync.aligned 0;", [])


def _update(sums: cute.Tensor, text: str, operands: Sequence[Any]) -> None:
    before = [sums[i] for i in range(cute.size(sums))]
    for i, value in enumerate(emit(text, [Float32] * len(before), [*before, *operands], in_place=True)):
        sums[i] = value

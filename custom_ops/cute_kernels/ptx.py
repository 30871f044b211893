"""Single PTX instructions as functions. They are the same in every CuteDSL release, unlike its own wrappers.

A "word" is an Int32 that holds two 16-bit floats, the first in its low half. Addresses count bytes.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass._mlir.dialects import llvm

_REGISTER_CLASS = {Int32: "r", Int64: "l", Float32: "f"}
_PTX_TYPE = {cutlass.BFloat16: "bf16", cutlass.Float16: "f16"}


def emit(
    text: str, results: Sequence[Any] = (), operands: Sequence[Any] = (), pure: bool = False, in_place: bool = False
) -> list[Any]:
    """Instructions, in whose `text` the results and then the operands are $0, $1 and so on.

    `in_place` gives the results the registers of the first operands.
    """
    constraints = [f"={_REGISTER_CLASS[kind]}" for kind in results]
    constraints += [
        str(i) if in_place and i < len(results) else _REGISTER_CLASS[x.dtype] for i, x in enumerate(operands)
    ]
    types = [kind.mlir_type for kind in results]
    value = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None),
        [x.ir_value() for x in operands],
        text,
        ",".join(constraints if pure else [*constraints, "~{memory}"]),
        has_side_effects=not pure,
        asm_dialect=llvm.AsmDialect.AD_ATT,
    )
    if len(results) == 1:
        return [results[0](value)]
    return [kind(llvm.extractvalue(kind.mlir_type, value, [i])) for i, kind in enumerate(results)]


def vector(start: int, count: int) -> str:
    return "{" + ", ".join(f"${start + i}" for i in range(count)) + "}"


def _access(address: Any, count: int, kind: Any, hint: str = "") -> str:
    """An Int32 address is in shared memory, an Int64 in global memory."""
    space = "shared" if address.dtype is Int32 else f"global{hint}"
    return f"{space}{f'.v{count}' if count > 1 else ''}.b{kind.width}"


def address(tensor: cute.Tensor, *index: Any) -> Int64:
    """Where `tensor[index]` starts. Trailing coordinates that are left out are 0."""
    offset = sum(Int64(i) * stride for i, stride in zip(index, tensor.stride, strict=False))
    return Int64(tensor.iterator.toint()) + offset * (tensor.element_type.width // 8)


def load(source: Any, count: int = 4, kind: Any = Int32, hint: str = "") -> list[Any]:
    """`count` adjacent values in one access. The hint ".cg" reads past L1, and so sees other blocks' writes."""
    text = f"ld.{_access(source, count, kind, hint)} {vector(0, count)}, [${count}];"
    return emit(text, [kind] * count, [source])


def load_byte(source: Int64) -> Int32:
    return emit("ld.global.cg.u8 $0, [$1];", [Int32], [source])[0]


def store(target: Any, values: Sequence[Any]) -> None:
    text = f"st.{_access(target, len(values), values[0].dtype)} [$0], {vector(1, len(values))};"
    emit(text, operands=[target, *values])


def load_if(condition: Any, source: Int64) -> Int32:
    """One word, or 0."""
    text = "{ .reg .pred p; setp.ne.u32 p, $1, 0; mov.b32 $0, 0; @p ld.global.cg.b32 $0, [$2]; }"
    return emit(text, [Int32], [Int32(condition), source])[0]


def store_if(condition: Any, target: Int64, word: Int32) -> None:
    emit("{ .reg .pred p; setp.ne.u32 p, $0, 0; @p st.global.b32 [$1], $2; }", [], [Int32(condition), target, word])


def prefetch(source: Int64) -> None:
    """Start moving 128 bytes into L2."""
    emit("prefetch.global.L2 [$0];", operands=[source])


def issue_loads() -> None:
    """Keep the assembler from using the first of some loads, and so waiting for it, before it has issued the last.

    It moves nothing across a profiler event, which has no other effect. It drops a warp barrier.
    """
    emit("pmevent 0;")


def pack(low: Float32, high: Float32, dtype: Any) -> Int32:
    return emit(f"cvt.rn.{_PTX_TYPE[dtype]}x2.f32 $0, $2, $1;", [Int32], [low, high], pure=True)[0]


def pack_all(values: Sequence[Float32], dtype: Any) -> list[Int32]:
    return [pack(low, high, dtype) for low, high in zip(values[::2], values[1::2], strict=True)]


def unpack_all(words: Sequence[Int32], dtype: Any) -> list[Float32]:
    widen = f"cvt.f32.{_PTX_TYPE[dtype]}"
    text = f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $2; {widen} $0, low; {widen} $1, high; }}"
    return [value for word in words for value in emit(text, [Float32, Float32], [word], pure=True)]


def sum_of_squares(words: Sequence[Int32]) -> Float32:
    """Of a few words of bfloat16, summed in that precision: a quarter of the instructions that fp32 takes."""
    total = Int32(0)
    for word in words:
        total = emit("fma.rn.bf16x2 $0, $1, $1, $2;", [Int32], [word, total], pure=True)[0]
    low, high = unpack_all([total], cutlass.BFloat16)
    return low + high


def interleave(first: Int32, second: Int32, half: int) -> Int32:
    """The word made of the low (0) or high (1) half of each."""
    return emit(f"prmt.b32 $0, $1, $2, {('0x5410', '0x7632')[half]};", [Int32], [first, second], pure=True)[0]


def across_quad(x: Float32, combine: Any) -> Float32:
    """Over the four lanes that share a row of an MMA's result."""
    for distance in (1, 2):
        x = combine(x, cute.arch.shuffle_sync_bfly(x, distance))
    return x


def shuffle(mode: str, x: Int32, lane: Any) -> Int32:
    """Another lane's `x`: with "idx" that of `lane`, and with "up" that of so many lanes before."""
    last = 31 if mode == "idx" else 0
    return emit(f"shfl.sync.{mode}.b32 $0, $1, $2, {last}, 0xffffffff;", [Int32], [x, Int32(lane)])[0]


def count_bits(bits: Int32) -> Int32:
    return emit("popc.b32 $0, $1;", [Int32], [bits], pure=True)[0]


def highest_bit(bits: Int32) -> Int32:
    return emit("bfind.u32 $0, $1;", [Int32], [bits], pure=True)[0]


def divide(a: Int32, b: Any) -> list[Int32]:
    """Quotient and remainder, for operands that are not negative: CuteDSL's own pay for the signs."""
    if isinstance(b, int) and b.bit_count() == 1:
        # The assembler would divide, even by a constant.
        return [Int32(a) >> (b.bit_length() - 1), Int32(a) & (b - 1)]
    text = "{ .reg .u32 q; div.u32 q, $2, $3; rem.u32 $1, $2, $3; mov.u32 $0, q; }"
    return emit(text, [Int32, Int32], [Int32(a), Int32(b)], pure=True)


def exp2(x: Float32) -> Float32:
    return emit("ex2.approx.ftz.f32 $0, $1;", [Float32], [x], pure=True)[0]


def mma(a: Sequence[Int32], b: Sequence[Int32], c: Sequence[Float32], dtype: Any) -> list[Float32]:
    """A warp's a[16, 16] @ b[16, 8] + c[16, 8] on the tensor cores. With `quad, place = divmod(lane, 4)`, a lane holds

    a: rows (quad, quad + 8) of columns 2 * place and the next, then those rows of the columns 8 further on;
    b: column quad of rows 2 * place and the next, then of the rows 8 further on;
    c: columns 2 * place and the next of row quad, then of row quad + 8.
    """
    kind = _PTX_TYPE[dtype]
    registers = f"{vector(0, 4)}, {vector(4, 4)}, {vector(8, 2)}, {vector(10, 4)}"
    return emit(f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {registers};", [Float32] * 4, [*a, *b, *c])


def count_arrival(counters: int, counter: Int32, expected: Int32) -> Int32:
    """How many arrived before, at one of `counters` counters that belong to the kernel.

    They are 0 when it is loaded and return to 0 with the last of `expected` arrivals, so no launch has to clear them.
    What a block wrote before it arrived is visible to those that arrive later.
    """
    text = (
        f"{{ .global .align 4 .u32 arrivals[{counters}]; .reg .u64 at; mov.u64 at, arrivals;"
        " mad.wide.u32 at, $1, 4, at; atom.acq_rel.gpu.global.inc.u32 $0, [at], $2; }"
    )
    return emit(text, [Int32], [counter, expected - 1])[0]


def let_next_kernel_start() -> None:
    """Under programmatic dependent launch, it may then run up to its own `await_previous_kernel`."""
    emit("griddepcontrol.launch_dependents;")


def await_previous_kernel() -> None:
    """Until it has ended, and its writes can be seen."""
    emit("griddepcontrol.wait;")

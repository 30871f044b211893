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


def _emit(text: str, results: Sequence[Any] = (), operands: Sequence[Any] = (), pure: bool = False) -> list[Any]:
    """One instruction, in whose `text` the results and then the operands are $0, $1 and so on."""
    constraints = [f"={_REGISTER_CLASS[kind]}" for kind in results] + [_REGISTER_CLASS[x.dtype] for x in operands]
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


def _vector(start: int, count: int) -> str:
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
    text = f"ld.{_access(source, count, kind, hint)} {_vector(0, count)}, [${count}];"
    return _emit(text, [kind] * count, [source])


def load_byte(source: Int64) -> Int32:
    return _emit("ld.global.cg.u8 $0, [$1];", [Int32], [source])[0]


def store(target: Any, values: Sequence[Any]) -> None:
    text = f"st.{_access(target, len(values), values[0].dtype)} [$0], {_vector(1, len(values))};"
    _emit(text, operands=[target, *values])


def prefetch(source: Int64) -> None:
    """Start moving 128 bytes into L2."""
    _emit("prefetch.global.L2 [$0];", operands=[source])


def issue_loads() -> None:
    """Keep the assembler from using the first of some loads, and so waiting for it, before it has issued the last.

    It moves nothing across a profiler event, which has no other effect. It drops a warp barrier.
    """
    _emit("pmevent 0;")


def pack(low: Float32, high: Float32, dtype: Any) -> Int32:
    return _emit(f"cvt.rn.{_PTX_TYPE[dtype]}x2.f32 $0, $2, $1;", [Int32], [low, high], pure=True)[0]


def pack_all(values: Sequence[Float32], dtype: Any) -> list[Int32]:
    return [pack(low, high, dtype) for low, high in zip(values[::2], values[1::2], strict=True)]


def unpack_all(words: Sequence[Int32], dtype: Any) -> list[Float32]:
    widen = f"cvt.f32.{_PTX_TYPE[dtype]}"
    text = f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $2; {widen} $0, low; {widen} $1, high; }}"
    return [value for word in words for value in _emit(text, [Float32, Float32], [word], pure=True)]


def interleave(first: Int32, second: Int32, half: int) -> Int32:
    """The word made of the low (0) or high (1) half of each."""
    return _emit(f"prmt.b32 $0, $1, $2, {('0x5410', '0x7632')[half]};", [Int32], [first, second], pure=True)[0]


def highest_bit(bits: Int32) -> Int32:
    return _emit("bfind.u32 $0, $1;", [Int32], [bits], pure=True)[0]


def divide(a: Int32, b: Any) -> list[Int32]:
    """Quotient and remainder, for operands that are not negative: CuteDSL's own pay for the signs."""
    text = "{ .reg .u32 q; div.u32 q, $2, $3; rem.u32 $1, $2, $3; mov.u32 $0, q; }"
    return _emit(text, [Int32, Int32], [Int32(a), Int32(b)], pure=True)


def exp2(x: Float32) -> Float32:
    return _emit("ex2.approx.ftz.f32 $0, $1;", [Float32], [x], pure=True)[0]


def mma(a: Sequence[Int32], b: Sequence[Int32], c: Sequence[Float32], dtype: Any) -> list[Float32]:
    """A warp's a[16, 16] @ b[16, 8] + c[16, 8] on the tensor cores. With `quad, place = divmod(lane, 4)`, a lane holds

    a: rows (quad, quad + 8) of columns 2 * place and the next, then those rows of the columns 8 further on;
    b: column quad of rows 2 * place and the next, then of the rows 8 further on;
    c: columns 2 * place and the next of row quad, then of row quad + 8.
    """
    kind = _PTX_TYPE[dtype]
    registers = f"{_vector(0, 4)}, {_vector(4, 4)}, {_vector(8, 2)}, {_vector(10, 4)}"
    return _emit(f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {registers};", [Float32] * 4, [*a, *b, *c])


def count_arrival(counters: int, counter: Int32, expected: Int32) -> Int32:
    """How many arrived before, at one of `counters` counters that belong to the kernel.

    They are 0 when it is loaded and return to 0 with the last of `expected` arrivals, so no launch has to clear them.
    What a block wrote before it arrived is visible to those that arrive later.
    """
    text = (
        f"{{ .global .align 4 .u32 arrivals[{counters}]; .reg .u64 at; mov.u64 at, arrivals;"
        " mad.wide.u32 at, $1, 4, at; atom.acq_rel.gpu.global.inc.u32 $0, [at], $2; }"
    )
    return _emit(text, [Int32], [counter, expected - 1])[0]


def await_previous_kernel() -> None:
    """Under programmatic dependent launch: wait for the kernel before this one, and let the next one start."""
    _emit("griddepcontrol.wait; griddepcontrol.launch_dependents;")

"""A head in a lane's registers, and RoPE on it. A lane holds 8 values from every 32, and so each one's RoPE partner."""

from typing import Any

from cutlass import Float32, Int32, Int64, cute

from ..cute_kernels import ptx  # CuteDSL 4.3 fails on `from . import`.


def _load_eight(tensor: cute.Tensor, at: Int64) -> list[Float32]:
    if tensor.element_type is Float32:
        return ptx.load(at, kind=Float32) + ptx.load(at + 16, kind=Float32)
    return ptx.unpack_all(ptx.load(at), tensor.element_type)


def load_head(tensor: cute.Tensor, index: tuple[Any, ...], place: Int32, size: int) -> list[Float32]:
    """Quarter `place` of the head at `index`."""
    width = tensor.element_type.width // 8
    start = ptx.address(tensor, *index) + place * (8 * width)
    return [x for offset in range(0, size, 32) for x in _load_eight(tensor, start + offset * width)]


def store_head(at: Int64, words: list[Int32]) -> None:
    for part in range(len(words) // 4):
        ptx.store(at + 64 * part, words[4 * part : 4 * part + 4])


def rotate(x: list[Float32], cos: list[Float32], sin: list[Float32], dtype: Any) -> list[Int32]:
    half = len(x) // 2
    turned = [-value for value in x[half:]] + x[:half]
    return ptx.pack_all([a * c + b * s for a, b, c, s in zip(x, turned, cos, sin, strict=True)], dtype)


def normed(x: list[Float32], gains: list[Float32], eps: Float32) -> list[Float32]:
    """RMSNorm over the head. Every lane of the warp must call."""
    squares = ptx.across_quad(sum((value * value for value in x[1:]), x[0] * x[0]), Float32.__add__)
    factor = cute.math.rsqrt(squares * (1 / (4 * len(x))) + eps, fastmath=True)
    return [value * factor * gain for value, gain in zip(x, gains, strict=True)]

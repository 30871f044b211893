"""The `drgrpo::` ops of `torch.library`. They serve the `drgrpo` package and are not public."""

from .accumulate import accumulate
from .attention import decode_attention, paged_attention
from .backends import SlowPathError, SlowPathWarning, has_kernels, leave_fast_path
from .cute_kernels.workers import building_ahead
from .delta_rule import Bounds, delta_rule
from .gated_norm import gated_norm
from .linear import add_linear, norm_linear
from .logprob import token_logprobs
from .norm import rms_norm
from .packed_conv import packed_conv, readers_of
from .recurrent import causal_conv, gated_delta
from .reference.attention import PAGE_SIZE, rotate
from .reference.sampling import scramble
from .sampling import advance, sample

__all__ = [
    "PAGE_SIZE",
    "Bounds",
    "SlowPathError",
    "SlowPathWarning",
    "accumulate",
    "add_linear",
    "advance",
    "building_ahead",
    "causal_conv",
    "decode_attention",
    "delta_rule",
    "gated_delta",
    "gated_norm",
    "has_kernels",
    "leave_fast_path",
    "norm_linear",
    "packed_conv",
    "paged_attention",
    "readers_of",
    "rms_norm",
    "rotate",
    "sample",
    "scramble",
    "token_logprobs",
]

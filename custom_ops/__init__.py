"""The `drgrpo::` ops of `torch.library`. They serve the `drgrpo` package and are not public."""

from .attention import decode_attention, paged_attention
from .backends import SlowPathError, SlowPathWarning, leave_fast_path
from .layers import add_rms_norm, rms_norm, swiglu
from .logprob import token_logprobs
from .reference.attention import PAGE_SIZE, rotate
from .reference.sampling import scramble
from .sampling import advance, sample

__all__ = [
    "PAGE_SIZE",
    "SlowPathError",
    "SlowPathWarning",
    "add_rms_norm",
    "advance",
    "decode_attention",
    "leave_fast_path",
    "paged_attention",
    "rms_norm",
    "rotate",
    "sample",
    "scramble",
    "swiglu",
    "token_logprobs",
]

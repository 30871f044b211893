"""The `drgrpo::` ops of `torch.library`. They serve the `drgrpo` package and are not public."""

from .accumulate import accumulate
from .adamw import adamw_step
from .attention import decode_attention, paged_attention
from .backends import SlowPathError, SlowPathWarning, has_kernels, leave_fast_path
from .building import building_ahead
from .delta_rule import Bounds, delta_rule
from .gated_norm import gated_norm
from .linear import add_linear, norm_linear, plain_linear
from .logprob import token_logprobs
from .nf4 import add_nf4_linear, dequantize_nf4
from .norm import add_rms_norm, rms_norm
from .packed_conv import packed_conv, readers_of
from .prefill import prefill_attention
from .recurrent import backlog_shape, causal_conv, gated_delta
from .reference.attention import PAGE_SIZE, rotate
from .reference.nf4 import NF4_BLOCK, SCALE_GROUP, Nf4
from .reference.sampling import scramble
from .rowwise import gated_activation, norm_rope, offset_rms_norm
from .sampling import advance, sample
from .varlen import varlen_attention

__all__ = [
    "NF4_BLOCK",
    "PAGE_SIZE",
    "SCALE_GROUP",
    "Bounds",
    "Nf4",
    "SlowPathError",
    "SlowPathWarning",
    "accumulate",
    "adamw_step",
    "add_linear",
    "add_nf4_linear",
    "add_rms_norm",
    "advance",
    "backlog_shape",
    "building_ahead",
    "causal_conv",
    "decode_attention",
    "delta_rule",
    "dequantize_nf4",
    "gated_activation",
    "gated_delta",
    "gated_norm",
    "has_kernels",
    "leave_fast_path",
    "norm_linear",
    "norm_rope",
    "offset_rms_norm",
    "packed_conv",
    "paged_attention",
    "plain_linear",
    "prefill_attention",
    "readers_of",
    "rms_norm",
    "rotate",
    "sample",
    "scramble",
    "token_logprobs",
    "varlen_attention",
]

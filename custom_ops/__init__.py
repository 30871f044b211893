"""The `drgrpo::` ops of `torch.library`. They serve the `drgrpo` package and are not public."""

from .attention import PAGE_SIZE, decode_attention
from .backends import SlowPathError, SlowPathWarning, leave_fast_path

__all__ = ["PAGE_SIZE", "SlowPathError", "SlowPathWarning", "decode_attention", "leave_fast_path"]

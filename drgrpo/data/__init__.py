"""Prompts in: reading examples from files, folders and the hub, splitting them, and turning them into tokens."""

from .examples import Examples, load_examples
from .splits import count_overlap, hold_out
from .table import Reading
from .tokens import Prompts, decode_completions, encode_prompts

__all__ = [
    "Examples",
    "Prompts",
    "Reading",
    "count_overlap",
    "decode_completions",
    "encode_prompts",
    "hold_out",
    "load_examples",
]

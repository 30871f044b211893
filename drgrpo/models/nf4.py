"""bitsandbytes' linear layers in NF4. The engine and the update read their codes in place, and never call them."""

import sys
from typing import Any

import torch

from custom_ops import NF4_BLOCK, SCALE_GROUP, Nf4

# QLoRA's choices, as transformers takes them.
NF4_SETTINGS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def four_bit_type(module: Any) -> str | None:
    """`nf4` or `fp4`, or None for any other layer."""
    # A model that has such a layer has imported the library.
    library = sys.modules.get("bitsandbytes.nn")
    if library is None or type(module) not in (library.Linear4bit, library.LinearNF4, library.LinearFP4):
        return None
    return getattr(getattr(module.weight, "quant_state", None), "quant_type", None)


def is_nf4(module: Any) -> bool:
    return four_bit_type(module) == "nf4"


def why_unreadable(module: Any) -> str | None:
    """What keeps the ops from reading a layer in NF4."""
    state = module.weight.quant_state
    if getattr(state, "packing_format_for_cpu", False):
        return "has had its codes rearranged by bitsandbytes, for inference on this CPU"
    if state.blocksize != NF4_BLOCK or module.in_features % NF4_BLOCK:
        return f"has rows that are not whole blocks of {NF4_BLOCK} codes"
    if state.nested and state.state2.blocksize != SCALE_GROUP:
        return f"has scales that are not quantized in groups of {SCALE_GROUP}"
    tables = (state.code, state.state2.code, state.state2.absmax) if state.nested else (state.code, state.absmax)
    return None if all(table.dtype == torch.float32 for table in tables) else "has scales that are not in float32"


def nf4_of(module: Any) -> Nf4:
    """The layer's own tensors, with no copy."""
    state = module.weight.quant_state
    codes = module.weight.data.view(torch.uint8).view(module.out_features, module.in_features // 2)
    second_level = (state.state2.code, state.state2.absmax, state.offset) if state.nested else ()
    return Nf4(codes, state.code, state.absmax, *second_level)


def pin_4bit_layers(model: Any) -> None:
    """Have their own forward pass compute what the ops do, and leave their tensors as they are.

    By default it works in float32, to which it casts its bias for good. On some CPUs it also rounds the scales, and
    takes a product that has no gradient.
    """
    for module in filter(four_bit_type, model.modules()):
        module.compute_dtype, module.compute_type_is_set = None, True
        module.support_avx512bf16_for_cpu = False

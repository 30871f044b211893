"""Where a `generate` call goes: to the engine, to transformers' loop with the op inside, or to that loop as it is."""

import math
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin

from ..models.spec import describe, family_of, related_family
from ..utils.errors import UsageError
from . import attention, loop, routing
from .call import Call


def decode(call: Call) -> Any:
    if torch.compiler.is_compiling():
        return call.run_stock_loop()
    if call.config.output_attentions:
        raise UsageError(
            'output_attentions needs attention weights, which "drgrpo" never forms. '
            'Call model.set_attn_implementation("eager") first.'
        )
    # The config may have been edited directly.
    attention.follow_config(call.model)

    if _is_hybrid(call.model):
        return _decode_without_the_op(call)
    if call.has_callers_cache:
        _check_room(call)
        return call.run_stock_loop()
    is_plain = call.config.cache_implementation is None
    if call.cache is None or not (is_plain or call.config.cache_implementation == "static"):
        return call.run_stock_loop()
    if any(call.cache.is_sliding) and family_of(call.model) and describe(call.model).window == math.inf:
        # transformers would cut its cache and its masks by a window that the model itself never reads.
        sequences = routing.try_engine(call) if is_plain and not _why_cache_must_stay(call) else None
        return call.run_stock_loop(DynamicCache()) if sequences is None else sequences
    if is_plain and _has_tower(call.model):
        return _decode_without_the_op(call)
    if reason := _why_cache_must_stay(call):
        call.report_slow_path(f"{reason}, so `generate` runs as it does with sdpa")
        return call.run_stock_loop()
    if not is_plain:
        return loop.run(call)

    if (sequences := routing.try_engine(call)) is not None:
        return sequences
    if reason := loop.why_cache_too_large(call):
        call.report_slow_path(f"{reason}, so `generate` runs as it does with sdpa")
        return call.run_stock_loop()
    return loop.run(call)


def _is_hybrid(model: Any) -> bool:
    family = related_family(model)
    return bool(family and family.recurrence)


def _has_tower(model: Any) -> bool:
    family = family_of(model)
    return bool(family and family.is_class(model, family.with_vision))


def _decode_without_the_op(call: Call) -> Any:
    """What the engine does not take runs as with `sdpa`."""
    if call.has_callers_cache or call.cache is None or call.config.cache_implementation is not None:
        return call.run_stock_loop()
    if reason := _why_cache_must_stay(call):
        call.report_slow_path(f"{reason}, so `generate` runs as it does with sdpa")
    elif (sequences := routing.try_engine(call)) is not None:
        return sequences
    return call.run_stock_loop()


def _check_room(call: Call) -> None:
    """On a GPU the op can't raise without making the host wait, so a caller's cache is checked beforehand."""
    layers = getattr(call.cache, "layers", ())
    lengths = [layer.max_cache_len for index, layer in enumerate(layers) if attention.can_fuse(call.cache, index)]
    if lengths and min(lengths) < call.slots_needed:
        raise UsageError(
            f"the cache holds {min(lengths)} tokens a row, but the prompt and the new tokens need {call.slots_needed}. "
            "Raise its max_cache_len, or lower max_new_tokens."
        )
    if not lengths or len(lengths) < len(layers):
        call.report_slow_path(
            f"the given {type(call.cache).__name__} grows, rolls or moves, so `generate` decodes through SDPA"
        )


def _why_cache_must_stay(call: Call) -> str | None:
    """What depends on the cache that transformers made for this call."""
    model = call.model
    if call.config.is_assistant:
        return "an assistant model's cache is rolled back"
    if call.config.prefill_chunk_size is not None:
        return "prefill_chunk_size is set"
    if call.kwargs.get("synced_gpus"):
        return "synced_gpus is set"
    prepare_inputs, family = getattr(model.prepare_inputs_for_generation, "__func__", None), family_of(model)
    is_known = (
        family and family.is_class(model, family.causal_lm) and call.slots_needed <= family.cache_limit(model.config)
    )
    # What a tower's model prepares is for images, which the engine refuses and a static cache may not take.
    is_known = is_known or (_has_tower(model) and call.config.cache_implementation is None)
    if prepare_inputs is not (type(model) if is_known else GenerationMixin).prepare_inputs_for_generation:
        return "the model prepares its own inputs, as with prompt tuning"
    if model._compiled_call_impl is not None or hasattr(model.forward, "_torchdynamo_orig_callable"):
        return "the model's forward is already compiled"
    if not (_is_hybrid(model) or any(isinstance(x, attention.FusedAttention) for x in model.modules())):
        return "the model's attention modules are not the stock ones"
    return None

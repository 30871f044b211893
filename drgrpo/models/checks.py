"""Whether a model computes just what its description says. The engine runs the description, and not the model."""

import math
from typing import Any

from torch import nn

from .nf4 import four_bit_type, is_nf4, why_unreadable
from .spec import ACTIVATIONS, FAMILY_NAMES, ModelSpec, describe, family_of, trunk_of
from .wrappers import base_of, causal_lm, forward_is_stock

_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.ParameterDict
_PLAIN_MODULES = {nn.Linear, nn.Conv1d, nn.Embedding, nn.Dropout, *_CONTAINERS, *ACTIVATIONS}
_LORA_LAYERS = {("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit")}
# These change no value: they serve gradient checkpointing and `output_hidden_states`.
_HARMLESS_HOOKS = {"make_inputs_require_grad", "make_inputs_require_grads", "output_capturing_hook"}


def why_not_plain(model: Any, total_length: int) -> str | None:
    """What the description would miss of this model, on sequences up to this length."""
    if has_learned_prompt(model):
        return "the model has a learned prompt"
    model = causal_lm(model)
    if not family_of(model):
        return f"only {FAMILY_NAMES} are fused, and this is a {type(model).__name__}"
    if reason := undescribed_option(model):
        return reason
    modules = _text_modules(model)
    if len({x.device for module in modules.values() for x in module._parameters.values() if x is not None}) > 1:
        return "its weights are on several devices"
    for name, module in modules.items():
        if reason := why_not_stock(module, name):
            return f"{name or 'the model'} {reason}"
    spec = describe(model)
    if total_length > spec.fixed_rope_length:
        return f"its RoPE changes past {spec.fixed_rope_length} tokens"
    if reason := _unusual_layer(spec):
        return reason
    if is_nf4(base_of(spec.head)):
        return "its head is quantized"
    if len(spec.embedding.weight) != len(spec.head.weight) or spec.head.bias is not None:
        return "its head has a bias, or another size than its embedding"
    return None


def undescribed_option(model: Any) -> str | None:
    """Of a model of a known family: one that acts outside its layers, or on their mask."""
    family, config = family_of(model), trunk_of(model).config
    assert family is not None
    return family.refusal(config) if getattr(config, "is_causal", True) else "its attention is not causal"


def has_learned_prompt(model: Any) -> bool:
    return any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values())


def has_active_dropout(model: Any) -> bool:
    return any(
        module.training and (module.p if isinstance(module, nn.Dropout) else vars(module).get("attention_dropout"))
        for module in model.modules()
    )


def why_intercepted(module: Any, is_whole_model: bool) -> str | None:
    """What would be skipped by computing a module's result without calling it."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    if any(getattr(hook, "__name__", None) not in _HARMLESS_HOOKS for hook in hooks):
        return "has a forward hook"
    is_replaced = "forward" in vars(module) and getattr(module.forward, "__func__", None) is not type(module).forward
    if is_replaced and not (is_whole_model and forward_is_stock(module)):
        return "has its forward replaced"
    return None


def _text_modules(model: Any) -> dict[str, Any]:
    """By name. No token passes through a vision tower."""
    trunk = trunk_of(model)
    towers = [] if trunk is model.model else [child for child in model.model.children() if child is not trunk]
    return dict(model.named_modules(memo=set(towers)))


def _unusual_layer(spec: ModelSpec) -> str | None:
    if all(layer.recurrence for layer in spec.layers):
        return "it has no layer of attention"
    for layer in spec.layers:
        if layer.recurrence and (delta := layer.recurrence.delta) and math.isnan(delta.eps):
            return f"it has a {type(delta.norm).__name__} for a norm"
        if type(layer.activation) not in ACTIVATIONS:
            return f"its activation is a {type(layer.activation).__name__}"
        norms = spec.norm, layer.attention_norm, layer.mlp_norm, *layer.qk_norms, *layer.post_norms
        if strangers := [norm.module for norm in norms if math.isnan(norm.eps)]:
            return f"it has a {type(strangers[0]).__name__} for a norm"
        if len({norm.eps for norm in layer.qk_norms}) > 1:
            return "its norms of q and k differ in their epsilon"
    return None


def why_not_stock(module: Any, name: str) -> str | None:
    if reason := why_intercepted(module, is_whole_model=not name):
        return reason
    if is_nf4(module):
        return "has weights that are offloaded" if module.weight.is_meta else why_unreadable(module)
    if four_bit_type(module):
        return 'has weights that are quantized in FP4, and not with bnb_4bit_quant_type="nf4"'
    if any(p is not None and (type(p) is not nn.Parameter or p.is_meta) for p in module._parameters.values()):
        return "has weights that are quantized, sharded or offloaded"
    home = type(module).__module__
    if (home, type(module).__name__) in _LORA_LAYERS:
        is_plain = not module.lora_variant and not any(module.lora_bias.values())
        return None if is_plain and not (module.merged and module.disable_adapters) else "has a variant of LoRA"
    if type(module) in _PLAIN_MODULES or home.startswith(("transformers.models.", "drgrpo.hf.")):
        return None
    # Anywhere else, an identity stands for something that was cut out.
    return None if type(module) is nn.Identity and ".lora_dropout." in name else f"is a {type(module).__name__}"

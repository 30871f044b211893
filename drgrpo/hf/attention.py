"""Attention modules whose decode step is one op.

A function of transformers' `AttentionInterface` gets q, k and v after RoPE and the cache write, too late to fuse
them. So each attention module's class is swapped for a subclass, which survives pickling, copying and LoRA.
"""

import importlib
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, StaticLayer

import custom_ops

from ..models.family import Family
from ..models.spec import FAMILIES, FAMILY_NAMES, related_family
from ..utils.errors import UsageError
from .cache import ReusableLayer
from .name import NAME, is_on


class FusedAttention(nn.Module):
    """Decodes one token a row on a static cache through `decode_attention`, and is the stock module otherwise."""

    family: Family
    config: Any
    layer_idx: int
    head_dim: int
    scaling: float
    attention_dropout: float

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        # Later releases of transformers say `cache`.
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        if cache is None or not self._is_fused_step(hidden_states, attention_mask, cache):
            return super().forward(hidden_states, position_embeddings, attention_mask, *args, **kwargs)

        layer = cache.layers[self.layer_idx]
        heads = [
            getattr(self, name)(hidden_states)[:, 0].unflatten(-1, (-1, self.head_dim)) for name in self.family.qkv
        ]
        if len(heads) == 1:
            kv_heads = layer.keys.shape[1]
            heads = heads[0].split((heads[0].shape[1] - 2 * kv_heads, kv_heads, kv_heads), dim=1)
        q, k, v = heads
        if self.family.qk_norms:
            q_norm, k_norm = (getattr(self, name) for name in self.family.qk_norms)
            q, k = q_norm(q), k_norm(k)
        cos, sin = (table[:, 0] for table in position_embeddings)
        turning = 0 if self.family.rope(self.config, self.layer_idx) is None else cos.shape[1]
        if turning < self.head_dim:
            # The op turns whole heads, and the cache has transformers' order of dimensions. So it is left no work.
            q, k = (_turn_part(x, cos, sin) if turning else x for x in (q, k))
            cos, sin = cos.new_ones(1, self.head_dim), sin.new_zeros(1, self.head_dim)
        attended = custom_ops.decode_attention(
            # Under autocast a norm gives fp32, while v has the dtype to compute in.
            q.to(v.dtype),
            k.to(v.dtype),
            v,
            cos,
            sin,
            layer.keys,
            layer.values,
            layer.cumulative_length,
            None if attention_mask is None else attention_mask[:, 0, 0],
            self.scaling,
        )
        layer.cumulative_length.add_(1)
        return getattr(self, self.family.output)(attended.flatten(1).unsqueeze(1)), None

    def _is_fused_step(self, hidden_states: Tensor, mask: Tensor | None, cache: Cache) -> bool:
        if hidden_states.shape[1] != 1 or self.config._attn_implementation != NAME:
            return False
        # The op has neither a gradient nor dropout.
        if torch.is_grad_enabled() or (self.training and self.attention_dropout > 0):
            return False
        if not can_fuse(cache, self.layer_idx) or not cache.layers[self.layer_idx].is_initialized:
            return False
        # Nor does it take an additive mask, or one for each head.
        length = cache.layers[self.layer_idx].keys.shape[2]
        return mask is None or (mask.dtype == torch.bool and mask.shape[1:] == (1, 1, length))


def _turn_part(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turning = cos.shape[1]
    return torch.cat((custom_ops.rotate(heads[..., :turning], cos, sin), heads[..., turning:]), dim=-1)


def _fused_class(family: Family) -> type:
    """A global of this module, where pickle looks for it."""
    name, stock = f"Fused{family.attention}", getattr(importlib.import_module(family.home), family.attention)
    globals()[name] = type(name, (FusedAttention, stock), {"family": family, "__module__": __name__})
    return globals()[name]


# A hybrid's cache holds states too, so outside the engine it is left to transformers.
_STOCK = {fused: fused.__bases__[1] for fused in (_fused_class(family) for family in FAMILIES if not family.recurrence)}
_FUSED = {stock: fused for fused, stock in _STOCK.items()}


def can_fuse(cache: Cache, layer_index: int) -> bool:
    """Whether a layer of `cache` keeps token i in slot i, on its device. Subclasses that roll or quantize do not."""
    return (
        isinstance(cache, Cache)
        and not cache.offloading
        and layer_index < len(cache.layers)
        and type(cache.layers[layer_index]) in (StaticLayer, ReusableLayer)
    )


def implementation_for(model: Any) -> str:
    """The attention implementation that a model gets when it asks for ours."""
    if related_family(model):
        return NAME
    architecture = f"{type(model).__name__} ({model.config.model_type})"
    # Some releases claim SDPA for soft-capped models, and then leave the cap out.
    if not model._supports_sdpa or getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        raise UsageError(
            f'attn_implementation="{NAME}" can\'t run {architecture}: SDPA does not express its attention. '
            'Load it with attn_implementation="eager".'
        )
    custom_ops.leave_fast_path(f"only {FAMILY_NAMES} are fused, so {architecture} runs through SDPA")
    # Not our name: some models choose their code by comparing with "sdpa".
    return "sdpa"


def follow_config(model: nn.Module) -> None:
    """Give each attention module the fused class or the stock one, as its config now asks."""
    for module in model.modules():
        old = type(module)
        if (old in _FUSED or old in _STOCK) and (new := (_FUSED if is_on(module) else _STOCK).get(old)):
            module.__class__ = new
            # accelerate's hooks keep the old class's method on the instance, and leave it there when removed.
            for name in ("forward", "_old_forward"):
                if getattr(vars(module).get(name), "__func__", None) is old.forward:
                    setattr(module, name, MethodType(type(module).forward, module))

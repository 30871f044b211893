"""What the decode op is timed against. Each takes the op's own arguments."""

import torch.nn.functional as F
from torch.nn.attention import sdpa_kernel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.qwen2.modeling_qwen2 import apply_rotary_pos_emb


class Module:
    """All that transformers' attention function reads of one."""

    def __init__(self, num_key_value_groups):
        self.num_key_value_groups = num_key_value_groups


def hf_attention(q, k, v, cos, sin, keys, values, slot, mask, scale):
    """The work that the op takes over in transformers' loop: RoPE, the cache write and masked SDPA."""
    q, k = apply_rotary_pos_emb(q[:, :, None], k[:, :, None], cos[:, None], sin[:, None])
    keys.index_copy_(2, slot.view(1), k)
    values.index_copy_(2, slot.view(1), v[:, :, None])
    module = Module(q.shape[1] // k.shape[1])
    return sdpa_attention_forward(module, q, keys, values, mask[:, None, None], scaling=scale)[0][:, 0]


def attention_alone(backend, q, _k, _v, _cos, _sin, keys, values, *_):
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q[:, :, None], keys, values, enable_gqa=True)

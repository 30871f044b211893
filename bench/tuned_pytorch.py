"""The best decode loop that plain PyTorch gives: the peer that stands in for a serving engine.

QKV and gate/up are merged. The query heads of a KV head go to SDPA as query positions, so K and V are not copied out.
The step is one compiled graph with Gumbel sampling and the log-probability inside, replayed as one CUDA graph a token
with no host sync. A prompt is prefilled once for its group.
"""

import torch
import torch.nn.functional as F

from bench.workload import DRY_RUN, GROUP, LONGEST_PROMPT, left_padded


def _merged(*linears):
    biases = [linear.bias for linear in linears]
    return torch.cat([linear.weight for linear in linears]), None if biases[0] is None else torch.cat(biases)


def _rotated(x, cos, sin):
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-high, low), dim=-1) * sin


class TunedPyTorch:
    @torch.no_grad()
    def __init__(self, model, rows, new_tokens):
        self.model, config = model.requires_grad_(False), model.config
        self.heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
        self.layers = model.model.layers
        self.qkv = [_merged(x.self_attn.q_proj, x.self_attn.k_proj, x.self_attn.v_proj) for x in self.layers]
        self.gate_up = [_merged(x.mlp.gate_proj, x.mlp.up_proj) for x in self.layers]
        length = LONGEST_PROMPT + new_tokens
        with torch.device(model.device):
            cache_shape = rows, config.num_key_value_heads, length, config.head_dim
            self.cache = [[torch.zeros(cache_shape, dtype=model.dtype) for _ in "kv"] for _ in self.layers]
            self.slots, self.slot = torch.arange(length), torch.full((1,), LONGEST_PROMPT)
            self.token, self.padding = torch.zeros(rows, 1, dtype=torch.long), torch.zeros(rows, 1, dtype=torch.long)
            self.tokens, self.logprobs = torch.zeros(rows, length + 1, dtype=torch.long), torch.zeros(rows, length + 1)
            self.ended = torch.zeros(rows, 1, dtype=torch.bool)
        cos, sin = model.model.rotary_emb(self.cache[0][0], self.slots[None])
        self.cos, self.sin = cos[0], sin[0]
        self.step = torch.compile(
            self._decode, fullgraph=True, dynamic=False, backend="eager" if DRY_RUN else "inductor"
        )
        self.step()
        if model.device.type == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.step()
            self.step = graph.replay

    @torch.no_grad()
    def generate(self, prompt_ids, new_tokens):
        self._prefill(**left_padded(prompt_ids))
        for _ in range(new_tokens - 1):
            self.step()
        new = slice(LONGEST_PROMPT, LONGEST_PROMPT + new_tokens)
        return self.tokens[:, new], self.logprobs[:, new]

    def _logits(self, tokens, positions, attend):
        def norm(module, x):
            return F.rms_norm(x, x.shape[-1:], module.weight, module.variance_epsilon)

        x = self.model.model.embed_tokens(tokens)
        cos, sin = self.cos[positions][:, None], self.sin[positions][:, None]
        for layer, qkv, gate_up, cache in zip(self.layers, self.qkv, self.gate_up, self.cache, strict=True):
            heads = F.linear(norm(layer.input_layernorm, x), *qkv).unflatten(2, (sum(self.heads), -1))
            q, k, v = heads.transpose(1, 2).split(self.heads, dim=1)
            if hasattr(layer.self_attn, "q_norm"):
                q, k = norm(layer.self_attn.q_norm, q), norm(layer.self_attn.k_norm, k)
            x = x + layer.self_attn.o_proj(attend(_rotated(q, cos, sin), _rotated(k, cos, sin), v, cache))
            gate, up = F.linear(norm(layer.post_attention_layernorm, x), *gate_up).chunk(2, dim=-1)
            x = x + layer.mlp.down_proj(F.silu(gate) * up)
        return self.model.lm_head(norm(self.model.model.norm, x[:, -1]))

    def _prefill(self, input_ids, attention_mask):
        live, slots = attention_mask.bool(), self.slots[:LONGEST_PROMPT]
        mask = (live[:, None, None] & (slots <= slots[:, None])) | (slots == slots[:, None])

        def attend(q, k, v, cache):
            for stored, new in zip(cache, (k, v), strict=True):
                stored.unflatten(0, (-1, GROUP))[..., :LONGEST_PROMPT, :] = new[:, None]
            return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2).flatten(2)

        padding = (~live).sum(1, keepdim=True)
        logits = self._logits(input_ids, (slots - padding).clamp(min=0), attend)
        self.padding.copy_(padding.repeat_interleave(GROUP, dim=0))
        self.slot.fill_(LONGEST_PROMPT - 1)
        self.ended.zero_()
        self._sample(logits.repeat_interleave(GROUP, dim=0))

    def _decode(self):
        mask = ((self.padding <= self.slots) & (self.slots <= self.slot))[:, None, None]

        def attend(q, k, v, cache):
            for stored, new in zip(cache, (k, v), strict=True):
                stored.index_copy_(2, self.slot, new)
            grouped = q.reshape(len(q), self.heads[1], -1, q.shape[-1])
            return F.scaled_dot_product_attention(grouped, *cache, mask).reshape(len(q), 1, -1)

        self._sample(self._logits(self.token, self.slot - self.padding, attend))

    def _sample(self, logits):
        logits = logits.float()
        token = (logits - torch.log(-torch.log(torch.rand_like(logits)))).argmax(1, keepdim=True)
        logprob = logits.gather(1, token) - logits.logsumexp(1, keepdim=True)
        self.slot.add_(1)
        self.token.copy_(token)
        self.tokens.index_copy_(1, self.slot, token.masked_fill(self.ended, self.model.config.pad_token_id))
        self.logprobs.index_copy_(1, self.slot, logprob)
        self.ended.logical_or_(token == self.model.config.eos_token_id)

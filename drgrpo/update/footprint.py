"""The bytes that a forward and backward pass takes, from a model's shapes, and the micro-batches that fit in some."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from custom_ops import logprob
from custom_ops.varlen import has_varlen_kernel

from ..config import Config
from ..models.spec import LayerSpec, describe
from ..models.towers import trained_weights
from .forward import decoder_blocks
from .layer import is_plain
from .recurrent import kept_values

# Past this many tokens a GPU's products are at full speed, and more would only take memory.
_ENOUGH_TOKENS = 9216
# Small models wait on launches at that size, so they may go on to fill this much.
_SMALL_MEMORY = 2 << 30
# With fewer than this, launches and repeated prompts cost more than running each layer forward twice.
_FAIR_TOKENS = 2560
# The rest is lost between the allocator's blocks.
_USABLE_SHARE = 0.9
_UNBOUNDED = 1 << 62


@dataclass(frozen=True)
class Footprint:
    """About what a pass holds at its peak, in bytes."""

    token: int
    """Before the head."""
    logits: int
    """Of a token, until they fill the `scratch`."""
    scratch: int
    row: int = 0
    """A hybrid's completion keeps the state that it starts from."""

    def bytes(self, tokens: int, rows: int = 1) -> int:
        return tokens * self.token + min(tokens * self.logits, self.scratch) + rows * self.row

    def tokens_within(self, memory: int) -> int:
        return max(memory // (self.token + self.logits), (memory - self.scratch) // self.token)


class MicroBatches(NamedTuple):
    """Each has at most `tokens`, and its `footprint` is within `memory`."""

    tokens: int
    recomputes: bool
    footprint: Footprint
    memory: int = _UNBOUNDED

    def hold(self, tokens: int, rows: int) -> bool:
        return tokens <= self.tokens and self.footprint.bytes(tokens, rows) <= self.memory


@dataclass(frozen=True)
class Passes:
    """The two ways to take a model forward and backward, and the settings that choose between them."""

    keeping: Footprint | None
    """With every layer's activations kept. None under `gradient_checkpointing`."""
    recomputing: Footprint | None
    """With only each layer's input kept. None if the model has no layers that can be run twice."""
    fixed: int
    """Whatever the tokens: gradients that autograd holds, and a dequantized weight."""
    given_tokens: int | None
    enough_tokens: int = _ENOUGH_TOKENS

    @classmethod
    def packed(cls, model: Any, config: Config, dtype: torch.dtype, device: torch.device) -> "Passes":
        spec = describe(model)
        hidden, layers = spec.head.in_features, spec.layers
        has_kernel = all(has_varlen_kernel(device, dtype, x.heads[2]) for x in layers if not x.recurrence)
        is_compiled = [bool(config.compile_layers) and not layer.recurrence for layer in layers]
        by_hand = [not compiled and is_plain(layer) for layer, compiled in zip(layers, is_compiled, strict=True)]
        values = [
            _kept_values(layer, config, has_kernel, is_lean=plain or compiled)
            for layer, plain, compiled in zip(layers, by_hand, is_compiled, strict=True)
        ]
        states = [4 * math.prod(layer.recurrence.shape.state) if layer.recurrence else 0 for layer in layers]
        head = _chunked_head(spec.head.out_features, dtype, device)
        # The layer that is being differentiated takes about three times what it keeps.
        token, row = 3 * max(values) * dtype.itemsize, 3 * max(states)
        keeping = Footprint(token + sum(values) * dtype.itemsize, *head, row + sum(states))
        recomputing = Footprint(token + len(layers) * hidden * dtype.itemsize, *head, row)
        under_autograd = [layer.module for layer, plain in zip(layers, by_hand, strict=True) if not plain]
        fixed = _gradient_bytes(under_autograd, config, dtype) + dequantized_bytes(model, dtype)
        # With fla-core's launches, a delta net takes the host twice as long as the GPU at the usual size.
        enough = _ENOUGH_TOKENS * (2 if any(states) else 1)
        kept = None if config.gradient_checkpointing else keeping
        return cls(kept, recomputing, fixed, config.micro_batch_tokens, enough)

    @classmethod
    def padded(cls, model: Any, config: Config, dtype: torch.dtype, device: torch.device, is_chunked: bool) -> "Passes":
        """Rough, since nothing describes the layers."""
        text = model.config.get_text_config()
        layer, layers = 48 * text.hidden_size * dtype.itemsize, text.num_hidden_layers
        head = _chunked_head(text.vocab_size, dtype, device) if is_chunked else (20 * text.vocab_size, _UNBOUNDED)
        has_blocks = bool(decoder_blocks(model))
        keeping = None if config.gradient_checkpointing and has_blocks else Footprint(layers * layer, *head)
        recomputing = Footprint((2 + layers // 16) * layer, *head) if has_blocks else None
        fixed = _gradient_bytes([model], config, dtype) + dequantized_bytes(model, dtype)
        return cls(keeping, recomputing, fixed, config.micro_batch_tokens)

    @property
    def fastest(self) -> Footprint:
        footprint = self.keeping or self.recomputing
        assert footprint is not None
        return footprint

    @property
    def leanest(self) -> Footprint:
        return self.recomputing or self.fastest

    def fair_tokens(self, longest: int, total: int) -> int:
        """What a micro-batch should hold at least, of a batch of `total` tokens with this longest row."""
        return max(longest, min(total, self.given_tokens or _FAIR_TOKENS))

    def free_bytes_for(self, footprint: Footprint, tokens: int) -> int:
        return math.ceil(footprint.bytes(tokens) / _USABLE_SHARE) + self.fixed + 1

    def on_a_gpu(self, free: int, longest: int, total: int, trains: bool = True) -> MicroBatches:
        """The fastest in `free` bytes. A pass with no gradient keeps no more than one that recomputes."""
        is_short = free < self.free_bytes_for(self.fastest, self.fair_tokens(longest, total))
        footprint = self.leanest if is_short or not trains else self.fastest
        recomputes = footprint is self.recomputing
        if self.given_tokens:
            return MicroBatches(self.given_tokens, recomputes, footprint)
        memory = max(int((free - self.fixed) * _USABLE_SHARE), 0)
        useful = max(self.enough_tokens, self.fastest.tokens_within(_SMALL_MEMORY))
        return MicroBatches(min(useful, footprint.tokens_within(memory)), recomputes, footprint, memory)

    def within(self, memory: int) -> MicroBatches:
        """With nothing chosen but the tokens."""
        footprint, recomputes = self.fastest, self.keeping is None
        if self.given_tokens:
            return MicroBatches(self.given_tokens, recomputes, footprint)
        return MicroBatches(footprint.tokens_within(memory), recomputes, footprint, memory)

    def always_recomputing(self) -> "Passes":
        return replace(self, keeping=None)


def adapter_rank(product: Any, config: Config) -> int:
    """0 without LoRA. The adapter that `config` asks for need not be on yet."""
    return config.lora_rank or (max(product.r.values(), default=0) if hasattr(product, "lora_A") else 0)


def is_in_four_bits(weight: Any) -> bool:
    return getattr(weight, "quant_state", None) is not None


def dequantized_bytes(model: nn.Module, dtype: torch.dtype) -> int:
    """Of the largest weight that is kept in four bits."""
    sizes = (math.prod(x.quant_state.shape) for x in list[Any](model.parameters()) if is_in_four_bits(x))
    return max(sizes, default=0) * dtype.itemsize


def _chunked_head(vocabulary: int, dtype: torch.dtype, device: torch.device) -> tuple[int, int]:
    scratch = logprob.GPU_SCRATCH_BYTES if device.type == "cuda" else logprob.CPU_SCRATCH_BYTES
    return vocabulary * dtype.itemsize, scratch


def _kept_values(layer: LayerSpec, config: Config, has_kernel: bool, is_lean: bool) -> int:
    """About what a token keeps for the layer's backward pass."""
    (heads, kv_heads, size), hidden, mlp = layer.heads, layer.down.out_features, layer.down.in_features
    norms = 2 + len(layer.post_norms)
    attention = (2 * heads + 4 * kv_heads if has_kernel else 8 * heads) * size
    attention += 2 * heads * size * layer.has_output_gate
    mixer = kept_values(layer.recurrence) if layer.recurrence else attention
    adapters = sum(adapter_rank(x, config) for x in (*layer.qkv, layer.output, *layer.gate_up, layer.down))
    return mixer + adapters + (2 * mlp + norms * hidden if is_lean else 4 * mlp + 5 * norms * hidden)


def _gradient_bytes(modules: list[nn.Module], config: Config, dtype: torch.dtype) -> int:
    """In the working precision, until a pass ends. Float32 and sharded ones join their sums at once."""
    if dtype == torch.float32 or config.shard_optimizer or config.lora_rank:
        return 0
    return sum(x.numel() for module in modules for x in trained_weights(module).values()) * dtype.itemsize

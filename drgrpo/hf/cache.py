"""A static cache that keeps its memory from call to call, so that CUDA graphs recorded on it stay valid."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer


def round_up_length(tokens: int) -> int:
    """Each cache length costs a CUDA graph, and under `dynamic=False` a compilation, so there are few of them."""
    return next((length for length in (256, 512) if tokens <= length), -(-tokens // 1024) * 1024)


class ReusableLayer(StaticLayer):
    """Token i is in slot i, for sliding-window layers too: their mask hides what has left the window."""

    keys: Tensor
    values: Tensor
    cumulative_length: Tensor
    is_initialized: bool
    max_cache_len: int

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        # The values tell the dtype: under autocast, RoPE has promoted the keys to fp32.
        dtype, device = value_states.dtype, value_states.device
        self.batch_size, self.num_heads, _, head_size = value_states.shape
        # Tensors made under inference_mode could not be written by a later call outside it.
        with torch.inference_mode(False):
            if self.keys is None or (self.keys.dtype, self.keys.device) != (dtype, device):
                self.keys, self.values = (torch.empty(0, dtype=dtype, device=device) for _ in range(2))
                self.cumulative_length = torch.zeros((), dtype=torch.long, device=device)
                for tensor in (self.keys, self.values, self.cumulative_length):
                    torch._dynamo.mark_static_address(tensor)
            # `resize_` moves a tensor only to grow it, so all shapes up to the largest so far share one address.
            for tensor in (self.keys, self.values):
                tensor.resize_(self.batch_size, self.num_heads, self.max_cache_len, head_size).zero_()
            self.cumulative_length.zero_()
        self.device = device
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        is_prompt = not self.is_initialized
        key_states = key_states.to(value_states.dtype)
        whole = super().update(key_states, value_states, *args, **kwargs)
        # The prompt attends to itself alone, so that prefill does not pay for the empty slots.
        return (key_states, value_states) if is_prompt else whole

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return (self.max_cache_len if self.is_initialized else query_length), 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for tensor in (self.keys, self.values):
            tensor.copy_(tensor.index_select(0, beam_idx.to(self.device)))


class ReusableCache(Cache):
    # Whether transformers' loop may queue the next step before it has read if the last one finished every row.
    defers_stop_check = False

    def __init__(self, layer_count: int) -> None:
        super().__init__(layers=[ReusableLayer(max_cache_len=0) for _ in range(layer_count)])

    @property
    def held_bytes(self) -> int:
        return sum(2 * layer.keys.untyped_storage().nbytes() for layer in self.layers if layer.keys is not None)

    def restart(self, length: int) -> None:
        """Empty the cache. The next prompt gives it its rows, dtype and device."""
        for layer in self.layers:
            layer.max_cache_len = length
            layer.is_initialized = False

    def copy_into(self, other: Cache) -> None:
        """Fill an empty cache of any kind, which then shares no memory with this one."""
        length = int(self.get_seq_length())
        for index, layer in enumerate(self.layers):
            other.update(layer.keys[:, :, :length].clone(), layer.values[:, :, :length].clone(), index)

"""One `generate` call, as transformers hands it to its decoding loop."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import GenerationConfig
from transformers.cache_utils import Cache

import custom_ops


@dataclass(frozen=True)
class Call:
    stock_loop: Callable
    model: Any
    input_ids: Tensor  # already repeated for beams and `num_return_sequences`
    processors: list
    criteria: list
    config: GenerationConfig  # this call's own copy, with every default filled in
    kwargs: dict[str, Any]  # the streamer, and what goes to the model: mask, positions, cache...

    @classmethod
    def of(
        cls,
        stock_loop: Callable,
        model: Any,
        input_ids: Tensor,
        logits_processor: list,
        stopping_criteria: list,
        generation_config: GenerationConfig,
        **kwargs: Any,
    ) -> "Call":
        return cls(stock_loop, model, input_ids, logits_processor, stopping_criteria, generation_config, kwargs)

    @property
    def cache_keyword(self) -> str:
        """Later releases of transformers say `cache`."""
        return "cache" if "cache" in self.kwargs else "past_key_values"

    @property
    def cache(self) -> Cache | None:
        """The caller's cache, or else an empty one from transformers, which has no memory yet."""
        return self.kwargs.get(self.cache_keyword)

    @property
    def has_callers_cache(self) -> bool:
        return getattr(self.cache, "_is_user_defined", False)

    @property
    def max_new_tokens(self) -> int:
        limits = [limit for criterion in self.criteria if (limit := getattr(criterion, "max_length", None)) is not None]
        # Transformers only compares with the limit, so it may be any number.
        return math.ceil(min(*limits or [self.config.max_length], sys.maxsize)) - self.input_ids.shape[1]

    @property
    def slots_needed(self) -> int:
        """Cache slots that a row fills if it runs to the limit. Its last token is never fed back."""
        # `input_ids` leaves out a prompt given as embeddings, and may leave out what is already cached.
        described = [self.input_ids, *(self.kwargs.get(name) for name in ("attention_mask", "inputs_embeds"))]
        prompt_length = max(tensor.shape[1] for tensor in described if tensor is not None)
        return max(prompt_length, getattr(self.config, "_mask_length", 0)) + self.max_new_tokens - 1

    def run_stock_loop(self, cache: Cache | None = None) -> Any:
        kwargs = self.kwargs if cache is None else self.kwargs | {self.cache_keyword: cache}
        return self.stock_loop(self.model, self.input_ids, self.processors, self.criteria, self.config, **kwargs)

    def report_slow_path(self, reason: str) -> None:
        if self.model.device.type == "cuda":
            custom_ops.leave_fast_path(reason)

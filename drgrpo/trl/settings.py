"""From TRL's `GRPOConfig` to a `Config`, or to one error that lists whatever can't be honoured."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, fields
from typing import Any

import torch
from trl import GRPOConfig

from ..config import MOST_TOKENS, Config
from ..data.table import MAX_PROMPT_CHARACTERS
from ..utils.errors import UsageError
from .fields import FOLLOWED, REFUSED, SAME, TRANSLATED, WITHOUT_BEARING

# They differ in their kernels and in how they store the moments, not in the rule.
_ADAMW = re.compile(r"(paged_)?adamw_(torch(_fused)?|apex_fused|(torch_|bnb_)?(4|8|32)bit)")
_SAMPLING = ("top_p", "top_k", "min_p", "repetition_penalty")
_NEVER = 2**62


def to_config(args: Any, architecture: Any, other_refusals: Sequence[str]) -> Config:
    """The settings of one optimizer step. The budget, the warm-up and the precision wait for data and model."""
    refusals = [*other_refusals, *_refused_fields(args), *_refused_values(args, architecture)]
    try:
        config = Config(**_settings(args))
    except UsageError as error:
        refusals += str(error).split("; ")
    if refusals:
        raise UsageError("drgrpo.trl can't honour:" + "".join(f"\n- {refusal}" for refusal in refusals))
    return config


def precision(args: Any, model: Any) -> Any:
    """Without mixed precision, TRL trains in the precision that the weights were loaded in."""
    if args.bf16 or model.dtype == torch.bfloat16:
        return "bfloat16"
    return "auto" if args.fp16 or model.dtype == torch.float16 else "float32"


def notes(args: Any, model: Any) -> Iterator[str]:
    """Where a script asks for one thing, and gets another that serves the same end."""
    if re.search("[48]bit", name := _text(args.optim)):
        yield f"optim={name!r} runs as AdamW with float32 moments, which take 8 bytes a trained parameter"
    if args.fp16 or model.dtype == torch.float16:
        yield "float16 runs in bfloat16 where the GPU has it, and otherwise in float32"
    if not args.disable_dropout and any(isinstance(x, torch.nn.Dropout) and x.p for x in model.modules()):
        yield "dropout is off, as with disable_dropout=True"


def _settings(args: Any) -> dict[str, Any]:
    asked = {name: getattr(args, name) for name in _SAMPLING} | (args.generation_kwargs or {})
    sampling = {name: asked[name] for name in (*_SAMPLING, "stop_strings") if asked.get(name) is not None}
    if sampling.get("top_k") == -1:  # vLLM's way to turn it off.
        del sampling["top_k"]
    return {
        **{name: getattr(args, name) for name in SAME},
        **sampling,
        "prompts_per_step": args.generation_batch_size // args.num_generations,
        "max_prompt_length": MOST_TOKENS,
        # TRL has neither limit, nor a field for one. A script may set them on its `args`.
        "tool_timeout": getattr(args, "tool_timeout", None),
        "max_tool_output": getattr(args, "max_tool_output", MAX_PROMPT_CHARACTERS),
        "truncated_completions": "mask" if args.mask_truncated_completions else "score",
        "scale_rewards": {"group": True, "none": False}.get(args.scale_rewards, args.scale_rewards),
        "lr_scheduler_type": _text(args.lr_scheduler_type),
        "lr_scheduler_kwargs": args.lr_scheduler_kwargs or {},
        "max_grad_norm": args.max_grad_norm if args.max_grad_norm > 0 else float(_NEVER),
        # transformers' callbacks say when to evaluate and to save, and which checkpoints stay.
        "eval_size": 0,
        "save_steps": 0,
        "save_total_limit": _NEVER,
        "completions_steps": 0,
    }


def _refused_fields(args: Any) -> Iterator[str]:
    """Fields that a script's own subclass adds are its own business."""
    accepted = {*SAME, *TRANSLATED, *FOLLOWED, *WITHOUT_BEARING}
    for field in fields(GRPOConfig):
        if field.name in accepted:
            continue
        value = getattr(args, field.name)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        # transformers turns one empty value into another, such as "" into [].
        if value != default and (value or default or type(value) in (int, float)):
            yield f"{field.name}={value!r}: {REFUSED.get(field.name, 'it is newer than TRL 1.20')}"


def _refused_values(args: Any, architecture: Any) -> Iterator[str]:
    if not _ADAMW.fullmatch(_text(args.optim)):
        yield f"optim={_text(args.optim)!r}: the optimizer is AdamW"
    if others := sorted((args.generation_kwargs or {}).keys() - {*_SAMPLING, "stop_strings"}):
        yield f"generation_kwargs has {', '.join(others)}: it may hold {', '.join(_SAMPLING)} and stop_strings"
    if args.multi_objective_aggregation not in ("sum_then_normalize", "normalize_then_sum"):
        yield "multi_objective_aggregation must be sum_then_normalize or normalize_then_sum"
    if args.load_best_model_at_end and args.save_only_model:
        yield "load_best_model_at_end with save_only_model: the best model is read from a whole checkpoint"
    balancing, text_config = args.router_aux_loss_coef, architecture.get_text_config()
    if balancing is None and hasattr(text_config, "output_router_logits"):
        balancing = getattr(text_config, "router_aux_loss_coef", 0)
    if balancing:
        yield f"router_aux_loss_coef={balancing}: the loss has no term that balances experts, so set it to 0"
    for plugin in ("DEEPSPEED", "FSDP"):
        if os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() == "true" and not getattr(args, plugin.lower()):
            yield f"accelerate's {plugin.lower()} configuration: {REFUSED[plugin.lower()]}"


def _text(choice: Any) -> str:
    """transformers turns a name into a member of an enumeration."""
    return getattr(choice, "value", choice)

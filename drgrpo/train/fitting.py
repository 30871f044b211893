"""A job's plan for the GPU that it is on, in words, or its refusal with the changes that would make it fit."""

import gc
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from custom_ops import PAGE_SIZE

from ..config import Config
from ..models.quantization import cast, check_quantization, is_quantized
from ..models.towers import trained_weights
from ..update.lora import has_adapter, has_inner_adapter
from ..utils import memory
from ..utils.errors import UsageError
from .plan import RESERVE, Plan, least_bytes, make_plan
from .sizes import Sizes, Workload, bytes_on

Change = Callable[[Workload], Workload]

_LORA_RANK = 16
_SHORTEST_LIMIT = 64


def fit(work: Workload) -> Plan | None:
    """None on a CPU, where sizes are fixed. Raises `UsageError` if the job can't fit."""
    if (available := _available(work)) is None:
        return None
    sizes = Sizes.of(work)
    if (plan := make_plan(sizes, available)) and plan.is_ample:
        return plan
    # An earlier trainer of this process may still hold memory through a cycle.
    gc.collect()
    available = _available(work) or available
    if plan := make_plan(sizes, available):
        return plan
    raise UsageError(refusal(work, available))


def cast_frozen(model: Any, config: Config, dtype: torch.dtype) -> None:
    """Ahead of the optimizer: in a checkpoint's float32, the weights might not fit on the device."""
    check_quantization(model)
    trained = {} if config.lora_rank else trained_weights(model)
    for name, weight in model.named_parameters():
        if name not in trained:
            cast(weight, dtype)


def describe_plan(plan: Plan) -> dict[str, str]:
    """What is held and what was chosen, under their labels."""
    sizes, batches = plan.sizes, plan.micro_batches
    held = sizes.held | ({"engine": plan.engine_bytes} if sizes.engine else {})
    chosen = [f"micro-batches of up to {max(batches.tokens, sizes.longest):,} tokens"]
    chosen += ["activations recomputed" if batches.recomputes else "activations kept"]
    if engine := sizes.engine:
        pages = engine.wanted.within(plan.cache, engine.costs).pages
        share = "every row" if pages >= engine.filled.pages else f"{100 * pages // engine.filled.pages}% of the rows"
        chosen.insert(0, f"a cache of {pages * PAGE_SIZE:,} tokens ({share} at the limit)")
    chosen += ["the engine's memory lent to each update"] * plan.lends
    return {"Memory": f"{_gib(plan.memory)} GiB, with {_listed(held)}", "Plan": ", ".join(chosen)}


def refusal(work: Workload, available: int) -> str:
    sizes = Sizes.of(work)
    need = least_bytes(sizes)
    parts = sizes.held | {"one row at a time": need - sum(sizes.held.values()) - RESERVE, "reserve": RESERVE}
    if sizes.engine and (rest := parts["one row at a time"] - sizes.engine.copies) > 0:
        parts |= {"one row at a time": rest, "the engine's copy of the weights": sizes.engine.copies}
    problem = f"this job needs at least {_gib(need)} GiB on a GPU ({_listed(parts)}), and {_gib(available)} are free"
    if remedies := _remedies(work, available):
        return f"{problem}. It would fit with {', or with '.join(remedies)}"
    return f"{problem}, which no setting makes up for: free some memory, or choose a smaller model or a larger GPU"


def _available(work: Workload) -> int | None:
    """What is free, and what the job's models have taken already."""
    free = memory.gpu_free_bytes(work.device)
    models = [model for model in (work.model, work.teacher) if model is not None]
    return None if free is None else free + sum(bytes_on(work.device, model) for model in models)


def _remedies(work: Workload, available: int) -> list[str]:
    """The fewest changes that fit, each planned in full."""
    changes = _changes(work, available)
    for count in range(1, len(changes) + 1):
        found = []
        for names in itertools.combinations(changes, count):
            changed = work
            for name in names:
                changed = changes[name](changed)
            if changed.in_four_bits and not _is_adapted(changed):
                continue
            if (need := least_bytes(Sizes.of(changed))) <= available:
                found.append(f"{' and '.join(names)} ({_gib(need)} GiB)")
        if found:
            return found
    return []


def _changes(work: Workload, available: int) -> dict[str, Change]:
    """Those that are not made yet, by what the user would do."""
    config, changes = work.config, dict[str, Change]()

    def offer(**setting: object) -> None:
        [(name, value)] = setting.items()
        said = f"no {name}" if value is None else f"{name} = {str(value).lower()}"
        changes[said] = lambda work: work.with_settings(**setting)

    if work.processes > 1 and not config.shard_optimizer:
        offer(shard_optimizer=True)
    if config.dtype == "float32":
        changes["dtype = bfloat16"] = lambda work: replace(work, dtype=torch.bfloat16)
    if not _is_adapted(work) or (config.lora_rank or 0) > _LORA_RANK:
        offer(lora_rank=_LORA_RANK)
    if not (is_quantized(work.model) or work.in_four_bits):
        # The setting quantizes only a model that is given by name, and nothing is merged into such a one.
        said = "load_in_4bit = true" if config.model else "a model that is loaded in NF4"
        changes[said + " and save_merged = false" * config.save_merged] = lambda work: replace(work, in_four_bits=True)
    if config.beta and not config.lora_rank:
        offer(beta=0)
    if config.teacher:
        offer(teacher=None)
    if limit := _shorter(work, config.max_completion_length, _with_completions_of, available):
        offer(max_completion_length=limit)
    if length := _shorter(work, work.prompt_length, _with_prompts_of, available):
        changes[f"max_prompt_length = {length}"] = lambda work: _with_prompts_of(work, length)
    return changes


def _is_adapted(work: Workload) -> bool:
    return bool(work.config.lora_rank) or has_adapter(work.model) or has_inner_adapter(work.model)


def _with_completions_of(work: Workload, limit: int) -> Workload:
    return work.with_settings(max_completion_length=limit)


def _with_prompts_of(work: Workload, limit: int) -> Workload:
    return replace(work, prompt_length=limit)


def _shorter(work: Workload, limit: int, cut: Callable[[Workload, int], Workload], available: int) -> int | None:
    """The longest of its halvings that fits, or else the shortest, for use with other changes."""
    found = None
    while (limit := limit // 2) >= _SHORTEST_LIMIT:
        found = limit
        if least_bytes(Sizes.of(cut(work, limit))) <= available:
            break
    return found


def _listed(parts: dict[str, int]) -> str:
    return ", ".join(f"{name} {_gib(size)}" for name, size in parts.items())


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f}"

"""What a run says of itself before its first step."""

from collections.abc import Iterator
from typing import Any

from custom_ops.backends import has_kernels

from ..data import show_prompt
from ..models.checks import why_not_plain
from ..models.towers import trained_weights
from ..run.usage import device_name
from .collector import Collector
from .fitting import describe_plan
from .plan import Plan
from .prompts import Splits


def overview(collector: Collector, splits: Splits, example: list[int], plan: Plan | None) -> Iterator[str]:
    prompts, evaluates = splits.train, splits.eval is not None
    model, config, world, names = collector.model, collector.config, collector.world, collector.rewards.names
    trainable, total = sum(weight.numel() for weight in trained_weights(model).values()), model.num_parameters()
    processes = f", {world.size} processes" * (world.size > 1)
    warmup = f" after {config.warmup_steps} steps of warm-up" * bool(config.warmup_steps)
    played_with = collector.agent.describe() if collector.agent else {}
    added = " (and in the last message, any text from reset)" * bool(played_with.get("environments"))
    facts = {
        "Device": f"{device_name(world.device)}{processes}, {str(model.dtype).removeprefix('torch.')}",
        "Rollouts": _rollouts(model, collector, max(map(len, prompts.ids)) + config.max_completion_length),
        "Parameters": f"{trainable:,} trainable of {total:,}",
        **(describe_plan(plan) if plan else {}),
        "Learning rate": f"{config.learning_rate:g}, {config.lr_scheduler_type}{warmup}",
        "Rewards": ", ".join(names) + f"; the verifier is {collector.verifier.name}" * (evaluates and len(names) > 1),
        **({"Teacher": config.teacher} if config.teacher else {}),
        **{label.capitalize(): ", ".join(items) for label, items in played_with.items() if items},
        "Model sees": show_prompt(example, collector.tokenizer) + added,
    }
    return (f"{label + ':':15}{fact}" for label, fact in facts.items())


def _rollouts(model: Any, collector: Collector, longest: int) -> str:
    if collector.config.implementation == "stock":
        return "not fused, since implementation is stock"
    if reason := why_not_plain(model, longest):
        return f"not fused, since {reason}"
    return "fused" if has_kernels(collector.world.device) else "fused, with plain PyTorch in place of the GPU's kernels"

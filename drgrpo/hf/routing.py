"""Plain `generate` calls, run by the rollout engine.

Everything here is an allow-list. An option that is not known to be honoured, such as one from a later release of
transformers, sends the call to transformers' loop.
"""

import dataclasses
import itertools
import math
from typing import Any

import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    MaxLengthCriteria,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    StopStringCriteria,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ..models import checks, limits, wrappers
from ..rollout.arguments import make_requests
from ..rollout.engine import ModelEngine
from ..trajectory import SamplingParams, to_rollout
from ..utils.errors import BudgetError
from .call import Call
from .stop_strings import CriterionStops

_HONOURED_OPTIONS = {
    *("do_sample", "temperature", "top_k", "top_p", "num_return_sequences", "max_length", "max_new_tokens"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    # These act only through a logits processor or a stopping criterion, which is judged in its turn.
    *("min_length", "min_new_tokens", "min_p", "repetition_penalty", "stop_strings"),
    # This turns off transformers' auto-compile, which the engine does not use. TRL always sets it.
    "disable_compile",
    "transformers_version",
}
_HONOURED_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", "synced_gpus", "tokenizer"}
# In the order in which the engine applies them, each with its field of `SamplingParams`.
_HONOURED_PROCESSORS = {
    RepetitionPenaltyLogitsProcessor: "repetition_penalty",
    MinLengthLogitsProcessor: "min_new_tokens",
    MinNewTokensLengthLogitsProcessor: "min_new_tokens",
    TemperatureLogitsWarper: "temperature",
    TopKLogitsWarper: "top_k",
    TopPLogitsWarper: "top_p",
    MinPLogitsWarper: "min_p",
}


def try_engine(call: Call) -> Tensor | None:
    """What `generate` returns, or None if the engine can't honour the whole call."""
    if (
        reason := _unhonoured_option(call)
        or _unhonoured_step(call)
        or _unhonoured_input(call)
        or _unhonoured_model(call)
    ):
        call.report_slow_path(f"{reason}, so `generate` runs transformers' loop instead of the engine")
        return None
    with wrappers.autocast_of_forward(call.model):
        try:
            return _run(call)
        except BudgetError:
            # A generous limit is seldom reached, and transformers' cache can grow as it goes.
            call.report_slow_path("the engine has no memory for so many tokens, so `generate` runs transformers' loop")
            return None


def _unhonoured_option(call: Call) -> str | None:
    defaults = GenerationConfig._get_default_generation_params()
    for name, value in vars(call.config).items():
        if name.startswith("_") or name in _HONOURED_OPTIONS or value is None:
            continue
        # A switch that has no default is off until it is set.
        is_default = value == defaults[name] if name in defaults else value is False
        if not is_default:
            return f"{name} is set"
    return None


def _unhonoured_step(call: Call) -> str | None:
    """The processors and criteria, which come from the options and from the caller."""
    kinds_left = iter(_HONOURED_PROCESSORS)
    for processor in call.processors:
        if (
            type(processor) not in kinds_left  # uses the iterator up, and so checks the order too
            or getattr(processor, "filter_value", -math.inf) != -math.inf
            or getattr(processor, "min_tokens_to_keep", 1) != 1
            or getattr(processor, "top_p", 1) == 0
            or not 1e-6 <= getattr(processor, "penalty", 1) <= 1e6
            or (hasattr(processor, "eos_token_id") and _eos_ids(call, [processor]) != _eos_ids(call, call.criteria))
        ):
            return f"a {type(processor).__name__} is in use"
    kinds = [type(criterion) for criterion in call.criteria]
    # With no EOS id, transformers lets a row run on past its stop string while others are unfinished.
    if EosTokenCriteria in kinds and StopStringCriteria in kinds:
        kinds.remove(StopStringCriteria)
    for kind in kinds:
        if kind not in (MaxLengthCriteria, EosTokenCriteria):
            return f"a {kind.__name__} is in use"
    return None


def _unhonoured_input(call: Call) -> str | None:
    for name, value in call.kwargs.items():
        # With no image, what a vision tower gives is an empty dictionary.
        is_given = value is not None and not (isinstance(value, dict) and not value)
        if is_given and name not in _HONOURED_INPUTS and name != call.cache_keyword:
            return f"{name} is given"
    live = _live_tokens(call)
    is_left_padded = live.shape == call.input_ids.shape and live.numel() and live[:, -1].all()
    if not is_left_padded or (live[:, :-1] > live[:, 1:]).any():
        return "the prompts are not padded on the left alone"
    positions = call.kwargs.get("position_ids")
    # A model that reads videos has them once for each axis.
    if positions is not None and (
        positions.shape[-2:] != live.shape or (positions.cpu() != live.cumsum(1) - 1)[..., live].any()
    ):
        return "position_ids is given"
    if (_unpenalized_counts(call) > (~live).sum(1)).any():
        return "the repetition penalty skips a part of the prompt"
    return None


def _unhonoured_model(call: Call) -> str | None:
    total_length = call.input_ids.shape[1] + call.max_new_tokens
    if call.max_new_tokens < 1 or total_length > limits.max_length(call.model):
        return "the length asked for is outside the model's range"
    if checks.has_active_dropout(call.model):
        return "dropout is active"
    return checks.why_not_plain(call.model, total_length)


def _live_tokens(call: Call) -> Tensor:
    mask = call.kwargs.get("attention_mask")
    return torch.ones(call.input_ids.shape, dtype=torch.bool) if mask is None else mask.cpu().bool()


def _unpenalized_counts(call: Call) -> Tensor:
    """For each row. Some releases of transformers leave its padding out of the repetition penalty, and some do not."""
    counts = [getattr(processor, "prompt_ignore_length", None) for processor in call.processors]
    count = next((count for count in counts if count is not None), 0)
    return torch.as_tensor(count).cpu().expand(len(call.input_ids))


def _run(call: Call) -> Tensor:
    starts = _unpenalized_counts(call).tolist(), (~_live_tokens(call)).sum(1).tolist()
    rows = [
        (row[skipped:pads], row[pads:]) for row, skipped, pads in zip(call.input_ids.tolist(), *starts, strict=True)
    ]
    # Copies of a prompt share its prefill and its cache, be they from `num_return_sequences` or from the caller.
    copies = math.gcd(*(len(list(run)) for _, run in itertools.groupby(rows)))
    paddings, prompts = zip(*rows[::copies], strict=True)

    requests = make_requests(call.model, None, prompts, _sampling(call), keep_cache=False)
    stops = requests[0].stops
    for criterion in call.criteria:
        if type(criterion) is StopStringCriteria:
            stops = CriterionStops(_eos_ids(call, call.criteria), criterion)
    vocabulary = range(limits.vocabulary(call.model))
    requests = [
        dataclasses.replace(request, stops=stops, padding=tuple(token for token in set(padding) if token in vocabulary))
        for request, padding in zip(requests, paddings, strict=True)
    ]
    # With a seed, greedy decoding leaves torch's generator alone, as transformers' does.
    seed = None if call.config.do_sample else 0
    trajectories = ModelEngine.of(call.model).complete(requests, copies, call.max_new_tokens, seed)
    pad = call.config._pad_token_tensor
    completions = to_rollout(trajectories, 0 if pad is None else int(pad), call.input_ids.device).tokens
    return torch.cat([call.input_ids, completions], dim=1)


def _eos_ids(call: Call, steps: list[Any]) -> list[int]:
    ids = {token for step in steps if hasattr(step, "eos_token_id") for token in step.eos_token_id.flatten().tolist()}
    return sorted(token for token in ids if 0 <= token < limits.vocabulary(call.model))


def _sampling(call: Call) -> SamplingParams:
    fields: dict[str, Any] = {"min_new_tokens": 0}
    for processor in call.processors:
        name = _HONOURED_PROCESSORS[type(processor)]
        if name == "min_new_tokens":
            fields[name] = max(fields[name], _min_length(processor) - call.input_ids.shape[1])
        else:
            fields[name] = getattr(processor, name.removeprefix("repetition_"))
    if not call.config.do_sample:
        fields["temperature"] = 0.0
    return SamplingParams(**fields, eos_token_id=_eos_ids(call, call.criteria))


def _min_length(processor: Any) -> int:
    if type(processor) is MinLengthLogitsProcessor:
        return processor.min_length
    return processor.prompt_length_to_skip + processor.min_new_tokens

"""The trained model as a folder that stock transformers or peft loads: with the same logits, and the same endings."""

import copy
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from ..models.loading import Kwargs, load_base, located
from ..models.quantization import is_quantized
from ..models.wrappers import causal_lm
from ..utils.errors import UsageError
from ..utils.files import published
from ..utils.terminal import remark
from .lora import has_adapter, has_inner_adapter

_ADAPTER_CONFIG = "adapter_config.json"
# What peft puts into the name of a base's weight.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
# Fields of a configuration that have no bearing on the logits.
_INCIDENTAL = re.compile(r"_.*|.*_token_id|use_cache|dtype|architectures|transformers_version")
# These ways to start an adapter change its base, and would change it again at each loading.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def save_model(
    model: Any, masters: dict[str, Tensor], folder: Path, merge_lora: bool, eos_ids: Sequence[int], kwargs: Kwargs
) -> None:
    """`eos_ids` are those that ended replies in training, and `kwargs` are those that the model was loaded with."""
    as_adapter = has_inner_adapter(model) or (has_adapter(model) and not merge_lora)
    if is_quantized(model) and not as_adapter:
        raise UsageError("an adapter can't be merged into quantized weights: save the adapter")
    # transformers would load the two together.
    if other := next(folder.glob("model*.safetensors" if as_adapter else _ADAPTER_CONFIG), None):
        raise UsageError(f"{other} is of another model, and would spoil this one: name another folder")
    saved = _copy(model, masters, whole=not as_adapter)
    if as_adapter:
        _save_adapter(saved, folder, eos_ids, kwargs)
    else:
        _save_whole(_merged(saved) if has_adapter(saved) else saved, folder, eos_ids)


def _copy(model: Any, masters: dict[str, Tensor], whole: bool) -> Any:
    """In float32 on the CPU, so neither merging nor saving can touch the model in training."""
    replacements: dict[int, Any] = {id(buffer): buffer.cpu().clone() for buffer in model.buffers()}
    for name, weight in model.named_parameters():
        value = masters.get(name, weight).detach()
        if whole or name in masters:
            value = value.to("cpu", torch.float32 if value.is_floating_point() else None, copy=True)
        replacements[id(weight)] = nn.Parameter(value, weight.requires_grad)
    return copy.deepcopy(model, replacements)


def _merged(model: Any) -> Any:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if any(list(end.children()) for end in (embedding, head)):
        # An adapter on one end of a tied pair acts on that end alone. Merged into their one weight, it would on both.
        for module in head.modules():
            if "weight" in module._parameters:
                module.weight = nn.Parameter(module.weight.detach().clone())
        model.config.tie_word_embeddings = False
    return model.merge_and_unload()


def _save_whole(model: Any, folder: Path, eos_ids: Sequence[int], weights: dict[str, Tensor] | None = None) -> None:
    if weights is None and model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = False
    settings, stated = model.generation_config, _stated_eos_ids(model)
    if missing := [token for token in eos_ids if token not in stated]:
        settings.eos_token_id = stated + missing
    # transformers refuses to save settings that it loads with a warning, such as a temperature with no sampling.
    model.generation_config = GenerationConfig()
    model.save_pretrained(folder, state_dict=weights)
    settings.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])


def _save_adapter(model: Any, folder: Path, eos_ids: Sequence[int], kwargs: Kwargs) -> None:
    base, active = causal_lm(model), model.active_adapters if has_adapter(model) else model.active_adapters()
    if has_adapter(model):
        model.save_pretrained(folder, selected_adapters=active)
    else:
        model.save_pretrained(folder)
    if has_adapter(model) and active != ["default"]:  # peft gives any other name a subfolder.
        for file in (folder / active[0]).iterdir():
            file.replace(folder / file.name)
        (folder / active[0]).rmdir()

    adapter = json.loads((folder / _ADAPTER_CONFIG).read_bytes())
    adapter["base_model_name_or_path"] = name = located(base.name_or_path)
    weights = {
        _WRAPPERS.sub("", key): weight
        for key, weight in base.state_dict().items()
        if model.peft_config.keys().isdisjoint(key.split("."))
    }
    if is_quantized(base):
        remark(f"note: the adapter was trained on {name} quantized, so load that base with the same quantization")
    elif reason := _why_not_the_base(name, adapter.get("revision"), kwargs, base.config, weights, eos_ids):
        base._hf_peft_config_loaded = False  # Or transformers would save the adapter again.
        _save_whole(base, folder / "base", eos_ids, weights)
        own_base = published(folder).absolute() / "base"
        adapter |= {"base_model_name_or_path": str(own_base), "revision": None}
        if str(adapter.get("init_lora_weights")).startswith(_CHANGES_BASE):
            adapter["init_lora_weights"] = True
        remark(f"note: {reason}, so the adapter's base is saved too, in {own_base}")
    (folder / _ADAPTER_CONFIG).write_text(json.dumps(adapter, indent=2, sort_keys=True), encoding="utf-8")


def _why_not_the_base(
    name: str, revision: str | None, kwargs: Kwargs, config: Any, weights: dict[str, Tensor], eos_ids: Sequence[int]
) -> str | None:
    """How the model that peft would load by this name differs from the one that the adapter was trained on."""
    stored = load_base(name, revision, kwargs, is_text_only=config.get_text_config() is config)
    if stored is None:
        return "the model can't be loaded by its name alone"
    ours, theirs = (each.get_text_config().to_dict() for each in (config, stored.config))
    for key in sorted(ours | theirs):
        if not _INCIDENTAL.fullmatch(key) and ours.get(key) != theirs.get(key):
            return f"{name} has another {key}"
    for key, weight in stored.state_dict().items():
        # In bfloat16, to which training may have rounded them.
        if key not in weights or not torch.equal(weights[key].bfloat16().cpu(), weight.bfloat16()):
            return f"{name} has other weights than the model in memory"
    if not set(eos_ids) <= set(_stated_eos_ids(stored)):
        return f"{name} does not stop at each token that ended a reply in training"
    return None


def _stated_eos_ids(model: Any) -> list[int]:
    ids = model.generation_config.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)

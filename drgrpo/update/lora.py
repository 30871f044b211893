"""LoRA, through peft."""

import copy
import re
import sys
from typing import Any

import torch

from ..config import Config
from ..models.nf4 import pin_4bit_layers
from ..models.quantization import is_quantized
from ..models.towers import TOWER_MODULES, is_in_tower, trained_weights
from ..models.wrappers import causal_lm
from ..utils.errors import UsageError
from ..utils.terminal import remark


def has_adapter(model: Any) -> bool:
    # peft takes seconds to import, and a model that has an adapter has imported it.
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def has_inner_adapter(model: Any) -> bool:
    """One that transformers put in, by `add_adapter` or by loading an adapter's folder."""
    return getattr(model, "_hf_peft_config_loaded", False) and not has_adapter(model)


def with_adapter(model: Any, config: Config) -> Any:
    """`model` with the adapter that `config` asks for on each linear layer but the head, a tower's and some routers."""
    if has_adapter(model) and len(model.active_adapters) > 1:
        raise UsageError("The model has several active adapters, and peft loads one: merge all but the one to train.")
    if has_inner_adapter(model) and config.save_merged:
        raise UsageError("save_merged needs a PeftModel: give the adapter's folder, or use peft's get_peft_model.")
    is_whole = not (config.lora_rank or has_adapter(model) or has_inner_adapter(model))
    if is_quantized(model) and (is_whole or config.save_merged):
        raise UsageError("A quantized model takes an adapter, which is not merged: set lora_rank, and not save_merged.")
    if config.load_in_4bit and not is_quantized(model):
        raise UsageError("load_in_4bit can't quantize a model that is loaded already: give its name or folder.")
    pin_4bit_layers(model)
    if config.lora_rank is None:
        _untie_adapters(model)
        return model
    if has_adapter(model) or has_inner_adapter(model):
        raise UsageError("The model already has an adapter: leave lora_rank unset to train that one.")
    return _with_new_adapter(model, config)


def adapter_sizes(model: Any, config: Config) -> list[int]:
    """Of the weights that `with_adapter` would add. peft is asked, on a model that has only shapes."""
    with torch.device("meta"):
        adapted = _with_new_adapter(type(causal_lm(model))(copy.deepcopy(model.config)), config)
    return [weight.numel() for weight in trained_weights(adapted).values()]


def _with_new_adapter(model: Any, config: Config) -> Any:
    from peft import LoraConfig, get_peft_model

    assert config.lora_rank is not None
    alpha = config.lora_rank if config.lora_alpha is None else config.lora_alpha
    lora = LoraConfig(task_type="CAUSAL_LM", r=config.lora_rank, lora_alpha=alpha, target_modules="all-linear")
    linears = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    # Some routers of experts are linear layers that return their choices too, which peft can't add to.
    left_out = [re.escape(name) for name, module in linears.items() if type(module).__name__.endswith("Router")]
    lora.exclude_modules = "|".join(left_out + [TOWER_MODULES] * any(map(is_in_tower, linears))) or None
    # peft draws the adapter on the CPU, whatever the model's device.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        try:
            return get_peft_model(model, lora, revision=(config.model_kwargs or {}).get("revision"))
        except ValueError as error:
            raise UsageError(
                f"peft can't adapt every linear layer of a {type(model).__name__} ({str(error).rstrip('.')}):"
                " pass a PeftModel with targets of your own, and leave lora_rank unset"
            ) from error


def _untie_adapters(model: Any) -> None:
    """peft ties the head's LoRA to the embedding's as two parameters on one memory, which a cast or a move parts.

    Loading would tie them again and drop one, so the adapter is made to say that they are two.
    """
    for lora in getattr(model, "peft_config", {}).values():
        if not (heads := getattr(lora, "target_modules_to_tie", None)):
            continue
        head = model.get_output_embeddings()
        head.kwargs.pop("tied_adapter", None)  # Views of the embedding's, which can't be copied.
        for weight in head.parameters():
            if weight.requires_grad:
                weight.data = weight.data.clone(memory_format=torch.contiguous_format)
        targets = lora.target_modules
        lora.target_modules = "|".join([targets, *heads]) if isinstance(targets, str) else {*targets, *heads}
        lora.ensure_weight_tying, lora.target_modules_to_tie = False, None
        remark("note: despite ensure_weight_tying, LoRA on the embedding and on the head start equal and train apart")


def frozen_copy(model: Any) -> Any:
    """The model as it is now. Only weights that train take memory: the others are shared."""
    trained = trained_weights(model)
    shared = {id(weight): weight for name, weight in model.named_parameters() if name not in trained}
    # With their layers: in 8 bits, bitsandbytes moves a weight's scales to the first layer that runs it.
    layers = [layer for layer in model.modules() if list(layer.parameters(recurse=False))]
    shared |= {id(layer): layer for layer in layers if all(id(x) in shared for x in layer.parameters())}
    copied = copy.deepcopy(model, shared)
    for name in trained:
        copied.get_parameter(name).requires_grad_(False)
    return copied

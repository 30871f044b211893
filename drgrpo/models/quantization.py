"""Cast without its scales, a quantized weight runs, and computes nonsense. So it is dequantized, or never touched."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..utils.errors import UsageError
from .nf4 import NF4_SETTINGS


def dequantizing(config: Any) -> dict[str, Any]:
    """The arguments with which `from_pretrained` gives plain weights, if it can."""
    stated = _stated(config)
    if not stated:
        return {}
    from transformers.quantizers import AutoQuantizationConfig

    settings = AutoQuantizationConfig.from_dict(stated)
    if not hasattr(settings, "dequantize"):
        return {}
    settings.dequantize = True
    return {"quantization_config": settings}


def quantizing(config: Any) -> dict[str, Any]:
    """The arguments with which `from_pretrained` gives weights in NF4."""
    stated = _stated(config)
    if not stated:
        from transformers import BitsAndBytesConfig

        return {"quantization_config": BitsAndBytesConfig(**NF4_SETTINGS)}
    if not (stated.get("load_in_4bit") and stated.get("bnb_4bit_quant_type") == "nf4"):
        raise UsageError(
            "load_in_4bit needs an unquantized checkpoint or one in NF4, and this has another quantization"
        )
    return {}


def check_scales_were_used(unused_keys: Iterable[str]) -> None:
    """A checkpoint may be quantized though its configuration does not say so, or says it of another format."""
    if scales := [key for key in unused_keys if "weight_scale" in key or key.endswith((".scales", ".SCB"))]:
        raise ValueError(f"they are quantized, and transformers has left out their scales, such as {min(scales)}")


def is_quantized(model: Any) -> bool:
    """By a method that transformers runs."""
    return getattr(model, "hf_quantizer", None) is not None


def check_quantization(model: Any) -> None:
    """Weights may stay quantized if transformers passes gradients through them, and `cast` leaves them whole."""
    weights = dict(model.named_parameters())
    if is_quantized(model) and model.hf_quantizer.is_trainable:
        signs = [name for name, weight in weights.items() if weight.is_floating_point() and weight.dtype.itemsize == 1]
    else:
        signs = [name for name, weight in weights.items() if _looks_quantized(weight)]
        signs += [name for name, module in model.named_modules() if hasattr(module, "_packed_params")]  # torch.ao's
        # With a method that it does not know, transformers has cast the weights already, and only this tells.
        signs += ["its quantization_config"] * bool(_stated(model.config))
    if signs:
        raise UsageError(
            f"the model is quantized (see {signs[0]}) in a way that can't be trained:"
            " give its name, so that it is dequantized if it can be, or load an unquantized checkpoint"
        )


def cast(weight: nn.Parameter, dtype: torch.dtype) -> None:
    """In place. bitsandbytes may pack its four-bit codes in a tensor of floats."""
    if weight.is_floating_point() and not hasattr(weight, "quant_state"):
        weight.grad, weight.data = None, weight.data.to(dtype)


def _stated(config: Any) -> Any:
    holders = config, config.get_text_config()
    return next(filter(None, (getattr(holder, "quantization_config", None) for holder in holders)), None)


def _looks_quantized(weight: nn.Parameter) -> bool:
    return weight.dtype.itemsize == 1 or type(weight).__module__.startswith(("torchao", "bitsandbytes", "optimum"))

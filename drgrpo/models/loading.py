"""Models and tokenizers by name or folder, with a one-line error for each way that fails."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    logging,
)
from transformers.utils import cached_file

from ..utils.errors import UsageError
from .limits import positions_of
from .nf4 import pin_4bit_layers
from .quantization import check_quantization, check_scales_were_used, dequantizing, quantizing

Kwargs = Mapping[str, Any]
"""Arguments of `from_pretrained`."""

# How to reach a repository, and which of its files are meant. Other arguments are for the model alone.
_ACCESS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
_PLACE = ("revision", "subfolder")
_FOR_TOKENIZER = (*_ACCESS, *_PLACE, "trust_remote_code", "code_revision", "gguf_file")
# Beside a vision tower, these are in a `language_model`.
_TEXT_MODELS_WEIGHT = re.compile(r"(?<!language_model)(?<!text_model)[./]model\.(layers|embed_tokens|norm)\.")


def load_config(name: str, kwargs: Kwargs | None = None) -> PretrainedConfig:
    """Reads no weights, so it is the quick way to learn that a model can't be reached."""
    source = _source(name, kwargs)
    name, kwargs = _adapter_base(*source) or source
    if name.startswith(("/", ".", "~")) and not Path(name).is_dir():
        raise UsageError(f"model {name!r} is not a folder: give one that save_pretrained wrote, or a hub name")
    fix = "check the name, the network and your login, or give a local folder"
    if Path(name).is_dir():
        fix = "give a folder that save_pretrained wrote, such as a finished run's final/"
    # These two say how to load the weights, and would replace what the configuration says of them.
    kwargs = {key: value for key, value in kwargs.items() if key not in ("dtype", "quantization_config")}
    with _explained(f"can't load model {name!r}", fix):
        return AutoConfig.from_pretrained(name, **kwargs)


def load_tokenizer(name: str, kwargs: Kwargs | None = None) -> PreTrainedTokenizerBase:
    fix = "save one in the model's folder, or pass processing_class"
    if not name:
        raise UsageError("the model was not loaded by name, so its tokenizer can't be found: pass processing_class")
    name, kwargs = _source(name, kwargs)
    if (base := _adapter_base(name, kwargs)) and not _find(name, "tokenizer_config.json", kwargs):
        name, kwargs = base
    with _explained(f"can't load a tokenizer from {name!r}", fix):
        tokenizer = AutoTokenizer.from_pretrained(name, **_only(_FOR_TOKENIZER, kwargs))
    # Given no vocabulary file, transformers builds a tokenizer that knows its special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"{name!r} has no tokenizer: {fix}")
    return tokenizer


def load_model(
    name: str, kwargs: Kwargs | None = None, in_4bit: bool = False, trained: Iterable[str] = ()
) -> PreTrainedModel:
    """On the CPU and in the checkpoint's precision, by default. An adapter gives a trainable `PeftModel`.

    transformers puts a model in 4 bits on the current GPU, where it quantizes one weight at a time. `trained` are
    the names of stored weights that it must take, which may be those of its text model alone.
    """
    name, kwargs = _source(name, kwargs)
    base = _adapter_base(name, kwargs)
    if base is None:
        return _load_weights(name, kwargs, _are_of_a_text_model(trained), in_4bit)
    from peft import PeftModel, load_peft_weights

    with _explained(f"can't load the adapter in {name!r}", "give a complete one, beside the base it was trained on"):
        # Given a hub name, peft looks in the wrong subfolder when it is offline.
        weights = _find(name, "adapter_model.safetensors", kwargs) or _find(name, "adapter_model.bin", kwargs)
        if weights is None:
            raise ValueError("it has no adapter_model.safetensors")
        folder = Path(weights).parent
        is_text_only = _are_of_a_text_model(load_peft_weights(str(folder), device="cpu"))
        return PeftModel.from_pretrained(_load_weights(*base, is_text_only, in_4bit), folder, is_trainable=True)


def load_base(name: str, revision: str | None, kwargs: Kwargs, is_text_only: bool) -> PreTrainedModel | None:
    """The base of an adapter that names it so, if it is on this machine. Of `kwargs`, an adapter records none."""
    allowed = _only(("cache_dir", "trust_remote_code", "code_revision"), kwargs)
    with suppress(UsageError):
        return _load_weights(*_source(name, allowed | {"revision": revision, "local_files_only": True}), is_text_only)
    return None


def of_another_model(kwargs: Kwargs | None) -> Kwargs:
    """Those that say how to reach a repository and whether to trust it, and not which of its files are meant."""
    return _only((*_ACCESS, "trust_remote_code"), kwargs or {})


def check_positions(config: PretrainedConfig, length: int) -> None:
    """The engine's own limit, which would otherwise stop a run at the step that draws a long prompt."""
    limit = positions_of(config)
    if length > limit:
        raise UsageError(
            f"the longest prompt and a completion make {length} tokens, and the model has {limit:.0f} positions:"
            " lower max_prompt_length or max_completion_length"
        )


def hide_progress_bars() -> None:
    logging.disable_progress_bar()


def located(name: str) -> str:
    """A folder's absolute path: an adapter records it as its base, and may be loaded from anywhere."""
    folder = os.path.expanduser(name)
    return os.path.abspath(folder) if os.path.isdir(folder) else name


def _source(name: str, kwargs: Kwargs | None) -> tuple[str, Kwargs]:
    # Left unset, trust_remote_code asks at the terminal.
    name, arguments = located(name), {"trust_remote_code": False, **(kwargs or {})}
    if os.path.isdir(name):  # An adapter can name a folder as its base, but no subfolder.
        name = os.path.normpath(os.path.join(name, arguments.pop("subfolder", None) or ""))
    dtypes = arguments.pop("dtype", None), arguments.pop("torch_dtype", None)
    # A run's record holds `torch.bfloat16` as text.
    arguments["dtype"] = str(next(filter(None, dtypes), "auto")).removeprefix("torch.")
    return name, arguments


def _load_weights(name: str, kwargs: Kwargs, is_text_only: bool = False, in_4bit: bool = False) -> PreTrainedModel:
    config = load_config(name, kwargs)
    loader = AutoModelForCausalLM if is_text_only else _loader_of(config)
    with _explained(f"can't load the weights of {name!r}", "give a complete, unquantized causal language model"):
        kwargs = {**kwargs, **(quantizing if in_4bit else dequantizing)(config), "output_loading_info": True}
        model, report = loader.from_pretrained(name, **kwargs)
        check_scales_were_used(report["unexpected_keys"])
        if missing := report["missing_keys"]:  # transformers has filled them with random numbers.
            raise ValueError(f"{len(missing)} are missing, such as {min(missing)}")
    check_quantization(model)
    pin_4bit_layers(model)
    return model


def _are_of_a_text_model(weight_names: Iterable[str]) -> bool:
    return any(map(_TEXT_MODELS_WEIGHT.search, weight_names))


def _loader_of(config: PretrainedConfig) -> Any:
    """`AutoModelForCausalLM` may leave a vision tower out, and what was then saved would not load as the original."""
    if config.get_text_config() is config or config.is_encoder_decoder:
        return AutoModelForCausalLM
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if whole is None or whole.__name__ not in (config.architectures or ()):
        return AutoModelForCausalLM
    # Others can't do without an image, or read their prompt both ways.
    is_causal = getattr(config.get_text_config(), "use_bidirectional_attention", None) in (None, False, "vision")
    return AutoModelForImageTextToText if whole.main_input_name == "input_ids" and is_causal else AutoModelForCausalLM


def _adapter_base(name: str, kwargs: Kwargs) -> tuple[str, Kwargs] | None:
    """A revision or a subfolder is the adapter's own, which names its base's revision itself."""
    path = _find(name, "adapter_config.json", kwargs)
    if path is None:
        return None
    with _explained(f"can't read {path}", "give an adapter that peft saved"):
        adapter = json.loads(Path(path).read_bytes())
    if not (base := adapter.get("base_model_name_or_path")):
        raise UsageError(f"{path} names no base model: set its base_model_name_or_path")
    return located(base), {**kwargs, "subfolder": "", "revision": adapter.get("revision")}


def _find(name: str, file: str, kwargs: Kwargs) -> str | None:
    """If the repository itself can't be reached, loading from it will say why."""
    with suppress(OSError, ValueError):
        return cached_file(name, file, **_only((*_ACCESS, *_PLACE), kwargs))
    return None


def _only(keys: tuple[str, ...], kwargs: Kwargs) -> dict[str, Any]:
    return {key: kwargs[key] for key in keys if key in kwargs}


@contextmanager
def _explained(failure: str, fix: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, TypeError, AttributeError, ImportError, RuntimeError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            fix = """if you trust its code, set model_kwargs to {"trust_remote_code": true}"""
        elif isinstance(error, ImportError) and "bitsandbytes" in str(error):
            fix = "pip install 'drgrpo[bitsandbytes]'"
        elif isinstance(error, torch.OutOfMemoryError):  # A model is quantized on the GPU, before any plan is made.
            fix = "free some memory, or choose a smaller model or a larger GPU"
        elif isinstance(error, TypeError | AttributeError):
            fix = "check model_kwargs, and the model's config.json"
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UsageError(f"{failure} ({cause}): {fix}") from error

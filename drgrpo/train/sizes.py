"""What each part of a job would take on one GPU, in bytes. Only shapes are read, before the model moves there."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..config import Config
from ..models.checks import why_not_plain
from ..models.spec import ModelSpec, describe
from ..models.towers import is_in_tower, trained_weights
from ..rollout.capacity import Capacity, Costs, costs_of, prefill_bytes
from ..rollout.scheduler import PREFILL_TOKENS
from ..update.footprint import Passes, adapter_rank, dequantized_bytes, is_in_four_bits
from ..update.forward import why_not_packable
from ..update.lora import adapter_sizes
from ..update.shards import assign

# A code of four bits, a byte for the scale of every 64, and a float32 for every 256 of those.
_FOUR_BITS = 1 / 2 + (1 + 4 / 256) / 64
# A refusal sizes one model many times, and peft takes a second to answer.
_adapters_of_rank_one: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Workload:
    """A job, as far as memory goes."""

    model: Any
    config: Config
    dtype: torch.dtype
    device: torch.device
    prompt_length: int
    """Of the longest."""
    processes: int = 1
    teacher: Any = None
    rolls_out: bool = True
    in_four_bits: bool = False
    """As if the model had been loaded so."""

    @property
    def prompts(self) -> int:
        """The most that a process has in a step."""
        return -(-self.config.prompts_per_step // self.processes)

    @property
    def longest(self) -> int:
        return self.prompt_length + self.config.max_completion_length

    def with_settings(self, **settings: Any) -> "Workload":
        return replace(self, config=replace(self.config, **settings))


class EngineSizes(NamedTuple):
    copies: int
    """Of the weights that it merges or dequantizes."""
    costs: Costs
    graphs: int
    """What those of prefill keep. The memory of a decode step is in `costs.row`."""
    filled: Capacity
    """When every row of a step reaches its limit."""

    @property
    def wanted(self) -> Capacity:
        return self.filled.rounded()


class Sizes(NamedTuple):
    held: dict[str, int]
    """For the whole run, by name."""
    engine: EngineSizes | None
    """None without fused rollouts. transformers' loop keeps nothing between two, and shrinks to what there is."""
    passes: Passes
    teacher: Passes | None
    longest: int
    """The tokens of a row at its limit."""
    total: int
    """Those of a step, with every row at its limit."""

    @classmethod
    def of(cls, work: Workload) -> "Sizes":
        config, trained = work.config, _trained_sizes(work)
        packed = _would_be_packed(work)
        saved = sum(weight.numel() * (work.dtype.itemsize - _FOUR_BITS) for weight in packed)
        trained_bytes = sum(trained) * work.dtype.itemsize
        held = {
            "weights": weight_bytes(work.model, work.dtype) - int(saved) + trained_bytes * bool(config.lora_rank),
            "optimizer": _optimizer_bytes(trained, work),
            # Under a new adapter, the reference is the model with that turned off.
            "reference": trained_bytes * bool(config.beta and not config.lora_rank),
            "teacher": weight_bytes(work.teacher, work.dtype) if config.teacher else 0,
        }
        scratch = max((weight.numel() for weight in packed), default=0) * work.dtype.itemsize
        passes = _passes(work.model, work)
        return cls(
            {name: size for name, size in held.items() if size},
            _engine_sizes(work, scratch),
            replace(passes, fixed=passes.fixed + scratch),
            _passes(work.teacher, work) if config.teacher else None,
            work.longest,
            work.prompts * (work.prompt_length + config.num_generations * config.max_completion_length),
        )


def weight_bytes(model: nn.Module, dtype: torch.dtype) -> int:
    """Once it is cast to `dtype`, which leaves quantized weights as they are."""
    cast = (x.numel() * dtype.itemsize if _is_cast(x) else _stored_bytes(x) for x in model.parameters())
    return sum(cast) + sum(buffer.nbytes for buffer in model.buffers())


def bytes_on(device: torch.device, model: nn.Module) -> int:
    """What is there already."""
    tensors = [*model.parameters(), *model.buffers()]
    return sum(
        _stored_bytes(x) for x in tensors if x.device.type == device.type and device.index in (None, x.device.index)
    )


def _is_cast(weight: torch.Tensor) -> bool:
    return weight.is_floating_point() and not is_in_four_bits(weight)


def _stored_bytes(tensor: Any) -> int:
    """With any scales, and with theirs if those are quantized too."""
    total, state = tensor.nbytes, getattr(tensor, "quant_state", None)
    while state is not None:
        total, state = total + state.absmax.nbytes, state.state2
    return total


def _linear_layers(model: Any) -> dict[str, Any]:
    """Those that are quantized and, outside a tower, adapted. GPT-2's are of a class of its own."""
    layers = {name: x for name, x in model.named_modules() if isinstance(x, nn.Linear) or type(x).__name__ == "Conv1D"}
    head = model.get_output_embeddings()
    return {name: layer for name, layer in layers.items() if layer is not head and ".lora_" not in name}


def _would_be_packed(work: Workload) -> list[torch.Tensor]:
    layers = _linear_layers(work.model) if work.in_four_bits else {}
    return [layer.weight for layer in layers.values() if _is_cast(layer.weight)]


def _trained_sizes(work: Workload) -> list[int]:
    if not (rank := work.config.lora_rank):
        return [weight.numel() for weight in trained_weights(work.model).values()]
    # Experts are stacks of matrices, which peft adapts in some architectures and not in others.
    if any(weight.ndim == 3 and ".experts." in name for name, weight in work.model.named_parameters()):
        if work.model not in _adapters_of_rank_one:
            _adapters_of_rank_one[work.model] = adapter_sizes(work.model, Config(lora_rank=1))
        return [rank * size for size in _adapters_of_rank_one[work.model]]
    layers = [layer for name, layer in _linear_layers(work.model).items() if not is_in_tower(name)]
    shapes = [(x.in_features, x.out_features) if isinstance(x, nn.Linear) else x.weight.shape for x in layers]
    return [rank * side for shape in shapes for side in shape]


def _optimizer_bytes(trained: list[int], work: Workload) -> int:
    """Every float32 gradient, and the largest share of the masters and moments. A float32 weight is its own master."""
    sizes, shares = {str(index): size for index, size in enumerate(trained)}, Counter[int]()
    for name, rank in assign(sizes, work.processes if work.config.shard_optimizer else 1).items():
        shares[rank] += sizes[name]
    return 4 * sum(trained) + (8 if work.dtype == torch.float32 else 12) * max(shares.values(), default=0)


def _passes(model: Any, work: Workload) -> Passes:
    is_stock = work.config.implementation == "stock"
    if is_stock or why_not_packable(model):
        # Only a pass tells whether the head can work in chunks, and most can.
        return Passes.padded(model, work.config, work.dtype, work.device, is_chunked=not is_stock)
    return Passes.packed(model, work.config, work.dtype, work.device)


def _engine_sizes(work: Workload, scratch: int) -> EngineSizes | None:
    config = work.config
    if not work.rolls_out or config.implementation == "stock" or why_not_plain(work.model, work.longest):
        return None
    spec = describe(work.model)
    costs, groups = costs_of(spec.shape, work.dtype), (work.prompts, config.num_generations)
    filled = Capacity.for_groups(*groups, work.prompt_length, config.max_completion_length, has_states=costs.state > 0)
    copies = _copied_values(spec, work) * work.dtype.itemsize + scratch + dequantized_bytes(work.model, work.dtype)
    return EngineSizes(copies, costs, prefill_bytes(spec.shape, work.dtype, PREFILL_TOKENS), filled)


def _copied_values(spec: ModelSpec, work: Workload) -> int:
    """Of the products that take in a norm's gains or an adapter. Of quantized ones, only the adapters are copied."""
    total = spec.head.weight.numel() * hasattr(spec.head, "lora_A")
    for layer in spec.layers:
        for joined in (layer.qkv, layer.gate_up, (layer.output,), (layer.down,)):
            rank = sum(adapter_rank(product, work.config) for product in joined)
            rows, columns = sum(product.out_features for product in joined), joined[0].in_features
            if work.in_four_bits or any(is_in_four_bits(product.weight) for product in joined):
                total += rank * (rows + columns)
            elif rank or joined in (layer.qkv, layer.gate_up):
                total += rows * columns
    return total

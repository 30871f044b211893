"""A model's decoder layers, run over packed prompts and completions. The model itself is left as it is.

A plain layer is run by `layer.py`. Any other is transformers' own, under autograd, with our attention or
recurrence put in.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import AttentionInterface

from custom_ops.backends import leave_fast_path, triton_or_reference
from custom_ops.varlen import has_varlen_kernel

from ..models.checks import undescribed_option, why_intercepted
from ..models.spec import FAMILY_NAMES, LayerSpec, describe, family_of, trunk_of
from ..models.wrappers import causal_lm
from .layer import ByHand, PlainLayer, PlainNorm, is_plain, is_plain_norm
from .optimizer import MasterOptimizer
from .recurrent import PackedRecurrence, RecurrentLayout, why_not_recurred
from .varlen import Attention, Layout, MaskedLayout, Segment, VarlenLayout, gather, runs, to_device, varying

_ATTENTION_NAME = "drgrpo_packed"
# Inductor would fuse a norm's two gradients only past some number of tokens, and compile again there.
_INDUCTOR_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction_non_strict_mode": True}


def decoder_blocks(model: nn.Module) -> list[nn.Module]:
    """The modules that gradient checkpointing recomputes."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def why_not_packable(model: Any) -> str | None:
    if not family_of(model):
        return f"only {FAMILY_NAMES} are packed, not {type(causal_lm(model)).__name__}"
    if reason := undescribed_option(model):
        return reason
    spec = describe(model)
    if type(spec.head) is not nn.Linear or spec.head.bias is not None:
        return "the output layer has an adapter or a bias"
    if any(
        adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None)
        for adapter in getattr(model, "peft_config", {}).values()
    ):
        return "the adapter reads or extends the prompt"
    if any("forward" in vars(module) for layer in spec.layers for module in (layer.module, layer.mixer)):
        return "another library has replaced the layers' forward"
    for layer in spec.layers:
        if layer.recurrence and (reason := why_not_recurred(layer.recurrence)):
            return reason
    base = causal_lm(model)
    for module in (base, base.model, trunk_of(base), spec.embedding, spec.head, *(x.module for x in spec.layers)):
        if reason := why_intercepted(module, is_whole_model=module is base):
            return f"its {type(module).__name__} {reason}"
    return None


class PackedLayer:
    """One layer, by hand while it is plain."""

    def __init__(self, spec: LayerSpec, twin: Any, plain: PlainLayer | None, compiled: bool) -> None:
        self.spec, self._twin, self.plain, self._compiled = spec, twin, plain, compiled

    def __call__(self, hidden: Tensor, rope: list[Tensor], layout: Any, checkpointing: bool) -> Tensor:
        trains = torch.is_grad_enabled()
        if plain := self.plain:
            if not trains:
                return plain.forward(hidden.contiguous(), rope, layout, False)[0]
            return ByHand.apply(hidden, lambda x: plain.forward(x, rope, layout, True), checkpointing)
        run_layer = _compiled_steps()[0] if self._compiled else _run_layer
        if checkpointing and trains:
            run_layer = functools.partial(checkpoint, run_layer, use_reentrant=False, preserve_rng_state=False)
        return run_layer(self._twin, varying(hidden, 0), rope, layout)


class PackedDecoder:
    """The model between its embedding and its head. If `compiled`, every layer of attention is transformers' own."""

    def __init__(self, model: Any, compiled: bool, sums: MasterOptimizer) -> None:
        spec = describe(model)
        self.embedding, self.embedding_scale, self.head = spec.embedding, spec.embedding_scale, spec.head
        self._compiled = compiled
        self._ropes = [rope for rope in spec.ropes if rope]
        weight = self.head.weight
        sizes = {layer.heads[2] for layer in spec.layers if not layer.recurrence}
        self._has_kernel = all(has_varlen_kernel(weight.device, weight.dtype, size) for size in sizes)
        kernels = triton_or_reference("rowwise", weight.device)

        AttentionInterface.register(_ATTENTION_NAME, _attention)
        config = copy.deepcopy(spec.config)
        config._attn_implementation = _ATTENTION_NAME
        self.layers = []
        for layer in spec.layers:
            # fla-core keeps the compiler out of its kernels.
            is_compiled = compiled and not layer.recurrence
            plain = PlainLayer(layer, kernels, sums) if not is_compiled and is_plain(layer) else None
            if weight.is_cuda and not (plain or compiled):
                leave_fast_path("a layer is not plain, so the update runs it uncompiled: compile_layers may help")
            self.layers.append(PackedLayer(layer, _twin(layer, config), plain, is_compiled))
        self._norm = spec.norm.module
        self._plain_norm = PlainNorm(spec.norm, kernels, sums) if not compiled and is_plain_norm(spec.norm) else None

    def __call__(self, embedded: Tensor, segments: Sequence[Segment], wanted: np.ndarray, recomputes: bool) -> Tensor:
        """Final hidden states at the places `wanted`, from the embeddings [tokens, hidden] that `segments` cover."""
        return self._run(self.layers, embedded, segments, wanted, recomputes)

    def rehearse(self, trains: bool) -> None:
        """Take two tokens through one plain layer of each kind, and back if the model `trains`."""
        # A recurrence would really run, and fla-core would tune its kernels for these two tokens.
        layers = [layer for layer in self.layers if layer.plain and not layer.spec.recurrence]
        kinds = {(x.spec.heads, x.spec.window, x.spec.rope, x.spec.down.in_features): x for x in layers}
        if not kinds or not self._plain_norm:
            return
        embedded = self.head.weight.new_zeros(2, self.head.in_features)
        with torch.set_grad_enabled(trains), torch.autograd.set_multithreading_enabled(False):
            hidden = self._run(list(kinds.values()), embedded, [Segment(range(2))], np.arange(2), False)
            if trains:
                hidden.backward(hidden.detach())

    def _run(
        self,
        layers: Sequence[PackedLayer],
        hidden: Tensor,
        segments: Sequence[Segment],
        wanted: np.ndarray,
        recomputes: bool,
    ) -> Tensor:
        device = hidden.device
        positions = runs([range(len(each.prefix), len(each.prefix) + len(each.own)) for each in segments])
        on_device = to_device(positions[None], device)
        tables: dict[Any, list[Tensor]] = {None: []}
        for rope in self._ropes:
            tables[rope] = [varying(table[0].contiguous(), 0) for table in rope(hidden, on_device)]
        layout: Layout
        if self._has_kernel:
            layout = VarlenLayout(segments, triton_or_reference("varlen", device))
        else:
            layout = MaskedLayout(segments, device)
        recurrence = next((layer.spec.recurrence for layer in layers if layer.spec.recurrence), None)
        recurrent_layout = recurrence and RecurrentLayout(segments, recurrence, device)
        # Autograd does not see a plain layer's weights, and reaches its backward pass only through its input.
        if torch.is_grad_enabled() and not hidden.requires_grad:
            hidden = hidden.detach().requires_grad_().clone()

        with _compiler_settings() if self._compiled else contextlib.nullcontext():
            for layer in layers:
                own_layout = recurrent_layout if layer.spec.recurrence else layout
                hidden = layer(hidden, tables[layer.spec.rope], own_layout, recomputes)
            places = to_device(wanted, device)
            if self._plain_norm:
                return gather(ByHand.apply(hidden, self._plain_norm.forward, False), places)
            return (_compiled_steps()[1] if self._compiled else _read_out)(self._norm, varying(hidden, 0), places)


def _twin(spec: LayerSpec, config: Any) -> Any:
    """A layer with the same weights and adapters, whose attention follows `config`."""
    twin, mixer = (
        copy.copy(spec.module),
        PackedRecurrence(spec.recurrence) if spec.recurrence else copy.copy(spec.mixer),
    )
    if not spec.recurrence:
        mixer.config, mixer.packed = config, Attention.of(spec)
    twin._modules = {name: mixer if module is spec.mixer else module for name, module in twin._modules.items()}
    twin.gradient_checkpointing = False
    return twin


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, layout: Layout, **_: Any) -> tuple[Tensor, None]:
    """transformers hands a layer's mask to this function unread, so the layout travels in its place."""
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return layout.attend(query, key, value, module.packed).unsqueeze(0), None


def _run_layer(layer: Any, hidden: Tensor, rope: list[Tensor], layout: Layout) -> Tensor:
    tables = tuple(table.unsqueeze(0) for table in rope) or None
    # The copy is free once compiled, and keeps the result from being a view, which costs host time at every call.
    return layer.forward(hidden.unsqueeze(0), attention_mask=layout, position_embeddings=tables).squeeze(0).clone()


def _read_out(norm: nn.Module, hidden: Tensor, wanted: Tensor) -> Tensor:
    return gather(norm(hidden), wanted)


@functools.cache
def _compiled_steps() -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """Weights are inputs of the graph, so one graph serves every layer."""
    compile = functools.partial(torch.compile, fullgraph=True, options=_INDUCTOR_OPTIONS)
    return compile(_run_layer), compile(_read_out)


@contextlib.contextmanager
def _compiler_settings() -> Iterator[None]:
    import torch._functorch.config

    with (
        # Every model in the process shares the two functions, and takes a graph to train and one for its reference.
        torch._dynamo.config.patch(recompile_limit=256),
        # The norms' and SwiGLU's results are cheap to recompute, and a third of what a layer would keep.
        torch._functorch.config.patch(ban_recompute_materialized_backward=False),
    ):
        yield

"""A hybrid's recurrent layers over a packed run, in which each prompt occurs once.

A completion's convolution reads its prompt's last tokens in place. The delta rule runs over all the prompts, and then
over all the completions, each from its prompt's last state. So the prompt's gradient is the sum over its group.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import custom_ops as ops

from ..models.checks import why_intercepted
from ..models.recurrence import DeltaRule, Recurrence
from ..utils.transfers import upload
from .optimizer import MasterOptimizer
from .varlen import Segment, runs


class RecurrentLayout:
    """Where each token's predecessors are. For the delta rule, the convolution puts all the prompts first."""

    def __init__(self, segments: Sequence[Segment], recurrence: Recurrence, device: torch.device) -> None:
        prompts, completions = ([x for x in segments if bool(x.prefix) == follows] for follows in (False, True))
        order = runs([each.own for each in (prompts + completions if recurrence.delta else segments)])
        sources = _predecessors(segments, recurrence.shape.taps)[order]
        self.conv_tables = [upload(x, device) for x in (sources, *ops.readers_of(sources))]
        if recurrence.delta:
            place_of = {prompt.own: place for place, prompt in enumerate(prompts)}
            self.prompt_of = upload(np.array([place_of[each.prefix] for each in completions], np.int64), device)
            self.order = upload(order, device)
            self.prompts, self.completions = _bounds(prompts, device), _bounds(completions, device)


def _predecessors(segments: Sequence[Segment], count: int) -> np.ndarray:
    """[tokens, count]: each token's place, after those of the tokens before it, or -1 where there is none."""
    tokens = segments[-1].own.stop
    # With one more entry, so that nothing comes before -1 either.
    previous = np.append(np.arange(tokens) - 1, -1)
    previous[[each.own.start for each in segments]] = [each.prefix[-1] if each.prefix else -1 for each in segments]
    columns = [np.arange(tokens)]
    while len(columns) < count:
        columns.append(previous[columns[-1]])
    return np.column_stack(columns[::-1])


def _bounds(segments: Sequence[Segment], device: torch.device) -> ops.Bounds:
    starts = np.cumsum([0, *(len(each.own) for each in segments)])
    return ops.Bounds(torch.from_numpy(starts), upload(starts, device))


def recur(x: Tensor, recurrence: Recurrence, layout: RecurrentLayout) -> Tensor:
    """From the first products, side by side, to the last one's input. Under autograd."""
    weight, bias, shape = recurrence.conv.weight.squeeze(1), recurrence.conv.bias, recurrence.shape
    if not (delta := recurrence.delta):
        return ops.packed_conv(x, weight, bias, *layout.conv_tables, gated=True)
    qkv, norm_gate, gates = x.split([shape.channels, shape.heads * shape.value_size, 2 * shape.heads], dim=1)
    qkv = ops.packed_conv(qkv, weight, bias, *layout.conv_tables, gated=False)
    heads = _delta_rule(qkv, gates.index_select(0, layout.order), delta, layout)
    # The gradient of a gather would be added atomically.
    heads = torch.empty_like(heads).index_copy_(0, layout.order, heads)
    return ops.gated_norm(heads, norm_gate.view(heads.shape), delta.norm.weight, delta.eps).flatten(1)


def _delta_rule(qkv: Tensor, gates: Tensor, delta: DeltaRule, layout: RecurrentLayout) -> Tensor:
    """Of tokens in the layout's order."""
    heads, value_size = len(delta.log_rate), len(delta.norm.weight)
    key_columns = (qkv.shape[1] - heads * value_size) // 2
    q, k, v = qkv.split([key_columns, key_columns, heads * value_size], dim=1)
    b, a = gates.chunk(2, dim=1)
    log_decay = -delta.log_rate.float().exp() * F.softplus(a.float() + delta.step_bias)
    q, k = (x.unflatten(1, (-1, delta.key_size)) for x in (q, k))
    inputs = q, k, v.unflatten(1, (heads, value_size)), log_decay, b.sigmoid()

    sizes = [int(bounds.on_host[-1]) for bounds in (layout.prompts, layout.completions)]
    of_prompts, of_completions = zip(*(x.split(sizes) for x in inputs), strict=True)
    out, states = ops.delta_rule(of_prompts, None, layout.prompts)
    if states is None or not sizes[1]:
        return out
    initial = states.index_select(0, layout.prompt_of)
    return torch.cat((out, ops.delta_rule(of_completions, initial, layout.completions)[0]))


def why_not_recurred(recurrence: Recurrence) -> str | None:
    """What `recur` would skip, since it calls only the products."""
    if type(recurrence.conv) is not nn.Conv1d:
        return "a convolution has an adapter"
    norms = [recurrence.delta.norm] if recurrence.delta else []
    if any(not type(norm).__module__.startswith("transformers.models.") for norm in norms):
        return "the norm of a delta net has been replaced"
    for module in (recurrence.module, recurrence.conv, *norms):
        if reason := why_intercepted(module, is_whole_model=False):
            return f"its {type(module).__name__} {reason}"
    return None


def kept_values(recurrence: Recurrence) -> int:
    """About what a token keeps for the backward pass: the first products, the convolution, and the rule's results."""
    shape = recurrence.shape
    return (
        sum(product.out_features for product in recurrence.inputs) + shape.channels + 4 * shape.heads * shape.value_size
    )


class PlainRecurrence:
    """`recur` inside a layer whose backward pass is written by hand."""

    def __init__(self, recurrence: Recurrence, sums: MasterOptimizer) -> None:
        self._recurrence, self._sums, self._weights = recurrence, sums, list(recurrence.conv.parameters())
        if delta := recurrence.delta:
            self._weights += delta.log_rate, delta.step_bias, delta.norm.weight

    def forward(self, x: Tensor, _rope: Any, layout: Any, keeps: bool) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        leaf = x.detach().requires_grad_(keeps)
        with torch.set_grad_enabled(keeps):
            out = recur(leaf, self._recurrence, layout)

        def backward(grad: Tensor) -> Tensor:
            weights = [weight for weight in self._weights if weight.requires_grad]
            x_grad, *weight_grads = torch.autograd.grad(out, [leaf, *weights], grad)
            for weight, weight_grad in zip(weights, weight_grads, strict=True):
                if (total := self._sums.gradient_of(weight)) is not None:
                    total.add_(weight_grad)
            return x_grad

        return out.detach(), backward


class PackedRecurrence(nn.Module):
    """`recur` inside one of transformers' layers, which hands over the layout as its mask."""

    def __init__(self, recurrence: Recurrence) -> None:
        super().__init__()
        self._recurrence = recurrence

    def forward(self, hidden_states: Tensor, attention_mask: RecurrentLayout, **_: Any) -> Tensor:
        x = torch.cat([product(hidden_states) for product in self._recurrence.inputs], dim=2)
        return self._recurrence.output(recur(x.squeeze(0), self._recurrence, attention_mask).unsqueeze(0))

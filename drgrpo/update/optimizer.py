"""AdamW on float32 master weights, behind working weights of any precision."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from custom_ops import accumulate
from custom_ops.accumulate import add_product

from ..config import Config
from ..models.quantization import cast
from ..models.towers import trained_weights
from ..utils.distributed import World
from .adamw import AdamW
from .shards import assign, is_sharded

# In floats. Fused kernels take their vectorised path only on aligned tensors.
_ALIGNMENT = 64


class MasterOptimizer:
    """Casts `model`'s parameters to `dtype`, and keeps a master and a float32 gradient for each trainable one.

    A step is `zero_gradients`, then `collect_gradients` after each backward pass, then `step`.

    Sharded, a rank has every working weight and gradient, and only its own share of the masters and moments. It also
    moves `model` to the world's device, a weight at a time, so that a float32 checkpoint is never there whole.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, config: Config, world: World) -> None:
        self._world, self._max_norm, self._is_float32 = world, config.max_grad_norm, dtype == torch.float32
        self.dtype, self.steps_begun = dtype, 0
        self.weights: dict[str, Tensor] = dict(trained_weights(model))
        """The working weights that train."""
        sizes = {name: weight.numel() for name, weight in self.weights.items()}
        self.owners = assign(sizes, world.size) if is_sharded(config, world) else {}
        """The rank that holds each one's master and moments. Empty if every rank holds all."""
        self.masters: dict[str, Tensor] = {}
        """Those that this rank holds."""
        # Parameters only: a buffer such as RoPE's frequencies must keep its precision.
        for name, weight in model.named_parameters():
            if name in self.owners:
                weight.data = world.broadcast(weight.data.to(world.device).contiguous())
            if name in self.weights and self.owners.get(name, world.rank) == world.rank:
                self.masters[name] = weight if self._is_float32 else weight.detach().to(torch.float32, copy=True)
            cast(weight, dtype)
        if self.owners:
            model.to(world.device)
        else:
            for master in self.masters.values():
                world.broadcast(master.detach())
        self.publish()

        # One buffer, so that one call clears it and one sums it over the ranks. Vectors come first, so that the weights
        # of q, k and v are neighbours, and so are their biases.
        self._starts, length = dict[Tensor, int](), 0
        for trained in sorted(self.weights.values(), key=Tensor.dim):
            self._starts[trained] = length
            length += -(-trained.numel() // _ALIGNMENT) * _ALIGNMENT
        self._buffer = next(iter(self.weights.values())).new_zeros(length, dtype=torch.float32)
        self._gradients = {
            x: self._buffer.narrow(0, self._starts[x], x.numel()).view(x.shape) for x in self.weights.values()
        }
        self._nonzero: set[Tensor] = set()
        self._joined: set[Tensor] = set()

        copies = {} if self._is_float32 else {master: self.weights[name] for name, master in self.masters.items()}
        self.adamw = AdamW(list(self.masters.values()), copies, config)

    def gradient_of(self, weight: Tensor) -> Tensor | None:
        """The float32 sum that a working weight's gradient is added to, or None if it is frozen."""
        self._nonzero.add(weight)
        return self._gradients.get(weight)

    def joint_gradient_of(self, weights: Sequence[Tensor]) -> Tensor | None:
        """Their sums joined along the first dimension, to add to at any step. None if they are not neighbours."""
        if len(weights) < 2 or any(weight not in self._starts for weight in weights):
            return None
        if any(self._starts[a] + a.numel() != self._starts[b] for a, b in itertools.pairwise(weights)):
            return None
        self._joined.update(weights)
        start, length = self._starts[weights[0]], sum(weight.numel() for weight in weights)
        return self._buffer.narrow(0, start, length).view(-1, *weights[0].shape[1:])

    def add_product(self, weight: Tensor, grad: Tensor, x: Tensor, scaling: float = 1) -> None:
        """Add the gradient of `weight` in `scaling * x @ weight.T`, given the result's. A frozen weight gets none."""
        if weight.requires_grad and (total := self._gradients.get(weight)) is not None:
            # A sum that is sure to be 0 need not be read. Autograd adds to a float32 weight's without a word.
            is_zero = not self._is_float32 and weight not in self._nonzero
            add_product(total, grad.t(), x, alpha=scaling, beta=0 if is_zero else 1)
            self._nonzero.add(weight)

    def add_rows(self, weight: Tensor, partial_sums: Tensor) -> None:
        """Add a gradient that is given as rows to be summed. A frozen weight gets none."""
        if weight.requires_grad and (total := self.gradient_of(weight)) is not None:
            total.add_(partial_sums.sum(0, dtype=torch.float32))

    def state_of(self, name: str) -> dict[str, Tensor]:
        """AdamW's step and moments for a master. Empty if another rank holds them."""
        return self.adamw.state[self.masters[name]] if name in self.masters else {}

    def zero_gradients(self) -> None:
        self._buffer.zero_()  # The GPU does this while the host is still packing the first micro-batch.
        self._nonzero = set(self._joined)
        for weight, total in self._gradients.items():
            # Autograd adds to a float32 weight's sum by itself.
            weight.grad = total if self._is_float32 else None

    @contextmanager
    def collecting_early(self) -> Iterator[None]:
        """Sharded, a gradient joins its sum as soon as autograd has it: all of them would take 2 bytes a parameter."""

        def collect(weight: Tensor) -> None:
            if weight.grad is not None:
                accumulate(self._gradients[weight], weight.grad)
                self._nonzero.add(weight)
                weight.grad = None

        with ExitStack() as hooks:
            for weight in self._gradients if self.owners and not self._is_float32 else ():
                hooks.enter_context(weight.register_post_accumulate_grad_hook(collect))
            yield

    def collect_gradients(self) -> None:
        """Move what autograd left on low-precision weights to the float32 sums."""
        if self._is_float32:
            self._nonzero.update(self._gradients)
            return
        sums, firsts = [], []
        for weight in self._gradients:
            if weight.grad is None:
                continue
            if weight in self._nonzero:
                self._gradients[weight].add_(weight.grad)
            else:
                # Across dtypes, copies share a launch and additions do not.
                sums.append(self._gradients[weight])
                firsts.append(weight.grad)
                self._nonzero.add(weight)
            weight.grad = None
        if sums:
            torch._foreach_copy_(sums, firsts)

    def step(self, learning_rate: float) -> Tensor:
        """Sum over the ranks, clip and apply. Returns the norm before clipping; if it is not finite, nothing moved."""
        self._world.reduce(self._buffer)
        norm = nn.utils.get_total_norm(list(self._gradients.values()))
        self._attach_gradients()
        # Both stay on the device, so that the step waits for no result.
        self.adamw.divisor, self.adamw.skip = (norm / self._max_norm).clamp(min=1), (~norm.isfinite()).float()
        for group in self.adamw.param_groups:
            group["lr"] = learning_rate
        self.steps_begun += 1
        self.adamw.step()
        self._share_weights()
        return norm

    def rehearse(self) -> None:
        """Call the step's kernel, and have it skip the step."""
        self._attach_gradients()
        self.adamw.divisor = self.adamw.skip = self._buffer.new_ones(())
        self.adamw.apply()
        self._buffer.zero_()

    @torch.no_grad()
    def publish(self) -> None:
        """Bring the working weights up to date with the masters, in place. Sharded, every rank must call."""
        if self.masters and not self._is_float32:
            torch._foreach_copy_([self.weights[name] for name in self.masters], list(self.masters.values()))
        self._share_weights()

    def _attach_gradients(self) -> None:
        for name, master in self.masters.items():
            master.grad = self._gradients[self.weights[name]]

    def _share_weights(self) -> None:
        for name, owner in self.owners.items():
            self._world.broadcast(self.weights[name].detach(), owner)

"""What a hybrid has in the place of attention in most layers. It keeps a state of a fixed size, and no keys."""

from typing import Any, NamedTuple

from torch import Tensor


class RecurrenceShape(NamedTuple):
    channels: int
    taps: int
    heads: int = 0
    """Of the delta rule, if there is one."""
    value_size: int = 0
    key_size: int = 0
    eps: float = 0.0

    @property
    def history(self) -> tuple[int, int]:
        """What the convolution remembers."""
        return self.taps - 1, self.channels

    @property
    def state(self) -> tuple[int, int, int]:
        """What the delta rule remembers, in float32."""
        return self.heads, self.value_size, self.key_size


class DeltaRule(NamedTuple):
    """As `custom_ops.gated_delta` computes it, and the gated RMSNorm on each head of its result."""

    log_rate: Tensor
    step_bias: Tensor
    key_size: int
    norm: Any
    eps: float


class Recurrence(NamedTuple):
    """Products, a short causal convolution, perhaps the gated delta rule, and a product.

    Without the delta rule, `inputs` give b, c and u, and `output` takes c * conv(b * u). With it they give qkv, which
    the convolution takes, then the norm's gate, and then the rule's two gates.
    """

    module: Any
    inputs: tuple[Any, ...]
    conv: Any
    output: Any
    delta: DeltaRule | None = None

    @property
    def shape(self) -> RecurrenceShape:
        channels, _, taps = self.conv.weight.shape
        if not (delta := self.delta):
            return RecurrenceShape(channels, taps)
        return RecurrenceShape(channels, taps, len(delta.log_rate), len(delta.norm.weight), delta.key_size, delta.eps)

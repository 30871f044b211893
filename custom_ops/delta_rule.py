"""The gated delta rule for training, under autograd. On a GPU the kernels are those of fla-core."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import backends
from .reference import delta_rule as reference

# Some earlier ones refuse the backward pass on Hopper with Triton 3.6, which builds one of their kernels wrongly.
_OLDEST_FLA = "0.6.2"
_LARGEST_KEY = 256


class Bounds(NamedTuple):
    """Where each of some runs of tokens starts, and where the last ends."""

    on_host: Tensor
    on_device: Tensor


def delta_rule(inputs: Sequence[Tensor], initial: Tensor | None, bounds: Bounds) -> tuple[Tensor, Tensor | None]:
    """The rule of `gated_delta`, over each run of tokens. The result has the shape of v.

    inputs: q and k [tokens, key heads, key size], v [tokens, heads, value size], and the decay's logarithm and beta
        [tokens, heads].
    initial: float32 [runs, heads, key size, value size]. Without it the runs start from zeros, and their last states
        are returned too.
    """
    q, k, v, log_decay, beta = inputs
    if kernel := _kernel_for(k):
        out, final = kernel(
            *(x[None] for x in inputs),
            initial_state=initial,
            output_final_state=initial is None,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=bounds.on_device,
            cu_seqlens_cpu=bounds.on_host,
        )
        return out.squeeze(0), final
    out, final = reference.delta_rule(q, k, v, log_decay, beta, initial, bounds.on_host.diff().tolist())
    return out, final if initial is None else None


def _kernel_for(k: Tensor) -> Callable | None:
    # Its products would round float32 to TF32, so for that precision plain PyTorch is the intended path.
    if k.dtype not in (torch.bfloat16, torch.float16) or backends.triton_or_torch(k.device) == "torch":
        return None
    kernel = _import_kernel() if k.shape[2] <= _LARGEST_KEY else f"fla-core takes heads of up to {_LARGEST_KEY}"
    if isinstance(kernel, str):
        backends.leave_fast_path(f"{kernel}, so the delta rule trains in plain PyTorch")
        return None
    return kernel


@functools.cache
def _import_kernel() -> Callable | str:
    """Or why there is none."""
    remedy = "`pip install 'drgrpo[fla]'`"
    try:
        import fla
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        from packaging.version import Version
    except ImportError as error:
        return f"fla-core can't be imported ({error}: {remedy})"
    if Version(fla.__version__) < Version(_OLDEST_FLA):
        return f"fla-core {fla.__version__} is older than {_OLDEST_FLA} ({remedy})"
    return chunk_gated_delta_rule

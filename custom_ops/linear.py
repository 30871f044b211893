"""A layer's matrix products, each with what stands next to it. For inference only.

Where `tiling` finds that it pays each is one CuteDSL kernel, and elsewhere cuBLAS's with Triton kernels around it.
The CuteDSL kernel reads `weight` and `bias` before the kernel ahead of it has ended, so that one must not write them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import backends, tiling
from .arguments import check, check_contiguous, is_aligned


@torch.library.custom_op("drgrpo::norm_linear", mutates_args=())
def norm_linear(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, gated: bool, gelu: bool = False) -> Tensor:
    """The product of the RMSNorm of `x` [rows, inner] with `weight` [columns, inner], which holds the norm's gains too.

    If `gated`, the columns are a gate's and then an up projection's, and the result is silu(gate) * up, or with
    `gelu` the same with GELU in its tanh form.
    """
    _check_product(x, weight, bias)
    if gated and len(weight) % 2:
        raise ValueError(f"a gated weight must have an even number of rows, not {len(weight)}")
    if chosen := _tiling("gated" if gated else "normed", x, weight):
        out = _new_result(x, weight, bias, eps, gated)
        if _launch(x, weight, bias, out, eps, chosen._replace(spec=chosen.spec._replace(gelu=gelu))):
            return out
    layers = backends.triton_or_reference("layers", x.device)
    product = F.linear(layers.rms_norm(x, None, eps), weight, bias)
    return layers.swiglu(product, gelu) if gated else product


@torch.library.custom_op("drgrpo::add_linear", mutates_args=("residual",))
def add_linear(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor) -> None:
    """Add the product of `x` [rows, inner] with `weight` [columns, inner] to a contiguous `residual`, in place."""
    _check_product(x, weight, bias)
    check("residual", residual, x.dtype, (len(x), len(weight)))
    check_contiguous(residual=residual)
    chosen = is_aligned(residual) and _tiling("added", x, weight)
    if chosen and _launch(x, weight, bias, residual, 0.0, chosen):
        return
    residual.addmm_(x, weight.T)
    if bias is not None:
        residual.add_(bias)


@torch.library.custom_op("drgrpo::plain_linear", mutates_args=())
def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The product alone, for a block that has a norm before its sum with the residual."""
    _check_product(x, weight, bias)
    if chosen := _tiling("added", x, weight):
        out = _new_product(x, weight, bias)
        if _launch(x, weight, bias, out, 0.0, chosen._replace(spec=chosen.spec._replace(adds=False))):
            return out
    return F.linear(x, weight, bias)


@plain_linear.register_fake
def _new_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


@norm_linear.register_fake
def _new_result(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, gated: bool, gelu: bool = False) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0] // (2 if gated else 1))


@add_linear.register_fake
def _(*_: Tensor | None) -> None:
    return None


def _check_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check("x", x, None, (len(x), x.shape[-1]))
    check("weight", weight, x.dtype, (len(weight), x.shape[1]))
    if bias is not None:
        check("bias", bias, x.dtype, (len(weight),))


def _launch(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, eps: float, chosen: tiling.Tiling) -> bool:
    """Whether the CuteDSL kernel took the call."""
    from .cute_kernels.linear import linear

    try:
        linear(x, weight, bias, out, eps, *chosen)
    except backends.BuildError as error:
        backends.after_cute(x.device, str(error))
        return False
    return True


def _tiling(kind: tiling.Kind, x: Tensor, weight: Tensor) -> tiling.Tiling | None:
    if not (x.is_cuda and x.dtype == torch.bfloat16 and len(x) and is_aligned(weight)):
        return None
    card = torch.cuda.get_device_properties(x.device)
    if card.major != 9:
        return None
    columns = len(weight) // (2 if kind == "gated" else 1)
    chosen = tiling.choose(kind, len(x), columns, x.shape[1], card.multi_processor_count)
    return chosen if chosen and backends.cute_or_next(x.device, None) == "cute" else None

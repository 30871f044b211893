"""Random NF4 weights, made without bitsandbytes. Run as a module, it calls every kernel for compute-sanitizer."""

import torch

import custom_ops
from custom_ops import NF4_BLOCK, SCALE_GROUP, Nf4


def nf4_weight(columns=136, inner=576, is_double=True, device="cpu"):
    """By default its last tile, its last split and its last group of scales are all ragged."""
    blocks = columns * inner // NF4_BLOCK
    tensors = [torch.randint(256, (columns, inner // 2), dtype=torch.uint8), torch.randn(16)]
    if is_double:
        groups = -(-blocks // SCALE_GROUP)
        tensors += torch.randint(256, (blocks,), dtype=torch.uint8), torch.rand(256), torch.rand(groups), torch.rand(())
    else:
        tensors += [torch.rand(blocks)]
    return Nf4(*(x.to(device) for x in tensors))


def every_case(rows=3, is_double=True, dtype=torch.float32, device="cpu"):
    weight, options = nf4_weight(is_double=is_double, device=device), {"dtype": dtype, "device": device}
    x, out = (torch.randn(rows, size, **options) for size in weight.shape[::-1])
    return {"dequantize_nf4": (torch.zeros(weight.shape, **options), *weight), "add_nf4_linear": (x, out, *weight)}


def call_every_kernel(device):
    for rows, is_double in ((70, True), (3, False)):
        for name, case in every_case(rows, is_double, torch.bfloat16, device).items():
            getattr(custom_ops, name)(*case)


if __name__ == "__main__":
    call_every_kernel("cuda")
    torch.cuda.synchronize()

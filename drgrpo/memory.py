"""How much GPU memory this process has used, and can still have."""

import torch

from .graphs import pooled_bytes


def free_bytes(device: torch.device) -> int:
    """With what the allocator has cached, and within any cap from `torch.cuda.set_per_process_memory_fraction`."""
    free, total = torch.cuda.mem_get_info(device)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), cap) - torch.cuda.memory_allocated(device)


def peak_bytes(device: torch.device) -> int:
    """The most that was allocated since the last reset, and what CUDA graphs hold."""
    return min(torch.cuda.max_memory_allocated(device) + pooled_bytes(device), torch.cuda.max_memory_reserved(device))

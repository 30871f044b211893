"""How much GPU memory this process can still have."""

import torch


def free_bytes(device: torch.device) -> int:
    """With what the allocator has cached, and within any cap from `torch.cuda.set_per_process_memory_fraction`."""
    free, total = torch.cuda.mem_get_info(device)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), cap) - torch.cuda.memory_allocated(device)

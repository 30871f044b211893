"""How much GPU memory this process has used, and can still have."""

import torch

from .cuda_graphs import pooled_bytes


def free_bytes(device: torch.device) -> int:
    """With what the allocator has cached, and within any cap from `torch.cuda.set_per_process_memory_fraction`."""
    taken = _bytes(device, "allocated", "current") + pooled_bytes(device)
    return _reservable_bytes(device, _bytes(device, "reserved", "current")) - taken


def gpu_free_bytes(device: torch.device) -> int | None:
    """None on a CPU, where nothing follows free memory: the order of a sum must be the same in a resumed run."""
    return free_bytes(device) if device.type == "cuda" else None


def empty_cache(device: torch.device) -> None:
    """Give back the allocator's blocks. A workspace of cuBLAS would keep the whole of one that it was cut from."""
    if device.type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


def peak_bytes(device: torch.device) -> int:
    """The most that was allocated since the last reset, and what CUDA graphs hold."""
    return min(_bytes(device, "allocated", "peak") + pooled_bytes(device), _bytes(device, "reserved", "peak"))


def _reservable_bytes(device: torch.device, reserved: int) -> int:
    free, total = torch.cuda.mem_get_info(device)
    return min(free + reserved, int(total * torch.cuda.get_per_process_memory_fraction(device)))


def _bytes(device: torch.device, kind: str, when: str) -> int:
    """As `torch.cuda.memory_allocated` and its kin, which sort all the allocator's statistics while the GPU idles."""
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    return statistics[f"{kind}_bytes"]["all"][when] if statistics else 0

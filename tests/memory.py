"""A GPU with a known amount of memory left, whatever earlier tests left behind."""

import gc
from contextlib import contextmanager

import torch


@contextmanager
def gpu_with_room_for(size):
    gc.collect()
    torch.cuda.empty_cache()
    # A live tensor keeps its whole segment reserved, and the rest of that would be room too.
    stream = torch.cuda.current_stream().cuda_stream
    segments = [x for x in torch.cuda.memory_snapshot() if x["stream"] == stream and not any(x["segment_pool_id"])]
    holes = [block["size"] for segment in segments for block in segment["blocks"] if block["state"] == "inactive"]
    plugs = [torch.empty(hole, dtype=torch.uint8, device="cuda") for hole in holes]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        plugs.clear()

"""Which layers share a page table, so that a page can be freed behind a window that other layers see past.

Layers with one window are split into sets of one size, and a row has a page table for each set. The n-th layers of all
the sets keep their keys and values in the same tensors. So a page that one table gives up will do for any other.
"""

from collections import Counter
from typing import NamedTuple

from ..models.spec import Shape

# Smaller sets leave fewer places empty, but each table is more work for the host.
_MOST_PADDING = 1 / 8


class Store(NamedTuple):
    """A pair of tensors for keys and values."""

    place: int
    kv_heads: int
    head_size: int


class Layout(NamedTuple):
    windows: list[float]
    """Of each table."""
    tables: list[int]
    """Of each layer. A recurrent one reads none."""
    stores: dict[int, Store]
    """By the index of a layer of attention."""


def layout_of(shape: Shape) -> Layout:
    layers = {index: layer for index, layer in enumerate(shape.layers) if not layer.recurrence}
    size = _set_size(list(Counter(layer.window for layer in layers.values()).values()))
    seen, sets = Counter[float](), dict[tuple[float, int], int]()
    tables, stores = [0] * len(shape.layers), {}
    for index, layer in layers.items():
        number, place = divmod(seen[layer.window], size)
        seen[layer.window] += 1
        tables[index] = sets.setdefault((layer.window, number), len(sets))
        stores[index] = Store(place, layer.kv_heads, layer.head_size)
    return Layout([window for window, _ in sets], tables, stores)


def _set_size(counts: list[int]) -> int:
    sizes = range(min(counts), 0, -1)
    return next(size for size in sizes if sum(-count % size for count in counts) <= _MOST_PADDING * sum(counts))

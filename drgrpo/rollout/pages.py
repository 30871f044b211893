"""The cache's pages: where a sequence's tokens lie in them, and who still needs each.

A sequence's slots run through its pages in order. Its prompt is padded on the left so that all but its last token fill
whole pages, which its siblings share and nobody writes again. Each sibling starts by decoding that last token.
A sequence has a page table for each of the model's sets of layers, side by side in one array [places, tables].
"""

import numpy as np

from custom_ops import PAGE_SIZE

from .sequence import Sequence

# No sequence is given this page. It fills the page tables' empty places.
SPARE_PAGE = 0


def first_slot(sequence: Sequence) -> int:
    return (1 - len(sequence.request.prompt)) % PAGE_SIZE


def pages_for(sequence: Sequence, length: int) -> int:
    """What it fills at this length. The last token has no keys and values until it is decoded."""
    return (first_slot(sequence) + length + PAGE_SIZE - 2) // PAGE_SIZE


def prompt_pages(sequence: Sequence) -> int:
    return pages_for(sequence, len(sequence.request.prompt))


def shared_pages(table: np.ndarray) -> np.ndarray:
    """How many leading places each row of [rows, places, ...] has in common with the row before it."""
    # No two rows are equal throughout, since each writes to a page of its own.
    return np.insert((table[1:] != table[:-1]).argmax(1), 0, 0, axis=0)


class PagePool:
    """Pages 1 to `count`, each with the number of sequences that hold it."""

    def __init__(self, count: int) -> None:
        self.references = np.zeros(1 + count, np.int64)
        # So a page table can be released as it is.
        self.references[SPARE_PAGE] = 1 << 62

    @property
    def free(self) -> int:
        return len(self.references) - int(np.count_nonzero(self.references))

    def take(self, count: int) -> np.ndarray:
        pages = np.flatnonzero(self.references == 0)[:count]
        self.references[pages] = 1
        return pages

    def share(self, pages: np.ndarray) -> None:
        self.references[pages] += 1

    def release(self, pages: np.ndarray) -> None:
        np.subtract.at(self.references, pages, 1)

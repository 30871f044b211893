"""How a GPU's memory is divided between the rollout and the update. It is arithmetic on sizes, and needs no device.

The engine's graphs are tied to the addresses of its cache and its weights, and recording them again takes a second or
more. So the engine keeps all that, with a smaller cache if need be, unless it would cost more than half of the cache.
"""

from typing import NamedTuple

from ..update.footprint import MicroBatches
from .sizes import Sizes

# For cuBLAS's workspaces, kernels that have yet to load, small tensors, and the allocator's rounding.
RESERVE = 512 << 20


class Plan(NamedTuple):
    sizes: Sizes
    memory: int
    cache: int
    """The bytes of the engine's cache and rows, in a step whose prompts are all of the longest."""
    is_ample: bool
    """Whether the engine can be left its default, half of what is free, and the update still run at full speed."""
    lends: bool = False
    """Whether the engine gives back all that it holds before each update."""

    @property
    def cache_limit(self) -> int | None:
        """The engine's `memory_budget`."""
        return None if self.is_ample or not self.sizes.engine else self.cache

    @property
    def engine_bytes(self) -> int:
        engine = self.sizes.engine
        return engine.copies + engine.graphs + self.cache if engine else 0

    @property
    def micro_batches(self) -> MicroBatches:
        """With every row at its limit. Each update chooses in the same way, from its own rows and what is free."""
        free = _spare(self.sizes, self.memory) - (0 if self.lends else self.engine_bytes)
        return self.sizes.passes.on_a_gpu(free, self.sizes.longest, self.sizes.total)


def least_bytes(sizes: Sizes) -> int:
    """The memory in which one row at a time is rolled out, and one trained on."""
    rollout = 0
    if engine := sizes.engine:
        rollout = engine.copies + engine.graphs + engine.wanted.least_bytes(engine.costs)
    return sum(sizes.held.values()) + RESERVE + max(rollout, _update_bytes(sizes, sizes.longest))


def make_plan(sizes: Sizes, memory: int) -> Plan | None:
    """None if the job does not fit in `memory` bytes."""
    if memory < least_bytes(sizes):
        return None
    passes, spare = sizes.passes, _spare(sizes, memory)
    fair_tokens = passes.fair_tokens(sizes.longest, sizes.total)
    least, fair = (_update_bytes(sizes, tokens) for tokens in (sizes.longest, fair_tokens))
    # Few rows reach a generous limit, so it does not count against ample memory that those would be recomputed.
    fastest = max(fair, passes.free_bytes_for(passes.fastest, passes.fair_tokens(0, sizes.total)))
    if not (engine := sizes.engine):
        return Plan(sizes, memory, 0, is_ample=spare >= fastest)

    room, one_row = spare - engine.copies - engine.graphs, engine.wanted.least_bytes(engine.costs)
    default = min(engine.wanted.bytes(engine.costs), (spare + RESERVE - engine.copies) // 2)
    if default >= one_row and room - default >= fastest:
        return Plan(sizes, memory, default, is_ample=True)

    alone = min(engine.wanted.bytes(engine.costs), room)
    # The update gets fair micro-batches, but no more than half of what one row on each side leaves.
    shared = min(alone, room - min(fair, least + (room - one_row - least) // 2))
    lends = room < one_row + least or 2 * shared < alone
    return Plan(sizes, memory, alone if lends else shared, is_ample=False, lends=lends)


def _spare(sizes: Sizes, memory: int) -> int:
    return memory - sum(sizes.held.values()) - RESERVE


def _update_bytes(sizes: Sizes, tokens: int) -> int:
    """The least for micro-batches of so many tokens. A teacher scores before the policy does, and needs only a row."""
    passes, teacher = sizes.passes, sizes.teacher
    own = passes.free_bytes_for(passes.leanest, tokens)
    return max(own, teacher.free_bytes_for(teacher.leanest, sizes.longest)) if teacher else own

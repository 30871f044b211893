"""The states of a hybrid's recurrent layers, and whose each is.

A state can't be shared, as a page can, or wound back. So a prompt keeps one for as long as it has pages, and each of
its sequences starts from a copy. A sequence with no siblings takes its prompt straight into its own.
"""

from .sequence import Request, Sequence

# Nobody is given this state. It is that before the first token, all zeros.
EMPTY_STATE = 0

Owner = Request | Sequence


def prompt_owner(sequence: Sequence) -> Owner:
    """Whose state its prompt goes into."""
    return sequence.request if sequence.has_siblings else sequence


class StatePool:
    """States 1 to `count`."""

    def __init__(self, count: int) -> None:
        self._owned: dict[Owner, int] = {}
        self._free = list(range(count, 0, -1))

    def __contains__(self, owner: Owner) -> bool:
        return owner in self._owned

    @property
    def free(self) -> int:
        return len(self._free)

    def of(self, owner: Owner) -> int:
        return self._owned.get(owner, EMPTY_STATE)

    def needed_by(self, sequence: Sequence) -> int:
        """How many more it takes to start, its prompt's included."""
        owners = {sequence, prompt_owner(sequence)} if len(sequence.request.prompt) > 1 else {sequence}
        return sum(owner not in self for owner in owners)

    def take(self, owner: Owner) -> int:
        if owner not in self._owned:
            self._owned[owner] = self._free.pop()
        return self._owned[owner]

    def release(self, *owners: Owner) -> None:
        self._free += [self._owned.pop(owner) for owner in owners if owner in self._owned]

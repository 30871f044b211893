"""One completion while it runs: its tokens so far, and whether its turn has ended. It knows nothing of the cache."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..trajectory import SamplingParams, Trajectory


@dataclass(frozen=True, eq=False)
class Request:
    """A prompt, and all else that its completions have in common. They share its place in the cache too."""

    prompt: np.ndarray
    params: SamplingParams
    stops: "Stops"
    keeps_cache: bool = False
    padding: tuple[int, ...] = ()
    """Ids that the model does not read, but that transformers' repetition penalty counts."""


class Sequence:
    """What `Engine.add` makes, and `Engine.step` hands back when its turn ends."""

    def __init__(self, request: Request, max_new_tokens: int, stream: int, has_siblings: bool = True) -> None:
        self.request, self.stream, self.has_siblings = request, stream, has_siblings
        self.length = self._turn_start = len(request.prompt)
        self.max_length = self.length + max_new_tokens
        self.has_ended = self._is_truncated = False

        self.tokens = np.zeros(self.max_length, np.int64)
        self.tokens[: self.length] = request.prompt
        self._sampled = np.zeros(self.max_length, bool)
        self._logprobs = np.zeros(self.max_length, np.float32)

    @property
    def room(self) -> int:
        """How many more tokens it can take, be they sampled or given."""
        return self.max_length - self.length

    @property
    def ends_with_eos(self) -> bool:
        return self.tokens[self.length - 1] in self.request.stops.eos_ids

    @property
    def min_position(self) -> int:
        """The position of the first token that an EOS id may follow."""
        least = self.request.params.min_new_tokens
        # An idle row is at position 0, and the sampler is quicker where no row is too short.
        return self._turn_start + least - 1 if least else 0

    def trajectory(self) -> Trajectory:
        """All of it so far."""
        end = self.length
        return Trajectory(
            self.tokens[:end], self._sampled[:end], self._logprobs[:end], self.request.params, self._is_truncated
        )

    def append_sampled(self, tokens: np.ndarray, logprobs: np.ndarray) -> None:
        """At least one token, of which only the last may be an EOS. Those after a stop string are left out."""
        start, end = self.length, self.length + len(tokens)
        self.tokens[start:end], self._sampled[start:end], self._logprobs[start:end] = tokens, True, logprobs
        stop = self.request.stops.find(self.tokens[:end], self._turn_start, start)
        self.length = stop or end
        self._is_truncated = not stop and not self.room
        self.has_ended = bool(stop) or self._is_truncated

    def append_given(self, tokens: np.ndarray) -> None:
        """Start another turn."""
        start, end = self.length, self.length + len(tokens)
        self.tokens[start:end], self._sampled[start:end], self._logprobs[start:end] = tokens, False, 0
        self.length = self._turn_start = end
        self.has_ended = False


class Stops:
    """What ends a turn before its limit: here, an EOS id."""

    has_strings = False
    """Whether a turn can end in a way that the device does not see."""

    def __init__(self, eos_ids: list[int]) -> None:
        self.eos_ids = set(eos_ids)

    def find(self, tokens: np.ndarray, turn_start: int, checked: int) -> int | None:
        """The length at which the turn ends, if it does. It did not within the first `checked` tokens."""
        return len(tokens) if tokens[-1] in self.eos_ids else None


class StringStops(Stops):
    """Or the token that completes a string in the turn's text."""

    has_strings = True

    def __init__(self, eos_ids: list[int], strings: tuple[str, ...], tokenizer: Any) -> None:
        super().__init__(eos_ids)
        self._strings, self._tokenizer, self._known_ids = strings, tokenizer, len(tokenizer)
        # A token is at least a byte. Two more cover a leading space that decoding drops.
        self._overlap = max(len(string.encode()) for string in strings) + 2

    def find(self, tokens: np.ndarray, turn_start: int, checked: int) -> int | None:
        start = max(checked - self._overlap, turn_start)
        if self._holds_string(tokens[start:]):
            return next(end for end in range(checked + 1, len(tokens) + 1) if self._holds_string(tokens[start:end]))
        return super().find(tokens, turn_start, checked)

    def _holds_string(self, tokens: np.ndarray) -> bool:
        # Ids past the tokenizer have no text.
        ids = tokens[tokens < self._known_ids].tolist()
        texts = [self._decode(ids)]
        if "\N{REPLACEMENT CHARACTER}" in texts[0][:1] + texts[0][-1:]:
            # An end may cut a character of up to four bytes, and some tokenizers then garble the bytes beside it.
            texts += [self._decode(ids[head : len(ids) - tail]) for head in range(4) for tail in range(4)]
        return any(string in text for text in texts for string in self._strings)

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def seen_places(sequences: Iterable[Sequence]) -> tuple[np.ndarray, np.ndarray]:
    """The rows and ids that the repetition penalty falls on."""
    ids = [np.array([*x.request.padding, *x.tokens[: x.length].tolist()]) for x in sequences]
    return np.repeat(np.arange(len(ids)), [len(row) for row in ids]), np.concatenate(ids)


def check_finite(logprobs: np.ndarray) -> None:
    if not np.isfinite(logprobs).all():
        raise FloatingPointError(
            "the model's logits are not finite: its weights hold NaN or inf, or its dtype overflows"
        )

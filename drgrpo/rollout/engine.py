"""The rollout engine: sequences go in at any time, and come back as they end."""

import contextlib
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import torch

import custom_ops

from ..models import checks, limits
from ..models.wrappers import causal_lm
from ..trajectory import Rollout, SamplingParams, Trajectory, to_rollout
from ..utils.errors import UsageError
from .arguments import make_requests, make_sequences, token_ids
from .fused import FusedLoop
from .sequence import Request, Sequence
from .stock import StockLoop


class Engine:
    """Samples groups of completions from a transformers or peft model, with its weights as they are at each call.

    `tokenizer` adds its EOS id and is needed for stop strings. `memory_budget` is the most bytes for the cache and the
    rows in flight: by default half of the GPU's free memory, or 4 GiB on a CPU. Only what the work can use is taken.
    """

    _rereads_at_rest = True

    def __init__(self, model: Any, tokenizer: Any = None, *, memory_budget: int | None = None) -> None:
        if not hasattr(causal_lm(model), "generate"):
            raise UsageError(
                f"Engine needs a causal language model, such as from AutoModelForCausalLM, not {model!r:.60}"
            )
        if memory_budget is not None and not (isinstance(memory_budget, int | float) and 0 < memory_budget < 2**63):
            raise UsageError(f"memory_budget must be a positive number of bytes or None, not {memory_budget!r}")
        self._model: Callable[[], Any] = lambda: model
        self._tokenizer, self._budget = tokenizer, None if memory_budget is None else max(int(memory_budget), 1)
        # Python's locks are not fair: with only the second, a loop of `step` would keep other threads out.
        self._next_in_line, self._lock = threading.RLock(), threading.RLock()
        # From `add` or `extend` until `step` hands them back, in order.
        self._sequences: dict[Sequence, None] = {}
        self._requests: weakref.WeakSet[Request] = weakref.WeakSet()
        # The one that runs the sequences. None until the next step has looked at the model again.
        self._loop: FusedLoop | StockLoop | None
        self._make_loops()

    def generate(
        self,
        prompt_ids: Iterable[Iterable[int]],
        n: int = 1,
        max_new_tokens: int | Iterable[int] = 256,
        temperature: float = 1.0,
        top_p: float = 1.0,
        *,
        top_k: int = 0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        min_new_tokens: int = 0,
        seed: int | None = None,
        eos_token_id: int | Iterable[int] | None = None,
        stop_strings: str | Iterable[str] = (),
        prompt_indices: Iterable[int] | None = None,
    ) -> Rollout:
        """`n` completions of each prompt, as padded tensors. See `add` and `SamplingParams` for the arguments."""
        params = SamplingParams(
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            min_new_tokens=min_new_tokens,
            eos_token_id=eos_token_id,
            stop_strings=stop_strings,
        )
        trajectories = self.sample(prompt_ids, n, max_new_tokens, params, seed=seed, prompt_indices=prompt_indices)
        model = self._model()
        return to_rollout(trajectories, limits.pad_id(model, self._tokenizer), next(model.parameters()).device)

    def sample(
        self,
        prompt_ids: Iterable[Iterable[int]],
        n: int = 1,
        max_new_tokens: int | Iterable[int] = 256,
        params: SamplingParams | None = None,
        *,
        seed: int | None = None,
        prompt_indices: Iterable[int] | None = None,
    ) -> list[Trajectory]:
        """`add` some sequences, and run them to their end. Any others run beside them."""
        with self._next_in_line, self._lock:
            sequences = self.add(prompt_ids, n, max_new_tokens, params, seed=seed, prompt_indices=prompt_indices)
            return self._run_out(sequences)

    def add(
        self,
        prompt_ids: Iterable[Iterable[int]],
        n: int = 1,
        max_new_tokens: int | Iterable[int] = 256,
        params: SamplingParams | None = None,
        *,
        seed: int | None = None,
        prompt_indices: Iterable[int] | None = None,
        keep_cache: bool = False,
    ) -> list[Sequence]:
        """Queue `n` sequences for each prompt. They run with dropout off and none of the checkpoint's settings.

        max_new_tokens: one limit, or one for each sequence, on all that follows the prompt.
        seed: None draws one from torch's generator.
        prompt_indices: the prompts' places in a larger batch, which select their random streams.
        keep_cache: whether a sequence that ends is paused with its cache, until `extend` or `drop`.
        """
        model, params = self._model(), SamplingParams() if params is None else params
        requests = make_requests(model, self._tokenizer, prompt_ids, params, keep_cache)
        return self._queue(make_sequences(model, requests, n, max_new_tokens, seed, prompt_indices))

    @property
    def has_work(self) -> bool:
        """Whether `step` has yet to hand back some sequence."""
        return bool(self._sequences)

    def step(self) -> list[Sequence]:
        """Decode a few tokens, and hand back the sequences that have ended. The GPU goes on meanwhile."""
        with self._next_in_line:
            pass
        with self._lock:
            if not all(sequence.has_ended for sequence in self._sequences):
                self._advance()
            ended = [sequence for sequence in self._sequences if sequence.has_ended]
            for sequence in ended:
                del self._sequences[sequence]
            return ended

    def extend(self, sequence: Sequence, ids: Iterable[int]) -> None:
        """Give tokens to a sequence that has ended, such as a tool's output, and queue it for another turn."""
        tokens = token_ids(ids, "the extension", limits.vocabulary(self._model()))
        with self._next_in_line, self._lock:
            self._check_own(sequence)
            if not sequence.has_ended:
                raise UsageError("only a sequence that has ended can be extended")
            if len(tokens) >= sequence.room:
                raise UsageError(
                    f"{len(tokens)} more tokens leave no room for a reply: max_new_tokens bounds all the turns "
                    f"together, and {sequence.room} of them are left"
                )
            stored, may_have_changed = sequence.length - 1, self._weights_may_have_changed()
            sequence.append_given(tokens)
            self._sequences[sequence] = None
            has_cache = self._fused.resume(sequence, stored)
            is_queued = has_cache or (not self._rereads_at_rest and self._fused.join([sequence]))
            if may_have_changed or not is_queued:
                self._loop = None

    def drop(self, sequence: Sequence) -> None:
        """Forget a sequence, be it waiting, running or paused, and free its pages."""
        with self._next_in_line, self._lock:
            self._check_own(sequence)
            self._sequences.pop(sequence, None)
            self._fused.stop(sequence)

    def release(self) -> None:
        """Give back the cache, the graphs and the merged weights. The next step makes them again."""
        with self._next_in_line, self._lock:
            self._make_loops()
        torch.cuda.empty_cache()

    def _make_loops(self) -> None:
        self._fused, self._stock, self._loop = FusedLoop(self._budget), StockLoop(), None

    def _weights_may_have_changed(self) -> bool:
        return self._rereads_at_rest and all(sequence.has_ended for sequence in self._sequences)

    def _check_own(self, sequence: Sequence) -> None:
        """A turn on another engine would leave a gap in the cache that this one keeps."""
        if not (isinstance(sequence, Sequence) and sequence.request in self._requests):
            raise UsageError(f"this takes one sequence that this engine's `add` returned, not {sequence!r:.60}")

    def _queue(self, sequences: list[Sequence]) -> list[Sequence]:
        with self._next_in_line, self._lock:
            self._requests.update({sequence.request for sequence in sequences})
            self._sequences.update(dict.fromkeys(sequences))
            self._loop = None
        return sequences

    def _run_out(self, sequences: list[Sequence]) -> list[Trajectory]:
        try:
            for sequence in sequences:
                while not sequence.has_ended:
                    self._advance()
        except BaseException:
            for sequence in sequences:
                self.drop(sequence)
            raise
        for sequence in sequences:
            del self._sequences[sequence]
        return [sequence.trajectory() for sequence in sequences]

    def _advance(self) -> None:
        model = self._model()
        try:
            return self._run_loop(model)
        except BaseException as error:
            # A burst that is lost is drawn again, with the same random numbers.
            loop, self._loop = self._loop, None
            self._fused.set_all_aside()
            if not (isinstance(error, torch.OutOfMemoryError) and loop):
                raise
            if not (remedy := loop.shrink()):
                # Shrinking did not help, so a later call is not held to one row.
                self._make_loops()
                raise
        # Outside the handler, whose traceback holds the cache.
        gc.collect()
        torch.cuda.empty_cache()
        warnings.warn(f"drgrpo: a rollout ran out of memory, so {remedy}.", custom_ops.SlowPathWarning, stacklevel=3)

    def _run_loop(self, model: Any) -> None:
        if self._loop is not self._fused:
            unfinished = [sequence for sequence in self._sequences if not sequence.has_ended]
            self._loop = self._loop or self._choose_loop(model, max(sequence.max_length for sequence in unfinished))
            if self._loop is self._stock:
                self._fused.set_all_aside()
                return self._stock.step(model, unfinished)
            with _fused_context(model) as dtype:
                self._fused.prepare(model, dtype, unfinished)
        with _fused_context(model):
            self._fused.step()

    def _choose_loop(self, model: Any, longest: int) -> FusedLoop | StockLoop:
        if reason := checks.why_not_plain(model, longest):
            custom_ops.leave_fast_path(f"{reason}, so rollouts run through transformers' loop")
        return self._stock if reason else self._fused


class ModelEngine(Engine):
    """The engine behind `model.generate`, which is freed with the model."""

    _shared: ClassVar[weakref.WeakKeyDictionary[Any, "ModelEngine"]] = weakref.WeakKeyDictionary()

    @classmethod
    def of(cls, model: Any) -> "ModelEngine":
        if model not in cls._shared:
            cls._shared[model] = cls(model)
            cls._shared[model]._model = weakref.ref(model)
        return cls._shared[model]

    def complete(self, requests: list[Request], n: int, max_new_tokens: int, seed: int | None) -> list[Trajectory]:
        with self._next_in_line, self._lock:
            return self._run_out(self._queue(make_sequences(self._model(), requests, n, max_new_tokens, seed, None)))


class BatchEngine(Engine):
    """For a trainer, whose weights change only between batches. A batch's last episodes often leave it at rest."""

    _rereads_at_rest = False


class StockEngine(Engine):
    """The same rollouts, always through transformers' loop and the model's own attention."""

    def _choose_loop(self, model: Any, longest: int) -> StockLoop:
        return self._stock


@contextlib.contextmanager
def _fused_context(model: Any) -> Iterator[torch.dtype]:
    """Gives the precision to compute in, which the caller's autocast may have chosen."""
    embedding = causal_lm(model).get_input_embeddings().weight
    kind = embedding.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else embedding.dtype
    # Tensors made in inference mode could not be written by a later call outside it.
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(kind, enabled=False),
        torch.cuda.device_of(embedding),
    ):
        yield dtype

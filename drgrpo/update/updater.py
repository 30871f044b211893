"""One training step after the rollout: score, differentiate, apply."""

import contextlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from custom_ops import has_kernels

from ..config import Config
from ..models.limits import eos_ids
from ..models.quantization import check_quantization
from ..models.towers import trained_weights
from ..trajectory import Rollout, SamplingParams, Trajectory, to_trajectories
from ..utils import memory
from ..utils.agreement import check_same_settings
from ..utils.distributed import World
from ..utils.errors import UsageError
from ..utils.terminal import remark
from . import export, saving
from .batch import Batch
from .lora import frozen_copy, has_adapter, with_adapter
from .metrics import GAP, Tally, UpdateWarning, warn_of_trouble
from .objectives import objective_of, sequence_log_ratios, with_teacher
from .optimizer import MasterOptimizer
from .policy import Policy
from .rates import lora_warning
from .selection import Selection, select
from .shards import is_sharded
from .teacher import load_teacher

# Where things lie, how a process fits its card, and what only the first one acts on. With any other setting apart, the
# processes' weights would drift apart, or one would wait for a call that the others never make.
_OWN_SETTINGS = frozenset(
    {"model", "model_kwargs", "teacher", "train_data", "eval_data", "chat_template_kwargs", "seed"}
    | {"reward", "reward_retries", "tools", "environment", "tool_timeout"}
    | {"micro_batch_tokens", "gradient_checkpointing", "compile_layers"}
    | {"output_dir", "resume", "save_total_limit", "completions_steps", "report_to"}
)


class Updater:
    """Owns the weights while they train. `model` is cast in place to the working precision, with dropout off."""

    def __init__(self, model: Any, config: Config, world: World, teacher: Any = None) -> None:
        """`teacher` is that of `config`, if it is loaded already."""
        check_same_settings(world, shared_settings(config))
        check_quantization(model)
        self.model = with_adapter(model, config).eval()
        if not trained_weights(self.model):
            raise UsageError("The model has no trainable weight: load an adapter with is_trainable=True.")
        if world.is_main and (warning := lora_warning(self.model, config)):
            remark(f"warning: {warning}")
        self._config, self._world, self._objective = config, world, objective_of(config)
        dtype = working_dtype(config, world.device if is_sharded(config, world) else self.model.device)
        self.optimizer = MasterOptimizer(self.model, dtype, config, world)
        self._policy = self._reference = Policy(self.model, config, self.optimizer)
        self._frozen = [weight for weight in self.model.parameters() if not weight.requires_grad]
        self._starting_adapter: dict[str, Tensor] = {}
        # The reference is the starting model. Under a new adapter, that is the model with the adapter turned off.
        if config.beta and config.lora_rank is None:
            reference = frozen_copy(self.model)
            self._reference = Policy(reference, config, self.optimizer)
            if has_adapter(reference):
                self._starting_adapter = {name: reference.get_parameter(name) for name in self.optimizer.weights}
            else:
                self._frozen = list(reference.parameters())
        self._gathered: tuple[int, dict[str, Tensor]] | None = None
        self._teacher: Policy | None = None
        if config.teacher:
            teacher = (load_teacher(config, dtype) if teacher is None else teacher).to(self.model.device)
            self._teacher = Policy(teacher, config, self.optimizer)
            self._frozen += teacher.parameters()
        if has_kernels(self.model.device):
            self._start_builds()

    def step(
        self,
        prompt_ids: Sequence[Sequence[int]],
        rollout: Rollout,
        advantages: Tensor,
        learning_rate: float,
        keep: Tensor | None = None,
    ) -> dict[str, float]:
        """`learn` from what `Engine.generate` returned at the configuration's temperature."""
        trajectories = to_trajectories(prompt_ids, rollout, SamplingParams(temperature=self._config.temperature))
        return self.learn(trajectories, advantages, learning_rate, keep)

    def learn(
        self, trajectories: Sequence[Trajectory], advantages: Tensor, learning_rate: float, keep: Tensor | None = None
    ) -> dict[str, float]:
        """Run the inner epochs on this rank's share of the batch, and return metrics over all ranks.

        A row whose `keep` is false gives no gradient and still counts in the divisor. If no row on any rank can give
        one, the optimizer does not step: neither momentum nor weight decay moves the weights.
        """
        chosen = select(trajectories, advantages, keep, self._config, self._world, self.model.device)
        return self.learn_from(chosen, learning_rate)

    def learn_from(self, chosen: Selection, learning_rate: float) -> dict[str, float]:
        """`learn`, for rows that are already selected. If they teach nothing, they are only measured."""
        reference = self._score_reference(chosen.batch) if self._config.beta else None
        teacher = self._score_teacher(chosen.batch)
        tally, old = Tally(self._world), chosen.old
        for epoch in range(self._config.num_iterations if chosen.teaches else 1):
            sequence = self._sequence_log_ratios(chosen.batch, old)
            logprobs, entropy = self._differentiate(chosen, old, reference, sequence, teacher)
            old = logprobs if old is None else old
            if epoch == 0:
                self._tally_sampling(tally, chosen, old)
            if teacher is not None:  # Now that the old scores are known, its term is fixed for the later epochs.
                tally.mean("teacher/gap", teacher - old, chosen.targets_on_all_ranks)
                chosen, teacher = chosen._replace(advantages=with_teacher(chosen.advantages, teacher, old)), None
            with record_function("drgrpo.optimizer"):
                norm = self.optimizer.step(learning_rate) if chosen.teaches else logprobs.new_zeros(())
            tally.mean("grad_norm", norm, self._world.size)
            self._tally_epoch(tally, chosen, logprobs, entropy, old, reference, sequence)
        return self._read(tally)

    def imitate(self, trajectories: Sequence[Trajectory], learning_rate: float) -> dict[str, float]:
        """One step on the cross-entropy of the tokens marked as sampled, as a mean over those of all ranks."""
        batch = Batch.of(trajectories, self.model.device)
        targets = sum(self._world.gather_objects(len(batch.sampled_logprobs)))
        with self.optimizer.collecting_early():
            logprobs, entropy = self._policy.differentiate(batch, lambda _, logprobs: -logprobs.sum() / targets)
        with record_function("drgrpo.optimizer"):
            norm = self.optimizer.step(learning_rate)
        tally = Tally(self._world)
        tally.mean("cross_entropy", -logprobs, targets)
        tally.mean("entropy", entropy, targets)
        tally.mean("grad_norm", norm, self._world.size)
        return self._read(tally)

    def score(self, trajectories: Sequence[Trajectory]) -> Sequence[Tensor]:
        """The log-probabilities of each one's sampled tokens, under the weights as they are now."""
        batch = Batch.of(trajectories, self.model.device)
        with record_function("drgrpo.scoring"):
            return self._policy.score(batch)[0].split(batch.rows["targets"].tolist())

    def release(self) -> None:
        """Give back the memory that the allocator keeps between steps only for speed."""
        memory.empty_cache(self.model.device)

    def frozen_digest(self) -> str:
        """Of the weights that training needs and `save_state` leaves out."""
        return saving.digest(self._frozen)

    def save_state(self, folder: str | os.PathLike[str]) -> None:
        """Write the masters and AdamW's state. Every rank calls this, and the main one writes."""
        saving.save_state(self.optimizer, self._starting_adapter, self._world, Path(folder))

    def load_state(self, folder: str | os.PathLike[str]) -> None:
        """Continue from `save_state`, on any number of ranks. The reference stays the model of step 0.

        Every rank calls this, and the main one reads.
        """
        self._gathered = None
        saving.load_state(self.optimizer, self._starting_adapter, self._world, Path(folder))

    def gather_masters(self) -> None:
        """Bring the other ranks' masters to the main one, for `save_model` before the next step. Every rank calls."""
        self._gathered = self.optimizer.steps_begun, saving.gather(self.optimizer, self._world, "master")

    def save_model(self, folder: str | os.PathLike[str], merge_lora: bool = False, tokenizer: Any = None) -> None:
        """Write the masters as a float32 transformers model, or as a peft adapter unless `merge_lora`."""
        if self._world.is_main:
            endings, kwargs = eos_ids(self.model, tokenizer), self._config.model_kwargs or {}
            export.save_model(self.model, self._masters_at_hand(), Path(folder), merge_lora, endings, kwargs)

    def _start_builds(self) -> None:
        """Of every kernel that an update needs. They go on in the background, beside those of the engine."""
        from custom_ops.triton_kernels.builds import rehearsing

        with rehearsing():
            self._policy.rehearse(trains=True)
            if self._teacher:
                self._teacher.rehearse(trains=False)
            self.optimizer.rehearse()

    def _masters_at_hand(self) -> dict[str, Tensor]:
        """With no collective call: a callback saves on the main rank alone, and so do many scripts."""
        masters, weights = self.optimizer.masters, self.optimizer.weights
        if len(masters) == len(weights):
            return masters
        if self._gathered and self._gathered[0] == self.optimizer.steps_begun:
            return self._gathered[1]
        if any(weight.dtype != torch.float32 for weight in weights.values()):
            message = "drgrpo: shard_optimizer keeps masters on other processes, so this model is rounded to bfloat16."
            warnings.warn(f"{message} Checkpoints, and a model saved after training, are not.", UpdateWarning, 3)
        return {name: weight.detach().to("cpu", torch.float32) for name, weight in weights.items()}

    def _read(self, tally: Tally) -> dict[str, float]:
        metrics = tally.read()
        if self._world.is_main:
            warn_of_trouble(metrics)
        return metrics

    def _score_reference(self, batch: Batch) -> Tensor:
        base = self.model.disable_adapter() if self._reference is self._policy else contextlib.nullcontext()
        with record_function("drgrpo.scoring"), base:
            return self._reference.score(batch)[0]

    def _score_teacher(self, batch: Batch) -> Tensor | None:
        if self._teacher is None:
            return None
        with record_function("drgrpo.scoring"):
            return self._teacher.score(batch)[0]

    def _sequence_log_ratios(self, batch: Batch, old: Tensor | None) -> Tensor | None:
        """A pass of its own, since the loss never sees a whole row. Until the weights move, every ratio is 1."""
        if old is None or self._config.importance_sampling_level == "token":
            return None
        lengths = torch.tensor(batch.rows["targets"].tolist(), device=old.device)
        with record_function("drgrpo.scoring"):
            return sequence_log_ratios(self._policy.score(batch)[0], old, lengths)

    def _differentiate(
        self,
        chosen: Selection,
        old: Tensor | None,
        reference: Tensor | None,
        sequence: Tensor | None,
        teacher: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        def loss_of(span: slice, logprobs: Tensor) -> Tensor:
            # The first epoch's own scores are the old ones, so they take no pass of their own.
            before = logprobs.detach() if old is None else old[span]
            anchor = None if reference is None else reference[span]
            sampled = chosen.batch.sampled_logprobs[span]
            of_rows = None if sequence is None else sequence[span]
            advantages = chosen.advantages[span]
            advantages = advantages if teacher is None else with_teacher(advantages, teacher[span], before)
            losses = self._objective.token_losses(logprobs, before, advantages, anchor, sampled, of_rows)
            return (losses * chosen.weights[span]).sum()

        if chosen.teaches:
            with self.optimizer.collecting_early():
                return self._policy.differentiate(chosen.batch, loss_of)
        # A pass for the metrics alone is not worth compiling a graph for.
        with torch.compiler.set_stance("force_eager") if self._config.compile_layers else contextlib.nullcontext():
            return self._policy.score(chosen.batch)

    def _tally_sampling(self, tally: Tally, chosen: Selection, old: Tensor) -> None:
        gap = (old - chosen.batch.sampled_logprobs).abs()
        tally.mean(f"{GAP}/mean", gap, chosen.targets_on_all_ranks)
        tally.maximum(f"{GAP}/max", gap)
        if self._objective.importance_cap is not None:
            weights = self._objective.importance_weights(old, chosen.batch.sampled_logprobs)
            tally.mean("sampling/importance_sampling_ratio/mean", weights, chosen.targets_on_all_ranks)
            tally.maximum("sampling/importance_sampling_ratio/max", weights)

    def _tally_epoch(
        self,
        tally: Tally,
        chosen: Selection,
        logprobs: Tensor,
        entropy: Tensor,
        old: Tensor,
        reference: Tensor | None,
        sequence: Tensor | None,
    ) -> None:
        losses = self._objective.token_losses(
            logprobs, old, chosen.advantages, reference, chosen.batch.sampled_logprobs, sequence
        )
        tally.mean("loss", losses * chosen.weights, 1)
        low, high = self._objective.clipped(logprobs, old, chosen.advantages, sequence)
        per_token = {
            "entropy": entropy,
            "clip_ratio/low_mean": low,
            "clip_ratio/high_mean": high,
            "clip_ratio/region_mean": low | high,
        }
        if reference is not None:
            per_token["kl"] = self._objective.kl(logprobs, old, reference)
        for key, values in per_token.items():
            tally.mean(key, values, chosen.targets_on_all_ranks)


def shared_settings(config: Config) -> dict[str, Any]:
    """Those that every process must have alike."""
    return {name: value for name, value in vars(config).items() if name not in _OWN_SETTINGS}


def working_dtype(config: Config, device: torch.device) -> torch.dtype:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float32

"""Advantages and losses, as pure functions of tensors.

The loss is `sum(row_weights * (policy + beta * k3))` over tokens. The weights are fixed before the first forward pass,
so the sum can be taken in any pieces, on any number of processes.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ..config import Config

__all__ = ["Objective", "advantages", "k3", "row_weights"]

# Only `drgrpo.trl` tells the last two apart: elsewhere no result may depend on how a batch is cut up.
Divisor = Literal["constant", "own_length", "batch_tokens", "micro_batch_tokens"]
Scale = bool | Literal["batch"]

# exp(20) is far past any clip, and its square still fits float32.
_LARGEST_LOG_RATIO = 20.0
_DEVIATION_FLOOR = 1e-4
_CAP_WHEN_BEHIND = 2.0
_CISPO_CAP = 5.0


def divisor_of(config: Config) -> Divisor:
    by_own_length = config.loss_type == "grpo" if config.normalize_length is None else config.normalize_length
    if by_own_length:
        return "own_length"
    if config.loss_type == "bnpo":
        return "micro_batch_tokens"
    return "batch_tokens" if config.loss_type in ("dapo", "cispo") else "constant"


def scales_rewards(config: Config) -> Scale:
    return config.loss_type != "dr_grpo" if config.scale_rewards is None else config.scale_rewards


def objective_of(config: Config) -> "Objective":
    cispo = config.loss_type == "cispo"
    return Objective(
        config.epsilon,
        config.epsilon_high or (_CISPO_CAP if cispo else config.epsilon),
        config.beta,
        config.importance_cap or (_CAP_WHEN_BEHIND if config.overlap_rewards else None),
        cispo=cispo,
        delta=config.delta,
        corrects_kl=config.use_bias_correction_kl,
    )


def advantages(rewards: Tensor, scale: Scale = False) -> Tensor:
    """Each reward minus its group's mean: [prompts, G] to float32 [prompts, G].

    NaN is no reward: it stays out of the mean and gets advantage 0. `scale` divides by the group's deviation, as GRPO
    does and Dr. GRPO does not, or by the deviation of all the rewards.
    """
    centred = _centred(rewards)
    if scale:
        pooled = rewards.reshape(1, -1) if scale == "batch" else rewards
        degrees = ((~pooled.isnan()).sum(-1, keepdim=True) - 1).clamp(min=1)
        deviation = (_centred(pooled).square().sum(-1, keepdim=True) / degrees).sqrt()
        centred = centred / (deviation + _DEVIATION_FLOOR)
    return centred.float()


def _centred(rewards: Tensor) -> Tensor:
    rewards = rewards.double()
    missing = rewards.isnan()
    # Measured from the group's best, equal rewards are exactly 0, which a rounded mean would not leave them.
    rewards = rewards - rewards.masked_fill(missing, -torch.inf).amax(-1, keepdim=True)
    return (rewards - rewards.nanmean(-1, keepdim=True)).masked_fill(missing, 0)


def with_teacher(advantages: Tensor, teacher: Tensor, old: Tensor) -> Tensor:
    """A token's advantage in on-policy distillation. In expectation, the added term descends KL(policy, teacher)."""
    return advantages + _log_ratio(teacher, old)


def row_weights(lengths: Tensor, divisor: Divisor, *, rows: int, tokens: int, max_length: int) -> Tensor:
    """What each token of a row counts for. `rows` and `tokens` are the whole batch's, masked rows included."""
    if divisor == "own_length":
        return 1 / (rows * lengths.clamp(min=1).float())
    total = rows * max_length if divisor == "constant" else tokens
    return torch.full_like(lengths, 1 / max(total, 1), dtype=torch.float32)


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Schulman's non-negative estimate of KL(policy, reference), a token at a time."""
    gap = _log_ratio(reference, logprobs)
    return gap.expm1() - gap


def sequence_log_ratios(logprobs: Tensor, old: Tensor, lengths: Tensor) -> Tensor:
    """For each token, the mean log-ratio of its row. The rows lie end to end."""
    if not len(lengths):
        return logprobs
    means = torch.segment_reduce(_log_ratio(logprobs, old), "mean", lengths=lengths)
    return means.repeat_interleave(lengths, output_size=len(logprobs))


@dataclass(frozen=True)
class Objective:
    """The clipped surrogate with its KL term. All tensors hold one value a token."""

    epsilon_low: float = 0.2
    epsilon_high: float = 0.2
    beta: float = 0.0
    importance_cap: float | None = None
    cispo: bool = False
    """The ratio, capped at `epsilon_high`, only weights the log-probability, so no token loses its gradient."""
    delta: float | None = None
    corrects_kl: bool = False

    def token_losses(
        self,
        logprobs: Tensor,
        old: Tensor,
        advantages: Tensor,
        reference: Tensor | None = None,
        sampled: Tensor | None = None,
        sequence: Tensor | None = None,
    ) -> Tensor:
        """`old` is as scored before the first inner epoch, and `sampled` as the rollout reported.

        `sequence`, from `sequence_log_ratios`, puts each row's ratio in the place of its tokens' own.
        """
        ratio = _ratio(logprobs, old, sequence)
        if self.cispo:
            losses = -ratio.detach().clamp(max=self.epsilon_high) * advantages * logprobs
        else:
            clipped = ratio.clamp(1 - self.epsilon_low, 1 + self.epsilon_high)
            capped = ratio if self.delta is None else ratio.clamp(max=self.delta)
            losses = -torch.minimum(capped * advantages, clipped * advantages)
        if self.importance_cap is not None:
            if sampled is None:
                raise ValueError("importance_cap needs the sampled log-probabilities")
            losses = losses * self.importance_weights(old, sampled)
        if self.beta:
            if reference is None:
                raise ValueError("beta needs the reference's log-probabilities")
            losses = losses + self.beta * self.kl(logprobs, old, reference)
        return losses

    def kl(self, logprobs: Tensor, old: Tensor, reference: Tensor) -> Tensor:
        estimate = k3(logprobs, reference)
        return estimate * _ratio(logprobs, old) if self.corrects_kl else estimate

    def importance_weights(self, old: Tensor, sampled: Tensor) -> Tensor:
        """Corrects for a sampler that rounds differently from the scorer."""
        return _log_ratio(old, sampled).exp().clamp(max=self.importance_cap or torch.inf)

    def clipped(
        self, logprobs: Tensor, old: Tensor, advantages: Tensor, sequence: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Where the lower clip, and where the upper one, takes effect."""
        ratio = _ratio(logprobs, old, sequence)
        if self.cispo:
            return torch.zeros_like(ratio, dtype=torch.bool), (ratio > self.epsilon_high) & (advantages > 0)
        return (ratio < 1 - self.epsilon_low) & (advantages < 0), (ratio > 1 + self.epsilon_high) & (advantages > 0)


def _ratio(logprobs: Tensor, old: Tensor, sequence: Tensor | None = None) -> Tensor:
    if sequence is None:
        return _log_ratio(logprobs, old).exp()
    # The row's value with the token's own gradient. Summed over a row, that is the gradient of the row's ratio, so the
    # loss can still be taken a chunk of tokens at a time.
    return (sequence + (logprobs - logprobs.detach())).exp()


def _log_ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return (numerator - denominator).clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)

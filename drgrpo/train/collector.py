"""From prompts to scored groups of completions: what training and evaluation share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev
from typing import Any

from ..agents.agent import Agent
from ..agents.episodes import Episodes, Player
from ..config import Config
from ..data import Prompts
from ..rewards import Rewards
from ..rollout import Engine, StockEngine
from ..rollout.engine import BatchEngine
from ..run.signals import unless_stopped
from ..trajectory import SamplingParams, Trajectory
from ..utils.agreement import together
from ..utils.distributed import World
from ..utils.errors import UsageError
from .schedule import derive_seed
from .scorer import Scorer
from .verifier import Verifier


@dataclass(frozen=True)
class Group:
    index: int
    """Of its prompt in the data."""
    completions: list[Trajectory]
    logged: dict[str, float] = field(default_factory=dict)
    """What rewards gave to `log_metric`, in the call that scored this group."""

    @property
    def has_contrast(self) -> bool:
        return len({completion.reward for completion in self.completions} - {None}) > 1

    def with_truncated_zeroed(self) -> "Group":
        return replace(self, completions=[replace(c, reward=0.0) if c.truncated else c for c in self.completions])

    def record(self, prompts: Prompts) -> dict[str, Any]:
        """As `completions.jsonl` holds it."""
        example, fields = prompts.examples[self.index], ("text", "length", "truncated", "reward", "rewards", "extra")
        completions = [{name: getattr(x, name) for name in fields} | _episode_record(x) for x in self.completions]
        return {"prompt": example["prompt"], "answer": example.get("answer"), "completions": completions}


class _SingleTurns:
    """As `Episodes`, where a sequence's first turn is all of it."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._sequences = engine, list[Any]()

    def add(self, *arguments: Any, **keywords: Any) -> list[Any]:
        self._sequences = self._engine.add(*arguments, **keywords)
        return self._sequences

    @property
    def has_work(self) -> bool:
        return self._engine.has_work

    def step(self) -> dict[Any, Trajectory]:
        return {sequence: sequence.trajectory() for sequence in self._engine.step()}

    def cancel(self) -> None:
        for sequence in self._sequences:
            self._engine.drop(sequence)


class Collector:
    """Rolls out and scores. Every process makes the same calls, and works on its share of the prompts."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        rewards: Rewards,
        config: Config,
        world: World,
        agent: Agent | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        self.agent, self._player = agent, agent and Player(agent, model, tokenizer, config)
        engine = StockEngine if config.implementation == "stock" else BatchEngine
        self.engine = engine(model, tokenizer, memory_budget=cache_bytes)
        self.tokenizer, self.rewards, self.config, self.world = tokenizer, rewards, config, world
        self.model, self.verifier = model, Verifier.among(rewards, config)
        self.scorer = Scorer(rewards, tokenizer, self.verifier.name)
        self._greedy = SamplingParams(temperature=0, stop_strings=config.stop_strings)
        self.sampling = replace(
            self._greedy,
            temperature=config.temperature,
            top_p=config.top_p,
            top_k=config.top_k,
            min_p=config.min_p,
            repetition_penalty=config.repetition_penalty,
        )

    def roll_out(
        self,
        prompts: Prompts,
        indices: Sequence[int],
        n: int,
        *,
        seed: int,
        first_stream: int = 0,
        greedy: bool = False,
        problem_seed: int | None = None,
    ) -> list[Group]:
        """This process's groups, not yet scored.

        Each prompt draws from the random stream of its place in `indices`, whichever process it falls to.
        Environments are reset from `problem_seed`, or else from `seed`.
        """
        mine, params = self.world.share(indices), self._greedy if greedy else self.sampling
        indices, streams = indices[mine], range(first_stream, first_stream + len(indices))[mine]
        rows, trajectories = [index for index in indices for _ in range(n)], list[Trajectory]()

        def run() -> None:
            with self._batch() as batch:
                if isinstance(batch, Episodes):
                    resets = self._reset_seeds(seed if problem_seed is None else problem_seed, streams, n)
                    sequences = batch.add(prompts, rows, resets, streams, params, seed)
                else:
                    ids, limit = [prompts.ids[index] for index in indices], self.config.max_completion_length
                    sequences = batch.add(ids, n, limit, params, seed=seed, prompt_indices=streams)
                trajectories.extend(self._run(batch, prompts, dict(zip(sequences, rows, strict=True))))

        if self.agent:  # Tools and environments are the user's code, and are stopped or fail as rewards do.
            together(self.world, lambda: unless_stopped(run))
        else:
            run()
        return [Group(index, trajectories[i * n : (i + 1) * n]) for i, index in enumerate(indices)]

    def score(self, prompts: Prompts, mine: list[Group]) -> list[Group]:
        """The groups of all processes, in the batch's order. A reward that fails on one process raises on all."""
        shares = together(self.world, lambda: unless_stopped(lambda: self._score(prompts, mine)))
        groups = [group for share in shares for group in share]
        self.verifier.observe(completion.verdict for group in groups for completion in group.completions)
        return groups

    @contextmanager
    def _batch(self) -> Iterator[Episodes | _SingleTurns]:
        """One that fails leaves nothing in the engine or the scorer."""
        batch = Episodes(self._player, self.engine) if self._player else _SingleTurns(self.engine)
        try:
            yield batch
        except BaseException as error:
            batch.cancel()
            if not self.config.overlap_rewards:
                self.scorer.forget()
            if isinstance(error, FloatingPointError):
                raise UsageError(f"{error}. If training led to this, start again with a lower learning_rate") from error
            raise

    def _reset_seeds(self, seed: int, streams: range, n: int) -> list[int]:
        """A group plays one problem, so that its rewards compare. In TRL, each of its episodes draws its own."""
        is_apart = bool(self.agent and self.agent.like_trl)
        return [derive_seed(seed, "reset", stream, row * is_apart) for stream in streams for row in range(n)]

    def _run(self, batch: Episodes | _SingleTurns, prompts: Prompts, index_of: dict[Any, int]) -> list[Trajectory]:
        """Each sequence's trajectory. Those that end early are scored while the others run."""
        trajectories: dict[Any, Trajectory] = {}
        while batch.has_work:
            ended = batch.step()
            trajectories |= ended
            # With overlap, the scorer is busy with the batch before.
            if batch.has_work and not self.config.overlap_rewards:
                self.scorer.start(prompts, {x: index_of[sequence] for sequence, x in ended.items()})
        return [trajectories[sequence] for sequence in index_of]

    def _score(self, prompts: Prompts, groups: list[Group]) -> list[Group]:
        if not groups:
            return []
        trajectories, logged = self.scorer.finish(prompts, {x: g.index for g in groups for x in g.completions})
        scored = iter(trajectories)
        return [Group(group.index, [next(scored) for _ in group.completions], logged) for group in groups]


def group_metrics(groups: Sequence[Group]) -> dict[str, float | None]:
    """Statistics of a batch, under TRL's keys."""
    completions = [completion for group in groups for completion in group.completions]
    lengths = [completion.length for completion in completions]
    rewards = [completion.reward for completion in completions]
    metrics = {
        "reward": statistic(fmean, rewards),
        "reward_std": statistic(stdev, rewards, needs=2),
        "frac_reward_zero_std": fmean(not group.has_contrast for group in groups),
        "completions/mean_length": fmean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": fmean(completion.truncated for completion in completions),
        **episode_metrics(completions),
    }
    for name in completions[0].rewards:
        values = [completion.rewards[name] for completion in completions]
        metrics[f"rewards/{name}/mean"] = statistic(fmean, values)
        metrics[f"rewards/{name}/std"] = statistic(stdev, values, needs=2)
    logged = dict.fromkeys(name for group in groups for name in group.logged)
    return {name: statistic(fmean, [group.logged.get(name) for group in groups]) for name in logged} | metrics


def episode_metrics(completions: Sequence[Trajectory]) -> dict[str, float]:
    """Empty without tools or an environment."""
    if not (episodes := [completion.episode for completion in completions if completion.episode]):
        return {}
    calls = sum(episode.calls for episode in episodes)
    return {
        "turns/mean": fmean(episode.turns for episode in episodes),
        "turns/max": max(episode.turns for episode in episodes),
        "turns/unfinished_ratio": fmean(not episode.is_over for episode in episodes),
        "tools/call_frequency": calls / len(episodes),
        "tools/failure_frequency": sum(episode.failures for episode in episodes) / max(calls, 1),
    }


def _episode_record(completion: Trajectory) -> dict[str, Any]:
    fields = ("prompt", "messages", "turns", "calls", "failures", "is_over")
    return {name: getattr(completion.episode, name) for name in fields} if completion.episode else {}


def statistic(of: Callable[[list[float]], float], values: Sequence[float | None], needs: int = 1) -> float | None:
    """Over the values that are not None; None if there are too few."""
    present = [value for value in values if value is not None]
    return of(present) if len(present) >= needs else None

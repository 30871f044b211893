"""What `sft` is given, read and checked before torch and transformers load."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..config import Config, Unchosen
from ..data.gym import is_gym
from ..data.replies import NO_REPLY, SftConfig
from ..data.tasks import Example
from ..rewards import Rewards
from ..run.stored import StoredRun
from ..utils.errors import UsageError
from .arguments import EvalJob, Job, none, read_eval_job, read_job

_TOOLS_ARE_NOT_CALLED = "The rows list tools, which sft can't call: for accuracy, give `eval` --tools and --reward."


def read_sft_job(config: Config) -> Job:
    config = SftConfig(**vars(config))
    # Whether the default reward applies shows only once the data is read.
    is_default = isinstance(config.reward, Unchosen) and not (config.verifier or is_gym(config.train_data))
    job = read_job(config, reward_funcs=none if is_default or not config.reward else None)
    _check_replies(job.examples.train, "training")
    _check_replies(job.examples.eval, "evaluation")
    if is_default:
        return _with_reward_if_it_applies(job, config)
    if config.reward and _lists_tools(job.examples.eval):
        raise UsageError(f"{_TOOLS_ARE_NOT_CALLED} Here, give --reward with no name.")
    return job


def read_sft_eval_job(config: Config, run: StoredRun | None, checkpoint: Path | None) -> EvalJob:
    config = SftConfig(**vars(config))
    if config.reward:
        return read_eval_job(config, run, checkpoint)
    job = read_eval_job(replace(config, reward=[f"{none.__module__}:none"]), run, checkpoint)
    _check_replies(job.examples, "evaluation")
    return replace(job, config=config)


def _check_replies(examples: Sequence[Example], role: str) -> None:
    if not all(example["replies"] for example in examples):
        raise UsageError(f"the {role} data has {NO_REPLY}")


def _lists_tools(examples: Sequence[Example]) -> bool:
    return any(example.get("tools") for example in examples)


def _with_reward_if_it_applies(job: Job, config: Config) -> Job:
    rewards, examples = Rewards(config.reward, config.reward_weights, retries=config.reward_retries), job.examples
    cause = _TOOLS_ARE_NOT_CALLED if _lists_tools(examples.eval) else None
    try:
        for each in filter(None, (examples.train, examples.eval)):
            rewards.check(each)
    except UsageError as error:
        cause = str(error) if "answer" in each[0] else "The data has no column of answers."
    if not cause:
        return replace(job, config=config, rewards=rewards)
    notes = examples.notes + [f"evaluation is by loss alone. {cause}"] * bool(examples.eval)
    return replace(job, examples=replace(examples, notes=notes))

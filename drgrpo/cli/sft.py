"""Warm a model up on chats, or on prompts with solutions, by supervised fine-tuning."""

import argparse
import sys
from dataclasses import fields
from typing import TYPE_CHECKING

from ..config import Config
from ..recipes import read_settings
from ..utils.errors import UsageError
from ..utils.files import FORMAT_VERSION, to_json
from ..utils.terminal import say
from .flags import add_recipe, add_settings, config_from, given_settings
from .processes import in_each, is_first_process, joined

if TYPE_CHECKING:
    from ..train.arguments import EvalJob
    from ..utils.distributed import World

# They shape the rollouts of training, or the loss on them.
_UNUSED = (
    *("overlap_rewards", "truncated_completions", "num_generations", "prompt_sampler", "refill_contrast"),
    *("max_refills", "loss_type", "scale_rewards", "normalize_length", "num_iterations", "epsilon", "epsilon_high"),
    *("delta", "importance_sampling_level", "beta", "use_bias_correction_kl", "importance_cap", "completions_steps"),
    *("teacher", "tools", "environment", "max_tool_calling_iterations", "tool_timeout", "max_tool_output"),
)
_RATE, _LORA_RATE = 2e-5, 2e-4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [RECIPE] [--SETTING VALUE ...]"
    parser.epilog = (
        f"Here the learning rate is {_RATE:g} by default, or {_LORA_RATE:g} with --lora-rank."
        " Rewards and sampling serve evaluation alone."
    )
    add_recipe(parser)
    add_settings(parser, [setting.name for setting in fields(Config) if setting.name not in _UNUSED])


def run(arguments: argparse.Namespace) -> int:
    with joined():
        _train(in_each(lambda: _config(arguments)))
    return 0


def _train(config: Config) -> None:
    from ..train.demonstrations import read_sft_job

    if config.train_data and is_first_process():
        say(f"Reading {config.train_data}")
    job = in_each(lambda: read_sft_job(config))
    if is_first_process():
        say(f"Loading {config.model}")

    from ..models.loading import hide_progress_bars
    from ..train.sft import SftTrainer

    if not sys.stderr.isatty():
        hide_progress_bars()
    trainer = SftTrainer(job)
    hide_progress_bars()
    trainer.train()


def has_only_a_loss(job: "EvalJob") -> bool:
    from ..train.arguments import none

    return job.rewards.names == [none.__name__] and not job.config.reward


def print_loss(job: "EvalJob", world: "World", arguments: argparse.Namespace) -> int:
    """What `eval` does with a run that has no reward."""
    from ..train.sft import evaluate_loss

    if arguments.completions:
        raise UsageError("without a reward only the loss is measured, so there are no completions: give --reward")
    record = evaluate_loss(job, world)
    if world.is_main and arguments.json:
        subject = {"model": str(job.checkpoint or job.config.model), "data": job.config.eval_data}
        print(to_json({"format_version": FORMAT_VERSION} | subject | record))
    elif world.is_main:
        say(f"loss {record['cross_entropy']:.4f}, on {record['prompts']:,} prompts")
    return 0


def _config(arguments: argparse.Namespace) -> Config:
    given = (read_settings(arguments.recipe) if arguments.recipe else {}) | given_settings(arguments)
    config = config_from(arguments, {"learning_rate": _LORA_RATE if given.get("lora_rank") else _RATE})
    if unused := [name for name in _UNUSED if getattr(config, name) != getattr(Config, name)]:
        raise UsageError(f"`drgrpo sft` has no use for {', '.join(unused)}: give a recipe or a run of sft's own")
    return config

"""Train a model with Dr. GRPO."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from ..config import Config
from ..train.schedule import has_budget
from ..utils.terminal import say
from .flags import add_recipe, add_settings, config_from
from .processes import in_each, is_first_process, joined

if TYPE_CHECKING:
    from ..train.trainer import Trainer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [RECIPE] [--SETTING VALUE ...]"
    parser.epilog = "--no-NAME turns a switch off, and `none` unsets a value. In TOML, keys have underscores."
    add_recipe(parser)
    add_settings(parser)


def run(arguments: argparse.Namespace) -> int:
    with joined():
        _trainer(in_each(lambda: config_from(arguments)), is_quiet=not is_first_process()).train()
    return 0


@contextmanager
def rehearsal(read_config: Callable[[], Config]) -> Iterator["Trainer"]:
    """The trainer that `train` would start with, but with no claim on a folder."""
    with joined():
        config = replace(in_each(read_config), output_dir=None, resume=False)
        # Training on an environment alone needs a budget, which a rehearsal does not spend.
        if not (config.train_data or has_budget(config)):
            config = replace(config, max_minutes=60)
        yield _trainer(config, is_quiet=True)


def _trainer(config: Config, *, is_quiet: bool) -> "Trainer":
    from ..train.arguments import read_job

    if config.train_data and not is_quiet:
        say(f"Reading {config.train_data}")
    job = in_each(lambda: read_job(config))
    if not is_quiet:
        say(f"Loading {config.model}")

    from ..models.loading import hide_progress_bars
    from ..train.trainer import Trainer

    if not sys.stderr.isatty():
        hide_progress_bars()
    trainer = Trainer(args=job)
    hide_progress_bars()  # Downloads are over, and a bar for each save would break the display.
    return trainer

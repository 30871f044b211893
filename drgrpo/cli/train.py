"""Train a model with Dr. GRPO."""

import argparse
import sys

from .flags import add_recipe, add_settings, config_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [RECIPE] [--SETTING VALUE ...]"
    parser.epilog = "--no-NAME turns a switch off, and `none` unsets a value. In TOML, keys have underscores."
    add_recipe(parser)
    add_settings(parser)


def run(arguments: argparse.Namespace) -> int:
    config = config_from(arguments)

    from ..hf.loading import hide_progress_bars
    from ..trainer import Trainer

    if not sys.stderr.isatty():
        hide_progress_bars()
    trainer = Trainer(args=config)
    hide_progress_bars()  # Downloads are over, and a bar for each save would break the display.
    trainer.train()
    trainer.world.close()
    return 0

"""Before a run, measure how much there is to learn from, and say what to change."""

import argparse
from dataclasses import asdict, replace

from ..config import MOST_COMPLETIONS, Config
from ..utils.errors import UsageError
from ..utils.files import FORMAT_VERSION, to_json
from ..utils.terminal import remark, say
from .flags import add_recipe, add_settings, config_from
from .train import rehearsal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [RECIPE] [--limit N] [--group-sizes G ...] [--json] [--SETTING VALUE ...]"
    add_recipe(parser)
    parser.add_argument("--limit", type=int, metavar="N", help="training prompts to try (64 on a GPU, 16 on a CPU)")
    parser.add_argument("--group-sizes", type=int, nargs="+", metavar="G", help="default: the run's, half, twice")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_settings(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.limit is not None and arguments.limit < 1:
        raise UsageError(f"--limit must be at least 1, not {arguments.limit}")
    if min(arguments.group_sizes or [2]) < 2:
        raise UsageError("--group-sizes must each be at least 2: one completion has nothing to contrast with")
    with rehearsal(lambda: _config(arguments)) as trainer:
        from ..experiments.probe import probe

        found = probe(trainer, arguments.limit, arguments.group_sizes)
        if trainer.world.is_main:
            for line in (
                [to_json({"format_version": FORMAT_VERSION} | asdict(found))] if arguments.json else found.lines()
            ):
                say(line)
            for warning in found.warnings:
                remark(f"warning: {warning}")
    return 0


def _config(arguments: argparse.Namespace) -> Config:
    # It measures what the rewards can teach, so a teacher would be loaded for nothing.
    config = replace(config_from(arguments), teacher=None)
    if max(arguments.group_sizes or [0]) > (most := MOST_COMPLETIONS // config.prompts_per_step):
        raise UsageError(f"--group-sizes must each be at most {most:,}, for {MOST_COMPLETIONS:,} completions a step")
    return config

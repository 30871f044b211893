"""Split one training step into its phases, and write a trace."""

import argparse
from dataclasses import asdict
from pathlib import Path

from ..config import Config
from ..utils.errors import UsageError
from ..utils.files import FORMAT_VERSION, to_json
from ..utils.terminal import say
from .flags import add_recipe, add_settings, config_from
from .processes import is_first_process
from .train import rehearsal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [RECIPE] [--trace FILE] [--json] [--SETTING VALUE ...]"
    add_recipe(parser)
    parser.add_argument("--trace", type=Path, default="trace.json", metavar="FILE", help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_settings(parser)


def run(arguments: argparse.Namespace) -> int:
    trace = arguments.trace.expanduser()

    def read_config() -> Config:
        if is_first_process() and (trace.is_dir() or not trace.parent.is_dir()):
            raise UsageError(f"can't write a trace to {trace}: name a file in a folder that exists")
        return config_from(arguments)

    with rehearsal(read_config) as trainer:
        from ..experiments.profile import profile_step

        if found := profile_step(trainer, trace):
            for line in (
                [to_json({"format_version": FORMAT_VERSION} | asdict(found))] if arguments.json else found.lines()
            ):
                say(line)
    return 0

"""Flags made from the fields of `Config`, and a `Config` made from a recipe and flags."""

import argparse
import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from ..config import Config
from ..recipes import RECIPES, read_settings
from ..run.folder import saved_settings
from ..utils.errors import UsageError
from ..utils.hints import explain_unknown
from ..utils.terminal import remark
from ..utils.validation import without_none
from .processes import from_first

_TRUTHS = ("true", "false", "yes", "no", "1", "0")
_METAVARS = {int: "N", float: "X", str: "TEXT", dict: "JSON"}
# The heading that each section of `Config` gets in the help, by its first field.
_HEADINGS = {
    "model": "model",
    "train_data": "data",
    "reward": "rewards",
    "tools": "agents",
    "prompts_per_step": "sampling",
    "loss_type": "objective",
    "learning_rate": "optimizer",
    "micro_batch_tokens": "memory and speed",
    "max_steps": "budget",
    "eval_size": "evaluation",
    "output_dir": "run",
}


class Parser(argparse.ArgumentParser):
    """Answers a mistake in one line, and a misspelt flag with the near one."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would be ambiguous once a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._refuse_values_of_switches(args or [])
        known, unknown = super().parse_known_args(args, namespace)
        # Without their dashes, which make any two short flags look alike.
        ours = {_name(flag): flag for flag in self._option_string_actions if flag.startswith("--")}
        flags = [word.partition("=")[0] for word in unknown if re.match(r"--?[A-Za-z]", word)]
        strangers = {_name(flag): flag for flag in flags}
        unused = [name for name in strangers if name in Config.__annotations__ and name not in ours]
        mistakes = [f"`{self.prog}` has no use for {strangers.pop(name)}" for name in unused]
        if mistakes := mistakes + explain_unknown("flag", strangers, ours):
            raise UsageError("; ".join(mistakes))
        if unknown:
            self.error(f"unexpected {' '.join(unknown)}")
        return known, unknown

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}: see `{self.prog} --help`")

    def _refuse_values_of_switches(self, words: Sequence[str]) -> None:
        """TRL's flags take them, and argparse would read one as the recipe."""
        ours = self._option_string_actions
        for word, following in itertools.zip_longest(words, words[1:], fillvalue=""):
            flag = re.sub("^--no-", "--", word.partition("=")[0])
            has_value = word not in ours or following.lower() in _TRUTHS or f"{flag}={following}" in ours
            if has_value and (off := f"--no-{flag[2:]}") in ours and flag in ours:
                forms = [flag, *(other for other in ours if other.startswith(f"{flag}=")), off]
                raise UsageError(f"{flag} is a switch: write {' or '.join(forms)}")


def add_recipe(parser: argparse.ArgumentParser, others: str = "") -> None:
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help=f"{others}{', '.join(RECIPES)} or FILE.toml; flags override it"
    )


def add_settings(parser: Any, names: Collection[str] | None = None) -> None:
    """A flag for each named field of `Config`, or for all of them under headings."""
    group = parser
    for setting in fields(Config):
        if names is None and setting.name in _HEADINGS:
            group = parser.add_argument_group(_HEADINGS[setting.name])
        if names is None or setting.name in names:
            _add_flag(group, setting)


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    return {field.name: getattr(arguments, field.name) for field in fields(Config) if hasattr(arguments, field.name)}


def config_from(arguments: argparse.Namespace, beneath: Mapping[str, Any] | None = None) -> Config:
    """Flags over the recipe's keys, over those `beneath`. A run that is resumed without a recipe supplies its own."""
    flags, recipe, base = given_settings(arguments), getattr(arguments, "recipe", None), {}
    if recipe:
        base = read_settings(recipe)
    elif flags.get("resume") and flags.get("output_dir"):
        base = from_first(lambda: saved_settings(Path(flags["output_dir"]).expanduser()))
        if not (base or "model" in flags):
            raise UsageError(f"{flags['output_dir']} holds no run to resume: check --output-dir")
    else:
        for name, value in flags.items():
            if isinstance(value, list) and value and (value[-1] in RECIPES or str(value[-1]).endswith(".toml")):
                raise UsageError(
                    f"--{name.replace('_', '-')} takes a list, so it took {value[-1]}: put the recipe first"
                )
    has_own_data = flags.get("train_data", base.get("train_data")) != base.get("train_data")
    if recipe in RECIPES and has_own_data and "train_data" in flags and "eval_data" in base.keys() - flags.keys():
        remark(f"note: the recipe's eval_data ({base.pop('eval_data')}) goes with its train_data, so it is not used")
    return Config(**_override(_override(beneath or {}, base), flags))


def _override(base: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Other rewards take the old ones' weights away, and their verifier unless it is among them."""
    base, rewards = dict(base), settings.get("reward")
    if isinstance(rewards, list) and rewards != base.get("reward"):
        base.pop("reward_weights", None)
        if not any(base.get("verifier") in (reward, str(reward).rpartition(":")[2]) for reward in rewards):
            base.pop("verifier", None)
    return base | dict(settings)


def _name(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _add_flag(group: Any, setting: Field[Any]) -> None:
    kind, optional = without_none(setting.type), type(None) in get_args(setting.type)
    flag = "--" + setting.name.replace("_", "-")
    options: dict[str, Any] = {"dest": setting.name, "default": argparse.SUPPRESS}
    if kind is bool or True in get_args(kind):
        group.add_argument(f"--no-{flag[2:]}", action="store_false", help=argparse.SUPPRESS, **options)
        group.add_argument(flag, action="store_true", help=_help(setting), **options)
        # A word after a space would be the recipe, so a switch's other values are joined to it.
        for word in get_args(kind)[2:]:
            group.add_argument(f"{flag}={word}", action="store_const", const=word, **options)
        return
    if get_origin(kind) is Sequence:
        kind, optional = get_args(kind)[0], False
        options |= {"nargs": "*", "action": "extend"}
    if get_origin(kind) is Literal:
        options["metavar"] = "|".join(get_args(kind))
    else:
        kind = dict if get_origin(kind) in (dict, Mapping) else kind
        options |= {"metavar": _METAVARS[kind], "type": _parser(kind, optional)}
    group.add_argument(flag, help=_help(setting), **options)


def _help(setting: Field[Any]) -> str:
    default = " ".join(setting.default) if isinstance(setting.default, tuple) else setting.default
    shown = "" if default is None or default is False or default == "" else f" (default: {default})"
    return (setting.metadata["help"] + shown).replace("%", "%%")


def _parser(kind: type, optional: bool) -> Any:
    def parse(text: str) -> Any:
        if optional and text == "none":  # It takes back what a recipe has set.
            return None
        return json.loads(text) if kind is dict else kind(text)

    parse.__name__ = "JSON" if kind is dict else kind.__name__  # argparse names the type by it
    return parse

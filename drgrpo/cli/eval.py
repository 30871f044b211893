"""Measure a run's or a model's greedy accuracy, sampled accuracy, pass@k and rewards."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..recipes import RECIPES, read_settings
from ..run.checkpoint import is_checkpoint
from ..run.stored import StoredRun
from ..utils.errors import UsageError
from ..utils.files import FORMAT_VERSION, to_json
from ..utils.terminal import remark, say
from . import sft
from .flags import add_recipe, add_settings, config_from, given_settings
from .processes import from_first, in_each, is_first_process, joined

if TYPE_CHECKING:
    from ..train.arguments import EvalJob

_SETTINGS = (
    *("model", "dtype", "implementation", "eval_data", "prompt_column", "answer_column", "system_prompt"),
    *("chat_template", "max_prompt_length", "reward", "reward_weights", "max_completion_length", "temperature"),
    *("model_kwargs", "keep_types", "chat_template_kwargs", "reward_retries", "min_p", "repetition_penalty"),
    *("top_p", "top_k", "stop_strings", "verifier", "eval_samples", "seed", "load_in_4bit"),
    *("tools", "environment", "max_tool_calling_iterations", "tool_timeout", "max_tool_output"),
)
# The `model_kwargs` that pick a run's starting weights, and so apply to no others.
_FILES_OF_THE_START = ("revision", "subfolder", "variant", "gguf_file")
# What a run still supplies when its model is evaluated on another task.
_OF_THE_WEIGHTS = ("model", "model_kwargs", "load_in_4bit", "dtype", "implementation")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [RUN | RECIPE] [--model M] [--eval-data D] [--limit N] [--json] [--SETTING VALUE ...]"
    add_recipe(parser, "a run's folder, one of its checkpoints, ")
    parser.add_argument("--limit", type=int, metavar="N", help="evaluate the first N prompts only")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--completions", type=Path, metavar="FILE", help="write every completion there, as JSON Lines")
    add_settings(parser, _SETTINGS)


def run(arguments: argparse.Namespace) -> int:
    if arguments.limit is not None and arguments.limit < 1:
        raise UsageError(f"--limit must be at least 1, not {arguments.limit}")
    output = arguments.completions and arguments.completions.expanduser()
    with joined():
        from_first(lambda: _check_output(output))
        return _evaluate(in_each(lambda: _read_job(arguments)), arguments, output)


def _check_output(output: Path | None) -> None:
    if output and (output.exists() or not output.parent.is_dir()):
        raise UsageError(f"can't write completions to {output}: name a new file in a folder that exists")


def _evaluate(job: "EvalJob", arguments: argparse.Namespace, output: Path | None) -> int:
    from ..models.loading import hide_progress_bars
    from ..run.display import Display, describe_episodes, describe_evaluation
    from ..train.evaluation import evaluate, prepare_evaluation
    from ..utils.distributed import World

    if not sys.stderr.isatty():
        hide_progress_bars()
    world = World.from_env()
    if sft.has_only_a_loss(job):
        return sft.print_loss(job, world, arguments)
    collector, prompts, notes = prepare_evaluation(job, world)
    for note in notes if world.is_main else ():
        remark(f"note: {note}")
    with Display(silent=arguments.json or not world.is_main) as display:
        evaluation = evaluate(collector, prompts, lambda share: display.activity("evaluating", share))
    record = evaluation.record()
    if world.is_main and arguments.json:
        subject = {"model": str(job.checkpoint or job.config.model), "data": job.config.eval_data}
        print(to_json({"format_version": FORMAT_VERSION} | subject | record))
    elif world.is_main:
        say(describe_evaluation(record))
        say(
            f"greedy completions: {record['greedy_mean_length']:.1f} tokens, {record['greedy_truncated']:.0%} truncated"
        )
        if "greedy_episodes" in record:
            say(f"greedy episodes: {describe_episodes(record['greedy_episodes'])}")
    if world.is_main and output:
        try:
            output.write_text("".join(to_json(line) + "\n" for line in evaluation.completions(prompts)))
        except OSError as error:
            raise UsageError(f"can't write {output} ({error}): choose another --completions") from error
    return 0


def _read_job(arguments: argparse.Namespace) -> "EvalJob":
    """Flags override the recipe, which overrides the run that the weights are from."""
    from ..train.arguments import default_reward, read_eval_job
    from ..train.demonstrations import read_sft_eval_job

    first, model = arguments.recipe, getattr(arguments, "model", None)
    stored = source = StoredRun.at(model) if model else None
    if first and first not in RECIPES and Path(first).expanduser().is_dir():
        if not (stored := StoredRun.at(first)):
            raise UsageError(f"{first} is neither a run nor a checkpoint in one: give a model's folder as --model")
        arguments.recipe, source = None, source if model else stored
    asked = (read_settings(arguments.recipe) if arguments.recipe else {}) | given_settings(arguments)
    # An environment makes its own problems and rewards, so settings from a run with one and without one don't mix.
    names_a_task = arguments.recipe or "environment" in asked
    is_other_task = stored and names_a_task and bool(asked.get("environment")) != bool(stored.agent["environments"])
    if stored and is_other_task:
        beneath = {name: getattr(stored.config, name) for name in _OF_THE_WEIGHTS}
    else:
        beneath = _settings_of(stored, arguments) if stored else {}
    config, checkpoint = config_from(arguments, beneath), None

    if source and is_checkpoint(weights := source.weights()):
        config, checkpoint = replace(config, model=source.starting_model), weights
    elif source:
        config = replace(config, model=str(weights))
    elif stored and stored.part and is_checkpoint(stored.part):  # Then --model is the one that the run began from.
        checkpoint = stored.part
    if not config.model:
        raise UsageError("there is no model: give a run, --model and --eval-data, or a recipe that has them")
    if stored and config.model_kwargs == stored.config.model_kwargs and config.model != stored.starting_model:
        kept = {key: value for key, value in (config.model_kwargs or {}).items() if key not in _FILES_OF_THE_START}
        config = replace(config, model_kwargs=kept if source or checkpoint else None)
    if stored and is_first_process():
        whose = "without the run's data," if is_other_task else "with the run's"
        remark(f"note: evaluating {checkpoint or config.model}, {whose} prompt settings and rewards")
    stored = None if is_other_task else stored

    size = config.eval_size
    if stored and size == stored.config.eval_size:  # The run's size goes with its data.
        size = stored.count("eval") if config.eval_data == stored.config.eval_data else None
    if stored and "reward" not in asked and config.eval_data not in (None, stored.config.eval_data):
        is_default = config.reward == default_reward(stored.config.train_data)
        config = replace(config, reward=tuple(default_reward(config.eval_data))) if is_default else config
    read = read_sft_eval_job if stored and stored.record.get("command") == "sft" else read_eval_job
    return read(replace(config, eval_size=arguments.limit or size or None), stored, checkpoint)


def _settings_of(stored: StoredRun, arguments: argparse.Namespace) -> dict[str, Any]:
    """A run keeps only the names of the rewards, tools and environments that it was given as objects."""
    from ..rewards.loading import BUILT_IN
    from ..train.arguments import none

    settings = dict(stored.record["config"])
    for setting, given in {"tools": stored.agent["tools"], "environment": stored.agent["environments"]}.items():
        if given and not (settings[setting] or hasattr(arguments, setting)):
            raise UsageError(f"the run does not keep the code of {', '.join(given)}: give --{setting} FILE.py:NAME")
    names = [name for name in stored.record["rewards"] if name not in stored.agent["environments"]]
    if settings["reward"] or hasattr(arguments, "reward"):
        return settings
    if BUILT_IN.keys() >= set(names):
        return settings | {"reward": names}
    if names != [none.__name__]:  # A run that learned from a teacher alone had no reward to lose.
        trouble = f"the run's rewards ({', '.join(names)}) were Python functions, which it does not keep"
        if not hasattr(arguments, "model"):
            raise UsageError(f"{trouble}: give them as --reward FILE.py:NAME")
        remark(f"warning: {trouble}, so the recipe's or math_answer is used: give them as --reward FILE.py:NAME")
    return {name: value for name, value in settings.items() if name not in ("reward", "reward_weights", "verifier")}

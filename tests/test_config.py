import os
from dataclasses import asdict, fields, replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from drgrpo.cli import main
from drgrpo.cli.flags import Parser, add_recipe, add_settings, config_from
from drgrpo.config import Config
from drgrpo.utils.errors import UsageError


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rat": 1e-5}, "did you mean learning_rate"),
        ({"zzz": 1}, "--help"),
        ({"num_generations": 1}, "num_generations must be at least 2"),
        ({"temperature": 0}, "above 0"),
        ({"top_p": 1.5}, "at most 1"),
        ({"beta": float("nan")}, "finite"),
        ({"max_steps": 2.5}, "whole number"),
        ({"max_steps": True}, "whole number"),
        ({"learning_rate": "1e-6"}, "finite number"),
        ({"beta": True}, "finite number"),
        ({"model": b"m"}, "must be text"),
        ({"stop_strings": None}, "must be a list"),
        ({"resume": 1}, "true or false"),
        ({"seed": None}, "whole number"),
        ({"loss_type": "ppo"}, "one of dr_grpo, grpo, dapo"),
        ({"report_to": ["mlflow"]}, "tensorboard, wandb"),
        ({"resume": True}, "needs output_dir"),
        ({"lora_alpha": 8}, "lora_rank"),
        ({"stop_strings": [""]}, "empty string"),
        ({"num_generations": 10**9}, "num_generations must be at most 1,048,576 completions a step"),
        ({"prompts_per_step": 2**10, "num_generations": 2**10 + 1}, "at most 1,048,576 completions"),
        ({"max_completion_length": 10**9}, "at most 2,147,483,648 tokens a step"),
        ({"eval_samples": 10**9}, "at most 65,536"),
        ({"num_iterations": 10**9}, "at most 65,536"),
        ({"lora_rank": 10**9}, "at most 16,384"),
        ({"top_k": 10**50}, "top_k must be"),
        ({"lr_scheduler_type": "reduce_lr_on_plateau"}, "one of constant, linear, cosine"),
        ({"lr_scheduler_kwargs": "min_lr=0"}, "a table of names and values"),
        ({"optimizer": {"learning_rate": 1}}, "no sections"),
        ({"generation_kwargs": {"top_k": 1}}, "'generation_kwargs': .* drgrpo.trl"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_fix(settings, message):
    with pytest.raises(UsageError, match=message) as caught:
        Config(**settings)
    assert "\n" not in str(caught.value)


def test_values_become_plain_ones():
    config = Config(output_dir=Path("runs/a"), beta=1, reward="exact_match", reward_weights=[2])
    assert (config.output_dir, config.reward, config.reward_weights) == ("runs/a", ("exact_match",), (2.0,))
    assert Config(**asdict(config)) == config


def test_numpy_values_and_paths_that_are_not_unicode_are_accepted():
    path = os.fsdecode(b"caf\xe9")
    config = Config(seed=np.int64(3), top_p=np.float32(0.5), beta=Fraction(1, 4), dtype=np.str_("auto"), model=path)
    assert (config.seed, config.top_p, config.beta, config.dtype, config.model) == (3, 0.5, 0.25, "auto", path)
    assert (type(config.seed), type(config.top_p), type(replace(config, beta=1).beta)) == (int, float, float)


def test_every_mistake_is_reported_at_once():
    with pytest.raises(UsageError) as caught:
        Config(bta=1, top_p=2, reward_weights=[1, "2"], lora_alpha=8)
    assert str(caught.value).split("; ") == [
        "unknown setting 'bta': did you mean beta?",
        "each item of reward_weights must be a finite number, not '2'",
        "top_p must be at most 1, not 2",
        "lora_alpha has no effect without lora_rank: set both, or neither",
    ]


def test_trls_names_get_their_counterpart_or_one_pointer_to_the_adapter():
    with pytest.raises(UsageError) as caught:
        Config(logging_steps=1, bf16=True, use_vllm=True)
    assert str(caught.value).split("; ") == [
        "'bf16' is TRL's: here set dtype to bfloat16",
        "unknown settings 'logging_steps', 'use_vllm': the command's --help lists ours,"
        " and drgrpo.trl.GRPOTrainer takes TRL's GRPOConfig as it is",
    ]


def test_no_field_of_trl_is_taken_for_a_misspelling():
    theirs = {field.name for field in fields(pytest.importorskip("trl").GRPOConfig) if field.init}
    for name in theirs - {field.name for field in fields(Config)}:
        with pytest.raises(UsageError, match=f"^('{name}' is TRL's|unknown setting '{name}': .* drgrpo.trl)"):
            Config(**{name: 1})


@pytest.mark.parametrize(
    ("command", "parts"),
    [
        ("train --logging_steps 1 --bf16", ["--logging_steps: the command's --help", "set --dtype to bfloat16"]),
        ("train --max_steps=1 --bta -1", ["did you mean --max-steps?", "did you mean --beta?"]),
        ("eval --save-steps 1", ["`drgrpo eval` has no use for --save-steps"]),
        ("train --lr-scheduler-kwargs min_lr=0", ["invalid JSON"]),
    ],
)
def test_flags_get_the_same_hints_all_at_once(capsys, command, parts):
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert all(part in line for part in parts), line


@pytest.mark.parametrize(
    ("flag", "expected"), [("--scale-rewards", True), ("--no-scale-rewards", False), ("--scale-rewards=batch", "batch")]
)
def test_scale_rewards_is_a_switch_with_a_third_value_and_never_takes_the_recipe(flag, expected):
    parser = Parser()
    add_recipe(parser)
    add_settings(parser)
    config = config_from(parser.parse_args([flag, "gsm8k"]))
    assert config.scale_rewards == expected and config.model


@pytest.mark.parametrize(
    ("words", "forms"),
    [
        ("gsm8k --scale-rewards batch", "--scale-rewards or --scale-rewards=batch or --no-scale-rewards"),
        ("--scale-rewards=group", "--scale-rewards or --scale-rewards=batch or --no-scale-rewards"),
        ("--compile-layers False", "--compile-layers or --no-compile-layers"),
        ("--no-resume yes", "--resume or --no-resume"),
        ("gsm8k --load-in-4bit=true", "--load-in-4bit or --no-load-in-4bit"),
    ],
)
def test_a_switch_that_is_given_a_value_names_its_forms(capsys, words, forms):
    assert main(["train", *words.split()]) == 2
    assert capsys.readouterr().err.endswith(f"is a switch: write {forms}\n")

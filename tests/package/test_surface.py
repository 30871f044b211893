"""The public surface. A name that is added here is promised for good, and none is taken away."""

import dataclasses
import importlib
import inspect
import pkgutil
import re

import pytest

import drgrpo
from drgrpo.cli import main

NAMES = {
    "drgrpo": (
        "Callback Config Engine Environment Rollout SamplingParams SlowPathError SlowPathWarning Trainer UsageError"
        " rewards"
    ),
    "drgrpo.data": "count_overlap hold_out load_examples",
    "drgrpo.rewards": "RewardError RewardModel Rewards Scores exact_match format_reward load_reward math_answer",
    "drgrpo.trl": "GRPOConfig GRPOTrainer",
}
# In order. What follows a star is given by keyword only.
PARAMETERS = {
    "Trainer": (
        "model reward_funcs args train_dataset eval_dataset processing_class callbacks * tools environment_factory"
    ),
    "Trainer.train": "",
    "Trainer.stop": "",
    "Trainer.save_model": "folder",
    "Callback.on_step": "metrics",
    "Callback.on_evaluation": "evaluation",
    "Callback.on_end": "summary",
    "Engine": "model tokenizer * memory_budget",
    "Engine.generate": (
        "prompt_ids n max_new_tokens temperature top_p * top_k min_p repetition_penalty min_new_tokens seed"
        " eos_token_id stop_strings prompt_indices"
    ),
    "Engine.add": "prompt_ids n max_new_tokens params * seed prompt_indices keep_cache",
    "Engine.step": "",
    "Engine.extend": "sequence ids",
    "Engine.drop": "sequence",
    "Engine.release": "",
    "Environment.reset": "row",
    "Environment.step": "reply",
    "Environment.get_reward": "",
    "SamplingParams": "* temperature top_p top_k min_p repetition_penalty min_new_tokens eos_token_id stop_strings",
    "Rollout": "tokens logprobs lengths truncated",
    "Rollout.token_lists": "",
    "data.count_overlap": "train eval",
    "data.hold_out": "examples size seed",
    "data.load_examples": "source * prompt_column answer_column split keep_types",
    "rewards.Rewards": "funcs weights * retries nan_is_none of_environments",
    "rewards.Rewards.check": "examples",
    "rewards.Rewards.score": (
        "examples completions completion_ids trainer_state * prompt_texts tokenizer messages episodes"
    ),
    "rewards.Scores": "total by_name metrics extra",
    "rewards.exact_match": "completions answer other_columns",
    "rewards.format_reward": "completions other_columns",
    "rewards.load_reward": "name",
    "rewards.math_answer": "completions answer other_columns",
    "trl.GRPOTrainer": (
        "model reward_funcs args train_dataset eval_dataset processing_class reward_processing_classes callbacks"
        " optimizers quantization_config peft_config tools rollout_func environment_factory"
    ),
    "trl.GRPOTrainer.train": "resume_from_checkpoint trial ignore_keys_for_eval",
    "trl.GRPOTrainer.evaluate": "eval_dataset ignore_keys metric_key_prefix",
}
SETTINGS = """
    model model_kwargs load_in_4bit dtype implementation lora_rank lora_alpha save_merged
    train_data eval_data prompt_column answer_column system_prompt chat_template max_prompt_length
    keep_types chat_template_kwargs
    reward reward_weights verifier reward_retries overlap_rewards truncated_completions
    tools environment max_tool_calling_iterations tool_timeout max_tool_output
    prompts_per_step num_generations max_completion_length temperature top_p top_k stop_strings
    min_p repetition_penalty
    prompt_sampler refill_contrast max_refills
    loss_type scale_rewards normalize_length num_iterations epsilon epsilon_high beta importance_cap
    delta importance_sampling_level use_bias_correction_kl teacher
    learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps
    adam_beta1 adam_beta2 adam_epsilon weight_decay max_grad_norm
    micro_batch_tokens gradient_checkpointing compile_layers shard_optimizer
    max_steps max_minutes max_sampled_tokens
    eval_size split_seed eval_steps eval_samples
    output_dir resume save_steps save_total_limit completions_steps report_to seed
"""
# Each command's flags, apart from those that are settings.
FLAGS = {
    "train": "",
    "sft": "",
    "eval": "limit json completions",
    "data": "json",
    "probe": "limit group_sizes json",
    "profile": "trace json",
    "compare": "seeds jobs retry_failed",
    "report": "output",
    "doctor": "",
}


def listed_in_help(capsys, arguments, pattern):
    with pytest.raises(SystemExit):
        main([*arguments, "--help"])
    return {name.replace("-", "_") for name in re.findall(pattern, capsys.readouterr().out, re.MULTILINE)}


@pytest.mark.parametrize("name", NAMES)
def test_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == NAMES[name].split()
    assert all(hasattr(module, public) for public in module.__all__)


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters(name):
    parameters = inspect.signature(pkgutil.resolve_name(f"drgrpo.{name}")).parameters
    names = [parameter for parameter in parameters if parameter != "self"]
    if keywords := [parameter.name for parameter in parameters.values() if parameter.kind is parameter.KEYWORD_ONLY]:
        names.insert(names.index(keywords[0]), "*")
    assert names == PARAMETERS[name].split()


def test_settings_are_fields_and_flags(capsys):
    assert {field.name for field in dataclasses.fields(drgrpo.Config)} == set(SETTINGS.split())
    assert listed_in_help(capsys, ["train"], r"^  --([\w-]+)") == set(SETTINGS.split())


def test_commands(capsys):
    assert listed_in_help(capsys, [], r"^    (\w+)") == FLAGS.keys()


@pytest.mark.parametrize("command", FLAGS)
def test_flags(capsys, command):
    assert listed_in_help(capsys, [command], r"^  --([\w-]+)") - set(SETTINGS.split()) == set(FLAGS[command].split())

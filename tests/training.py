"""A tiny model and task for runs that take a fraction of a second a step."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.torch import load_file

from drgrpo.config import Config
from drgrpo.experiments.toy_model import byte_tokenizer
from drgrpo.train.trainer import Trainer
from drgrpo.trajectory import SamplingParams, Trajectory
from tests.models import tiny_model

ROOT = Path(__file__).parent.parent
EXAMPLES = [{"prompt": f"What is {i} + {i * i}?", "answer": str(i + i * i)} for i in range(14)]
SETTINGS = {
    "prompts_per_step": 3,
    "num_generations": 4,
    "max_completion_length": 6,
    "truncated_completions": "score",
    "learning_rate": 1e-3,
    "max_steps": 3,
    "eval_size": 4,
    "eval_samples": 2,
    "compile_layers": False,
    "dtype": "float32",
}
TIMINGS = {"train_time", "rollout_time", "reward_time", "update_time", "step_time", "tokens_per_second"}


def even_share(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def starts_even(completion_ids, **_):
    return [float(ids[0] % 2 == 0) for ids in completion_ids]


def noisy(completion_ids, **_):
    return [reward + random.random() for reward in even_share(completion_ids)]


# Two completions of a prompt agree half the time, so most steps refill.
REFILLING = {"rewards": starts_even, "prompt_sampler": "refill", "num_generations": 2, "adam_epsilon": 1e-3}


def byte_model(**overrides):
    """Its embedding is larger than its tokenizer, as those of many real models are."""
    settings = {"vocab_size": 320, "num_attention_heads": 2, "num_key_value_heads": 1, "eos_token_id": 0}
    return tiny_model(**settings | overrides)


def save_byte_model(folder, **overrides):
    byte_model(**overrides).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def make_trainer(output_dir=None, *, model=None, rewards=even_share, examples=EXAMPLES, callbacks=(), **settings):
    config = Config(**SETTINGS | settings, output_dir=output_dir)
    model = byte_model() if model is None else model
    return Trainer(model, rewards, config, examples, processing_class=byte_tokenizer(), callbacks=callbacks)


def write_examples(path, examples=EXAMPLES):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(example) + "\n" for example in examples))
    return path


def write_job(folder, **settings):
    """A TOML file for the command line, with its model and data beside it."""
    settings = SETTINGS | {"reward": ["tests.training:even_share"]} | settings
    settings |= {"model": str(save_byte_model(folder / "model")), "train_data": str(write_examples(folder / "d.jsonl"))}
    (folder / "job.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
    return str(folder / "job.toml")


def start(*arguments, **environment):
    """Python in a process of its own, with its output piped."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | environment
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def without_usage(lines):
    return [{key: line[key] for key in line.keys() - TIMINGS - {"peak_memory_gib"}} for line in lines]


def final_weights(run):
    return load_file(next(Path(run, "final").glob("*.safetensors")))


def checkpoints(run):
    return sorted(path.name for path in Path(run).glob("checkpoint-*"))


def assert_same_run(run, expected):
    assert without_usage(read_lines(run / "metrics.jsonl")) == without_usage(read_lines(expected / "metrics.jsonl"))
    assert read_lines(run / "completions.jsonl") == read_lines(expected / "completions.jsonl")
    weights, expected_weights = final_weights(run), final_weights(expected)
    assert weights.keys() == expected_weights.keys()
    assert all(weights[name].equal(expected_weights[name]) for name in weights)


def scored(reward, **rewards):
    """A completion of one token."""
    sampled = np.array([False, True])
    return Trajectory(np.array([3, 4]), sampled, np.zeros(2), SamplingParams(), reward=reward, rewards=rewards)


def contents(groups):
    return [(group.index, [(x.tokens.tolist(), x.rewards) for x in group.completions]) for group in groups]

"""The first steps of a run, by the trainer and by TRL with vLLM, and the real workload's whole run.

TRL's loop can't be paused from another thread here, since vLLM keeps its CUDA stream by thread. So both sides take all
their steps in one call, and return a record of each.
"""

import collections
import functools
import gc
import os
import socket
import time
import warnings

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import drgrpo
from bench import vllm_peers, workload
from bench.step_peers import ROWS, alternating, examples, numbers_tokenizer, trl_trainer
from bench.workload import DEVICE, DRY_RUN, GROUP, LONGEST_PROMPT, REAL, REAL_DATA, REAL_MODEL, TRAININGS, random_model
from drgrpo.data import load_examples
from drgrpo.recipes import read_settings


def real_settings(recipe=REAL):
    settings = read_settings(recipe)
    if REAL_MODEL:
        settings["model"] = REAL_MODEL
    if REAL_DATA:
        settings |= {"train_data": f"{REAL_DATA}:train", "eval_data": f"{REAL_DATA}:test"}
    if DRY_RUN:
        settings |= {"prompts_per_step": 4, "max_completion_length": 4, "max_steps": 2, "eval_size": 8}
    return settings


def _config(work):
    if work.shape is None:
        return drgrpo.Config(**real_settings() | {"eval_data": None, "eval_size": 0})
    batch = {"prompts_per_step": ROWS // GROUP, "num_generations": GROUP, "max_completion_length": work.limit}
    return drgrpo.Config(**batch, lora_rank=work.lora_rank, chat_template="never", eval_size=0)


def trainer_steps(name):
    os.environ["DRGRPO_STRICT"] = "1"
    work = TRAININGS[name]
    config = _config(work)

    def trainer(is_small=False):
        if work.shape:
            model = (workload.small_model if is_small else random_model)(work.shape)
            return drgrpo.Trainer(model, alternating, config, examples(), processing_class=numbers_tokenizer(model))
        if is_small:
            # Cut short, the model solves nothing, and only contrast brings an update.
            model = AutoModelForCausalLM.from_pretrained(config.model, num_hidden_layers=2)
            return drgrpo.Trainer(model, alternating, config)
        return drgrpo.Trainer(args=config)

    def step(trainer):
        started = time.perf_counter()
        metrics = trainer.step().metrics
        kept = "reward", "completions/mean_length", "rollout_time", "reward_time", "update_time", "peak_memory_gib"
        return {"seconds": time.perf_counter() - started} | {key: metrics[key] for key in kept}

    def run():
        whole = trainer()
        return [step(whole) for _ in range(work.count)]

    trainer(is_small=True).step()
    gc.collect()
    torch.cuda.empty_cache()
    return run


class _Clock(TrainerCallback):
    """From the end of a step to the end of the next."""

    def __init__(self):
        self.steps, self._phases = [], collections.Counter()

    def watch(self, owner, method, phase):
        """Count a method's time as a phase of the step."""
        stock = getattr(owner, method)

        def timed(*arguments, **options):
            started = _now()
            result = stock(*arguments, **options)
            self._phases[phase] += _now() - started
            return result

        setattr(owner, method, timed)

    def on_train_begin(self, *_, **__):
        self._last = time.perf_counter()

    def on_step_end(self, *_, **__):
        started, self._last = self._last, _now()
        self.steps.append({"seconds": self._last - started, **self._phases})
        self._phases.clear()


def _now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def trl_vllm_trainer(work, config, callback, max_steps, **settings):
    """Weights are float32 under autocast, like our master weights. Those that LoRA freezes are bfloat16.

    A dry run on a CPU does without vLLM, which needs a GPU.
    """
    from peft import LoraConfig

    options = {"kv_cache_memory_bytes": work.trl_cache_gib << 30}
    if work.shape:
        model = random_model(work.shape, dtype=torch.bfloat16 if work.lora_rank else torch.float32)
        # vLLM reads the config there, and is sent the weights before each rollout.
        model.name_or_path = vllm_peers.config_folder(work.shape)
        options |= vllm_peers.RANDOM_WEIGHTS | vllm_peers.OPTIONS.get(work.shape, {})
        tokenizer, reward, rows, longest_prompt = numbers_tokenizer(model), alternating, examples(), LONGEST_PROMPT
    else:
        model = AutoModelForCausalLM.from_pretrained(config.model, dtype=torch.float32)
        tokenizer, reward = AutoTokenizer.from_pretrained(config.model), drgrpo.rewards.math_answer
        rows = [
            {"prompt": [{"role": "user", "content": row["prompt"]}], "answer": row["answer"]}
            for row in load_examples(config.train_data)
        ]
        longest_prompt = config.max_prompt_length

    # TRL passes no options on to vLLM, and several of it that start together would all choose one port.
    if uses_vllm := not (DRY_RUN and DEVICE == "cpu"):
        import vllm

        vllm.LLM.__init__ = functools.partialmethod(vllm.LLM.__init__, **options)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(unused.getsockname()[1])}

    return trl_trainer(
        model,
        tokenizer,
        reward,
        rows,
        callback,
        peft_config=work.lora_rank and LoraConfig(r=work.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM"),
        max_steps=max_steps,
        per_device_train_batch_size=work.trl_micro_batch,
        gradient_accumulation_steps=config.prompts_per_step * config.num_generations // work.trl_micro_batch,
        max_completion_length=config.max_completion_length,
        learning_rate=config.learning_rate,
        bf16=DEVICE == "cuda",
        gradient_checkpointing=False,
        use_vllm=uses_vllm,
        vllm_mode="colocate",
        vllm_gpu_memory_utilization=vllm_peers.MEMORY_SHARE,
        vllm_max_model_length=longest_prompt + config.max_completion_length,
        **settings,
    )


def trl_vllm_steps(name):
    work, clock = TRAININGS[name], _Clock()
    trainer = trl_vllm_trainer(work, _config(work), clock, work.count)
    if trainer.model.config.model_type == "qwen3_5_text":
        # vLLM takes the names that these weights have in the whole model.
        trainer.vllm_generation._fix_param_name_to_vllm = lambda name: name.replace("model.", "model.language_model.")
    clock.watch(trainer.vllm_generation, "sync_weights", "sync_time")
    clock.watch(trainer.vllm_generation.llm, "generate", "rollout_time")
    clock.watch(trainer, "_calculate_rewards", "reward_time")
    clock.watch(trainer, "_generate_and_score_completions", "time_before_the_update")
    torch.cuda.empty_cache()

    def run():
        trainer.train()
        return clock.steps

    return run


def whole_run():
    """The real workload, into a folder. Returns its summary, and every reason it gave for leaving the fused path."""

    def run(folder):
        with warnings.catch_warnings(record=True) as caught:
            summary = drgrpo.Trainer(args=drgrpo.Config(**real_settings(), output_dir=folder, save_steps=0)).train()
        for warning in caught:
            print(f"{warning.category.__name__}: {warning.message}")
        return summary, [str(warning.message) for warning in caught if warning.category is drgrpo.SlowPathWarning]

    return run

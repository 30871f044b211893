"""Every way to take a whole training step: roll out, reward, update. As in `update_peers`."""

import os
import queue
import tempfile
import threading
import time

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, TrainerCallback

import drgrpo
from bench import workload
from bench.update_peers import LEARNING_RATE, PaddedUpdate, advantages, rehearsed, with_peak_memory
from bench.workload import DEVICE, DRY_RUN, EOS, GROUP, NEW_TOKENS, PAD, STANDARD, random_model
from drgrpo.data.tasks import first_integer, task_examples
from drgrpo.recipes import read_settings
from drgrpo.train.fitting import describe_plan

ROWS = 64
DEMO_STEPS = 1 if DRY_RUN else 10


def numbers_tokenizer(model):
    """Each id is written as its number, but for the two special ones."""
    words = [{PAD: "<pad>", EOS: "<eos>"}.get(i, str(i)) for i in range(model.config.vocab_size)]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>")


def examples():
    return [{"prompt": " ".join(map(str, ids))} for ids in workload.prompts(ROWS)]


def alternating(completions, **_):
    """Contrast in every group."""
    return [float(index % 2) for index in range(len(completions))]


def drgrpo_step(recipe=None, cap_gib=None, lora_rank=None, shape=STANDARD, limit=NEW_TOKENS):
    os.environ["DRGRPO_STRICT"] = "1"
    if cap_gib and DEVICE == "cuda":
        torch.cuda.set_per_process_memory_fraction(cap_gib * 2**30 / torch.cuda.mem_get_info()[1])
    settings = read_settings(recipe) if recipe else {"beta": 0.0, "num_iterations": 1}
    settings |= dict.fromkeys(("model", "train_data", "eval_data"))
    settings |= {"max_completion_length": limit, "lora_rank": lora_rank, "chat_template": "never", "eval_size": 0}
    config = drgrpo.Config(**settings | {"prompts_per_step": ROWS // GROUP, "num_generations": GROUP})

    def step_of(model):
        trainer = drgrpo.Trainer(model, alternating, config, examples(), processing_class=numbers_tokenizer(model))
        if trainer.plan:
            print(describe_plan(trainer.plan))

        def step():
            metrics = trainer.step().metrics
            print({phase: round(metrics[f"{phase}_time"], 3) for phase in ("rollout", "update")})
            assert metrics["frac_reward_zero_std"] == 0

        return step

    return rehearsed(step_of, shape)


def hf_static_and_plain_update():
    model, prompts = random_model(), workload.left_padded(workload.prompts(ROWS))
    update, advantage = PaddedUpdate(model), advantages(ROWS)
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP, "max_new_tokens": NEW_TOKENS}

    def roll_out():
        return model.generate(**prompts, **options, cache_implementation="static")[:, workload.LONGEST_PROMPT :]

    roll_out()
    return with_peak_memory(lambda: update(prompts, roll_out(), advantage))


def trl_trainer(model, tokenizer, reward, rows, callback, peft_config=None, max_steps=1000, **settings):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    objective = {"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.0, "num_generations": GROUP}
    quiet = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    schedule = {"max_steps": max_steps, "lr_scheduler_type": "constant", "use_cpu": DEVICE == "cpu"}
    config = GRPOConfig(tempfile.gettempdir(), **objective | quiet | schedule | settings)
    dataset = Dataset.from_list(rows)
    return GRPOTrainer(
        model, reward, config, dataset, processing_class=tokenizer, callbacks=[callback], peft_config=peft_config
    )


def trl_steps(model, tokenizer, reward, rows, **settings):
    """A function that lets `GRPOTrainer.train` take one more step. Its set-up is over when this returns."""
    may_go, has_stopped = threading.Semaphore(0), queue.Queue()

    class Pause(TrainerCallback):
        def on_step_end(self, *_, **__):
            has_stopped.put(None)
            may_go.acquire()

        on_train_begin = on_step_end

    def train():
        try:
            trainer.train()
        except BaseException as error:
            has_stopped.put(error)

    def wait():
        if error := has_stopped.get():
            raise error

    def step():
        may_go.release()
        wait()

    trainer = trl_trainer(model, tokenizer, reward, rows, Pause, **settings)
    threading.Thread(target=train, daemon=True).start()
    wait()
    return step


def slow_reward_steps(overlap):
    """Four steps, with a reward that sleeps as long as a rollout takes."""
    model, seconds = random_model(), [0.0]

    def slow(completions, **_):
        time.sleep(seconds[0])
        return alternating(completions)

    batch = {"prompts_per_step": ROWS // GROUP, "num_generations": GROUP, "max_completion_length": NEW_TOKENS}
    config = drgrpo.Config(**batch, chat_template="never", eval_size=0, overlap_rewards=overlap)
    trainer = drgrpo.Trainer(model, slow, config, examples(), processing_class=numbers_tokenizer(model))
    seconds[0] = min(trainer.step().metrics["rollout_time"] for _ in range(6))
    return lambda: len([trainer.step() for _ in range(4)])


def trl_step():
    model = random_model(dtype=torch.float32)
    batches = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": ROWS // 16}
    settings = {"bf16": True, "max_completion_length": NEW_TOKENS, "learning_rate": LEARNING_RATE}
    step = trl_steps(model, numbers_tokenizer(model), alternating, examples(), **batches, **settings)
    step()
    return with_peak_memory(step)


def drgrpo_demo():
    trainer = drgrpo.Trainer(args=drgrpo.Config(**read_settings("demo")))
    return lambda: len([trainer.step() for _ in range(DEMO_STEPS)])


def trl_demo():
    demo = read_settings("demo")
    step = trl_steps(
        AutoModelForCausalLM.from_pretrained(demo["model"], dtype=torch.float32),
        AutoTokenizer.from_pretrained(demo["model"]),
        first_integer,
        task_examples(demo["train_data"]),
        per_device_train_batch_size=demo["prompts_per_step"] * GROUP,
        max_completion_length=demo["max_completion_length"],
        learning_rate=demo["learning_rate"],
        # TRL turns both on by default, and both slow it down on a CPU.
        bf16=False,
        gradient_checkpointing=False,
    )
    return lambda: len([step() for _ in range(DEMO_STEPS)])

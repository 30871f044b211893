"""Every setting of a run. Each field is also a flag and a TOML key."""
# ruff: noqa: RUF009  # `_setting` is `dataclasses.field`.

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from .utils.errors import UsageError
from .utils.hints import explain_unknown
from .utils.validation import validate_fields

T = TypeVar("T")
# Far above any real run. A slip of the keyboard is refused before it fills the memory.
MOST_COMPLETIONS, MOST_TOKENS = 2**20, 2**31
Schedule = Literal[
    "constant",
    "linear",
    "cosine",
    "constant_with_warmup",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "polynomial",
    "inverse_sqrt",
    "warmup_stable_decay",
]


class Unchosen(tuple[str, ...]):
    """The default rewards, as opposed to the same ones by choice. An environment's own reward takes their place."""


def _setting(default: Any, help: str, **bounds: float) -> Any:
    """The bounds are `at_least`, `above`, `at_most` and `below`."""
    return field(default=default, metadata={"help": help, **bounds})


def _unknown(settings: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    mistakes, strangers = [], {}
    for name in (name for name in settings if name not in names):
        if isinstance(settings[name], Mapping) and not name.endswith(("_kwargs", "_config")):  # TRL's tables
            mistakes.append(f"settings have no sections: move those under {name!r} to the top level")
        else:
            strangers[name] = repr(name)
    return mistakes + explain_unknown("setting", strangers, {name: name for name in names})


def _reporting_unknown_names(cls: type[T]) -> type[T]:
    """An unknown keyword is reported beside the other mistakes. The signature stays the dataclass's."""
    build, names = cls.__init__, list(cls.__annotations__)

    @functools.wraps(build)
    def checked(self: T, /, **settings: Any) -> None:
        mistakes = _unknown(settings, names)
        try:
            build(self, **{name: value for name, value in settings.items() if name in names})
        except UsageError as error:
            mistakes.append(str(error))
        if mistakes:
            raise UsageError("; ".join(mistakes))

    cls.__init__ = checked  # type: ignore[method-assign, assignment]
    return cls


@_reporting_unknown_names
@dataclass(frozen=True, kw_only=True)
class Config:
    """Settings of a run, checked when it is built. Names are TRL's where the meaning is the same."""

    model: str | None = _setting(None, "hub name or local folder")
    model_kwargs: Mapping[str, Any] | None = _setting(None, "arguments of from_pretrained, such as revision")
    load_in_4bit: bool = _setting(False, "load the model in NF4 with bitsandbytes, as a frozen base for LoRA")
    dtype: Literal["auto", "float32", "bfloat16"] = _setting(
        "auto", "precision of the working weights; auto is bfloat16 on a GPU and float32 on a CPU"
    )
    implementation: Literal["fused", "stock"] = _setting("fused", "stock is HF generate with the plain padded update")
    lora_rank: int | None = _setting(None, "train a LoRA adapter of this rank", at_least=1, at_most=2**14)
    lora_alpha: float | None = _setting(None, "LoRA's scale is alpha over rank", above=0)
    save_merged: bool = _setting(False, "with LoRA, also save the merged model")

    train_data: str | None = _setting(None, "file, folder, hub name:config:split, task:name or gym:name")
    eval_data: str | None = _setting(None, "the held-out data; by default train_data's test split, or a seeded one")
    prompt_column: str | None = _setting(None, "column of the prompts, if its name is not a common one")
    answer_column: str | None = _setting(None, "column of the answers, if its name is not a common one")
    keep_types: bool = _setting(False, "answers reach rewards with their own type, such as int, and not as text")
    system_prompt: str | None = _setting(None, "system message put before each prompt")
    chat_template: Literal["auto", "always", "never"] = _setting("auto", "whether prompts go through the chat template")
    chat_template_kwargs: Mapping[str, Any] | None = _setting(None, "the template's variables, such as enable_thinking")
    max_prompt_length: int = _setting(1024, "longer prompts are counted and left out, never cut", at_least=1)

    reward: Sequence[str] = _setting(Unchosen(["math_answer"]), "built-in rewards, file.py:function or reward models")
    reward_weights: Sequence[float] | None = _setting(None, "one weight a reward; 1 each if not given")
    verifier: str | None = _setting(None, "name of the reward that judges success; the first if not given")
    reward_retries: int = _setting(0, "times a reward that raises is called again, after 1, 2, 4... s", at_least=0)
    overlap_rewards: bool = _setting(False, "roll out the next batch while rewards run, one update behind")
    truncated_completions: Literal["warn", "score", "zero", "mask"] = _setting(
        "warn", "completions cut off by the token limit are scored with a warning, scored, given reward 0, or masked"
    )

    tools: Sequence[str] = _setting((), "functions that the model may call, as file.py:function")
    environment: str | None = _setting(None, "the class of each episode's environment, as file.py:Class")
    max_tool_calling_iterations: int | None = _setting(
        None, "most times that tools or the environment answer in an episode, which has one turn more", at_least=0
    )
    tool_timeout: float | None = _setting(60.0, "seconds for a call of a tool or of step", above=0, at_most=10**6)
    max_tool_output: int = _setting(
        10_000, "characters of a call's output that the model sees; the rest is cut", at_least=1, at_most=10**6
    )

    prompts_per_step: int = _setting(8, "prompts a step, over all processes", at_least=1)
    num_generations: int = _setting(8, "completions a prompt, the group size G", at_least=2)
    max_completion_length: int = _setting(256, "most tokens in a completion", at_least=1)
    temperature: float = _setting(1.0, "sampling temperature", above=0)
    top_p: float = _setting(1.0, "nucleus sampling; 1 is off", above=0, at_most=1)
    top_k: int = _setting(0, "sample among the k likeliest tokens; 0 is off", at_least=0, at_most=2**61)
    min_p: float = _setting(0.0, "drop tokens less likely than this share of the likeliest", at_least=0, at_most=1)
    repetition_penalty: float = _setting(1.0, "above 1, tokens seen before are less likely", at_least=1e-6, at_most=1e6)
    stop_strings: Sequence[str] = _setting((), "text that ends a completion, as an EOS token does")
    prompt_sampler: Literal["uniform", "curriculum", "refill"] = _setting(
        "uniform", "prompts are drawn evenly, by their measured success, or until enough groups have contrast"
    )
    refill_contrast: float = _setting(1.0, "refill until this share of a batch has contrast", above=0, at_most=1)
    max_refills: int = _setting(3, "most further batches that refill rolls out in a step", at_least=1)

    loss_type: Literal["dr_grpo", "grpo", "dapo", "bnpo", "cispo"] = _setting("dr_grpo", "the objective")
    scale_rewards: Literal[True, False, "batch"] | None = _setting(
        None, "divide advantages by the group's deviation, or by the batch's; follows loss_type"
    )
    normalize_length: bool | None = _setting(None, "divide a completion's loss by its length; follows loss_type")
    num_iterations: int = _setting(1, "inner epochs over each batch, K", at_least=1, at_most=2**16)
    epsilon: float = _setting(0.2, "the ratio is clipped at 1 - epsilon and 1 + epsilon", above=0)
    epsilon_high: float | None = _setting(None, "an upper clip of its own; for cispo, the ratio's cap", above=0)
    delta: float | None = _setting(None, "a cap on the ratio where the advantage is negative too", above=0)
    importance_sampling_level: Literal["token", "sequence"] = _setting("token", "a ratio a token, or one a completion")
    beta: float = _setting(0.0, "weight of the KL term against the starting model", at_least=0)
    use_bias_correction_kl: bool = _setting(False, "multiply the KL term by the token's ratio")
    importance_cap: float | None = _setting(
        None, "weight tokens by scored over sampled probability, truncated at this", above=0
    )
    teacher: str | None = _setting(None, "a model whose log-probability less the policy's adds to a token's advantage")

    learning_rate: float = _setting(1e-6, "AdamW's peak learning rate", at_least=0)
    lr_scheduler_type: Schedule = _setting("constant", "decay over the budget")
    lr_scheduler_kwargs: dict[str, Any] | None = _setting(None, "arguments of transformers' schedule of that name")
    warmup_steps: int = _setting(0, "steps over which the learning rate rises to its peak", at_least=0)
    adam_beta1: float = _setting(0.9, "AdamW's first decay rate", at_least=0, below=1)
    adam_beta2: float = _setting(0.95, "AdamW's second decay rate", at_least=0, below=1)
    adam_epsilon: float = _setting(1e-8, "AdamW's epsilon", above=0)
    weight_decay: float = _setting(0.0, "AdamW's weight decay", at_least=0)
    max_grad_norm: float = _setting(1.0, "gradients are clipped to this norm", above=0)

    micro_batch_tokens: int | None = _setting(None, "tokens a backward pass; chosen from free memory", at_least=1)
    gradient_checkpointing: bool = _setting(False, "always recompute activations, not only if memory is short")
    compile_layers: bool | None = _setting(None, "update through torch.compile of transformers' layers, not ours")
    shard_optimizer: bool = _setting(False, "split the master weights and moments over the processes")

    max_steps: int | None = _setting(None, "budget in steps; with no budget, one pass over the data", at_least=1)
    max_minutes: float | None = _setting(None, "budget in minutes of training, evaluation and saving apart", above=0)
    max_sampled_tokens: int | None = _setting(None, "budget in sampled tokens", at_least=1)

    eval_size: int | None = _setting(
        None, "most prompts to evaluate on; all of eval_data, or a tenth held out up to 500; 0 is none", at_least=0
    )
    split_seed: int | None = _setting(None, "seed of the held-out split; follows seed", at_least=0, below=2**63)
    eval_steps: int = _setting(100, "steps between evaluations; 0 is only before and after", at_least=0)
    eval_samples: int = _setting(
        4, "samples a prompt for sampled accuracy and pass@k; 0 is greedy only", at_least=0, at_most=2**16
    )

    output_dir: str | None = _setting(None, "the run's folder; a new one under runs/ if not given")
    resume: bool = _setting(False, "continue the run in output_dir from its last checkpoint")
    save_steps: int = _setting(100, "steps between checkpoints; 0 is only when the run ends or is stopped", at_least=0)
    save_total_limit: int = _setting(2, "checkpoints kept", at_least=1)
    completions_steps: int = _setting(10, "steps between saved sample groups; 0 is never", at_least=0)
    report_to: Sequence[Literal["tensorboard", "wandb"]] = _setting((), "where else metrics go")
    seed: int = _setting(0, "seed of the data order, the held-out split and sampling", at_least=0, below=2**63)

    def __post_init__(self) -> None:
        reward = self.reward
        mistakes = validate_fields(self) + self._oversized()
        if isinstance(reward, Unchosen):  # Validation has made it a plain tuple.
            object.__setattr__(self, "reward", reward)
        if hasattr(self._quantization, "to_dict"):  # A run's record could not hold transformers' object.
            kwargs = {**(self.model_kwargs or {}), "quantization_config": self._quantization.to_dict()}
            object.__setattr__(self, "model_kwargs", kwargs)
        if self.lora_alpha is not None and self.lora_rank is None:
            mistakes.append("lora_alpha has no effect without lora_rank: set both, or neither")
        if self.load_in_4bit is True and self.save_merged is True:
            mistakes.append("an adapter is not merged into 4-bit weights: turn off save_merged or load_in_4bit")
        if self.load_in_4bit is True and self._quantization:
            mistakes.append("load_in_4bit would replace the quantization_config in model_kwargs: give one of them")
        if self.overlap_rewards is True and self.prompt_sampler == "refill":
            mistakes.append("overlap_rewards rolls out before the rewards that refill needs: choose another sampler")
        if self.teacher == "":
            mistakes.append("teacher is empty: give a model's name or folder")
        if self.resume is True and self.output_dir is None:
            mistakes.append("resume needs output_dir: name the folder of the run to continue")
        if isinstance(self.stop_strings, list | tuple) and "" in self.stop_strings:
            mistakes.append("stop_strings has an empty string, which would end every completion: remove it")
        if mistakes:
            raise UsageError("; ".join(mistakes))

    @property
    def _quantization(self) -> Any:
        return self.model_kwargs.get("quantization_config") if isinstance(self.model_kwargs, Mapping) else None

    def _oversized(self) -> list[str]:
        factors = (self.prompts_per_step, self.num_generations, self.max_completion_length)
        if not all(type(factor) is int and factor > 0 for factor in factors):
            return []
        completions, product = self.prompts_per_step * self.num_generations, "prompts_per_step x num_generations"
        if completions > MOST_COMPLETIONS:
            return [f"{product} must be at most {MOST_COMPLETIONS:,} completions a step, not {completions:,}"]
        if (tokens := completions * self.max_completion_length) > MOST_TOKENS:
            return [f"{product} x max_completion_length must be at most {MOST_TOKENS:,} tokens a step, not {tokens:,}"]
        return []

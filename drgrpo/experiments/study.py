"""A study: named variants of one run, over several seeds, at one budget."""

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from ..config import Config
from ..recipes import read_settings
from ..utils.errors import UsageError
from ..utils.validation import validate_fields

STUDIES = {path.stem: path for path in sorted(Path(__file__).with_name("studies").glob("*.toml"))}
BUDGETS = ("max_minutes", "max_sampled_tokens")
# The study sets these for each run.
MANAGED = ("seed", "output_dir", "resume", "max_steps")

_FROZEN = {
    "the model": ("model", "model_kwargs", "load_in_4bit"),
    "the splits": (
        *("train_data", "eval_data", "prompt_column", "answer_column", "system_prompt", "chat_template"),
        *("keep_types", "chat_template_kwargs", "max_prompt_length", "eval_size", "split_seed"),
    ),
    "the verifier": ("reward", "reward_weights", "verifier"),
    "the agent": ("tools", "environment", "max_tool_calling_iterations", "tool_timeout", "max_tool_output"),
    "decoding": (
        "max_completion_length",
        "temperature",
        "top_p",
        "top_k",
        "min_p",
        "repetition_penalty",
        "stop_strings",
    ),
    "evaluation": ("eval_samples",),
    "the budget": BUDGETS,
}
_OBJECTIVE = (
    *("loss_type", "scale_rewards", "normalize_length", "num_iterations", "epsilon", "epsilon_high", "beta"),
    *("delta", "importance_sampling_level", "use_bias_correction_kl", "importance_cap", "truncated_completions"),
    "teacher",
)


@dataclass(frozen=True)
class Trial:
    """One run of a study."""

    variant: str
    seed: int

    @property
    def name(self) -> str:
        return f"{self.variant}-seed{self.seed}"


@dataclass(frozen=True, kw_only=True)
class Study:
    """The keys of its TOML file, checked when it is built. The first variant is the baseline."""

    description: str = ""
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])
    target_accuracy: float | None = field(default=None, metadata={"above": 0, "at_most": 1})
    apprentice: bool = False
    """Whether `model` is a folder in which to train the toy model of `task:chain`, if it is not there yet."""
    settings: dict[str, Any] = field(default_factory=dict)
    variants: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if mistakes := validate_fields(self):
            raise UsageError("; ".join(mistakes))
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise UsageError(f"seeds must be a list of different whole numbers, not {self.seeds!r}")
        self._check_settings()
        if len(self.variants) < 2:
            raise UsageError("a study needs at least two [variants.NAME] tables: the first is the baseline")
        for name, changes in self.variants.items():
            self._check_variant(name, changes)

    @classmethod
    def read(cls, name: str, flags: Mapping[str, Any] | None = None, seeds: list[int] | None = None) -> Self:
        """A shipped study or a TOML file. `flags` override its [settings], which override its recipe."""
        keys, flags = read_settings(name, STUDIES, "study"), dict(flags or {})
        known = [each.name for each in fields(cls)] + ["recipe"]
        for key in keys.keys() - known:
            near = difflib.get_close_matches(key, known, n=1)
            fix = f"did you mean {near[0]}?" if near else "a run's settings go under [settings]"
            raise UsageError(f"a study has no key {key!r}: {fix}")
        recipe, settings = keys.pop("recipe", None), keys.get("settings", {})
        if not (isinstance(settings, dict) and isinstance(recipe, str | None)):
            raise UsageError("a study's settings must be a table, and its recipe a name or a path")
        base = _without(read_settings(recipe), *MANAGED, *BUDGETS) if recipe else {}
        if any(flags.get(budget) for budget in BUDGETS):
            settings = _without(settings, *BUDGETS)
        if "model" in flags:
            keys.pop("apprentice", None)
        if seeds:
            keys["seeds"] = seeds
        keys["settings"] = base | settings | flags
        return cls(**keys)

    @property
    def trials(self) -> list[Trial]:
        """Variants alternate, so that a machine that slows down over time slows them alike."""
        return [Trial(variant, seed) for seed in self.seeds for variant in self.variants]

    @property
    def is_timed(self) -> bool:
        return bool(self.settings.get("max_minutes"))

    def config(self, trial: Trial) -> Config:
        settings: dict[str, Any] = self.settings | self.variants[trial.variant] | {"seed": trial.seed}
        settings["split_seed"] = settings.get("split_seed") or 0
        return Config(**settings)

    def warnings(self) -> Iterator[str]:
        baseline, *others = self.variants
        first = self.config(Trial(baseline, 0))
        for name in others:
            config = self.config(Trial(name, 0))
            changed = [key for key in _OBJECTIVE if getattr(config, key) != getattr(first, key)]
            if changed and config.implementation != first.implementation:
                yield (
                    f"{name} differs from {baseline} in both implementation and objective ({', '.join(changed)}),"
                    " so a difference can't be put down to either"
                )
        if len(self.seeds) < 3:
            yield "with fewer than three seeds, hardly any difference can be told from noise"

    def _check_settings(self) -> None:
        if managed := [key for key in MANAGED if key in self.settings]:
            raise UsageError(f"a study sets {managed[0]} itself, from its seeds, folder and budget: remove it")
        config = Config(**self.settings)
        if sum(getattr(config, budget) is not None for budget in BUDGETS) != 1:
            raise UsageError(f"a study needs one budget for all its runs: set either {' or '.join(BUDGETS)}")
        if not (config.model and (config.train_data or config.environment)):
            raise UsageError("a study needs a model, and train_data or an environment: give [settings], or a recipe")
        if config.eval_size == 0:
            raise UsageError("a study compares held-out success, so eval_size can't be 0")

    def _check_variant(self, name: str, changes: Any) -> None:
        if not re.fullmatch(r"\w[\w.+-]{0,63}", name):
            raise UsageError(f"variant {name!r} also names a folder: use up to 64 letters, digits and _ . + -")
        if not isinstance(changes, dict):
            raise UsageError(f"variant {name} must be a table of settings: write [variants.{name}]")
        for what, keys in (*_FROZEN.items(), ("the seeds, folders and budget", MANAGED)):
            if frozen := [key for key in keys if key in changes]:
                raise UsageError(f"variant {name} sets {frozen[0]}, but all variants share {what}: remove it")
        try:
            for seed in self.seeds:
                self.config(Trial(name, seed))
        except UsageError as error:
            raise UsageError(f"variant {name}: {error}") from None


def _without(settings: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}

"""The teacher of on-policy distillation: a frozen model that scores the student's own tokens."""

from typing import Any

import torch

from ..config import Config
from ..models.limits import positions_of
from ..models.loading import load_config, load_model, load_tokenizer, of_another_model
from ..models.quantization import cast
from ..utils.errors import UsageError


def check_teacher(config: Config, student: Any, tokenizer: Any, longest: float) -> None:
    """Raise unless the teacher can read every row. `student` is a model's configuration, and no weights are read."""
    assert config.teacher is not None
    name, kwargs = config.teacher, of_another_model(config.model_kwargs)
    teacher = load_config(name, kwargs)
    try:
        theirs = load_tokenizer(name, kwargs).get_vocab()
    except UsageError as error:
        raise UsageError(f"the teacher {name!r} has no tokenizer to compare: save one in its folder") from error
    if differing := theirs.items() ^ tokenizer.get_vocab().items():
        token, _ = min(differing, key=lambda entry: entry[::-1])
        raise UsageError(
            f"the teacher {name!r} has another vocabulary, first at the token {token!r}:"
            " choose one that has the model's tokenizer"
        )
    # Embeddings are often padded past the tokenizer, and the student can sample any of its rows.
    rows, needed = (each.get_text_config().vocab_size for each in (teacher, student))
    if rows < needed:
        raise UsageError(
            f"the teacher {name!r} has a vocabulary of {rows:,} ids, and the model can sample {needed:,}:"
            " choose one that has as many"
        )
    if longest > (limit := positions_of(teacher)):
        raise UsageError(
            f"the longest prompt and a completion make {longest:.0f} tokens, and the teacher has {limit:.0f} positions:"
            " lower max_prompt_length or max_completion_length"
        )


def load_teacher(config: Config, dtype: torch.dtype) -> Any:
    assert config.teacher is not None
    teacher = load_model(config.teacher, of_another_model(config.model_kwargs)).requires_grad_(False).eval()
    for weight in teacher.parameters():
        cast(weight, dtype)
    return teacher

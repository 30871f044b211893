"""The reward of `gym:` tasks: finds the answer in a reply, and asks the task's own scorer."""

import re
from collections.abc import Sequence
from typing import Any

from ..data.gym import are_solved
from .builtin import Completion, replies_of
from .math.gold import read_gold
from .math.statements import find_statements
from .math.verdict import final_number

# Unlike a marked answer in mathematics, this may be a whole grid.
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?")


def gym_score(
    completions: Sequence[Completion],
    gym_task: Sequence[str],
    question: Sequence[str],
    answer: Sequence[str | None],
    metadata: Sequence[Any],
    prompts: Sequence[Completion] = (),
) -> list[float]:
    """1.0 where the scorer gives the reply's answer 1. Partial credit is 0.0."""
    rows = zip(replies_of(completions, {"prompts": prompts}), gym_task, question, answer, metadata, strict=True)
    attempts = [
        (task, {"question": asked, "answer": gold, "metadata": facts}, _readings(reply, gold))
        for reply, task, asked, gold, facts in rows
    ]
    return list(map(float, are_solved(attempts)))


def _readings(reply: str, gold: str | None) -> list[str]:
    """The one answer that a reply gives, in each spelling that the scorer might want."""
    if tagged := _TAGGED.findall(reply):
        texts, reply = [tagged[-1]], f"<answer>{tagged[-1]}</answer>"
    elif statements := find_statements(reply):
        # A sentence's end cuts a marked answer short, and a grid or a list goes on past it.
        last = statements[-1]
        texts = [last.text] if last.kind == "box" else [last.text, reply[last.start :]]
    else:
        texts = [reply, reply.strip().rpartition("\n")[2]]
    readings = [spelling for text in texts for spelling in (text.strip(), text.strip().rstrip(".").strip("*`$ \n"))]
    if isinstance(gold, str) and _NUMBER.fullmatch(gold) and _concludes_with(reply, gold):
        readings.append(gold)
    return list(dict.fromkeys(readings))


def _concludes_with(reply: str, gold: str) -> bool:
    wanted = read_gold(gold).number
    found = wanted and final_number(reply, wanted, None)
    return bool(wanted and found and found.value == wanted.value)

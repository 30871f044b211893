import re
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["data.md", "rewards.md"])
def test_each_example_runs_as_written(page, tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert examples
    for example in examples:
        exec(example, {})

"""`import drgrpo` is light, works in any order, and notices a `custom_ops` that is not its own."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import drgrpo
from tests.hf.helpers import model_with

ROOT = Path(drgrpo.__file__).parent.parent
IS_FUSED = """
from tests.models import tiny_model
assert type(tiny_model("qwen2", "drgrpo").model.layers[0].self_attn).__name__ == "FusedQwen2Attention"
"""


def python(code, folder):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True)


def test_the_import_is_light_and_waits_for_transformers(tmp_path):
    code = """
import sys, drgrpo
drgrpo.UsageError, drgrpo.Config, drgrpo.rewards
assert not {"torch", "transformers"} & set(sys.modules)
from transformers import Qwen2ForCausalLM
"""
    result = python(code + IS_FUSED, tmp_path)
    assert result.returncode == 0, result.stderr


def test_the_import_may_come_after_transformers(tmp_path):
    result = python("from transformers import Qwen2ForCausalLM; import drgrpo" + IS_FUSED, tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_pickled_model_loads_in_a_new_process(tmp_path):
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(model_with("drgrpo")))
    code = """
import pickle
model = pickle.load(open("model.pickle", "rb"))
import torch
assert model.generate(torch.tensor([[3, 4]]), max_new_tokens=2, eos_token_id=None).shape == (1, 4)
"""
    result = python(code, tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "code",
    [
        "import sys; sys.path.insert(0, 'mine'); import drgrpo",
        "import sys; sys.path.insert(0, 'mine'); import drgrpo.rollout",
        "import sys; sys.path.insert(0, 'mine'); import custom_ops; del sys.path[0]; import drgrpo",
        "import sys, drgrpo; sys.path.insert(0, 'mine'); import drgrpo.trainer",
        "import sys, drgrpo; sys.path.insert(0, 'mine'); drgrpo.SlowPathWarning",
    ],
)
def test_another_custom_ops_is_named(code, tmp_path):
    (tmp_path / "mine" / "custom_ops").mkdir(parents=True)
    (tmp_path / "mine" / "custom_ops" / "__init__.py").touch()
    last_line = python(code, tmp_path).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: another `custom_ops`") and "mine" in last_line


def test_a_folder_that_is_no_package_hides_nothing(tmp_path):
    (tmp_path / "custom_ops").mkdir()
    result = python("import drgrpo", tmp_path)
    assert result.returncode == 0, result.stderr


def test_public_names():
    assert [getattr(drgrpo, name).__name__.split(".")[-1] for name in drgrpo.__all__] == drgrpo.__all__
    with pytest.raises(AttributeError, match="Engin"):
        _ = drgrpo.Engin

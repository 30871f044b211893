"""The wheel, away from the checkout, and with neither Triton nor CuteDSL."""

import importlib.metadata
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.training import save_byte_model

ROOT = Path(__file__).parents[2]
PACKAGES = ("drgrpo", "custom_ops")

USE_EVERYTHING = """
import importlib, importlib.metadata, pkgutil, sys

sys.modules.update(dict.fromkeys(["triton", "cutlass", "tvm_ffi"]))  # None makes an import fail
site = sys.argv[1]
import custom_ops, drgrpo

for package in (custom_ops, drgrpo):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if "_kernels." not in module.name and not module.name.endswith("__main__"):
            assert importlib.import_module(module.name).__file__.startswith(site), module.name

[script] = next(importlib.metadata.distributions(path=[site])).entry_points.select(group="console_scripts")
assert script.name == "drgrpo"
command = script.load()
assert command(["doctor"]) == 0
assert command("train demo --model model --max-steps 1 --eval-size 2 --output-dir run".split()) == 0

import torch
from transformers import AutoModelForCausalLM

models = [AutoModelForCausalLM.from_pretrained("run/final", attn_implementation=name) for name in ("drgrpo", "sdpa")]
assert torch.equal(*(model.generate(torch.tensor([[3, 4]]), max_new_tokens=4) for model in models))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel, built from the source archive and unpacked as an installer would."""
    pytest.importorskip("build.env")
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], check=True)
    [wheel] = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def package_files(root):
    paths = (path for package in PACKAGES for path in (root / package).rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix() for path in paths if "__pycache__" not in path.parts}


def test_the_wheel_has_every_file_of_the_packages_and_no_other(site):
    assert package_files(site) == package_files(ROOT) >= {"drgrpo/py.typed", "drgrpo/recipes/gsm8k.toml"}
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == set(PACKAGES)


@pytest.mark.parametrize("platform", ["linux", "darwin", "win32"])
def test_a_plain_install_brings_the_kernels_on_linux_alone(site, platform):
    [distribution] = importlib.metadata.distributions(path=[str(site)])
    requirements = map(Requirement, distribution.requires)
    names = {r.name for r in requirements if not r.marker or r.marker.evaluate({"sys_platform": platform, "extra": ""})}
    kernels = {"nvidia-cutlass-dsl", "apache-tvm-ffi", "triton"}
    assert names & kernels == (kernels if platform == "linux" else set())


def test_everything_imports_and_runs(site, tmp_path):
    save_byte_model(tmp_path / "model")
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", USE_EVERYTHING, site]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "CuteDSL can't be imported" in done.stdout
    assert json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])["step"] == 1

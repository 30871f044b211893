"""A module that calls some kernels, in a process of its own and under compute-sanitizer."""

import os
import shutil
import subprocess
import sys

import pytest


def run_module(module, *arguments, under=(), **environment):
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "DRGRPO_STRICT": "1"}
    command = [*under, sys.executable, "-P", "-m", module, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[:4000] + done.stderr[-4000:]
    return done


def assert_clean(module, tool, *arguments):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    options = f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no", "--kernel-name-exclude=kns=at6native"
    # A product's threads each make their own barriers, which overflows synccheck's table of them even at 64.
    options += ("--num-cuda-barriers=1024",)
    # Inside the allocator's large blocks, an access out of bounds would go unseen.
    done = run_module(module, *arguments, under=("compute-sanitizer", *options), PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert " 0 errors" in done.stdout or "(0 errors, 0 warnings)" in done.stdout

"""compute-sanitizer, on a module that calls some kernels."""

import os
import subprocess
import sys


def assert_clean(module, tool):
    options = f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no", "--kernel-name-exclude=kns=at6native"
    # Inside the allocator's large blocks, an access out of bounds would go unseen.
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "DRGRPO_STRICT": "1", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = ["compute-sanitizer", *options, sys.executable, "-P", "-m", module]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[:4000] + done.stderr[-4000:]
    assert " 0 errors" in done.stdout or "(0 errors, 0 warnings)" in done.stdout
